"""flex_attention on CUDA, against eager on the CPU."""

from dataclasses import replace

import pytest
import torch
from torch.export import Dim

from tests import flex_functions as flex
from tests.support import check, planned
from toolchain.compiler.codegen.triton.backend import TritonBackend
from toolchain.compiler.codegen.triton.scheduling import heuristics
from toolchain.compiler.codegen.triton.scheduling.gpu import find_gpu
from toolchain.compiler.codegen.triton.scheduling.specialised import attention_schedules
from toolchain.compiler.ir.loops import Kind
from toolchain.compiler.options import Options

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

FUNCTIONS = [flex.causal_alone, flex.sliding_window, flex.alibi, flex.capped_window, flex.documents]


def inputs(function, length, **sizes):
    numbers = [flex.document_numbers(sizes.get("batch", 1), length)] if function is flex.documents else []
    return *flex.operands(length, length, **sizes), *numbers


@pytest.mark.parametrize("function", FUNCTIONS[2:])
def test_the_general_kernel(gpu, function):
    check(function, *inputs(function, 270, shared=1), **gpu)


@pytest.mark.parametrize("function", FUNCTIONS[1:])
def test_the_specialised_kernel(gpu, function, monkeypatch):
    def forced(kernel, card):
        return replace(next(attention_schedules(kernel, card)), programs=2)

    monkeypatch.setattr(heuristics, "choose_attention", forced)
    check(function, *inputs(function, 540, shared=1, depth=32, dtype=torch.bfloat16), **gpu)


@pytest.mark.parametrize(("queries", "keys"), [(37, 70), (1, 1100)], ids=["many", "split"])
def test_statistics(gpu, queries, keys, monkeypatch):
    flex.allow_max_scores(monkeypatch)
    check(flex.statistics, *flex.operands(queries, keys, shared=1), torch.randn(2, 32), **gpu)


def test_a_dynamic_length(gpu):
    length = Dim("length")
    first, second = (inputs(flex.documents, n) for n in (21, 270))
    check(flex.documents, *first, more=[second], dynamic=[{2: length}] * 3 + [{1: length}], **gpu)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_large_calls_get_the_specialised_kernel(function):
    operands = inputs(function, 1024, batch=4, heads=16, depth=64, dtype=torch.bfloat16)
    plan = planned(function, *operands, target=TritonBackend(Options(arch="sm_90")).target).plan
    (kernel,) = (kernel for kernel in plan.kernels.values() if kernel.kind is Kind.ATTENTION)
    (choice,) = heuristics.choose(kernel, find_gpu("sm_90"), False)
    assert choice.schedule.consumers and len(plan.kernels) == 1 + (function is flex.documents)

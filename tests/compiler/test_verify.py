"""The verifiers reject broken IR, and a build can dump each IR."""

from dataclasses import replace

import pytest
import torch

from tests.support import compiled, planned
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.plan import Space
from toolchain.compiler.ir.verify import verify_graph, verify_kernel, verify_plan
from toolchain.errors import InternalError


def three_launches(x):
    y = x @ x
    return y @ y @ y


@pytest.fixture(scope="module")
def plan():
    return planned(three_launches, torch.randn(8, 8)).plan


@pytest.mark.parametrize(
    ("origins", "dtype", "shape", "problem"),
    [
        ((), DType.F32, (3,), "no origin"),
        (("a",), DType.I64, (3,), "cannot take"),
        (("a",), DType.F32, (4,), "broadcast"),
    ],
)
def test_a_wrong_node_is_rejected(origins, dtype, shape, problem):
    b = Builder()
    x = b.input("x", DType.F32, (3,))
    b.origins = origins
    with pytest.raises(InternalError, match=problem):
        verify_graph(b.finish([x], [g.Output(b.add(g.Pointwise("exp"), [x], dtype, shape))]))


def test_a_kernel_that_reads_ahead_is_rejected(plan):
    kernel = plan.sites()[0].kernel
    with pytest.raises(InternalError, match="reads a later value"):
        verify_kernel(replace(kernel, body=kernel.body[::-1]))


def test_overlapping_live_buffers_are_rejected(plan):
    with pytest.raises(InternalError, match="overwritten"):
        verify_plan(replace(plan, offsets={b: 0 if b.space is Space.ARENA else at for b, at in plan.offsets.items()}))


def test_handles_out_of_order_are_rejected(plan):
    with pytest.raises(InternalError, match=":2 in place 4"):
        verify_plan(replace(plan, steps=plan.steps[::-1]))


def test_a_build_dumps_every_ir(tmp_path):
    compiled(three_launches, torch.randn(8, 8), dump=tmp_path)
    dumps = {path.stem[3:]: path.read_text() for path in sorted(tmp_path.iterdir())}
    assert next(iter(dumps)) == "imported"
    assert dumps["cse"].count("= matmul(") == 3
    assert dumps["fuse"].count("= dot(") == 3
    assert "cpp_fused_matmul_0:1(input0, &buf0)" in dumps["plan"]

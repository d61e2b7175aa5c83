"""A seeded slice of the sweep, and proof that the sweep can tell wrong from right."""

import json
import random

import pytest
import torch

from tests.operators import judge, sweep
from tests.operators.samples import Sample, names_for, operators
from tests.operators.trial import try_operator
from toolchain.compiler.frontend import operator_table

# One operator for each family of lowerings, so that the slice can hold no refusal.
FAMILIES = """
    nn.functional.conv_transpose2d nn.functional.grid_sample nn.functional.embedding_bag nn.functional.max_pool2d
    _upsample_bilinear2d_aa searchsorted mode fft.irfft linalg.solve linalg.svdvals special.bessel_y1
    scatter_reduce.mean
"""
IN_MANY_DTYPES = """
    add mul pow remainder div.floor_rounding clamp sum cumsum amax argmin sort topk gather index_put where matmul
    linspace gcd bitwise_left_shift nn.functional.pad.constant median isin logical_xor masked.prod
"""


def drawn(dtype, count):
    names = sorted(set(IN_MANY_DTYPES.split()) & set(names_for(getattr(torch, dtype), "cpu")))
    return [(name, dtype) for name in random.Random(dtype).sample(names, count)]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float32") for name in FAMILIES.split()]
    + [pair for dtype in ("bfloat16", "int64", "int8", "uint8", "bool") for pair in drawn(dtype, 3)],
)
def test_an_operator_passes(name, dtype):
    outcome = try_operator(name, dtype, count=2)
    assert outcome["status"] == "passed", outcome["detail"]


@pytest.mark.parametrize("name", random.Random(0).sample(sorted(names_for(torch.float32, "cpu")), 12))
def test_any_operator_is_right_or_refused(name):
    outcome = try_operator(name, "float32", count=2)
    assert outcome["status"] not in sweep.FAULTS, outcome["detail"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES.split())
def test_an_operator_passes_on_the_gpu(name):
    outcome = try_operator(name, "float32", "cuda", count=2)
    assert outcome["status"] == "passed", outcome["detail"]


def test_the_judge_finds_each_kind_of_difference():
    x = torch.arange(6.0).view(2, 3)
    sample, want = Sample(operators()["exp"], 0, (x,), {}), x.exp()
    assert judge.difference(sample, [want.clone()], [want]) is None
    for wrong in (want * 1.001, want.double(), want.view(3, 2), want.where(x > 0, torch.nan)):
        assert judge.difference(sample, [wrong], [want])
    assert judge.stride_difference([want.T.contiguous().T], [want])
    assert judge.input_difference([x + 1], [x])


def test_the_judge_accepts_any_position_among_ties_and_no_other():
    sample = Sample(operators()["topk"], 0, (torch.tensor([5.0, 5.0, 1.0]), 1), {})
    results = [[torch.tensor([5.0]), torch.tensor([k])] for k in range(3)]
    assert judge.difference(sample, results[1], results[0]) is None
    assert judge.difference(sample, results[2], results[0])


def test_the_command_resumes_and_fails_on_a_fault(tmp_path, capsys):
    results = tmp_path / "results.jsonl"
    results.write_text(
        json.dumps({"name": "abs", "dtype": "int8", "status": "wrong", "samples": 0, "detail": ""}) + "\n"
    )
    assert sweep.main(["abs", "neg", "--dtype", "int8", "--reference", "--results", str(results)]) == 1
    assert [json.loads(line)["status"] for line in results.read_text().splitlines()] == ["wrong", "passed"]
    assert "50.0%" in capsys.readouterr().out


def test_the_core_operators_are_covered():
    names = (name.removeprefix("aten::").partition(".") for name in torch._C._dispatch_get_all_op_names())
    packets = {name for name, _, _ in names if "::" not in name}
    found = [getattr(torch.ops.aten, name) for name in sorted(packets) if hasattr(torch.ops.aten, name)]
    overloads = [getattr(packet, overload) for packet in found for overload in packet.overloads()]
    core = [op for op in overloads if torch.Tag.core in op.tags]
    assert len(core) > 150

    def has_a_way(op):
        return (
            operator_table.lowerings(op)
            or operator_table.lowerings(op, is_complex=True)
            or operator_table.decompositions(op)
        )

    assert not [op for op in core if not (has_a_way(op) or has_a_way(operator_table.functional_form(op) or op))]


def test_the_list_of_operators_leaves_out_what_is_refused():
    listed = {name.removeprefix("aten.") for name in operator_table.supported_operators()}
    assert {"lstm", "einsum", "grid_sampler_2d", "linalg_inv", "add_", "fft_rfft", "rand"} <= listed
    assert not listed & {"linalg_svd", "linalg_eigh", "linalg_eigvals", "to_sparse", "histogram", "ctc_loss"}

"""Each kind of finding names its line, and following its advice removes it."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import toolchain
from tests.explain.conftest import Function
from tests.support import export
from toolchain.compiler.codegen.cpp.backend import CppBackend
from toolchain.compiler.driver import plan_program
from toolchain.compiler.frontend.importer import import_program
from toolchain.compiler.options import Options
from toolchain.compiler.target import Target
from toolchain.trace.profile.findings import findings_of

pytestmark = pytest.mark.filterwarnings("ignore::toolchain.errors.SlowOperatorWarning")

GPU = Target("cuda", "sm_90", panel=0, min_rows=132, split_length=16384, joins_neighbours=True)
X = torch.randn(1024, 32)
WIDE_SCALE, ORDER = torch.rand(1024, dtype=torch.float64), torch.randperm(1024)


@torch.library.custom_op("explain_tests::triple", mutates_args=())
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


triple.register_fake(torch.empty_like)


def findings(function, x=X, target=None, dynamic=None):
    model = Function(function, nn.Linear(32, 1024), nn.Linear(1024, 32))
    program = import_program(export(model, (x,), dynamic), True)
    return findings_of(plan_program(program, target or CppBackend(Options()).target).provenance)


def cast(x, up, down, advised):
    y = up(x)
    y = y.float() if advised else y.double()  # here
    return down(F.gelu(y).float())


def wide_operand(x, up, down, advised):
    y = up(x)
    y = y * (WIDE_SCALE.float() if advised else WIDE_SCALE)  # here
    return y.softmax(-1)


def transposed_copy(x, up, down, advised):
    y = up(x).softmax(-1)
    copy = y if advised else y.t().contiguous()  # here
    return copy, down(y)


def joined(x, up, down, advised):
    parts = [x.view(-1)] * 16
    return up(x), x.sum() if advised else torch.cat(parts)  # here


def transposed_store(x, up, down, advised):
    y = up(x).relu()
    return y if advised else y.t().contiguous()  # here


def every_fourth(x, up, down, advised):
    y = F.linear(x, up.weight[::4]) if advised else F.linear(x, up.weight)[:, ::4]  # here
    return y.softmax(-1)


def permuted(x, up, down, advised):
    y = F.linear(x, up.weight[ORDER]) if advised else F.linear(x, up.weight)[:, ORDER]  # here
    return down(y)


def remainder(x, up, down, advised):
    ids = up(x).abs().long()
    return ids & 7 if advised else ids % 8  # here


def gamma(x, up, down, advised):
    y = up(x).exp()
    return y if advised else y.lgamma()  # here


def rolled(x, up, down, advised):
    y = up(x)
    y = y if advised else y.roll(1, 0)  # here
    y = F.gelu(y)
    return down(y.roll(1, 0)[:8] if advised else y[:8]), y


def interrupted(x, up, down, advised):
    y = up(x)
    y = F.gelu(y) if advised else y
    other = torch.cond(x[0, 0] > 0, lambda t: t + 1, lambda t: t - 1, (x[0],))  # here
    return (y if advised else F.gelu(y)), other


def repeated(x, up, down, advised):
    x = x[:, None] if advised else x[:, None].repeat(1, 4, 1)  # here
    return down(up(x).relu()).expand(-1, 4, -1)


def invariant(x, up, down, advised):
    before = up(x)

    def step(k, total):
        y = before if advised else up(x)  # here
        return k + 1, total + (y - total).abs().sum()

    return torch.while_loop(lambda k, total: k < 5, step, (torch.tensor(0), torch.tensor(0.0)))[1]


def masked(x, up, down, advised):
    y = up(x)
    return torch.where(y > 0, y, 0).sum() if advised else y[y > 0].sum()  # here


def branch(x, up, down, advised):
    y = up(x)
    if advised:
        return torch.where(y.sum() > 0, y.exp(), -y)
    return torch.cond(y.sum() > 0, torch.exp, torch.neg, (y,))  # here


def custom(x, up, down, advised):
    y = up(x)
    return y * 3 if advised else triple(y)  # here


CASES = [
    (cast, "float64"),
    (wide_operand, "float64"),
    (transposed_copy, "layout_copy"),
    (joined, "layout_copy"),
    (transposed_store, "strided_access"),
    (every_fourth, "strided_access"),
    (permuted, "strided_access"),
    (remainder, "slow_path"),
    (gamma, "slow_path"),
    (rolled, "broken_fusion"),
    (interrupted, "broken_fusion"),
    (repeated, "recomputation"),
    (invariant, "recomputation"),
    (masked, "host_wait"),
    (branch, "host_wait"),
    (custom, "fallback"),
]


@pytest.mark.parametrize(("function", "kind"), CASES, ids=[function.__name__ for function, _ in CASES])
def test_a_finding_names_its_line_and_its_advice_removes_it(function, kind):
    target = GPU if kind == "host_wait" else None
    first, *_ = findings(lambda *args: function(*args, advised=False), target=target)
    assert first.kind == kind and first.line.text.endswith("# here")
    assert first.keys and first.share > 0 and first.message and first.advice
    assert findings(lambda *args: function(*args, advised=True), target=target) == []


def test_an_input_that_is_not_contiguous():
    def project(x, up, down):
        return down(x)

    x = torch.randn(1024, 1024)
    assert [(one.kind, "contiguous" in one.advice) for one in findings(project, x.t())] == [("strided_access", True)]
    assert findings(project, x) == []


def test_a_size_with_no_bound():
    def columns(x, up, down):
        return (x @ x.t()).softmax(-1)

    (found,) = findings(columns, dynamic=({0: torch.export.Dim("rows")},))
    assert (found.kind, "rows" in found.message, found.share > 0) == ("unbounded_dimension", True, True)
    assert findings(columns, dynamic=({0: torch.export.Dim("rows", max=4096)},)) == []


def test_float64_that_is_meant_is_no_finding():
    assert findings(lambda x, up, down: (x @ x.t()).softmax(-1), X.double()) == []
    assert findings(lambda x, up, down: torch.linalg.det(x.view(-1, 8, 8))) == []  # it works in float64 inside


def test_equal_layers_make_one_finding():
    def stack(x, up, down):
        for _ in range(3):
            x = down(up(x).double().erf().float())
        return x

    (found,) = findings(stack)
    assert len(found.keys) == 3


@pytest.mark.parametrize("name", ["mlp", "cnn", "transformer"])
def test_the_samples_have_none(name):
    model, args = runpy.run_path(str(Path(__file__).parents[2] / "samples" / f"{name}.py"))["model"]()
    program = import_program(export(model, args), False)
    for target in (CppBackend(Options()).target, GPU):
        assert findings_of(plan_program(program, target).provenance) == []


def test_inspect_and_profile_give_them(build):
    path = build(lambda *args: cast(*args, advised=False), X, nn.Linear(32, 1024), nn.Linear(1024, 32))
    profile = toolchain.profile(path, runs=3)
    (estimated,), (measured,) = toolchain.inspect(path).findings, profile.findings
    assert (estimated.kind, estimated.line, estimated.keys) == (measured.kind, measured.line, measured.keys)
    assert estimated.time_us is None and 0 < measured.time_us < profile.total_us


@pytest.mark.parametrize("method", ["softmax", "cumsum"])
def test_the_advice_for_a_dtype_argument_names_it(method):
    (found,) = findings(lambda x, up, down: down(getattr(up(x), method)(-1, dtype=torch.float64).float()))
    assert found.kind == "float64" and "`dtype` argument" in found.advice

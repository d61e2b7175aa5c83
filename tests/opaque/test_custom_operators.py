"""Custom operators, defined in other operators and in C."""

import subprocess
import sys

import pytest
import torch
from torch.export import Dim

import toolchain
from tests.opaque.custom import SOURCE, in_c, mixed, rotate, rotate_in_torch, sums_and_scaled
from tests.support import ROOT, check, compiled
from toolchain import BuildError, NativeOperator, RunError, UnsupportedError


def kinds(model):
    return [launch.kind for launch in model.manifest.launches]


def all_three(x, bias):
    sums, scaled = sums_and_scaled(x)
    rotate(scaled, x.shape[0] + 1, None, mode="negate")
    rotate(x[:, 1], 1, bias, mode="keep")
    return sums, mixed([scaled, x], [0.5, -1.25], [1, 3]), sums_and_scaled(x.t() + 1, 3)


def test_a_definition_in_other_operators_fuses():
    operators = {"opaque::mixed": lambda parts, weights, powers: parts[0] * weights[0] * 2 ** powers[0]}
    model = check(lambda x: mixed([x.sin()], [0.5], [3]).relu(), torch.randn(4, 5), operators=operators)
    assert kinds(model) == ["pointwise"] and "mixed" in model.manifest.launches[0].name


def test_definitions_get_defaults_and_may_write_and_call_each_other():
    operators = in_c() | {sums_and_scaled: lambda x, scale: (x.sum(1), mixed([x], [float(scale)], [0]))}
    operators["opaque::rotate"] = rotate_in_torch
    model = check(all_three, torch.randn(4, 5), torch.randn(()), operators=operators)
    assert kinds(model).count("native") == 3


def test_pytorchs_own_ways_to_decompose_need_no_table():
    with torch.library._scoped_library("opaque_composite", "DEF") as library:
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", lambda x: x + x, "CompositeImplicitAutograd")
        library.define("thrice(Tensor x) -> Tensor")
        library.impl("thrice", lambda x: x * 3, "CompositeExplicitAutograd")
        ops = torch.ops.opaque_composite
        torch._decomp.register_decomposition(ops.thrice.default)(lambda x: x * 3)
        try:
            assert kinds(check(lambda x: ops.thrice(ops.twice(x)), torch.randn(5))) == ["pointwise"]
        finally:
            del torch._decomp.decomposition_table[ops.thrice.default]


@pytest.fixture(scope="module")
def in_c_model():
    more = [(torch.randn(rows, 5), torch.randn(())) for rows in (2, 70)]
    dynamic = [{0: Dim("rows")}, None]
    return check(all_three, torch.randn(4, 5), torch.randn(()), more=more, dynamic=dynamic, operators=in_c(), threads=2)


def test_operators_in_c_are_launches_with_their_own_names(in_c_model):
    names = [launch.name for launch in in_c_model.manifest.launches if launch.kind == "native"]
    assert [name.split("_")[1] for name in names] == ["sums", "rotate", "rotate", "mixed", "sums"]
    assert not in_c_model.manifest.needs_pytorch
    assert in_c_model.artifact.kernel_source(names[0]) == SOURCE.read_text()


def test_a_write_in_place_copies_nothing(in_c_model):
    assert kinds(in_c_model)[:2] == ["native", "native"]


def test_an_operators_message_fails_the_run_with_the_line(in_c_model):
    with pytest.raises(RunError, match=r"(?s)rotate: element 0 is too large.*native_rotate_\d+:2.*rotate\(scaled"):
        in_c_model(torch.full((3, 5), 90.0), torch.zeros(()))
    assert in_c_model(torch.ones(3, 5), torch.zeros(()))[0].tolist() == [5, 5, 5]


def test_the_value_before_a_write_stays_for_its_readers():
    def function(x):
        y = x.cumsum(0)
        old = y.clone()
        rotate(y, 1, None, mode="keep")
        return y - old

    check(function, torch.randn(6), operators=in_c())


def test_a_result_goes_straight_to_the_output():
    def function(x):
        y = mixed([x], [0.5], [2])
        return y, y, y.t()

    assert kinds(check(lambda x: function(x)[0], torch.randn(2, 3), operators=in_c())) == ["native"]
    check(function, torch.randn(2, 3), operators=in_c())


def test_the_refusal_names_all_three_ways():
    with pytest.raises(UnsupportedError, match=r"(?s)opaque.mixed.*operators=.*NativeOperator.*--allow-fallback"):
        compiled(lambda x: mixed([x], [1.0], [0]), torch.ones(2))


@pytest.mark.parametrize(
    ("operators", "message"),
    [
        (lambda: {"opaque::missing": abs}, "names no operator"),
        (lambda: {mixed: "file.c"}, "give a function of tensors"),
        (lambda: {mixed: NativeOperator("absent.c")}, "does not exist"),
        (lambda: {mixed: NativeOperator(SOURCE, "absent")}, "must define `int32_t absent"),
        (lambda: {mixed: NativeOperator(SOURCE, device="cuda")}, r"mixed\(\[x\].*written for cuda"),
        (lambda: {mixed: NativeOperator(SOURCE, workspace=lambda *_: 1.5)}, "whole number of bytes"),
        (lambda: {mixed: lambda parts, *_: parts[0].double()}, "returns a 1-d torch.float64 tensor"),
        (lambda: {mixed: lambda parts, *_: parts[0][:1]}, "sizes 1 and 2 must be equal"),
        (lambda: {mixed: lambda parts, *_: parts[0].mul_(2)}, "writes to parts, which the operator does not mark"),
        (lambda: {mixed: lambda: 0}, "the definition of it failed"),
    ],
)
def test_a_wrong_definition_is_the_users_error(operators, message):
    with pytest.raises(BuildError, match=message):
        compiled(lambda x: mixed([x], [1.0], [0]), torch.ones(2), operators=operators())


def test_one_file_has_one_set_of_flags():
    operators = in_c() | {sums_and_scaled: NativeOperator(SOURCE, flags=["-DOTHER"])}
    with pytest.raises(BuildError, match="different `flags`"):
        compiled(lambda x: mixed([sums_and_scaled(x)[0]], [1.0], [0]), torch.ones(2, 3), operators=operators)


@pytest.mark.parametrize(
    ("body", "message"),
    [("return nothing;", r"own.cpp:2:\d+: error"), ("int absent(); return absent();", "link_flags")],
)
def test_compile_and_link_errors_are_the_users(tmp_path, body, message):
    (tmp_path / "own.cpp").write_text(f"int32_t mixed(const tc_operator_call*) {{\n{body} }}")
    with pytest.raises(BuildError, match=message):
        operators = {mixed: NativeOperator(tmp_path / "own.cpp")}
        compiled(lambda x: mixed([x], [1.0], [0]), torch.ones(2), operators=operators)


MODEL_FILE = """
import toolchain, torch
from tests.opaque.custom import mixed

tc_operators = {mixed: toolchain.NativeOperator("own.cpp", "halved")}

class Net(torch.nn.Module):
    def forward(self, x):
        y = x.softmax(0)
        y = mixed([y], [0.5], [0])
        return y.cumsum(0)

def model():
    return Net(), (torch.randn(64),)
"""
HALVED = """
#include <vector>
#include "factor.h"
int32_t halved(const tc_operator_call* call) {
  const float* x = static_cast<const float*>(tc_tensor_argument(call, 0)->data);
  const std::vector<float> values(x, x + 64);
  for (int k = 0; k < 64; ++k) static_cast<float*>(call->results[0].data)[k] = FACTOR * values.at(x[k] < 1 ? k : 99);
  return 0;
}
"""


def test_a_model_file_declares_its_operators_and_every_tool_knows_them(tmp_path):
    source, built = tmp_path / "net.py", {}
    source.write_text(MODEL_FILE)
    (tmp_path / "own.cpp").write_text(HALVED)
    for name, factor in (("right", 0.5), ("wrong", 0.75)):
        (tmp_path / "factor.h").write_text(f"#define FACTOR {factor}f")
        built[name] = toolchain.build(source, tmp_path / f"{name}.tc")
    key = "native_halved_1:2"
    (launch,) = toolchain.provenance(built["right"], "net.py:10").launches
    assert launch.key == key and key in (tmp_path / "right.trace" / "kernel_information.json").read_text()
    timed = next(one for one in toolchain.profile(built["right"], runs=2).launches if one.key == key)
    assert timed.time_us > 0 and timed.line.line == 10
    assert key in toolchain.report(built["right"], tmp_path / "report.html").read_text()
    assert toolchain.verify(source, built["right"]).passed
    wrong = toolchain.verify(source, built["wrong"])
    assert not wrong.passed and key in str(wrong)
    toolchain.diff(built["right"], built["wrong"])
    with pytest.raises(toolchain.ToolchainError, match="did not generate"):
        toolchain.repro(built["right"], key, tmp_path / "repro")
    with pytest.raises(RunError, match=r"halved: vector::_M_range_check"):
        toolchain.load(built["right"])(torch.full((64,), torch.nan))
    run = f"import sys, numpy, toolchain; toolchain.load({str(built['right'])!r})(numpy.ones(64, 'f'))"
    subprocess.run([sys.executable, "-c", f"{run}; assert 'torch' not in sys.modules"], check=True, cwd=ROOT)

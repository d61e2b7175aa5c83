"""Graph passes: small IR in, expected IR out."""

import textwrap

import pytest
import torch

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.interpreter import evaluate_graph
from toolchain.compiler.ir.printing import op_label, print_graph
from toolchain.compiler.passes.cse import merge_equal_nodes
from toolchain.compiler.passes.fold_affine import fold_affine
from toolchain.compiler.passes.fold_constants import fold_constants
from toolchain.compiler.passes.merge_projections import merge_projections
from toolchain.compiler.passes.pack_weights import pack_weights
from toolchain.compiler.passes.rewriting import prune
from toolchain.compiler.passes.simplify import simplify
from toolchain.compiler.target import Target
from toolchain.trace.record.origins import Fate


class Sketch(Builder):
    """A builder with one float32 input, `x`. `at("name")` sets the origin of what follows."""

    def __init__(self, *shape):
        super().__init__()
        self.x = self.input("x", DType.F32, shape)

    def at(self, origin):
        self.origins = (origin,)
        return self

    def graph(self, *results):
        return self.finish([self.x], [g.Output(node) for node in results])


def labels(graph):
    return [op_label(node) for node in graph.nodes]


def origins(graph):
    return {name for node in graph.nodes for name in node.origins}


def assert_same_meaning(before, after):
    x = torch.randn(before.inputs[0].shape, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(evaluate_graph(after, [x]), evaluate_graph(before, [x]), rtol=1e-5, atol=1e-5)
    assert origins(after) == origins(before)


def test_dead_code_goes_but_an_assertion_stays():
    b, fates = Sketch(4), {}
    b.at("unused").pointwise("exp", b.x)
    b.at("check").effect(g.Assert("x must be positive"), b.pointwise("lt", 0.0, b.x))
    assert labels(prune(b.graph(b.x), fates)) == ["input", "full", "lt", "assert"]
    assert fates == {"unused": Fate.DEAD}


def test_equal_nodes_merge_and_keep_both_origins():
    b, fates = Sketch(4), {}
    first, second = b.at("a").pointwise("exp", b.x), b.at("b").pointwise("exp", b.x)
    expected = """\
        input_p0: f32[4] = input(name='x')
        exp_p0: f32[4] = exp(input_p0)  # a, b
        add_p0: f32[4] = add(exp_p0, exp_p0)  # c
        return (add_p0)
        """
    merged = merge_equal_nodes(b.graph(b.at("c").pointwise("add", first, second)), fates)
    assert print_graph(merged) == textwrap.dedent(expected)
    assert fates == {"b": Fate.MERGED}


def test_zeros_of_different_sign_are_not_equal():
    b = Sketch(4).at("a")
    graph = b.graph(b.pointwise("mul", b.x, 0.0), b.pointwise("mul", b.x, -0.0))
    assert labels(merge_equal_nodes(graph, {})).count("mul") == 2


def test_adding_a_float_zero_is_no_identity_but_multiplying_by_one_is():
    b, fates = Sketch(4), {}
    graph = b.graph(b.at("plus").pointwise("add", b.at("times").pointwise("mul", b.x, 1.0), 0.0))
    assert labels(simplify(graph, fates)) == ["input", "full", "add"]


def test_constants_fold_with_their_origins():
    b = Sketch(3)
    scale = b.at("root").pointwise("sqrt", b.at("square").pointwise("mul", *[b.constant(torch.arange(3.0))] * 2))
    before = b.graph(b.at("use").pointwise("mul", b.x, scale))
    after = fold_constants(before, {})
    assert labels(after) == ["input", "constant", "mul"]
    assert_same_meaning(before, after)


def test_a_large_expansion_is_not_folded():
    b = Sketch(2048, 2048).at("a")
    table = b.pointwise("mul", b.constant(torch.randn(2048, 1)), b.constant(torch.randn(2048)))
    assert labels(fold_constants(b.graph(b.pointwise("add", b.x, table)), {})).count("mul") == 1


@pytest.mark.parametrize(("values", "kept"), [([1, 2], False), ([1, 0], True)])
def test_a_constant_assertion_goes_only_if_it_holds(values, kept):
    b = Sketch(1).at("a")
    b.effect(g.Assert("positive"), b.pointwise("lt", 0, b.constant(torch.tensor(values))))
    assert ("assert" in labels(fold_constants(b.graph(b.x), {}))) == kept


@pytest.mark.parametrize(("diagonal", "causal"), [(1, True), (2, False)])
def test_a_constant_causal_mask_becomes_a_flag(diagonal, causal):
    b = Sketch(2, 5, 4).at("a")
    bias = b.constant(torch.full((5, 5), -torch.inf).triu(diagonal))
    before = b.graph(b.attention(b.x, b.x, b.x, bias, 0.5, False))
    after = simplify(before, {})
    assert (after.nodes[-1].op.causal, len(after.nodes[-1].args)) == (causal, 3 if causal else 4)
    assert_same_meaning(before, after)


def test_scale_and_shift_fold_into_the_convolution():
    b = Sketch(1, 3, 5, 5).at("conv")
    y = b.conv(b.x, b.constant(torch.randn(4, 3, 3, 3)), g.Conv((1, 1), (0, 0), (1, 1), 1), (3, 3))
    for origin, name in (("conv", "add"), ("norm", "mul"), ("norm", "add")):
        y = b.at(origin).pointwise(name, y, b.constant(torch.randn(4, 1, 1)))
    after = fold_affine(b.graph(y))
    assert labels(after) == ["input", "constant", "constant", "conv", "add"]
    assert_same_meaning(b.graph(y), after)


def test_projections_of_one_input_merge():
    b, results = Sketch(5, 6), []
    for name, width in (("q", 4), ("k", 2), ("v", 3)):
        y = b.at(name).matmul(b.x, b.constant(torch.randn(6, width)))
        results.append(y if name == "k" else b.pointwise("add", y, b.constant(torch.randn(width))))
    after = merge_projections(b.graph(*results))
    assert [node.origins for node in after.nodes if isinstance(node.op, g.Matmul)] == [("q", "k", "v")]
    assert_same_meaning(b.graph(*results), after)


@pytest.mark.parametrize("panel", [0, 4, 16])
def test_packing_changes_the_layout_and_not_the_meaning(panel):
    b = Sketch(1, 6, 7).at("a")
    conv = b.conv(b.x, b.constant(torch.randn(10, 3, 2)), g.Conv((1,), (0,), (1,), 2), (6,))
    before = b.graph(conv, b.matmul(b.x, b.constant(torch.randn(7, 9))))
    after = pack_weights(before, Target("cpu", "generic", panel, 1, 1))
    assert [output.node.op.panel for output in after.outputs] == [panel, panel]
    assert_same_meaning(before, after)

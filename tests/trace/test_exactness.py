"""The build refuses a plan whose provenance has a hole, in either direction."""

from dataclasses import replace

import pytest
import torch

from toolchain.compiler.ir import graph as ir
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.plan import Launch, Plan
from toolchain.compiler.ir.program import Program, Signature
from toolchain.compiler.provenance import record_provenance
from toolchain.errors import InternalError
from toolchain.trace.record.origins import Fate, PreGradNode

TYPE = ir.TensorType(DType.F32, (4,))
X = ir.Node(ir.Input("x", (1,)), (), TYPE, ())
WEIGHT = ir.Node(ir.Constant(ir.Data(torch.ones(4))), (), TYPE, ("ones",))
ADD = ir.Node(ir.Pointwise("add"), (X, WEIGHT), TYPE, ("add",))
TAIL = ir.Node(ir.View((0,)), (ADD,), TYPE, ("add",))
FLIP = ir.Node(ir.View((1,)), (ADD,), TYPE, ("add", "flip"))
MUL = ir.Node(ir.Pointwise("mul"), (TAIL, FLIP), TYPE, ("mul",))
NAMES = {X: "x", WEIGHT: "w", ADD: "a", TAIL: "tail", FLIP: "f", MUL: "m"}
GRAPH = ir.Graph(tuple(NAMES), (X,), (ir.Output(MUL, (1,)),))
FIRST = Launch(name="k", handle=1, costs=(("a", 4),), kernel=None, buffers=())
SECOND = replace(FIRST, handle=2, costs=(("tail", 0), ("f", 0), ("m", 4)))


def record(launches=(FIRST, SECOND), pre_grad=("ones", "add", "flip", "mul", "unused"), **plan):
    nodes = tuple(PreGradNode(name, f"aten.{name}.default", "", "f32[4]", (), "", "M") for name in pre_grad)
    program = Program(GRAPH, Signature((), (), (), (), {}), nodes, {}, None, "cpu")
    whole = Plan(launches, {}, (), (), (), {}, 0, 0, 0, **plan)
    return record_provenance(program, GRAPH, NAMES, {"unused": Fate.DEAD}, whole)


def test_fates_follow_from_the_graph():
    assert record().fates == {"ones": "folded", "add": "computed", "flip": "view", "mul": "computed", "unused": "dead"}


def test_reading_a_result_through_a_view_is_not_computing_it():
    exact = record()
    assert [[node.name for node in exact.origins(launch)] for launch in exact.launches] == [["add"], ["flip", "mul"]]


def test_a_node_that_no_launch_needs_is_dead():
    assert record((replace(SECOND, handle=1),), elided=frozenset({"a"})).post_to_keys.get("a") is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"launches": (FIRST,)}, "post-grad node m .* is in no launch"),
        ({"launches": (SECOND, FIRST)}, "launch k:2 is number 1"),
        ({"launches": (FIRST, SECOND, replace(FIRST, handle=3, costs=()))}, "k:3 lists no node"),
        ({"launches": (FIRST, SECOND, replace(FIRST, handle=3, costs=(("ghost", 1),)))}, "unknown node ghost"),
        ({"pre_grad": ("ones", "add", "flip", "mul", "lost")}, "pre-grad node lost .* has no fate"),
        ({"pre_grad": ("ones", "add", "flip")}, "unknown pre-grad node mul"),
    ],
)
def test_holes(arguments, message):
    with pytest.raises(InternalError, match=message):
        record(**arguments)

"""What the front end says about a model: origins, stacks, signatures and refusals."""

import re
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.frontend.reference import Evaluated, exported
from tests.support import Function, check
from toolchain.compiler.export.export import export_program
from toolchain.compiler.frontend.importer import import_program
from toolchain.compiler.ir import graph as g
from toolchain.errors import BuildError, RunError, UnsupportedError
from toolchain.trace.record.origins import Fate

Pair = namedtuple("Pair", "low high")


@torch.library.custom_op("tc_reports::mystery", mutates_args=())
def mystery(x: torch.Tensor) -> torch.Tensor:
    return x + 1


mystery.register_fake(torch.empty_like)


def helper(x):
    return x.exp()


def then(x):
    return helper(x)


def otherwise(x):
    return x.cos()


def nodes(program):
    return {node.name: node for node in program.pre_grad}


def test_an_operator_in_a_helper_resolves_to_the_helpers_line():
    stack = nodes(import_program(exported(lambda x: helper(x) + 1, torch.ones(2))))["exp"].stack
    assert [frame.function for frame in stack] == ["forward", "<lambda>", "helper"]
    assert (stack[-1].file, stack[-1].text) == (__file__, "return x.exp()")


def test_branches_have_qualified_names_and_the_users_lines():
    found = nodes(import_program(exported(lambda x: torch.cond(x.sum() > 0, then, otherwise, (x,)), torch.ones(2))))
    assert [frame.function for frame in found["cond.then.exp"].stack] == ["forward", "<lambda>", "then", "helper"]
    assert found["cond.else.cos"].stack[-1].text == "return x.cos()"
    assert "torch.cond" in found["cond"].stack[-1].text


def test_each_call_of_a_region_has_its_own_nodes():
    region = torch.compiler.nested_compile_region(helper)
    program = import_program(torch.export.export(Function(lambda x: region(region(x))), (torch.ones(2),), strict=True))
    origins = [node.origins for node in program.graph.nodes if node.op == g.Pointwise("exp")]
    assert origins == [("invoke_subgraph.exp",), ("invoke_subgraph_1.exp",)]


def test_nodes_that_compute_nothing_have_their_fates():
    def function(x):
        mystery(x).sin()
        return F.dropout(x.float(), training=False) * x.shape[0]

    program = import_program(exported(function, torch.ones(4), dynamic=[{0: torch.export.Dim("n")}]))
    assert {nodes(program)[name].op: fate for name, fate in program.fates.items()} == {
        "tc_reports.mystery.default": Fate.DEAD,
        "aten.sin.default": Fate.DEAD,
        "aten.sym_size.int": Fate.SIZE,
        "aten._assert_tensor_metadata.default": Fate.CHECK,
        "aten.to.dtype": Fate.VIEW,
        "aten.dropout.default": Fate.VIEW,
    }


def test_a_refused_write_matters_only_if_its_tensor_is_read():
    def function(x, read):
        scratch = x + 1
        scratch[0].polygamma_(1)
        return scratch.sum() if read else x * 2

    assert Evaluated(exported(function, torch.ones(2, 2), False))(torch.ones(2, 2), False)[0].sum() == 8
    with pytest.raises(UnsupportedError, match="polygamma_"):
        import_program(exported(function, torch.ones(2, 2), True))


def test_a_decomposition_keeps_the_origin_of_its_operator():
    program = import_program(exported(lambda x: x.logsumexp(0), torch.ones(4, 3)))
    assert {node.origins for node in program.graph.nodes if node.args} == {("logsumexp",)}


def test_every_refusal_is_listed_with_its_line():
    def function(x):
        y = mystery(x)
        z = torch.special.airy_ai(y)
        return mystery(z), torch.ones(x.sum().long().item())

    with pytest.raises(UnsupportedError) as caught:
        import_program(exported(function, torch.ones(4)))
    for text in (
        "y = mystery(x)",
        "return mystery(z)",
        "z = torch.special.airy_ai(y)",
        "no upper bound",
        "--allow-fallback",
    ):
        assert text in str(caught.value)
    assert str(caught.value).count("tc_reports.mystery.default") == 1


def test_an_input_of_an_unsupported_type_is_named():
    with pytest.raises(UnsupportedError, match=r"args_1: .*float8_e5m2fnuz"):
        import_program(exported(lambda x, y: x + y.float(), torch.ones(2), torch.ones(2).to(torch.float8_e5m2fnuz)))


def test_the_signature_keeps_names_and_structure():
    class Model(nn.Module):
        def forward(self, pair, limit, *, extra):
            return {"pair": Pair(pair.low + extra["bias"], None), "top": pair.high.clamp(max=limit).max(0)}

    example = (Pair(torch.ones(2), torch.ones(3)), float("inf")), {"extra": {"bias": torch.ones(2)}}
    signature = Evaluated(export_program((Model(), *example))).program.signature
    assert [port.name for port in signature.inputs] == ["pair.low", "pair.high", "extra.bias"]
    assert [port.name for port in signature.outputs] == ["pair.low", "top.values", "top.indices"]
    assert signature.positional[1] == ("limit", {"kind": "constant", "value": float("inf")})
    assert signature.result["items"][0] == {
        "kind": "namedtuple",
        "type": f"{__name__}:Pair",
        "keys": ["low", "high"],
        "items": [{"kind": "tensor", "index": 0}, {"kind": "constant", "value": None}],
    }


def test_tied_weights_are_stored_once():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
    model[1].weight = model[0].weight
    graph = import_program(exported(model, torch.ones(4))).graph
    assert sum(isinstance(node.op, g.Constant) for node in graph.nodes) == 1


class Marked(nn.Module):
    """Adds its own number, by which a test finds it in the graph."""

    def __init__(self, number):
        super().__init__()
        self.number = number

    def forward(self, x):
        return x + self.number


class Sliced(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(Marked(k)) for k in range(4))
        self.chain = nn.Sequential(*map(Marked, range(4, 7)))
        self.first = self.second = Marked(7)

    def forward(self, x):
        for block in (*self.blocks[1:3], *self.blocks[::-1][:1], *self.chain[1:]):
            x = block(x)
        return self.second(self.first(self.chain[:1](x)))


class Branching(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.yes, self.no, self.step = nn.Sequential(Marked(base)), Marked(base + 1), Marked(base + 2)

    def forward(self, x):
        def inner(x):
            return torch.while_loop(lambda x: x.sum() < 0, lambda x: (self.step(x),), (self.no(x),))[0]

        return torch.cond(x.sum() > 0, lambda x: self.yes(x), inner, (x,))


def modules_by_number(program):
    adds = (node for node in import_program(program).pre_grad if node.op == "aten.add.Tensor")
    return [(int(node.arguments.rpartition(", ")[2]), node.module) for node in adds]


@pytest.mark.parametrize("own_export", [True, False])
def test_module_paths_lead_through_slices(own_export):
    call = Sliced(), (torch.ones(2),)
    assert modules_by_number(export_program(call) if own_export else torch.export.export(*call)) == [
        *[(1, "blocks.1.0"), (2, "blocks.2.0"), (3, "blocks.3.0")],
        *[(5, "chain.1"), (6, "chain.2"), (4, "chain.0")],
        *[(7, "first"), (7, "second")],
    ]


@pytest.mark.parametrize("how", ["plain", "with a shared module", "strict"])
def test_module_paths_reach_into_branches_and_loops(how):
    model = nn.Sequential(Branching(0), Branching(3), *[nn.ReLU()] * (2 if how == "with a shared module" else 1))
    call = model, (torch.ones(2),)
    found = modules_by_number(torch.export.export(*call, strict=True) if how == "strict" else export_program(call))
    assert found == list(enumerate(["0.yes.0", "0.no", "0.step", "1.yes.0", "1.no", "1.step"]))


def test_a_loop_whose_condition_writes_is_told_where_and_what_to_do():
    def count(x, calls):
        def going(x):
            calls.add_(1)
            return x.sum() < 9

        return torch.while_loop(going, lambda x: (x * 2,), (x,))

    with pytest.raises(BuildError, match=r"(?s)condition.*compute the new value in the (loop's )?body") as raised:
        import_program(exported(count, torch.ones(2), torch.zeros(2)))
    assert "calls.add_(1)" in str(raised.value) or "torch.while_loop" in str(raised.value)


@pytest.mark.parametrize("other", [lambda x: x.view(torch.int32), torch._neg_view])
def test_a_write_to_memory_that_is_read_in_two_ways_names_both_buffers(other):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.a = nn.Buffer(torch.ones(2))
            self.register_buffer("b", other(self.a))

        def forward(self, x):
            return self.a.add_(x) + self.b

    with pytest.raises(UnsupportedError, match="it writes to a, whose memory b reads"):
        import_program(exported(Model(), torch.ones(2)))


def test_a_branch_on_a_root_of_a_size_is_checked_in_the_users_names():
    def scaled(x):
        return x * 2 if x.shape[0] ** 0.5 < 7.5 else x

    model = check(scaled, torch.ones(4), more=[(torch.ones(56),)], dynamic=({0: torch.export.Dim("rows")},))
    with pytest.raises(RunError, match=r"must satisfy .*rows.* < 7\.5") as raised:
        model(torch.ones(57))
    assert not re.search(r"ToFloat|FloatPow|\bs\d+", str(raised.value))

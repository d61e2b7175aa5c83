"""The record of one import: the pre-grad nodes, their fates, and the calls that were refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import sympy
from torch import fx

from toolchain.compiler.frontend.core.functionalize import Ref
from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.values import Refusal, Value
from toolchain.compiler.frontend.dispatch import NoLowering
from toolchain.compiler.frontend.pre_grad import place
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.pytorch.arguments import OpValue
from toolchain.compiler.pytorch.fakes import Fake
from toolchain.compiler.pytorch.module_paths import ModulePaths
from toolchain.errors import UnsupportedError
from toolchain.trace.record.origins import Fate, PreGradNode

_PLACES_SHOWN = 5
_WAYS_OUT = """There are three ways to compile an operator that has no lowering:
  1. Write it in other operators, so that it fuses: toolchain.build(..., operators={"lib::name": function}).
  2. Write it in C or C++: operators={"lib::name": toolchain.NativeOperator("file.c")}.
     For either, a model file can set `tc_operators` to that dict.
  3. With --allow-fallback, it runs through PyTorch, which the artifact then needs."""


@dataclass
class ImportLog:
    """What one import has seen, across all subgraphs."""

    allow_fallback: bool
    module_paths: ModulePaths
    incidental_guards: frozenset[sympy.Basic] = frozenset()  # see `sizes.incidental_guards`
    corrected: Mapping[fx.Node, Fake] = field(default_factory=dict)  # see `eager_strides`
    nodes: list[PreGradNode] = field(default_factory=list)
    fates: dict[str, Fate] = field(default_factory=dict)  # what a node is if its lowering added nothing to the graph
    assignments: list[tuple[OpCall, Ref, Value]] = field(default_factory=list)  # writes that wait for the outputs
    refusals: list[tuple[PreGradNode, Refusal]] = field(default_factory=list)
    opaque_results: dict[str, list[Node]] = field(default_factory=dict)  # of refused calls that may be dead

    def value(self, node: fx.Node) -> OpValue:
        """Returns the fake result of an exported node, with eager's strides."""
        return self.corrected[node] if node in self.corrected else node.meta.get("val")

    def raise_certain_refusals(self) -> None:
        """Reports the refusals now, unless each refused call may yet turn out to be dead code."""
        if len(self.opaque_results) < len(self.refusals):
            self._raise_refusals()

    def without_dead_refusals(self, graph: Graph) -> Graph:
        """Removes the refused calls from the graph if nothing depends on them, and otherwise reports them."""
        if not self.refusals:
            return graph
        tainted = {node for nodes in self.opaque_results.values() for node in nodes}
        for node in graph.nodes:
            if not tainted.isdisjoint(node.args):
                tainted.add(node)
        needed = {*graph.results(), *(n for n in graph.nodes if isinstance(n.op, (*g.EFFECTS, g.MultiResult)))}
        if not tainted.isdisjoint(needed) or not tainted.issubset(graph.nodes):
            self._raise_refusals()
        self.fates |= {origin: Fate.DEAD for node in tainted for origin in node.origins}
        return replace(graph, nodes=tuple(node for node in graph.nodes if node not in tainted))

    def _raise_refusals(self) -> None:
        places: dict[tuple[str, str], dict[str, None]] = {}
        for node, refusal in self.refusals:
            places.setdefault((node.op, str(refusal).removeprefix(f"{node.op} ")), {})[place(node)] = None
        count = "1 operator" if len(places) == 1 else f"{len(places)} operators"
        lines = [f"the model uses {count} that tc cannot compile:"]
        for (op, reason), found in places.items():
            lines += [f"  {op}: {reason}", *(f"    at {place}" for place in list(found)[:_PLACES_SHOWN])]
            if len(found) > _PLACES_SHOWN:
                lines.append(f"    and at {len(found) - _PLACES_SHOWN} more lines")
        if not self.allow_fallback and any(isinstance(r, NoLowering) for _, r in self.refusals):
            lines.append(_WAYS_OUT)
        raise UnsupportedError("\n".join(lines))

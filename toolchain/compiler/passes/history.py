"""Which passes rewrote each pre-grad node. It is found by comparing graphs, so no pass has to report it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import islice

from toolchain.compiler.ir.graph import Cond, Full, Graph, Node, While
from toolchain.compiler.ir.printing import op_label
from toolchain.compiler.ir.program import Program
from toolchain.trace.record.pass_history import DECOMPOSE, Rewrite

_PARTNERS_KEPT = 3

# A node that a pass only passes on keeps its operator object, though its operands are rebuilt.
_Identity = tuple[int, tuple[str, ...]]


class History:
    def __init__(self) -> None:
        self.rewrites: dict[str, list[Rewrite]] = defaultdict(list)
        self._operators: Mapping[str, str] = {}
        self._nodes: Mapping[_Identity, Node] = {}
        self._top: tuple[Node, ...] = ()
        self._working: set[str] = set()  # the pre-grad nodes that are more than a literal

    def begin(self, program: Program) -> None:
        """Starts from the imported graph, and records each pre-grad node that the front end decomposed."""
        self._operators = {node.name: node.op for node in program.pre_grad}
        self._nodes = _identified(program.graph)
        for name, nodes in _by_origin(self._nodes.values()).items():
            work = [node for node in nodes.values() if not _is_literal(node)]
            if work:
                self._working.add(name)
            if work and len(nodes) > 1:
                self.rewrites[name].append(Rewrite(DECOMPOSE, (), _labels(work), ()))

    def after(self, pass_name: str, graph: Graph) -> None:
        """Records the nodes that the pass removed and added, for each of their origins."""
        if graph.nodes == self._top:  # most passes find nothing to do
            return
        old, new = self._nodes, _identified(graph)
        self._nodes, self._top = new, graph.nodes
        lost = _by_origin(node for key, node in old.items() if key not in new)
        gained = _by_origin(node for key, node in new.items() if key not in old)
        for name in lost | gained:
            before, after = lost.get(name, {}), gained.get(name, {})
            removed = [node for key, node in before.items() if key not in after]
            added = [node for key, node in after.items() if key not in before]
            if name in self._working:  # what happens to its literals is of no interest, unless it becomes one
                removed = [node for node in removed if not _is_literal(node)]
                added = [node for node in added if not _is_literal(node)] or (added if removed else [])
            if removed or added:
                partners = self._partners(name, added)
                self.rewrites[name].append(Rewrite(pass_name, _labels(removed), _labels(added), partners))

    def _partners(self, name: str, nodes: Iterable[Node]) -> tuple[str, ...]:
        """Returns a few other pre-grad nodes with the same operator as `name` that share these nodes."""
        operator = self._operators.get(name)
        alike = (o for node in nodes for o in node.origins if o != name and self._operators.get(o) == operator)
        return tuple(dict.fromkeys(islice(alike, _PARTNERS_KEPT)))


def _is_literal(node: Node) -> bool:
    return isinstance(node.op, Full)


def _operator_id(node: Node) -> int:
    """Returns the identity of the node's operator object.

    Branches and while loops all get 0. Every pass rebuilds them around their regions, which is not a rewrite.
    """
    return 0 if type(node.op) in (Cond, While) else id(node.op)


def _identified(graph: Graph) -> dict[_Identity, Node]:
    return {(_operator_id(node), node.origins): node for node in graph.walk() if node.origins}


def _by_origin(nodes: Iterable[Node]) -> dict[str, dict[int, Node]]:
    found: dict[str, dict[int, Node]] = defaultdict(dict)
    for node in nodes:
        operator = _operator_id(node)
        for name in node.origins:
            found[name][operator] = node
    return found


def _labels(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(op_label, nodes)))

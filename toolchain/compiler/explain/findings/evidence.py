"""A finished plan as the rules look at it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from toolchain.compiler.codegen.sizes import SizeBindings
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.plan import Launch, Plan
from toolchain.trace import units
from toolchain.trace.record.operators import operator_name
from toolchain.trace.record.record import LaunchRecord, Provenance

# The share of the model's time below which a finding is not reported.
ALWAYS, WHEN_NOTICEABLE, WHEN_COSTLY = 0.0, 0.01, 0.05

Statements = dict[int, tuple[int, ...]]  # positions, by handle


@dataclass(frozen=True)
class Evidence:
    record: Provenance
    names: Mapping[Node, str]  # of every post-grad node, in order
    plan: Plan
    sizes: SizeBindings
    device: str

    def launches(self) -> Iterator[tuple[Launch, LaunchRecord]]:
        return ((site, self.record.launch(site.handle)) for site in self.plan.sites() if isinstance(site, Launch))

    def origin(self, node: Node) -> str | None:
        """Returns the pre-grad node that a post-grad node's cost is charged to first."""
        return next(iter(self.record.charged_origins(self.names[node])), None)

    def operator(self, pre_grad_node: str) -> str:
        return self.record.pre_grad[pre_grad_node].op

    def operators(self, nodes: Iterable[Node]) -> str:
        """Names the operators of the model that these post-grad nodes come from."""
        return units.listed(f"`{operator_name(self.operator(name))}`" for name in filter(None, map(self.origin, nodes)))

    def elements(self, node: Node) -> int:
        return self.sizes.example(sym.product(node.shape))

    def statements(self, nodes: Iterable[Node]) -> Statements:
        """Returns the statements that are these nodes' work."""
        found: dict[int, list[int]] = defaultdict(list)
        for node in nodes:
            for handle, position in self._by_node.get(self.names[node], ()):
                found[handle].append(position)
        return {handle: tuple(positions) for handle, positions in found.items()}

    @cached_property
    def control_flow(self) -> dict[str, set[str]]:
        """Each branch and loop with the nodes in it, itself included. Outer ones come first."""
        found = {
            name: {name, *(self.names[inner] for region in node.subgraphs for inner in region.walk())}
            for node, name in self.names.items()
            if node.subgraphs
        }
        return dict(sorted(found.items(), key=lambda entry: -len(entry[1])))

    @cached_property
    def _by_node(self) -> dict[str, list[tuple[int, int]]]:
        found = defaultdict(list)
        for launch in self.record.launches:
            for position, node in enumerate(launch.statement_nodes):
                found[node].append((launch.handle, position))
        return found

"""The provenance record: which source lines, modules and graph nodes each launch computes.

The compiler makes and verifies one record per build. The artifact stores it as JSON, and everything that explains
a model (queries, profiles, reports, the tlparse files) is derived from it.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from toolchain.trace.record import operators
from toolchain.trace.record.origins import Fate, Frame, PreGradNode
from toolchain.trace.record.pass_history import Rewrite
from toolchain.trace.record.pytorch_files import is_pytorch_file
from toolchain.trace.record.statements import RecordedFinding, Statement

_HEAVY_POST_GRAD = ("matmul", "conv", "attention")
_HEAVY_PRE_GRAD = re.compile(r"linear|mm\b|matmul|mv\b|dot|conv|attention|einsum|lstm|gru|rnn")

# For each launch that was sampled, by key: the part of its time that each statement took.
Splits = Mapping[str, Sequence[float]]


@dataclass(frozen=True)
class PostGradNode:
    name: str
    op: str  # the kind of node, in lower case: "matmul", "pointwise", "view"
    origins: tuple[str, ...]  # pre-grad nodes


@dataclass(frozen=True)
class LaunchRecord:
    name: str
    handle: int
    costs: tuple[tuple[str, int], ...]  # each post-grad node, with an estimate of its share of the work
    refusals: tuple[str, ...] = ()  # why it was not fused into an earlier launch
    # Another compiler may give these for the launch as a whole. tc's own follow from the post-grad nodes.
    stacks: tuple[tuple[Frame, ...], ...] = ()
    pre_grad: tuple[str, ...] = ()
    stack_shares: tuple[float, ...] = ()  # of its work, for each of `stacks`
    # The line table. It is empty for a fallback, and in builds of the first release or of another compiler.
    statements: tuple[Statement, ...] = ()
    statement_nodes: tuple[str, ...] = ()  # the post-grad node whose work each statement is
    layouts: Mapping[int, str] = field(default_factory=dict)  # for a strided access: the post-grad view that forced it
    trips: int = 1  # how often it runs in one run of the model, as far as the build can tell
    fixed_nanoseconds: float = 0.0  # an estimate of what one call costs besides its statements
    precision: str | None = None  # as in the manifest

    @property
    def key(self) -> str:
        return f"{self.name}:{self.handle}"

    @property
    def nodes(self) -> list[str]:
        return [node for node, _ in self.costs]

    @property
    def estimate_us(self) -> float:
        """Its time in one run of the model, on a nominal device."""
        return self.trips * (self.fixed_nanoseconds + sum(one.nanoseconds for one in self.statements)) / 1e3


def is_user_file(file: str) -> bool:
    """Returns False for PyTorch's files, and for generated code such as `<string>`, which has no source to show."""
    return not (file.startswith("<") or is_pytorch_file(file))


def user_frame(stack: Sequence[Frame]) -> Frame | None:
    """Returns the innermost frame outside PyTorch, or the innermost of all for a model made of stock modules."""
    outside = (frame for frame in reversed(stack) if is_user_file(frame.file))
    return next(outside, stack[-1] if stack else None)


def format_stack(stack: Sequence[Frame]) -> str:
    """Writes a stack as PyTorch does, outermost frame first."""
    return "\n  ".join(f'File "{f.file}", line {f.line}, in {f.function}\n    {f.text}' for f in stack)


def node_lines(graph_text: str) -> dict[str, int]:
    """Returns the line of each node in a printed graph, from 0. Such a line starts with a name, then `:` or `=`."""
    starts = (re.match(r"\s*([^#\s:=]+)\s*[:=]", line) for line in graph_text.split("\n"))
    return {start[1]: number for number, start in enumerate(starts) if start}


@dataclass(frozen=True)
class Provenance:
    pre_grad: Mapping[str, PreGradNode]  # by name, in program order
    fates: Mapping[str, Fate]  # one for every pre-grad node
    post_grad: Mapping[str, PostGradNode]  # by name, in execution order
    pre_grad_text: str
    post_grad_text: str
    launches: tuple[LaunchRecord, ...]  # in run order, which in a tc build is handle order
    history: Mapping[str, tuple[Rewrite, ...]] | None = None  # by pre-grad node; None below provenance level 2
    pass_descriptions: Mapping[str, str] = field(default_factory=dict)  # what each pass in `history` does, by name
    findings: tuple[RecordedFinding, ...] = ()
    splits: Splits = field(default_factory=dict)  # from a profile; never stored

    def with_splits(self, splits: Splits) -> "Provenance":
        """Returns the record with a profile's measured splits, by which it then charges lines and modules."""
        counts = {launch.key: len(launch.statements) for launch in self.launches}
        fitting = {key: split for key, split in splits.items() if len(split) == counts.get(key)}
        return replace(self, splits=fitting) if fitting else self

    def narrowed(self, handles: Sequence[int]) -> "Provenance":
        """Returns the record with only the launches and findings of some functions."""
        if len(handles) == len(self.launches):
            return self
        kept = set(handles)
        findings = tuple(one for one in self.findings if not kept.isdisjoint(one.statements))
        return replace(self, launches=tuple(map(self.launch, handles)), findings=findings)

    def among(self, keys: Collection[str]) -> "Provenance":
        """Returns the record with only these launches, and their findings."""
        return self.narrowed([launch.handle for launch in self.launches if launch.key in keys])

    def launch(self, handle: int) -> LaunchRecord:
        return self._by_handle[handle]

    def origins(self, launch: LaunchRecord) -> list[PreGradNode]:
        """Returns the launch's pre-grad nodes, in program order."""
        names = {origin for node in launch.nodes for origin in self.post_grad[node].origins}.union(launch.pre_grad)
        return [self.pre_grad[name] for name in sorted(names, key=self._positions.__getitem__)]

    def shares(self, launch: LaunchRecord) -> list[tuple[PreGradNode, float]]:
        """Splits the launch's work among its pre-grad nodes by estimated cost, costliest first.

        The shares sum to 1. The list is empty for a launch that only copies an input or a weight.
        """
        if launch.key not in self._shares:
            self._shares[launch.key] = self._split(launch)
        return list(self._shares[launch.key])

    def _split(self, launch: LaunchRecord) -> list[tuple[PreGradNode, float]]:
        work: dict[str, float] = defaultdict(float, dict.fromkeys(launch.pre_grad, 1.0))
        for node, cost in launch.costs:
            charged = self.charged_origins(node)
            for name in charged:
                work[name] += cost / len(charged)
        return self._ranked(work)

    def statement_shares(self, launch: LaunchRecord) -> list[float]:
        """Returns the part of the launch's time that each statement takes: as sampled, or else as estimated."""
        weights = self.splits.get(launch.key) or [statement.nanoseconds for statement in launch.statements]
        total = sum(weights)
        return [weight / total if total else 1 / len(weights) for weight in weights]

    def charges(self, launch: LaunchRecord) -> list[tuple[PreGradNode, float]]:
        """Splits the launch's time among the pre-grad nodes that cause it, costliest first.

        Unlike `shares`, this knows dtypes and strides, and uses a profile's samples. A strided access is charged to the
        view that forced it, which may be no node of this launch.
        """
        time: dict[str, float] = defaultdict(float)
        for position, share in enumerate(self.statement_shares(launch)):
            charged = self.causes_of(launch, position) if share else ()
            for name in charged:
                time[name] += share / len(charged)
        return self._ranked(time) or self.shares(launch)

    def causes_of(self, launch: LaunchRecord, position: int) -> list[str]:
        """Returns the pre-grad nodes that a statement's time is charged to."""
        if view := self.reordering_origin(launch.layouts.get(position, "")):
            return [view]
        return self.charged_origins(launch.statement_nodes[position])

    def statement_line(self, launch: LaunchRecord, position: int) -> Frame | None:
        """Returns the source line that a statement's time is charged to."""
        return _first_line(self.pre_grad[name].stack for name in self.causes_of(launch, position))

    def reordering_origin(self, view: str) -> str | None:
        """Returns the origin of a post-grad view that changes the order of elements most, or None if it has none."""
        origins = self.post_grad[view].origins if view else ()
        kinds = (operators.gathers, operators.reorders, operators.skips)
        ranked = (name for is_kind in kinds for name in origins if is_kind(self.pre_grad[name].op))
        return next(ranked, origins[0] if origins else None)

    def _ranked(self, work: Mapping[str, float]) -> list[tuple[PreGradNode, float]]:
        if not any(work.values()):
            work = dict.fromkeys(work, 1.0)
        total = sum(work.values())
        ranked = sorted(work, key=lambda name: (-work[name], self._positions[name]))
        return [(self.pre_grad[name], work[name] / total) for name in ranked if work[name]]

    def costliest_node(self, launch: LaunchRecord) -> PreGradNode | None:
        """Returns the launch's costliest pre-grad node, whose module and line stand for the launch."""
        return next((node for node, _ in self.shares(launch)), None)

    def line(self, launch: LaunchRecord) -> Frame | None:
        """Returns the source line of the launch's costliest node that has one."""
        if max(launch.stack_shares, default=0) == 1 and len(launch.stacks) > 1:
            return user_frame(launch.stacks[launch.stack_shares.index(1)])
        return _first_line([*(node.stack for node, _ in self.shares(launch)), *launch.stacks])

    def modules(self, launch: LaunchRecord) -> list[str]:
        """Returns the paths of the modules whose work the launch does, costliest first. The root's path is ""."""
        nodes = [node for node, _ in self.shares(launch)]
        nodes += [node for node in self.origins(launch) if self.fates[node.name] is not Fate.VIEW]
        return list(dict.fromkeys(node.module for node in nodes))

    def stack_traces(self, launch: LaunchRecord) -> list[str]:
        """Returns the launch's distinct stacks, that of its costliest node first."""
        nodes = [node for node, _ in self.shares(launch)] + self.origins(launch)
        stacks = launch.stacks or dict.fromkeys(node.stack for node in nodes)
        return [format_stack(stack) for stack in stacks if stack]

    def node_line(self, post_grad_node: str) -> Frame | None:
        """Returns the source line of a post-grad node, for example for the message of a failed check."""
        return _first_line(self.pre_grad[name].stack for name in self.charged_origins(post_grad_node))

    @cached_property
    def post_grad_lines(self) -> dict[str, int]:
        """Where each post-grad node is in `post_grad_text`, counted from 0."""
        return node_lines(self.post_grad_text)

    @cached_property
    def pre_to_post(self) -> dict[str, list[str]]:
        return _invert((node.name, node.origins) for node in self.post_grad.values())

    @cached_property
    def post_to_keys(self) -> dict[str, list[str]]:
        return _invert((launch.key, launch.nodes) for launch in self.launches)

    @cached_property
    def pre_to_keys(self) -> dict[str, list[str]]:
        """The launches that compute a node, or read through it if it is a view."""
        return _invert((launch.key, (node.name for node in self.origins(launch))) for launch in self.launches)

    @cached_property
    def frames(self) -> list[Frame]:
        """Every distinct frame of every stack."""
        stacks = [node.stack for node in self.pre_grad.values()] + [s for one in self.launches for s in one.stacks]
        distinct = {id(stack): stack for stack in stacks}  # most nodes share theirs, and hashing frames is slow
        return list(dict.fromkeys(frame for stack in distinct.values() for frame in stack))

    @cached_property
    def _shares(self) -> dict[str, list[tuple[PreGradNode, float]]]:
        return {}

    @cached_property
    def _by_handle(self) -> dict[int, LaunchRecord]:
        return {launch.handle: launch for launch in self.launches}

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.pre_grad)}

    def charged_origins(self, post_grad_node: str) -> list[str]:
        """Returns the origins that a node's cost is charged to. A batch norm folded into a convolution is not one."""
        node = self.post_grad[post_grad_node]
        charged = [name for name in node.origins if self.fates[name] in (Fate.COMPUTED, Fate.CHECK)]
        if node.op in _HEAVY_POST_GRAD:
            charged = [name for name in charged if _HEAVY_PRE_GRAD.search(self.pre_grad[name].op)] or charged
        return charged or list(node.origins)


def _first_line(stacks: Iterable[Sequence[Frame]]) -> Frame | None:
    return next((user_frame(stack) for stack in stacks if stack), None)


def _invert(pairs: Iterable[tuple[str, Iterable[str]]]) -> dict[str, list[str]]:
    inverse: dict[str, list[str]] = {}
    for key, values in pairs:
        for value in values:
            inverse.setdefault(value, []).append(key)
    return inverse

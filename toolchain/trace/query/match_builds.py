"""Lines two builds up.

Handles, node names, kernel numbers and line numbers all shift after the smallest edit. So pre-grad nodes are paired by
module, operator and source text, and launches by the nodes that they compute.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from toolchain.trace.query.build_view import Build
from toolchain.trace.record.origins import Fate, PreGradNode
from toolchain.trace.record.record import headline_frame

_WORKING = (Fate.COMPUTED, Fate.MERGED, Fate.CHECK, Fate.UNKNOWN)

# The marks by which an item may be recognised in the other build, for each rank. The first rank is the surest.
_Marks = Sequence[Iterable[Hashable]]


def operator_word(op: str) -> str:
    """`linear`, from `aten.linear.default` as from `torch.nn.functional.linear`."""
    parts = op.split(".")
    return parts[1 if len(parts) == 3 and parts[0] != "torch" else -1].strip("_")


class Side:
    """One of the two builds. Unless both have provenance, neither's is used."""

    def __init__(self, build: Build, other: Build) -> None:
        self.build = build
        self.record = build.record if other.record else None
        self.has_modules = bool(self.record) and not (build.is_foreign or other.is_foreign)
        # Inductor lists the views that a kernel reads through among its nodes.
        self._idle = _idle_words(other) if build.is_foreign else set()

    @cached_property
    def nodes(self) -> dict[str, list[PreGradNode]]:
        """What each launch computes, by key, with its costliest node first."""
        record = self.record
        if record is None:
            return {key: [] for key in self.build.launches}
        found = {}
        for launch in record.launches:
            nodes = {node.name: node for node, _ in record.shares(launch)}
            nodes |= {node.name: node for node in record.origins(launch)}
            found[launch.key] = [node for node in nodes.values() if self._works(node)]
        return found

    @cached_property
    def homes(self) -> dict[str, list[str]]:
        """The launches of each node that has any, in program order."""
        homes = defaultdict(list)
        for key, nodes in self.nodes.items():
            for node in nodes:
                homes[node.name].append(key)
        return {name: homes[name] for name in (self.record.pre_grad if self.record else ()) if name in homes}

    def _works(self, node: PreGradNode) -> bool:
        assert self.record
        return self.record.fates[node.name] in _WORKING and operator_word(node.op) not in self._idle


def _idle_words(build: Build) -> set[str]:
    words: dict[bool, set[str]] = {True: set(), False: set()}
    for name, node in build.record.pre_grad.items() if build.record else ():
        words[bool(build.record and build.record.fates[name] in _WORKING)].add(operator_word(node.op))
    return words[False] - words[True]


@dataclass(frozen=True)
class Alignment:
    launches: Mapping[str, str]  # the old key of each new one that has one
    regrouped: Sequence[tuple[list[str], list[str]]]  # old and new launches that divide the same nodes differently


def align(old: Side, new: Side) -> Alignment:
    nodes = _pair(_node_marks(old), _node_marks(new))
    launches = _pair(_launch_marks(old, lambda name: name), _launch_marks(new, lambda name: nodes.get(name, (name,))))
    return Alignment(launches, _regrouped(old, new, nodes))


def _pair(old: Mapping[str, _Marks], new: Mapping[str, _Marks]) -> dict[str, str]:
    """The old name of each new one. Those with the same mark pair up in order."""
    partners: dict[str, str] = {}
    taken: set[str] = set()
    for rank in range(max(map(len, old.values()), default=0)):
        waiting: dict[Hashable, deque[str]] = defaultdict(deque)
        for name, marks in old.items():
            for mark in marks[rank] if name not in taken else ():
                waiting[mark].append(name)
        for name, marks in new.items():
            for queue in (waiting[mark] for mark in marks[rank]):
                while queue and name not in partners:
                    if (candidate := queue.popleft()) not in taken:
                        partners[name] = candidate
                        taken.add(candidate)
    return partners


def _node_marks(side: Side) -> dict[str, _Marks]:
    marks: dict[str, _Marks] = {}
    for node in (side.record.pre_grad[name] for name in side.homes) if side.record else ():
        line, word = headline_frame(node.stack), operator_word(node.op)
        text = line and line.text
        if side.has_modules:  # the line may have been edited, or the module renamed
            marks[node.name] = [[(node.module, word, text)], [(node.module, word)], [(word, text)]]
        else:  # a package has no line for some nodes, and torch.compile and export differ in names and lines
            marks[node.name] = [[(node.name, word, text)], [(word, text)], [(node.name, word)], [word]]
    return marks


def _launch_marks(side: Side, common_name: Callable[[str], Hashable]) -> dict[str, _Marks]:
    marks: dict[str, _Marks] = {}
    for key, launch in side.build.launches.items():
        names = [common_name(node.name) for node in side.nodes[key]]
        own = [name for name, node in zip(names, side.nodes[key]) if len(side.homes[node.name]) == 1]
        module = launch["module"] if side.has_modules else None
        line = launch["line"] if side.record else None
        stem = re.sub(r"_\d+$", "", launch["name"])
        marks[key] = [
            [frozenset(names)] if names else [],
            names[:1],
            own,
            [(module, line["text"])] if line else [],
            [(module, launch["kind"])] if module is not None else [],
            [] if names else [(stem, launch["flops"], launch["bytes"])],
            [] if names else [stem],
        ]
    return marks


def _regrouped(old: Side, new: Side, nodes: Mapping[str, str]) -> list[tuple[list[str], list[str]]]:
    """A node that several launches compute shows nothing about how they group."""
    links: dict[tuple[bool, str], list[tuple[bool, str]]] = defaultdict(list)
    for name, partner in nodes.items():
        if len(new.homes[name]) == len(old.homes[partner]) == 1:
            before, after = (False, old.homes[partner][0]), (True, new.homes[name][0])
            links[before].append(after)
            links[after].append(before)
    groups = []
    for key in new.build.launches:
        members, waiting = set(), [(True, key)]
        while waiting:
            members.add(member := waiting.pop())
            waiting += links.pop(member, ())
        if len(members) > 2:
            earlier = [key for key in old.build.launches if (False, key) in members]
            groups.append((earlier, [key for key in new.build.launches if (True, key) in members]))
    return groups

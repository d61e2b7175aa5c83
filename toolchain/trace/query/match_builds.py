"""Pairs the launches of two builds.

Handles, node names, kernel numbers and line numbers all shift after the smallest edit. So pre-grad nodes are paired by
module, operator and source text, and launches by the nodes that they compute.
"""

import re
from collections import defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from toolchain.trace.query.build_view import Build
from toolchain.trace.record.operators import operator_name
from toolchain.trace.record.origins import Fate, PreGradNode
from toolchain.trace.record.record import Provenance, user_frame

_WORKING_FATES = (Fate.COMPUTED, Fate.MERGED, Fate.CHECK, Fate.UNKNOWN)

# The features by which an item may be recognised in the other build: a list for each round of matching, surest first.
Features = Sequence[Sequence[Hashable]]


class ComparedBuild:
    """One of two builds, reduced to what both can tell. Unless both have provenance, neither's is used."""

    def __init__(self, build: Build, other: Build) -> None:
        self.build = build
        self.record = build.record if other.record else None
        self.has_modules = self.record is not None and not (build.is_inductor or other.is_inductor)
        # Inductor lists the views that a kernel reads through among its nodes. The other build tells which those are.
        self._ignored_operators = _idle_operators(other.record) if build.is_inductor and other.record else set()

    @cached_property
    def nodes(self) -> dict[str, list[PreGradNode]]:
        """What each launch computes, by key, with its costliest node first."""
        record = self.record
        if record is None:
            return {key: [] for key in self.build.launches}
        working = {
            name
            for name, node in record.pre_grad.items()
            if record.fates[name] in _WORKING_FATES and operator_name(node.op) not in self._ignored_operators
        }
        found = {}
        for launch in record.launches:
            nodes = {node.name: node for node, _ in record.shares(launch)}
            nodes |= {node.name: node for node in record.origins(launch)}
            found[launch.key] = [node for name, node in nodes.items() if name in working]
        return found

    @cached_property
    def launches_of(self) -> dict[str, list[str]]:
        """The keys of the launches that compute each node, for the nodes that have any, in program order."""
        if self.record is None:
            return {}
        keys = defaultdict(list)
        for key, nodes in self.nodes.items():
            for node in nodes:
                keys[node.name].append(key)
        return {name: keys[name] for name in self.record.pre_grad if name in keys}


def _idle_operators(record: Provenance) -> set[str]:
    """Returns the operators that do no work anywhere in a build."""
    operators = {name: operator_name(node.op) for name, node in record.pre_grad.items()}
    working = {operator for name, operator in operators.items() if record.fates[name] in _WORKING_FATES}
    return set(operators.values()) - working


@dataclass(frozen=True)
class Matching:
    old_keys: Mapping[str, str]  # of each new launch that has a counterpart
    regrouped: Sequence[tuple[list[str], list[str]]]  # old and new launches that divide the same nodes differently


def match_builds(old: ComparedBuild, new: ComparedBuild) -> Matching:
    old_names = pair_up(_node_features(old), _node_features(new))
    # Launches are compared by the old names of their nodes. A node that is new gets a name that no old one has.
    old_features = _launch_features(old, {name: name for name in old.launches_of})
    new_features = _launch_features(new, {name: old_names.get(name, ("new", name)) for name in new.launches_of})
    return Matching(pair_up(old_features, new_features), _regrouped(old, new, old_names))


def pair_up(old: Mapping[str, Features], new: Mapping[str, Features]) -> dict[str, str]:
    """Returns the old name of each new item that has a counterpart. Items with the same feature pair up in order."""
    old_names: dict[str, str] = {}
    taken: set[str] = set()
    for round_number in range(max(map(len, old.values()), default=0)):
        waiting: dict[Hashable, deque[str]] = defaultdict(deque)
        for name, features in old.items():
            if name not in taken:
                for feature in features[round_number]:
                    waiting[feature].append(name)
        for name, features in new.items():
            if name in old_names:
                continue
            for feature in features[round_number]:
                candidates = waiting[feature]
                while candidates and candidates[0] in taken:
                    candidates.popleft()
                if candidates:
                    old_names[name] = candidates.popleft()
                    taken.add(old_names[name])
                    break
    return old_names


def _node_features(side: ComparedBuild) -> dict[str, Features]:
    if side.record is None:
        return {}
    features: dict[str, Features] = {}
    for name in side.launches_of:
        node = side.record.pre_grad[name]
        line, operator = user_frame(node.stack), operator_name(node.op)
        text = line.text if line else None
        if side.has_modules:  # the line may have been edited, or the module renamed
            features[name] = [[(node.module, operator, text)], [(node.module, operator)], [(operator, text)]]
        else:  # a package has no line for some nodes, and torch.compile and export differ in names and lines
            features[name] = [[(name, operator, text)], [(operator, text)], [(name, operator)], [operator]]
    return features


def _launch_features(side: ComparedBuild, common_names: Mapping[str, Hashable]) -> dict[str, Features]:
    features: dict[str, Features] = {}
    for key, launch in side.build.launches.items():
        nodes = [common_names[node.name] for node in side.nodes[key]]
        exclusive = [common_names[node.name] for node in side.nodes[key] if len(side.launches_of[node.name]) == 1]
        module = launch.module if side.has_modules else None
        line = launch.line if side.record else None
        unnumbered_name = re.sub(r"_\d+$", "", launch.name)
        features[key] = [
            [frozenset(nodes)] if nodes else [],
            nodes[:1],  # the costliest
            exclusive,
            [(module, line.text)] if line else [],
            [(module, launch.kind)] if module is not None else [],
            [] if nodes else [(unnumbered_name, launch.flops, launch.bytes)],
            [] if nodes else [unnumbered_name],
        ]
    return features


def _regrouped(
    old: ComparedBuild, new: ComparedBuild, old_names: Mapping[str, str]
) -> list[tuple[list[str], list[str]]]:
    """Links each old launch to the new ones that share a node with it, and returns the components of three or more.

    A node that several launches compute is left out, since it shows nothing about how they are grouped.
    """
    links: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
    for new_name, old_name in old_names.items():
        old_keys, new_keys = old.launches_of[old_name], new.launches_of[new_name]
        if len(old_keys) == len(new_keys) == 1:
            links["old", old_keys[0]].append(("new", new_keys[0]))
            links["new", new_keys[0]].append(("old", old_keys[0]))
    groups = []
    for start in new.build.launches:
        component = set()
        waiting = [("new", start)]
        while waiting:
            member = waiting.pop()
            component.add(member)
            waiting += links.pop(member, ())
        if len(component) > 2:
            old_keys = [key for key in old.build.launches if ("old", key) in component]
            new_keys = [key for key in new.build.launches if ("new", key) in component]
            groups.append((old_keys, new_keys))
    return groups

"""Finds the edits between two exported programs, and which edit a change in a later node goes back to."""

import math
import re
from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from toolchain.trace.query.match_builds import Features, pair_up
from toolchain.trace.record.operators import operator_name
from toolchain.trace.record.origins import PreGradNode
from toolchain.trace.record.record import Provenance, user_frame

_TENSOR = re.compile(r"(\w+)\[([^\]]*)\]")
# A name among a node's arguments: no keyword, call, number or quoted text.
_NAME = re.compile(r"""'[^']*'|(?<![\w.])(?!torch\.|True\b|False\b|None\b)([A-Za-z_][\w.]*+)(?![=(])""")
_TYPICAL_SIZE = 64  # of a dynamic dimension


class TensorKind(NamedTuple):
    dtype: str  # "" if the node gives no tensor
    elements: int


def result_kind(node: PreGradNode) -> TensorKind:
    """Returns the kind of the node's first result."""
    if not (found := _TENSOR.search(node.result)):
        return TensorKind("", 0)
    extents = (text.strip() for text in found[2].split(",") if text.strip())
    return TensorKind(found[1], math.prod(int(e) if e.isdecimal() and len(e) < 20 else _TYPICAL_SIZE for e in extents))


def _shapes(node: PreGradNode) -> list[str]:
    return [shape for _, shape in _TENSOR.findall(node.result)]


class _Program:
    def __init__(self, record: Provenance) -> None:
        self.nodes = {name: node for name, node in record.pre_grad.items() if "assert_tensor_metadata" not in node.op}

    @cached_property
    def operands(self) -> dict[str, list[str]]:
        """The names that each node reads, those of inputs and weights included."""
        return {name: list(filter(None, _NAME.findall(node.arguments))) for name, node in self.nodes.items()}

    @cached_property
    def users(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name, operands in self.operands.items():
            for operand in operands:
                found[operand].append(name)
        return found

    def constants(self, name: str) -> str:
        """Returns a node's arguments without its operands."""
        return _NAME.sub(lambda found: "" if found[1] else found[0], self.nodes[name].arguments)

    def features(self) -> dict[str, Features]:
        found: dict[str, Features] = {}
        for name, node in self.nodes.items():
            line, op, constants = user_frame(node.stack), operator_name(node.op), self.constants(name)
            text, whole = line.text if line else None, (op, constants, node.result)
            rounds = [(node.module, text, whole), (node.module, text, op), (text, whole), (node.module, whole)]
            found[name] = [[feature] for feature in (*rounds, (node.module, op), (text, op))]
        return found


class Edits:
    """Names are those of the new program's pre-grad nodes, unless they are called old."""

    def __init__(self, old: Provenance, new: Provenance) -> None:
        self._old, self._new = _Program(old), _Program(new)
        self.old_names = pair_up(self._old.features(), self._new.features())
        self.new_names = {old_name: name for name, old_name in self.old_names.items()}
        self._roots: dict[str, str] = {}
        self._sources: dict[tuple[str, str], str] = {}

    def counterpart(self, name: str) -> PreGradNode | None:
        return self._old.nodes[self.old_names[name]] if name in self.old_names else None

    def is_edit(self, name: str) -> bool:
        """Whether the node is new, or has other constants or another result than before."""
        if name not in self.old_names:
            return name in self._new.nodes
        return self._is_altered(name) or self.has_other_constants(name)

    def has_other_constants(self, name: str) -> bool:
        return name in self.old_names and self._new.constants(name) != self._old.constants(self.old_names[name])

    def reshaped_operand(self, name: str) -> tuple[PreGradNode, PreGradNode] | None:
        """Returns the old and the new form of the first operand that has another shape than before."""
        if name not in self.old_names:
            return None
        for old_name, new_name in zip(self._old.operands[self.old_names[name]], self._new.operands[name]):
            before, after = self._old.nodes.get(old_name), self._new.nodes.get(new_name)
            if before and after and _shapes(before) != _shapes(after):
                return before, after
        return None

    def reshaper(self, name: str) -> str | None:
        """Returns the first of the edits that gave a node's operand another shape, or None if none did."""
        found, seen = None, set()
        while name not in seen and (operand := self.reshaped_operand(name)):
            seen.add(name)
            name = operand[1].name
            found = name if self.is_edit(name) else found
        return found

    def neighbours(self, name: str) -> list[str]:
        return [
            other for other in (*self._new.operands.get(name, ()), *self._new.users[name]) if other in self._new.nodes
        ]

    def anchor(self, name: str, in_old: bool) -> str:
        """Returns the old name of the nearest operand that both programs have.

        A node that was removed and one that was added in its place have the same anchor.
        """
        program, shared = (self._old, self.new_names) if in_old else (self._new, self.old_names)
        for _ in range(64):
            if name in shared or not program.operands.get(name):
                break
            name = program.operands[name][0]
        return name if in_old else self.old_names.get(name, name)

    def root(self, name: str) -> str:
        """Returns the node that changed the dtype or the size on which this one works, or else the node itself."""
        if name not in self._roots:
            self._roots[name] = self._find_root(name) if name in self._new.nodes else name
        return self._roots[name]

    def _find_root(self, name: str) -> str:
        if name not in self.old_names:
            wide = [one for one in (name, *self._altered_operands(name)) if self._kind(one).dtype == "f64"]
            return self._source(wide[0], "dtype") if wide else name
        for field in TensorKind._fields:
            if operand := self._operand_with_other(name, field):
                source = self._source(operand, field)
                return source if self._changes(source, field) else name
        return name

    def _source(self, name: str, field: str) -> str:
        """Follows a change of one field of `TensorKind` back to the node that made it."""
        path: list[str] = []
        while (name, field) not in self._sources and len(path) <= len(self._new.nodes):
            path.append(name)
            if name in self.old_names:
                operand = self._operand_with_other(name, field)
            else:
                operand = next((one for one in self._altered_operands(name) if self._hands_on(one, name, field)), None)
            if operand is None:
                break
            name = operand
        source = self._sources.get((name, field), name)
        self._sources.update({(step, field): source for step in path})
        return source

    def _hands_on(self, operand: str, name: str, field: str) -> bool:
        before, after = self._kind(operand), self._kind(name)
        return before.dtype == after.dtype if field == "dtype" else before.elements >= after.elements

    def _changes(self, name: str, field: str) -> bool:
        """Whether a source is an edit that changes the field. A new node may only stand where one was removed."""
        operands = (one for one in self._new.operands[name] if one in self._new.nodes)
        return name in self.old_names or not any(self._hands_on(one, name, field) for one in operands)

    def _operand_with_other(self, name: str, field: str) -> str | None:
        """Returns the operand of a node of both programs that differs in this field from the one that it had."""
        old_name = self.old_names[name]
        for operand, old_operand in zip(self._new.operands[name], self._old.operands[old_name]):
            if operand not in self._new.nodes or not self._is_altered(operand):
                continue
            # The kind of an input is not recorded, so the node's own result stands in for it.
            before, after = (old_operand, operand) if old_operand in self._old.nodes else (old_name, name)
            if getattr(result_kind(self._old.nodes[before]), field) != getattr(self._kind(after), field):
                return operand
        return None

    def _altered_operands(self, name: str) -> list[str]:
        return [one for one in self._new.operands[name] if one in self._new.nodes and self._is_altered(one)]

    def _is_altered(self, name: str) -> bool:
        before = self.counterpart(name)
        return before is None or result_kind(before) != self._kind(name)

    def _kind(self, name: str) -> TensorKind:
        return result_kind(self._new.nodes[name])

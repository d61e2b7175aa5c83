"""Functionalisation: turns views and in-place writes into a graph without mutation.

A PyTorch tensor is a `Storage` seen through a chain of view steps. Reading it applies the steps to the storage's
current value. Writing runs the steps backwards and gives the storage a new value, so that every alias sees the change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch

from toolchain.compiler.frontend.core.meta import Meta
from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.values import Complex, Value, each_part
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Shape
from toolchain.errors import InternalError


@dataclass(frozen=True)
class Reindex:
    """A step that picks elements: the view has `shape`, and its elements lie at `index` in its parent."""

    shape: Shape
    index: Shape
    origins: tuple[str, ...]

    def read(self, c: OpCall, parent: Value) -> Value:
        return each_part(lambda part: c.view(part, self.shape, self.index), parent)

    def inverse(self, parent: Shape) -> Shape | None:
        """Returns where each of the parent's elements lies in the view, or None unless it permutes or reshapes."""
        if sym.product(parent) != sym.product(self.shape):
            return None
        point, back = shapes.axes(self.shape), shapes.axes(parent)
        indexed_by_axes = all(i in point or n == 1 for i, n in zip(self.index, parent))
        each_axis_once = all(
            n == 1 or (self.index.count(i) == 1 and parent[self.index.index(i)] == n) for i, n in zip(point, self.shape)
        )
        if indexed_by_axes and each_axis_once:  # a permutation
            return tuple(0 if n == 1 else back[self.index.index(i)] for i, n in zip(point, self.shape))
        reshapes = self.index == shapes.reshape_index(parent, self.shape)
        return shapes.reshape_index(self.shape, parent) if reshapes else None


@dataclass(frozen=True)
class Recast:
    """A step that changes what the elements mean: another dtype, a part of a complex number, its conjugate."""

    read: Callable[[OpCall, Value], Value]
    write: Callable[[OpCall, Value, Value], Value]  # (call, the parent, the view's new value) -> the parent's new value
    origins: tuple[str, ...]


Step = Reindex | Recast


def steps_between(parent: Node, view: Node) -> tuple[Step, ...]:
    """Returns the steps of the chain of plain View nodes that leads from `parent` to `view`."""
    steps: list[Step] = []
    while view is not parent:
        if not isinstance(view.op, g.View) or view.op.mask != 1 or len(view.args) != 1:
            raise InternalError(f"the view operator {view.origins} was lowered to {view.op}")
        steps.append(Reindex(view.shape, view.op.index, view.origins))
        view = view.args[0]
    return tuple(reversed(steps))


def replay(c: OpCall, value: Value, steps: Sequence[Step]) -> Value:
    """Applies view steps to a value. The new nodes get the origins of the operators that made the steps."""
    outer = c.origins
    for step in steps:
        c.origins = step.origins or outer
        value = step.read(c, value)
    c.origins = outer
    return value


def composed(steps: Sequence[Reindex]) -> Shape:
    """Returns the index into the first step's parent, as formulas of the last step's axes."""
    index = steps[0].index
    for step in steps[1:]:
        index = tuple(sym.substitute(i, shapes.bind(step.index)) for i in index)
    return index


def _put(c: OpCall, parent: Node, steps: Sequence[Reindex], value: Node) -> Node:
    """Returns `parent` with `value` written to the elements that `steps` pick."""
    parents = [parent.shape, *(step.shape for step in steps[:-1])]
    inverses = [step.inverse(shape) for step, shape in zip(steps, parents)]
    if None in inverses:
        return c.scatter(parent, value, composed(steps))
    for shape, index in zip(reversed(parents), reversed(inverses)):
        value = c.view(value, shape, index or ())
    return value


def _written(c: OpCall, parent: Value, steps: Sequence[Step], value: Value) -> Value:
    """Returns the new value of `parent`, after `value` is written to its view through `steps`."""
    if not steps:
        return value
    run = [step for step in takewhile(lambda step: isinstance(step, Reindex), steps) if isinstance(step, Reindex)]
    count = len(run) or 1
    if steps[count:]:
        value = _written(c, replay(c, parent, steps[:count]), steps[count:], value)
    if isinstance(steps[0], Recast):
        return steps[0].write(c, parent, value)
    return each_part(lambda old, new: _put(c, old, run, new), parent, value)


@dataclass(eq=False)
class Storage:
    """The memory that aliases share. `value` holds its elements, in the shape of the tensor that `meta` describes."""

    value: Value
    meta: Meta
    writer: tuple[str, ...] = ()  # the origins of the last write
    uninitialized: Value | None = None  # the value that it began with, if `torch.empty` made it


class Ref:
    """A tensor of the exported program: a storage, and the view steps that lead from it to this tensor."""

    def __init__(self, storage: Storage, steps: tuple[Step, ...], meta: Meta, value: Value | None = None) -> None:
        self.storage, self.steps, self.meta = storage, steps, meta
        # The storage's value at the last read, and what that read gave.
        self._cached = None if value is None else (storage.value, value)

    @staticmethod
    def fresh(value: Value, meta: Meta) -> "Ref":
        """Returns a tensor that has a new storage to itself."""
        return Ref(Storage(value, meta), (), meta, value)

    def viewed(self, steps: Sequence[Step], meta: Meta, value: Value | None = None) -> "Ref":
        return Ref(self.storage, (*self.steps, *steps), meta, value)

    @property
    def reindexing(self) -> list[Reindex] | None:
        """The steps, if all of them only pick elements."""
        steps = [step for step in self.steps if isinstance(step, Reindex)]
        return steps if len(steps) == len(self.steps) else None

    def read(self, c: OpCall) -> Value:
        if self._cached is None or self._cached[0] is not self.storage.value:
            self._cached = (self.storage.value, replay(c, self.storage.value, self.steps))
        return self._cached[1]

    def write(self, c: OpCall, value: Value) -> None:
        root, steps = self.storage.value, self.reindexing
        self.storage.writer = c.origins
        if (
            steps
            and isinstance(root, Node)
            and isinstance(value, Node)
            and isinstance(value.op, g.Scatter)
            and value.args[0] is self.read(c)
        ):
            # A scatter into a view is a scatter into the storage, so a cache update touches only its own rows.
            index = tuple(sym.substitute(i, shapes.bind(value.op.index)) for i in composed(steps))
            op = g.Scatter(index, value.op.mask, value.op.combine)
            self.storage.value = c.add(op, (root, *value.args[1:]), root.dtype, root.shape)
        else:
            self.storage.value = _written(c, root, self.steps, value)
            self._cached = (self.storage.value, value)

    def offset(self) -> sym.Sym:
        """Returns how many elements after the start of its storage this tensor begins."""
        steps = self.reindexing
        if not steps:
            return 0
        start = shapes.bind([0] * len(steps[-1].shape))
        return shapes.flatten([sym.substitute(i, start) for i in composed(steps)], self.storage.meta.strides)


def split_pairs(c: OpCall, pairs: Value) -> Value:
    """Turns a real tensor whose last dimension holds (re, im) into a complex one."""
    assert isinstance(pairs, Node)
    last = len(pairs.shape) - 1
    return Complex(c.select(pairs, last, 0), c.select(pairs, last, 1))


def join_pairs(c: OpCall, value: Value) -> Node:
    """Returns a value as it is stored: a complex one gains a last dimension of 2."""
    return value if isinstance(value, Node) else c.stack([value.re, value.im], len(value.shape))


def stored_data(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a real tensor's data as an artifact stores it: with any lazy conjugation or negation applied."""
    resolved = tensor.resolve_conj().resolve_neg()
    return torch.view_as_real(resolved) if resolved.is_complex() else resolved


def stored(node: Node, meta: Meta) -> Ref:
    """Returns the tensor that an input, a weight or the result of a subgraph holds."""
    steps = (Recast(split_pairs, lambda c, _, value: join_pairs(c, value), ()),) if meta.is_complex else ()
    return Ref(Storage(node, meta), steps, meta)

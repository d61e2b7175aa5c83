"""Gives each random operator a stream of its own.

A random element is `philox(seed, stream, position)`, a pure function, so no pass needs to know that it is random. The
model's state holds the seed and the number of streams that earlier calls have used.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import torch

from toolchain.artifact.manifest import RANDOM_STATE
from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.pytorch.export_notes import GeneratorEvent

_TEST_STREAMS = 1 << 32  # where the streams of a loop's condition start; those of its body start at 0


class UnknownGeneratorState(Refusal):
    """A fallback would ignore that state too."""


class _Position(NamedTuple):
    """Of a stream."""

    number: int = 0
    seed: int | None = None  # if the model has set one, which then holds in every call


@dataclass
class Streams:
    """The streams of one graph or region. `start` builds its seed and the number of its first stream."""

    start: Callable[[Builder], tuple[Node, Node]]
    used: int = 0
    last_origins: tuple[str, ...] = ()
    seeded_origins: tuple[str, ...] = ()  # of the first draw from a seed of the model's own
    position: _Position | None = field(default_factory=_Position)  # None after a state that tc does not know
    saved: dict[int, _Position | None] = field(default_factory=dict)

    def follow(self, events: Iterable[GeneratorEvent], device: str) -> None:
        """Does what the model did to PyTorch's generators before an operator on that device."""
        for event in events:
            if event.kind == "save":
                self.saved[event.value] = self.position
            elif event.device == device:
                self.position = self.saved.get(event.value) if event.kind == "restore" else _Position(0, event.value)

    def _advance(self) -> _Position:
        if (position := self.position) is None:
            raise UnknownGeneratorState(
                "the model gives the generator a state that it has computed or copied. Pass set_rng_state the very "
                "tensor that get_rng_state returned"
            )
        self.position = position._replace(number=position.number + 1)
        if position.seed is None:
            self.used = max(self.used, position.number + 1)
        return position

    def take(self, b: Builder) -> tuple[Node, Node]:
        """Returns the seed, and the number of the next stream."""
        return self._at(b, self._advance())

    def _at(self, b: Builder, position: _Position) -> tuple[Node, Node]:
        if position.seed is not None:
            self.seeded_origins = self.seeded_origins or b.origins
            return b.full(position.seed, DType.I64), b.full(position.number, DType.I64)
        self.last_origins = b.origins
        seed, first = self.start(b)
        return seed, b.pointwise("add", first, position.number)

    def new_seed(self, b: Builder) -> Node:
        """Returns a seed for a region."""
        return b.pointwise("philox", *self.take(b), 0)

    def for_trips(self, step: Node) -> "Streams":
        """Returns the streams of a loop's body that reads the nodes around it. `step` is the number of the trip."""
        position = cache(self._advance)

        def start(b: Builder) -> tuple[Node, Node]:
            return b.pointwise("philox", *self._at(b, position()), step), b.full(0, DType.I64)

        return Streams(start)


class RegionStreams(Streams):
    """A region gets its seed as a last operand, but only if it draws."""

    def __init__(self, is_loop_test: bool) -> None:
        self.seed = Builder().input("seed", DType.I64, ())
        super().__init__(lambda b: (self.seed, b.full(_TEST_STREAMS if is_loop_test else 0, DType.I64)))

    def with_seed_input(self, graph: Graph) -> Graph:
        return replace(graph, nodes=(self.seed, *graph.nodes), inputs=(*graph.inputs, self.seed))


class ModelStreams(Streams):
    """The streams of a whole function. `state` joins its graph only if it draws."""

    def __init__(self, initial: torch.Tensor) -> None:
        self.data = g.Data(initial, RANDOM_STATE)
        self.state = Builder().stored(self.data)
        super().__init__(lambda b: (b.view(self.state, (), (0,)), b.view(self.state, (), (1,))))

    def add_update(self, b: Builder) -> tuple[Node, Node]:
        """Adds the state to the graph, and returns it with its value after a call."""
        b.nodes.insert(0, self.state)
        b.origins = self.last_origins
        return self.state, b.pointwise("add", self.state, b.iota(self.used * shapes.axes((2,))[0], (2,)))


def initial_random_state() -> torch.Tensor:
    return torch.zeros(2, dtype=torch.int64)

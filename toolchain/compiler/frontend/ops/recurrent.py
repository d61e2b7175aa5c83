"""LSTM, GRU and plain RNN layers: one product projects the inputs of all steps, and a loop runs the recurrence."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.ops.products import linear
from toolchain.compiler.frontend.ops.support.draws import dropped_out
from toolchain.compiler.frontend.ops.support.looping import counted_loop
from toolchain.compiler.frontend.ops.support.terms import Term
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Sym

ops = Table()
Cell = Callable[..., list[Term]]  # (the input's gates, the hidden state's gates, *states) -> the next states


class _Weights(NamedTuple):
    input: Node
    hidden: Node
    input_bias: Node | None = None
    hidden_bias: Node | None = None
    projection: Node | None = None


def _gates(x: Term, count: int) -> list[Term]:
    width = x.shape[-1] // count
    return [Term(x.c, x.c.slice(x.node, len(x.shape) - 1, k * width, width)) for k in range(count)]


def _lstm(from_input: Term, from_hidden: Term, hidden: Term, memory: Term) -> list[Term]:
    admit, forget, candidate, show = (a + b for a, b in zip(_gates(from_input, 4), _gates(from_hidden, 4)))
    memory = forget.apply("sigmoid") * memory + admit.apply("sigmoid") * candidate.apply("tanh")
    return [show.apply("sigmoid") * memory.apply("tanh"), memory]


def _gru(from_input: Term, from_hidden: Term, hidden: Term) -> list[Term]:
    x, h = _gates(from_input, 3), _gates(from_hidden, 3)
    reset, update = ((x[k] + h[k]).apply("sigmoid") for k in (0, 1))
    candidate = (x[2] + reset * h[2]).apply("tanh")
    return [(hidden - candidate) * update + candidate]


def _side_by_side(c: OpCall, directions: Sequence[_Weights]) -> _Weights:
    """The weights of all directions: those of the input as one projection, and the others as batches of matrices."""

    def joined(join: Callable[[list[Node]], Node], parts: Sequence[Node | None]) -> Node | None:
        given = [part for part in parts if part is not None]
        return join(given) if given else None

    def batch(matrices: list[Node]) -> Node:
        return c.transpose(c.stack(matrices, 0))

    return _Weights(
        input=c.concat([w.input for w in directions], 0),
        hidden=batch([w.hidden for w in directions]),
        input_bias=joined(lambda biases: c.concat(biases, 0), [w.input_bias for w in directions]),
        hidden_bias=joined(lambda biases: c.unsqueeze(c.stack(biases, 0), 1), [w.hidden_bias for w in directions]),
        projection=joined(batch, [w.projection for w in directions]),
    )


def _layer(c: OpCall, cell: Cell, x: Node, states: Sequence[Node], w: _Weights) -> list[Node]:
    """The hidden state of every step, and then the last states. Both directions advance in one loop.

    `x` is [time, batch, features], and each state is [direction, batch, features].
    """
    (length, batch, _), (directions, _, gates) = x.shape, w.hidden.shape
    projected = linear(c, c.cast(x, w.input.dtype), w.input, w.input_bias)
    hidden_bias = w.hidden_bias and c.cast(w.hidden_bias, projected.dtype)

    def time(step: Sym, direction: Sym) -> Sym:
        return step + direction * (length - 1 - 2 * step)

    def advance(step: Sym, history: Term, *states: Term) -> list[Term]:
        direction, row, gate = shapes.axes((directions, batch, gates))
        now = c.view(projected, (directions, batch, gates), (time(step, direction), row, direction * gates + gate))
        recurrent = Term(c, c.matmul(states[0].to(w.hidden.dtype).node, w.hidden))
        hidden, *rest = cell(Term(c, now), recurrent + hidden_bias if hidden_bias else recurrent, *states)
        if w.projection:
            hidden = Term(c, c.matmul(hidden.to(w.projection.dtype).node, w.projection))
        direction, row, feature = shapes.axes(hidden.shape)
        written = c.scatter(history.node, hidden.node, (time(step, direction), row, direction, feature))
        return [Term(c, written), hidden, *rest]

    carried = [Term(c, c.fit(c.widen(state), (directions, batch, state.shape[2]))) for state in states]
    width = carried[0].shape[2]
    carried.insert(0, Term(c, c.full(0, c.dtype.compute, (length, batch, directions, width))))
    # The second of two steps can write the states where the first one read them, which saves copying them.
    carried = counted_loop(c, length // 2, lambda k, *held: advance(2 * k + 1, *advance(2 * k, *held)), *carried)
    history, *last = counted_loop(c, length % 2, lambda _, *held: advance(length - 1, *held), *carried)
    return [c.reshape(history.node, (length, batch, directions * width)), *(state.node for state in last)]


def _layers(cell: Cell) -> Callable[..., list[Node]]:
    def lower(
        c: OpCall,
        x: Node,
        initial: Node | list[Node],
        parameters: Sequence[Node],
        has_biases: bool,
        layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
    ) -> list[Node]:
        initial = initial if isinstance(initial, list) else [initial]
        x = c.transpose(x, 0, 1) if batch_first else x
        c.require(sym.le(1, x.shape[0]), "a recurrent layer needs a sequence of at least one step")
        directions = 2 if bidirectional else 1
        each = len(parameters) // (layers * directions)
        groups = (parameters[start : start + each] for start in range(0, len(parameters), each))
        weights = [_Weights(*own) if has_biases else _Weights(own[0], own[1], None, None, *own[2:]) for own in groups]
        last = []
        for first in range(0, layers * directions, directions):
            x = dropped_out(c, x, dropout)[0] if first and train and dropout else x
            states = [c.slice(state, 0, first, directions) for state in initial]
            x, *states = _layer(c, cell, x, states, _side_by_side(c, weights[first : first + directions]))
            last.append(states)
        return [c.transpose(x, 0, 1) if batch_first else x, *(c.concat(states, 0) for states in zip(*last))]

    return lower


ops.lower("lstm.input")(_layers(_lstm))
ops.lower("gru.input")(_layers(_gru))
ops.lower("rnn_tanh.input")(_layers(lambda x, h, _: [(x + h).apply("tanh")]))
ops.lower("rnn_relu.input")(_layers(lambda x, h, _: [(x + h).clamp(0, None)]))

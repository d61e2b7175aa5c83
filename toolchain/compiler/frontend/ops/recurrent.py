"""LSTM, GRU and plain RNN layers: one product projects the inputs of all steps, and a loop runs the recurrence."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from toolchain.compiler.frontend.core import registry
from toolchain.compiler.frontend.core.op_builder import OpCall as Call
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.frontend.ops.products import linear
from toolchain.compiler.frontend.ops.support.looping import repeated
from toolchain.compiler.frontend.ops.support.terms import Term
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.graph import Node

ops = Table()
Cell = Callable[..., list[Term]]  # (the input's gates, the hidden state's gates, *states) -> the next states


class _Weights(NamedTuple):
    input: Node
    hidden: Node
    input_bias: Node | None = None
    hidden_bias: Node | None = None
    projection: Node | None = None


def _gates(x: Term, count: int) -> list[Term]:
    width = x.shape[1] // count
    return [Term(x.c, x.c.slice(x.node, 1, k * width, width)) for k in range(count)]


def _lstm(from_input: Term, from_hidden: Term, hidden: Term, memory: Term) -> list[Term]:
    admit, forget, candidate, show = (a + b for a, b in zip(_gates(from_input, 4), _gates(from_hidden, 4)))
    memory = forget.apply("sigmoid") * memory + admit.apply("sigmoid") * candidate.apply("tanh")
    return [show.apply("sigmoid") * memory.apply("tanh"), memory]


def _gru(from_input: Term, from_hidden: Term, hidden: Term) -> list[Term]:
    x, h = _gates(from_input, 3), _gates(from_hidden, 3)
    reset, update = ((x[k] + h[k]).apply("sigmoid") for k in (0, 1))
    candidate = (x[2] + reset * h[2]).apply("tanh")
    return [(hidden - candidate) * update + candidate]


def _direction(c: Call, cell: Cell, x: Node, states: Sequence[Node], w: _Weights, backward: bool) -> list[Node]:
    """`x` is [time, batch, features]. Gives the hidden state of every step, and then the last states."""
    length = x.shape[0]
    projected = linear(c, c.cast(x, w.input.dtype), w.input, w.input_bias)
    hidden_weight = c.transpose(w.hidden)
    projection = w.projection and c.transpose(w.projection)
    hidden_bias = w.hidden_bias and c.cast(w.hidden_bias, projected.dtype)

    def step(k: Term, history: Term, *states: Term) -> list[Term]:
        time = [(k.like(length - 1) - k if backward else k).node]
        now = c.view(projected, projected.shape[1:], (g.looked_up(0), *shapes.axes(projected.shape[1:])), lookups=time)
        recurrent = Term(c, c.matmul(states[0].to(w.hidden.dtype).node, hidden_weight))
        hidden, *rest = cell(Term(c, now), recurrent + hidden_bias if hidden_bias else recurrent, *states)
        if projection:
            hidden = Term(c, c.matmul(hidden.to(projection.dtype).node, projection))
        written = c.scatter(history.node, hidden.node, (g.looked_up(0), *shapes.axes(hidden.shape)), time)
        return [Term(c, written), hidden, *rest]

    carried = [Term(c, c.fit(c.widen(state), (x.shape[1], state.shape[1]))) for state in states]
    history = Term(c, c.full(0, c.dtype.compute, (length, *carried[0].shape)))
    return [result.node for result in repeated(c, length, step, history, *carried)]


def _layers(cell: Cell) -> Callable[..., list[Node]]:
    def lower(c: Call, x: Node, initial: Any, parameters: Sequence[Node], *settings: Any) -> list[Node]:
        has_biases, layers, dropout, train, bidirectional, batch_first = settings
        if train and dropout and layers > 1:
            raise Refusal(registry.RANDOM)
        initial = initial if isinstance(initial, list) else [initial]
        x = c.transpose(x, 0, 1) if batch_first else x
        c.require(sym.le(1, x.shape[0]), "a recurrent layer needs a sequence of at least one step")
        directions = 2 if bidirectional else 1
        each = len(parameters) // (layers * directions)
        last = []
        for layer in range(layers):
            outputs = []
            for k in range(layer * directions, (layer + 1) * directions):
                own: list[Any] = list(parameters[k * each : (k + 1) * each])
                weights = _Weights(*own) if has_biases else _Weights(own[0], own[1], None, None, *own[2:])
                states = [c.select(state, 0, k) for state in initial]
                history, *states = _direction(c, cell, x, states, weights, backward=k % directions == 1)
                outputs.append(history)
                last.append(states)
            x = c.concat(outputs, 2)
        return [c.transpose(x, 0, 1) if batch_first else x, *(c.stack(states, 0) for states in zip(*last))]

    return lower


ops.lower("lstm.input")(_layers(_lstm))
ops.lower("gru.input")(_layers(_gru))
ops.lower("rnn_tanh.input")(_layers(lambda x, h, _: [(x + h).apply("tanh")]))
ops.lower("rnn_relu.input")(_layers(lambda x, h, _: [(x + h).clamp(0, None)]))

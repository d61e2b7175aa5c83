"""The integer algebra, checked by evaluating before and after simplification."""

import itertools
import math
import operator
import random

import pytest

from toolchain.compiler.ir import shapes, sym

S, T = sym.size("s", 1, 7), sym.size("t", 2)


def random_formula(rng, leaves, divisors, depth):
    """A simplified formula, and a function that computes it as written."""
    if depth == 0:
        leaf = rng.choice([*leaves, *leaves, rng.randint(-9, 9)])
        return leaf, lambda env: sym.substitute(leaf, env)
    a, f = random_formula(rng, leaves, divisors, depth - 1)
    b, g = random_formula(rng, leaves, divisors, rng.randrange(depth))
    d = rng.choice(divisors)
    ours, plain = rng.choice(
        [
            (lambda: a + b, lambda x, y, _: x + y),
            (lambda: a - b, lambda x, y, _: x - y),
            (lambda: a * d + b, lambda x, y, z: x * z + y),
            (lambda: a * d + b, lambda x, y, z: x * z + y),
            (lambda: a // d, lambda x, _, z: x // z),
            (lambda: a % d, lambda x, _, z: x % z),
            (lambda: sym.recombine(a // d * d + a % d + b), lambda x, y, _: x + y),
            (lambda: sym.minimum(a, b), lambda x, y, _: min(x, y)),
            (lambda: sym.lt(a, b), lambda x, y, _: int(x < y)),
            (lambda: sym.within(a, d), lambda x, _, z: int(0 <= x < z)),
        ]
    )
    return ours(), lambda env: plain(f(env), g(env), sym.substitute(d, env))


@pytest.mark.parametrize("seed", range(4))
def test_simplification_keeps_values_and_bounds(seed):
    rng = random.Random(seed)
    extents = {"a": 4, "b": 12, "c": S, "d": S * T, "e": S + T}
    leaves = [S, T, sym.variable("free"), *(sym.axis(name, extent) for name, extent in extents.items())]
    for _ in range(400):
        formula, plain = random_formula(rng, leaves, [2, 3, 4, 8, 12, S, T, S * T, 4 * S, S + T], rng.randint(1, 4))
        for _ in range(8):
            env = {"s": rng.randint(1, 7), "t": rng.randint(2, 9), "free": rng.randint(-30, 30)}
            for name, extent in extents.items():
                top = sym.substitute(extent, env) - 1
                env[name] = rng.choice([0, top, rng.randint(0, top)])
            value = plain(env)
            assert sym.substitute(formula, env) == value == eval(sym.render(formula), {}, env), (formula, env)
            assert sym.bounds(formula)[0] <= value <= sym.bounds(formula)[1]
            if (top := sym.upper(formula)) is not None:
                assert value <= sym.substitute(top, env)


@pytest.mark.parametrize(
    ("old", "new"),
    [((6, 4), (4, 6)), ((2, 1, 12), (2, 3, 4, 1)), ((24,), (2, 3, 4)), ((2, 3, 4), (24,)), ((1, 1), ()), ((), (1,))],
)
def test_reshape_index_is_row_major(old, new):
    index = shapes.reshape_index(old, new)
    found = [tuple(sym.substitute(i, shapes.bind(p)) for i in index) for p in itertools.product(*map(range, new))]
    assert found == list(itertools.product(*map(range, old)))


@pytest.mark.parametrize(
    ("old", "new"), [((S, T, 48), (S * T * 48,)), ((S, S + T, 12, 4), (S * (S + T), 48)), ((S * T, 6), (S, T, 2, 3))]
)
def test_a_reshape_of_dense_memory_needs_no_division(old, new):
    offset = shapes.flatten(shapes.reshape_index(old, new), shapes.dense_strides(old))
    assert offset == shapes.flatten(shapes.axes(new), shapes.dense_strides(new))


def test_aligned_vectors_see_uniform_quotients_and_masks():
    q, lane = sym.axis("q", 48), sym.axis("l", 8)
    assert (8 * q + lane) // 32 == q // 4
    assert (8 * q + lane) % 32 == 8 * (q % 4) + lane
    assert "l" not in sym.names(sym.lt(8 * q + lane, 64))
    assert "l" in sym.names(sym.lt(8 * q + lane, 60))


def test_a_symbolic_size_has_no_truth_value():
    with pytest.raises(TypeError, match="symbolic"):
        operator.truth(S)
    assert sym.bounds(T) == (2, math.inf)

"""Behaviour that the toolchain promises by name."""

import torch
from casekit import Case, case
from torch import nn
from torch.export import Dim


@case
def dtype_view_same_width():
    """A dtype view reinterprets bits, and the output carries the new dtype."""

    def f(x, h):
        return x.view(torch.int32), (x * 2).t().view(torch.int32) & 0x7FFFFF, h[1:].view(torch.bfloat16)

    return Case(f, (torch.randn(6, 10), torch.randn(4, 8).half()), tol=0)


@case
def dtype_view_other_width():
    """Views to a narrower or wider dtype change the last dimension."""

    def f(x, raw):
        return (x + 1).view(torch.uint8)[:, 3::4], raw.view(torch.int32) - 1

    return Case(f, (torch.randn(5, 7), torch.randint(0, 127, (3, 16), dtype=torch.uint8)))


@case
def dtype_view_writes_through():
    """A write through a dtype view reaches the input."""

    def f(x):
        x.view(torch.int32).bitwise_and_(0x7FFFFFFF)
        return x + 1

    return Case(f, (torch.randn(37),))


@case
def narrow_integer_outer_reduction():
    """An outer-axis max keeps its integer width, vector tail included."""

    def f(x):
        return [x.to(t).amax(0) for t in (torch.int8, torch.int16, torch.int32, torch.int64)]

    return Case(f, (torch.randn(9, 13, 47) * 20,))


@case
def complex_arithmetic():
    """Complex tensors negate, multiply, reshape and cast to real types."""

    def f(a, b):
        return -b, (a * b)[..., None], a.abs(), (a.real * 9).to(torch.int32).amin(1)

    return Case(f, (torch.randn(4, 6, 19, dtype=torch.complex64), torch.randn(4, 6, 19, dtype=torch.complex64)))


@case
def few_outputs_long_reduction():
    """A reduction with fewer outputs than threads or lanes is split along its long axis."""

    def f(x):
        return x.mean(0), x.var(0), x.amax(), x.argmin()

    return Case(f, (torch.randn(200_003, 5) + 3,))


@case
def device_assert_survives():
    """An assertion that feeds no output still runs, and the model works after it fires."""

    def f(x):
        torch._assert_async((x > 0).all(), "x must be positive")
        return x.log()

    x = torch.rand(100) + 0.1
    return Case(f, (x,), raises=[(x - 0.5,)], message="x must be positive")


@case
def token_id_out_of_range():
    """An index from the data is checked before it is used."""
    ids = torch.randint(0, 50, (2, 9))
    return Case(nn.Embedding(50, 24), (ids,), raises=[(ids + 50,), (ids - 10**9,)])


@case
def compound_symbolic_strides():
    """Two kernels index with the same product of symbolic sizes."""

    def f(x, y):
        joined = torch.cat([x, y], 1)
        return joined.transpose(0, 1).reshape(-1, 48).sin(), joined.flatten(1).softmax(-1)

    def inputs(b, s, t):
        return torch.randn(b, s, 48), torch.randn(b, t, 48)

    b, s, t = Dim("b", max=64), Dim("s", max=512), Dim("t", max=512)
    shapes = ({0: b, 1: s}, {0: b, 1: t})
    return Case(f, inputs(3, 5, 7), shapes, [inputs(2, 33, 2), inputs(7, 4, 129)], raises=[inputs(65, 2, 2)])


@case
def repeated_region_keeps_strides():
    """A nested compile region hands its outputs on with eager's strides."""

    @torch.compiler.nested_compile_region
    def block(x, w):
        return (x @ w).t().tanh()

    def f(x, w):
        return block(block(x, w).t(), w)

    return Case(f, (torch.randn(12, 20), torch.randn(20, 20) / 4), strides=True, strict=True)


@case
def tanh_over_its_range():
    """tanh is accurate near zero and saturates without NaN."""

    def f(x):
        return x.tanh() / x, (x * 1e30).tanh()

    x = torch.logspace(-12, 3, 301)
    return Case(f, (torch.cat([x, -x]),), tol=2e-6)


@case
def cache_keeps_state():
    """A mutated buffer carries over from call to call."""

    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.zeros(16, 8))

        def forward(self, key, position):
            self.keys.index_copy_(0, position, key)
            return (self.keys @ key.t()).softmax(0)

    steps = [(torch.randn(1, 8), torch.tensor([i])) for i in range(4)]
    return Case(Cache(), steps[0], more_args=steps[1:])


@case
def strided_input():
    """An input whose strides differ from the example's gives the same answer."""
    return Case(
        nn.Linear(24, 10), (torch.randn(8, 24),), more_args=[(torch.randn(24, 8).t(),), (torch.randn(9, 48)[1:, ::2],)]
    )


@case
def wrong_input_is_refused():
    """A wrong shape or dtype raises before any kernel runs."""
    x = torch.randn(8, 24)
    return Case(nn.Linear(24, 10), (x,), raises=[(torch.randn(8, 23),), (x.double(),), (x[0],)])

"""Random programs, and random chains of views, each made from a seed.

Values are small integers held in floats, so that every order of summation gives the same result and ties are common.
Only the result of an attention is inexact.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

EXTENTS = (1, 2, 3, 4, 6, 8, 12, 17, 32)
WIDTHS = (1, 3, 16, 40, 64, 136)  # of a product's result
FLOATS = (torch.float32, torch.float32, torch.bfloat16, torch.float16)
LARGEST = 40_000


def bounded(x):
    return x.clamp(-9, 9)


def _view(rng, x):
    rank = x.dim()
    d, order, step = rng.randrange(rank), rng.sample(range(rank), rank), rng.randint(1, 2)
    before, after, factor = rng.randint(0, 2), rng.choice([0, 1, 8]), rng.choice([2, 3, 4])
    shift = rng.choice([1, 1, -1, 2, 5])
    return rng.choice(
        [
            lambda x: x.permute(order),
            lambda x: x.permute(order).contiguous(),
            lambda x: x.flatten(max(d - 1, 0), d),
            lambda x: x.unflatten(d, (-1, factor)),
            lambda x: x.unflatten(d, (factor, -1)),
            lambda x: x.reshape(factor, -1),
            lambda x: x.transpose(0, d)[step - 1 :: step],
            lambda x: x.unsqueeze(d).expand(*x.shape[:d], factor, *x.shape[d:]),
            lambda x: x.flip(d),
            lambda x: x.roll(shift, d),
            lambda x: x.select(d, 0),
            lambda x: F.pad(x, (before, after), value=float(step - 1)),
            lambda x: x.repeat_interleave(factor, d),
            lambda x: torch.cat([x, x], d).narrow(d, before, x.shape[d]),
            lambda x: x.repeat([factor if k == d else 1 for k in range(rank)]),
        ]
    )


def _dividing_view(rng, x):
    """A view whose index has a quotient or a remainder, which no split of an axis removes once another follows."""
    d = rng.choice([-1, -1, rng.randrange(x.dim())])  # along the last dimension, a thread has several elements
    factor, shift = rng.choice([2, 3, 3, 5]), rng.choice([1, 1, -1, 2])
    return rng.choice(
        [
            lambda x: x.repeat_interleave(factor, d),
            lambda x: x.roll(shift, d),
            lambda x: x.roll(shift),
            lambda x: x.transpose(0, d).flatten()[1:],
        ]
    )


def _unary(rng, x):
    d = rng.randrange(x.dim())
    dims, keep = rng.sample(range(x.dim()), rng.randint(1, x.dim())), rng.random() < 0.6
    dtype = rng.choice([torch.int8, torch.int64, torch.bfloat16, torch.float16, torch.float64, torch.bool])
    weight = torch.randint(-1, 2, (rng.choice(EXTENTS), x.shape[-1])).float()
    kernel = torch.randint(-1, 2, (rng.choice(EXTENTS), x.shape[min(1, x.dim() - 1)], 3)).float()
    return rng.choice(
        [
            lambda x: x.relu() - 1,
            lambda x: (x * 0.5).floor(),
            lambda x: (x.exp() > 2).float(),
            lambda x: x.to(dtype).float(),
            lambda x: bounded(x.sum(dims, keepdim=keep)),
            lambda x: x - x.amax(dims, keepdim=True),
            lambda x: bounded(x.argmin(d, keepdim=keep).float()),
            lambda x: (x > 0).any(d, keepdim=keep).float(),
            lambda x: bounded(x.cumsum(d)),
            lambda x: x.sort(d).values,
            lambda x: bounded(F.linear(x, weight)),
            lambda x: bounded(F.conv1d(x, kernel, padding=1)),
            lambda x: x.gather(d, x.argsort(dim=d, stable=True).flip(d)),
        ]
    )


def _written(write):
    def apply(x, y):
        x = x.clone()
        write(x, y)
        return bounded(x)

    return apply


def _binary(rng, x):
    d, parts = rng.randrange(x.dim()), rng.choice([1, 3])
    return rng.choice(
        [
            lambda x, y: bounded(x + y),
            lambda x, y: bounded(x * y),
            lambda x, y: bounded(x + y.reshape(x.shape)),
            lambda x, y: torch.where(x > y, x, -y),
            lambda x, y: torch.cat([x, y] * parts, d),
            lambda x, y: bounded(x @ y.transpose(-1, -2)),
            _written(lambda x, y: x.transpose(0, d)[::2].add_(y.transpose(0, d)[::2])),
            _written(lambda x, y: x.scatter_add_(d, (y > 0).long() * (x.shape[d] - 1), y)),
        ]
    )


def _signs(*shape):
    return torch.randint(-1, 2, shape).float()


def _epilogue(rng):
    """Takes a product's result and a value for each of its last dimension's positions."""
    return rng.choice(
        [
            lambda y, row: y,
            lambda y, row: (y + row).relu(),
            lambda y, row: y * row - y.sign(),
            lambda y, row: torch.where(row > 0, y, -1),
            lambda y, row: (y + row).transpose(0, -1).contiguous(),
        ]
    )


def _product(rng, x):
    """Operands of -1, 0 and 1 keep the sums exact in 16 bits too."""
    dtype, epilogue, columns = rng.choice(FLOATS), _epilogue(rng), rng.choice(WIDTHS)
    first, second = (_signs(columns, x.shape[-1]).to(dtype) for _ in range(2))
    row = _signs(columns).to(dtype)
    product = rng.choice(
        [
            lambda x: F.linear(x, first),
            lambda x: F.linear(x, first, row),
            lambda x: F.linear(x, first).sign() * F.linear(x, second),
            lambda x: torch.cat([F.linear(x, first), F.linear(x, second, row)]),
            lambda x: (x.transpose(-1, -2) @ x).sign() @ first.t(),
        ]
    )
    return lambda x: bounded(epilogue(product(x.sign().to(dtype)), row).float())


def _convolution(rng, x):
    dtype, epilogue = rng.choice(FLOATS), _epilogue(rng)
    rank = x.dim() - 2 if x.dim() > 3 else rng.choice([1, 2])
    channels = x.shape[1] if x.dim() == rank + 2 else 1
    groups = rng.choice([g for g in (1, 1, 2, 4, channels) if channels % g == 0])
    width, window = rng.choice([1, 2, 3, 8, 20]), [rng.choice([1, 2, 3, 3, 5]) for _ in range(rank)]
    options = {"stride": rng.choice([1, 1, 2]), "padding": rng.randint(0, 2), "dilation": rng.choice([1, 1, 2])}
    transposed = rng.random() < 0.2
    shape = (channels, width) if transposed else (groups * width, channels // groups)
    weight, bias = _signs(*shape, *window).to(dtype), _signs(groups * width).to(dtype)
    convolve = getattr(F, f"conv{'_transpose' if transposed else ''}{rank}d")

    def step(x):
        while x.dim() < rank + 2:
            x = x.unsqueeze(1)
        y = convolve(x.sign().to(dtype), weight, bias, groups=groups, **options)
        return bounded(epilogue(y.movedim(1, -1), bias).movedim(-1, 1).float())

    return step


def _attention(rng, x, scale):
    dtype, depth, heads = rng.choice(FLOATS), rng.choice([4, 16, 24, 64]), rng.choice([1, 2, 4])
    shared = rng.choice([1, heads])  # query heads for each head of keys
    weights = [_signs(count * depth, x.shape[-1]).to(dtype) for count in (heads, heads // shared, heads // shared)]
    window, fewer = rng.randint(1, 6), rng.random() < 0.3
    masking = rng.choice(
        [
            lambda q, k: {},
            lambda q, k: {"is_causal": True},
            lambda q, k: {"attn_mask": k[:, :1, None, :, 0] >= 0},
            lambda q, k: {"attn_mask": q[..., :1] * k[:, :1, None, :, 1] * (2 * scale)},
            lambda q, k: {"attn_mask": (torch.arange(q.shape[2])[:, None] - torch.arange(k.shape[2])).abs() < window},
        ]
    )

    def step(x):
        tokens = x.reshape(-1, *x.shape[-2:]).sign().to(dtype)
        q, k, v = (F.linear(tokens, w).sign().unflatten(-1, (-1, depth)).transpose(1, 2) for w in weights)
        q = q[:, :, :1] if fewer else q
        y = F.scaled_dot_product_attention(q, k, v, scale=scale, enable_gqa=shared > 1, **masking(q, k))
        return y.transpose(1, 2).flatten(2)

    return step


def _hard_attention(rng, x):
    """At this scale the result is a mean of the best keys' values, whose sign is exact."""
    attend = _attention(rng, x, scale=256.0)

    def step(x):
        y = attend(x).float()
        return (y > 1e-3).float() - (y < -1e-3).float()

    return step


@dataclass
class Sample:
    function: Callable  # gives a list of tensors
    runs: list  # lists of inputs; the first is the example
    dynamic: bool = False  # whether dimension 0 of the inputs is
    inexact: int = 0  # how many of the last results are


def _fits(results):
    return all(0 < r.numel() <= LARGEST and 0 < r.dim() <= 5 for r in results)


def _try_step(step, operands):
    """The step's result in each run, or None if it does not apply to these operands."""
    try:
        results = [step(*arguments) for arguments in operands]
    except (RuntimeError, IndexError):
        return None
    return results if _fits(results) else None


def random_program(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.choice(EXTENTS) for _ in range(rng.randint(2, 3))]
    dynamic = seed % 3 == 0
    sizes = (5, 7, 2) if dynamic else (shape[0],) * 3
    runs = [[torch.randint(-4, 5, (n, *shape[1:])).float() for _ in range(2)] for n in sizes]
    values, steps = [list(run) for run in runs], []
    makers = [*[_view] * 4, *[_unary] * 4, *[_binary] * 6, _product, _convolution, _hard_attention]
    while len(steps) < 14:
        picks = [max(rng.randrange(len(values[0])) for _ in range(3)), rng.randrange(len(values[0]))]
        make = rng.choice(makers)
        step, picks = make(rng, values[0][picks[0]]), picks[: 1 + (make is _binary)]
        if results := _try_step(step, [[run[k] for k in picks] for run in values]):
            steps.append((step, picks))
            for run, result in zip(values, results):
                run.append(result)
    unused = set(range(2, len(values[0]))) - {k for _, picks in steps for k in picks}
    returned = sorted(unused | {rng.randrange(len(values[0]))})
    soft = _attention(rng, values[0][-1], scale=0.25)
    ends_softly = rng.random() < 0.3 and _try_step(soft, [run[-1:] for run in values]) is not None

    def program(*inputs):
        held = list(inputs)
        for step, picks in steps:
            held.append(step(*(held[k] for k in picks)))
        return [held[k] for k in returned] + ([soft(held[-1])] if ends_softly else [])

    return Sample(program, runs, dynamic, int(ends_softly))


def random_index_map(seed):
    """Two or three views of a small tensor. Compilers narrow and pack the index arithmetic of such kernels."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    most = rng.choice([128, 256, 256, 512, 8192])  # elements; most are so few that their positions fit in 8 bits
    shape = [most, 2]
    while math.prod(shape) > most // 2:
        shape = [rng.choice(EXTENTS[1:]) for _ in range(rng.choice([2, 2, 3]))]
    dtype = rng.choice([torch.float32] * 4 + [torch.bfloat16, torch.int16, torch.int8, torch.int64])
    x = value = torch.randint(-120, 120, shape).to(dtype)
    steps, length = [], rng.randint(2, 3)
    while len(steps) < length:
        step = rng.choice([_view, _dividing_view])(rng, value)
        results = _try_step(step, [[value]])
        if results and results[0].numel() <= most:
            steps.append(step)
            (value,) = results

    def chain(x):
        for step in steps:
            x = step(x)
        return [x.clone(memory_format=torch.contiguous_format)]

    return Sample(chain, [[x]])

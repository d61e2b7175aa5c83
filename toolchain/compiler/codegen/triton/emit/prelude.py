# mypy: ignore-errors
"""Device functions that generated kernels call. Never imported: each kernel's source gets a copy of those it uses."""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper


@triton.jit
def wait_for_inputs():
    """Blocks until the launches ahead have ended. Only weights may be read before this."""
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def let_next_start():
    """Once every program has come this far, the next launch may run up to its own `wait_for_inputs`."""
    tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def fetch_ahead(anchor, ahead, count):
    """One thread of each program asks the L2 cache for its share of the `count` bytes that lie `ahead` of `anchor`."""
    share = ((count // 16 - 1) // tl.num_programs(0) + 1) * 16
    start = tl.program_id(0).to(tl.int64) * share
    tl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; setp.eq.s32 p, t, 0; setp.gt.and.s32 p, $2, 0, p; "
        "@p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r",
        [anchor.to(tl.int64) + ahead + start, tl.minimum(share, count - start).to(tl.int32)],
        tl.int32,
        False,
        1,
    )


@triton.jit
def flushed_exp2(x):
    """One instruction for float32, in which results under 2**-126 become zero."""
    if x.dtype == tl.float32:
        result = tl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        result = tl.exp2(x)
    return result


@triton.jit
def rounded_to_bfloat16(x):
    """One instruction, which rounds `x` into the upper half of a word. Two casts take two, of which one is slow."""
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", "=r,f", [x], tl.int32, True, 1).to(
        tl.float32, bitcast=True
    )


@triton.jit
def to_float8_e5m2(x):
    """The GPU's conversion stops at the largest finite value. Infinity has the next code."""
    overflows = (tl.abs(x) >= 61440.0).to(tl.uint8)
    return (x.to(tl.float8e5).to(tl.uint8, bitcast=True) + overflows).to(tl.float8e5, bitcast=True)


@triton.jit
def one_plus_erf(x):
    """From erfc(t) = 2**(t * p(t)). The minimax fit is within 2e-8, less than float32's rounding of the sum."""
    t = tl.abs(x)
    p = tl.fma(t, -4.5358516e-05, 0.000445507)
    p = tl.fma(p, t, -0.0014894396)
    p = tl.fma(p, t, -0.00077463273)
    p = tl.fma(p, t, 0.028253684)
    p = tl.fma(p, t, -0.14848162)
    p = tl.fma(p, t, -0.9184164)
    p = tl.fma(p, t, -1.6279086)
    tail = flushed_exp2(p * t)
    return tl.where(x < 0, tail, 2.0 - tail)


@triton.jit
def floor_div(a, b):
    return tl.where(a < 0, a - b + 1, a) // b


@triton.jit
def floor_mod(a, b):
    rest = a % b
    return tl.where(rest < 0, rest + b, rest)


@triton.jit
def trunc_div(a, b):
    zero = tl.full([], 0, a.dtype)
    if a.dtype.is_int_signed():
        quotient = tl.where(b == -1, zero - a, a // tl.where((b == 0) | (b == -1), zero + 1, b))
    else:
        quotient = a // tl.where(b == 0, zero + 1, b)
    return tl.where(b == 0, zero, quotient)


@triton.jit
def trunc_mod(a, b):
    trivial = b == 0
    if a.dtype.is_int_signed():
        trivial = trivial | (b == -1)
    return a % tl.where(trivial, tl.full([], 1, a.dtype), b)


@triton.jit
def integer_power(a, b):
    base, exponent = tl.broadcast(a, b)
    result = base * 0 + 1
    for _ in range(a.dtype.primitive_bitwidth):
        result = tl.where((exponent & 1) != 0, result * base, result)
        base = base * base
        exponent = exponent >> 1
    if a.dtype.is_int_signed():
        result = tl.where((b < 0) & (a != 1) & (a != -1), result * 0, result)
    return result


@triton.jit
def shift_left(a, b):
    amount = b & (a.dtype.primitive_bitwidth - 1)
    return tl.where(amount == b, a << amount, a * 0)


@triton.jit
def shift_right(a, b):
    amount = b & (a.dtype.primitive_bitwidth - 1)
    emptied = (a >> (a.dtype.primitive_bitwidth - 1)) >> 1
    return tl.where(amount == b, a >> amount, emptied)


@triton.jit
def random_bits(seed, stream, position):
    zero = (seed ^ stream ^ position) * 0  # has the shape to which the three broadcast
    seed, stream, position = seed + zero, stream + zero, position + zero
    k0, k1 = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    c0, c1 = position.to(tl.uint32), (position >> 32).to(tl.uint32)
    c2, c3 = stream.to(tl.uint32), (stream >> 32).to(tl.uint32)
    for _ in tl.static_range(10):
        first = c0.to(tl.uint64) * tl.full([], 0xD2511F53, tl.uint64)
        second = c2.to(tl.uint64) * tl.full([], 0xCD9E8D57, tl.uint64)
        c0, c2 = (second >> 32).to(tl.uint32) ^ c1 ^ k0, (first >> 32).to(tl.uint32) ^ c3 ^ k1
        c1, c3 = second.to(tl.uint32), first.to(tl.uint32)
        k0, k1 = k0 + tl.full([], 0x9E3779B9, tl.uint32), k1 + tl.full([], 0xBB67AE85, tl.uint32)
    return (c1.to(tl.int64) << 32) | c0.to(tl.int64)


@triton.jit
def combine_sum(a, b):
    return a + b


@triton.jit
def combine_prod(a, b):
    return a * b


@triton.jit
def combine_max(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def combine_min(a, b):
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def pick_first(better, a, i, b, j):
    """(a, i) if it is `better` than (b, j), or a NaN against a number, or as good and earlier; else (b, j)."""
    a_nan = a != a
    b_nan = b != b
    keep = better | (a_nan & (b == b)) | (((a == b) | (a_nan & b_nan)) & (i < j))
    return tl.where(keep, a, b), tl.where(keep, i, j)


@triton.jit
def combine_argmax(a, i, b, j):
    return pick_first(a > b, a, i, b, j)


@triton.jit
def combine_argmin(a, i, b, j):
    return pick_first(a < b, a, i, b, j)


@triton.jit
def float_order(x, integer: tl.constexpr, highest: tl.constexpr):
    """Integers that order as `x` does, with both zeros equal and NaN last."""
    bits = x.to(integer, bitcast=True)
    magnitude = bits & highest
    return tl.where(x != x, highest, tl.where(bits < 0, 0 - magnitude, magnitude))


@triton.jit
def order_pairs(keys, size: tl.constexpr, distance: tl.constexpr, falling: tl.constexpr):
    """Orders each pair of keys that lie `distance` apart: downward if their position has the bit `falling`."""
    a, b = tl.split(keys.reshape([size // distance // 2, 2, distance]).permute(0, 2, 1))
    position = tl.arange(0, size // distance // 2)[:, None] * (2 * distance) | tl.arange(0, distance)[None, :]
    swap = (a > b) ^ (position & falling != 0)
    return tl.join(tl.where(swap, b, a), tl.where(swap, a, b)).permute(0, 2, 1).reshape([size])


@triton.jit
def locate_tile(starts, ends, group, rows, slot, height: tl.constexpr):
    """The group of tile number `slot`, the tile's first row, and the group's end. No tile holds rows of two groups."""
    starts = tl.associative_scan(tl.minimum(tl.maximum(starts, 0), rows).to(group.dtype), 1, combine_max)
    ends = tl.associative_scan(tl.minimum(tl.maximum(ends, 0), rows).to(group.dtype), 1, combine_max)
    tiles = (ends - starts + height - 1) // height
    through = tl.associative_scan(tiles, 1, combine_sum)
    found = tl.sum((through <= slot).to(group.dtype))
    first = tl.sum(tl.where(group == found, starts + (slot - through + tiles) * height, 0))
    return found, first, tl.sum(tl.where(group == found, ends, 0))


@triton.jit
def pick(x, chosen, axis: tl.constexpr):
    """The one row or column of `x` at which `chosen` holds."""
    return tl.sum(tl.where(chosen, x, 0), axis, keep_dims=True)


@triton.jit
def factor_lu(a, row, column, rows, columns):
    a = tl.where(column == columns, row.to(a.dtype), a)
    for k in range(0, tl.minimum(rows, columns)):
        down = pick(a, column == k, 1)
        sizes = tl.where((row >= k) & (row < rows), tl.abs(down), -1)
        best = tl.reduce((sizes, row), 0, combine_argmax, keep_dims=True)[1]
        top = pick(a, row == best, 0)
        displaced = pick(a, row == k, 0)
        pivot = pick(top, column == k, 1)
        down = tl.where(row == best, pick(displaced, column == k, 1), down)
        factors = tl.where(pivot == 0, down, down / pivot)
        a = tl.where(row == best, displaced, a)
        below = tl.where(column == k, factors, tl.where((column > k) & (column < columns), a - factors * top, a))
        a = tl.where(row == k, tl.where(column == columns + 1, best.to(a.dtype), top), tl.where(row > k, below, a))
    return a


@triton.jit
def atomic_extreme(pointers, x, mask, largest: tl.constexpr, signed: tl.constexpr, unsigned: tl.constexpr):
    """Floats with a clear sign bit order as signed integers do, and the others against the order of unsigned ones.

    A NaN is given the sign with which it wins. One that is already there is left alone, as is any better value.
    """
    old = tl.load(pointers, mask=mask, other=0)
    mask = mask & (old == old) & ~(x <= old if largest else x >= old)
    bits = tl.where(x != x, tl.full([], -1, signed).to(unsigned) >> (1 if largest else 0), x.to(unsigned, bitcast=True))
    negative = bits.to(signed) < 0
    as_signed, as_unsigned = pointers.to(tl.pointer_type(signed)), pointers.to(tl.pointer_type(unsigned))
    if largest:
        tl.atomic_max(as_signed, bits.to(signed), mask=mask & ~negative, sem="relaxed")
        tl.atomic_min(as_unsigned, bits, mask=mask & negative, sem="relaxed")
    else:
        tl.atomic_min(as_signed, bits.to(signed), mask=mask & ~negative, sem="relaxed")
        tl.atomic_max(as_unsigned, bits, mask=mask & negative, sem="relaxed")


@triton.jit
def report_failure(failed, detail, latch, error, handle, site):
    """The first failure since the host last looked takes the latch, and writes the error record."""
    failed = failed | tl.full([1], False, tl.int1)  # a scalar cannot be reduced
    if tl.max(failed.to(tl.int32)) != 0:
        example = tl.max(tl.where(failed, detail, tl.full([], -(2**63), tl.int64)))
        if tl.atomic_xchg(latch, 1) == 0:
            tl.store(error + 2, example)
            tl.store(error + 1, site)
            tl.store(error, handle)


@gluon.jit
def in_halves(x):
    """The left and the right half of a tile. No element leaves its thread."""
    return gl.split(x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute([0, 2, 1]))


@gluon.jit
def in_column_order(x, layout: gl.constexpr):
    """Undoes the order in which TMA fetched a product's columns. No element leaves its thread."""
    groups = x.reshape([x.shape[0], x.shape[1] // 32, 4, 4, 2]).permute([0, 1, 3, 2, 4])
    return gl.convert_layout(groups.reshape([x.shape[0], x.shape[1]]), layout, assert_trivial=True)


@gluon.jit
def next_tile(counter, tiles):
    """Draws the number of a tile, or a higher one if none is left. The last draw of a launch resets the counter."""
    drawn = tl.atomic_add(counter, 1, sem="relaxed")
    if drawn == tiles - 1:
        tl.store(counter, 0)
    return drawn + tl.num_programs(0)


@gluon.jit
def write_note(place, value):
    place.store(gl.full([1], value, tl.int32, gl.BlockedLayout([1], [32], [1], [0])))


@gluon.jit
def read_note(place):
    return gl.max(place.load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def add_by_slices(a, b, total, layout: gl.constexpr):
    """Adds to each `total[s]` the product over slice s of the reduce block. No element leaves its thread."""
    slices: gl.constexpr = total.shape[0]
    run: gl.constexpr = a.shape[1] // slices // 4
    a = a.reshape([a.shape[0], slices, 4 * run]).permute([1, 0, 2])
    b = b.reshape([slices, 4 * run, b.shape[1]])
    a = gl.convert_layout(a, gl.DotOperandLayout(0, layout, run), assert_trivial=True)
    b = gl.convert_layout(b, gl.DotOperandLayout(1, layout, run), assert_trivial=True)
    return hopper.mma_v2(a, b, total)

# mypy: ignore-errors
"""The device functions of quantised weights. As with prelude.py, each kernel's source gets a copy of those it uses.

The GPU converts integers to floats slowly. So a code is written into the mantissa of a float whose last bit is worth 1,
and that float's own value is subtracted: 1,024 in float16, and 128 in bfloat16. Each instruction does two codes.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper


@triton.jit
def multiply_add_pairs(x, scale, offset):
    """`x * scale + offset` in 16 bits, rounded once."""
    text: tl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;" if x.dtype == tl.float16 else "fma.rn.bf16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(text, "=r,r,r,r", [x, scale, offset], x.dtype, True, 2)


@triton.jit
def widened_scales(x, dtype: tl.constexpr):
    """int8 as a 16-bit float. There are few scales, so the slow conversion is free: it has a pipeline of its own."""
    start: tl.constexpr = "{ .reg .b8 a, b; .reg .f32 x, y; mov.b16 {a, b}, $1; cvt.rn.f32.s8 x, a; cvt.rn.f32.s8 y, b;"
    end: tl.constexpr = " cvt.rn.f16x2.f32 $0, y, x; }" if dtype == tl.float16 else " cvt.rn.bf16x2.f32 $0, y, x; }"
    return tl.inline_asm_elementwise(start + end, "=r,h", [x], dtype.scalar, True, 2)


@triton.jit
def float16_pair(words, bits: tl.constexpr, kind: tl.constexpr):
    """The first pair of codes in each word."""
    if kind == tl.int8:
        mask: tl.constexpr = "0x000f000f, 0x64006400" if bits == 4 else "0x00ff00ff, 0x64806480"
        bias: tl.constexpr = "0x64086408" if bits == 4 else "0x64806480"
        text: tl.constexpr = "lop3.b32 x, $2, " + mask + ", 0x6a; mov.b32 y, " + bias + "; sub.f16x2 x, x, y;"
    else:
        name: tl.constexpr = "e4m3x2" if kind == tl.float8e4nv else "e5m2x2"
        text: tl.constexpr = "mov.b32 {low, high}, $2; cvt.rn.f16x2." + name + " x, low;"
    whole: tl.constexpr = "{ .reg .b32 x, y; .reg .b16 low, high; " + text + " mov.b32 {$0, $1}, x; }"
    return tl.inline_asm_elementwise(whole, "=h,=h,r", [words], (tl.float16, tl.float16), True, 1)


@triton.jit
def bfloat16_pair(words, bits: tl.constexpr):
    """The first pair of integers in each word. There is room for seven bits, so an eighth makes 256 of the 128."""
    mask: tl.constexpr = "0x000f000f" if bits == 4 else "0x007f007f"
    bias: tl.constexpr = "mov.b32 y, 0xc308c308;" if bits == 4 else "lop3.b32 y, $2, 0x00800080, 0xc300c300, 0x6a;"
    start: tl.constexpr = "{ .reg .b32 x, y, one; mov.b32 one, 0x3f803f80; lop3.b32 x, $2, "
    text: tl.constexpr = start + mask + ", 0x43004300, 0x6a; " + bias
    whole: tl.constexpr = text + " fma.rn.bf16x2 x, x, one, y; mov.b32 {$0, $1}, x; }"
    return tl.inline_asm_elementwise(whole, "=h,=h,r", [words], (tl.bfloat16, tl.bfloat16), True, 1)


@triton.jit
def pair_of(words, number: tl.constexpr, bits: tl.constexpr, kind: tl.constexpr, dtype: tl.constexpr):
    """That pair of codes of each word, as a `dtype`."""
    moved = words >> number * (bits if kind == tl.int8 else 16)
    if kind == tl.int8 and dtype == tl.bfloat16:
        first, second = bfloat16_pair(moved, bits)
    else:
        first, second = float16_pair(moved, bits, kind)
        if dtype == tl.bfloat16:
            first, second = first.to(tl.float32).to(dtype), second.to(tl.float32).to(dtype)
    return tl.join(first, second)


@gluon.jit
def unpacked(words, bits: gl.constexpr, kind: gl.constexpr, dtype: gl.constexpr, layout: gl.constexpr):
    """The codes of a step's panels of words, as columns by terms. No element leaves its thread."""
    pairs = tl.join(pair_of(words, 0, bits, kind, dtype), pair_of(words, 1, bits, kind, dtype))
    if bits == 4:
        pairs = tl.join(pairs, tl.join(pair_of(words, 2, bits, kind, dtype), pair_of(words, 3, bits, kind, dtype)))
    digits = pairs.reshape([words.shape[0], words.shape[1] // 128, 8, 4, 2, 2, 2, 2, 8 // bits])
    codes = digits.permute([0, 5, 2, 1, 4, 8, 7, 3, 6]).reshape([16 * words.shape[0], 2 * words.shape[1] // bits])
    return gl.convert_layout(codes, layout, assert_trivial=True)


@gluon.jit
def for_each_term(scales, period: gl.constexpr, by_groups: gl.constexpr, layout: gl.constexpr):
    """A step's panels of scales, as columns by terms, of which `period` share one. No element leaves its thread."""
    columns: gl.constexpr = 16 * scales.shape[0]
    groups: gl.constexpr = scales.shape[1] // 16
    ordered = scales.reshape([scales.shape[0], groups, 8, 2]).permute([0, 3, 2, 1]).reshape([columns, groups])
    ordered = gl.convert_layout(ordered, gl.SliceLayout(2, by_groups), assert_trivial=True)
    spread = gl.broadcast(ordered[:, :, None], gl.full([columns, groups, period], 0, scales.dtype, by_groups))[0]
    return gl.convert_layout(spread.reshape([columns, groups * period]), layout, assert_trivial=True)


@gluon.jit
def as_eight_rows(row, layout: gl.constexpr):
    """A row in shared memory as an operand of the matrix units, which take no fewer than eight."""
    shape = gl.full([8, row.shape[0]], 0, row.dtype, layout)
    return gl.broadcast(row.load(gl.SliceLayout(0, layout))[None, :], shape)[0]


@gluon.jit
def as_operand(x, which: gl.constexpr, slices: gl.constexpr, sums: gl.constexpr):
    """Columns or rows by terms, as that operand of one product for each slice. No element leaves its thread."""
    if x.dtype == tl.float32:  # a thread has every fourth term of these, so the sum takes another order
        x = x.reshape([x.shape[0], x.shape[1] // 8, 4, 2]).permute([0, 1, 3, 2]).reshape([x.shape[0], x.shape[1]])
    sliced = x.reshape([x.shape[0], slices, x.shape[1] // slices]).permute([1, 2 * which, 2 - 2 * which])
    layout: gl.constexpr = gl.DotOperandLayout(which, sums, 32 // x.dtype.primitive_bitwidth)
    return gl.convert_layout(sliced, layout, assert_trivial=True)


@gluon.jit
def add_product(weights, rows, total, sums: gl.constexpr):
    """Adds to each `total[s]` the product over slice s of the step."""
    a, b = as_operand(weights, 0, total.shape[0], sums), as_operand(rows, 1, total.shape[0], sums)
    return hopper.mma_v2(a, b, total, "tf32")


@triton.jit
def beyond_tf32(x):
    """What the matrix units drop of a float32."""
    return x - (x.to(tl.int32, bitcast=True) & -8192).to(tl.float32, bitcast=True)


@gluon.jit
def add_float32_product(weights, rows, total, sums: gl.constexpr, of_weights: gl.constexpr, of_rows: gl.constexpr):
    """Keeps float32's accuracy, by also multiplying what TF32 drops of the weights, or of the rows."""
    part = gl.full(total.shape, 0, tl.float32, sums)
    if of_weights:
        part = add_product(beyond_tf32(weights), rows, part, sums)
    if of_rows:
        part = add_product(weights, beyond_tf32(rows), part, sums)
    return total + add_product(weights, rows, tl.where(part == part, part, 0.0), sums)  # an infinity leaves a NaN


@gluon.jit
def start_product(weights, rows, total, sums: gl.constexpr):
    """Starts a warp group's product of weights in its registers and rows in shared memory."""
    left = gl.convert_layout(weights, gl.DotOperandLayout(0, sums, 2), assert_trivial=True)
    return hopper.warpgroup_mma(left, rows.permute([1, 0]), total, is_async=True)

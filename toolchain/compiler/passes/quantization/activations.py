"""Quantises a product's left operand, with plain operators that fuse into the kernel that computes it."""

import torch

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.passes.quantization.operands import QuantizedInput
from toolchain.compiler.passes.quantization.request import InputStatistics
from toolchain.compiler.passes.quantization.rounding import LARGEST_FLOAT8, LARGEST_INT8, clamped, scale_for, to_bytes

_STEPS = 255
_DEEPEST = 8  # operators that are looked through for a proof that a value is not negative
_ENOUGH_VALUES = 1 << 20  # fewer than this have not shown the extremes, so their range is widened, up to twice
_FLOAT8_HEADROOM = 2.0  # over the largest calibrated value; it costs a float no precision


def _is_never_negative(node: Node, depth: int = _DEEPEST) -> bool:
    op = node.op
    if isinstance(op, g.Full):
        return op.value >= 0
    if depth == 0 or not node.dtype.is_float:
        return False
    if isinstance(op, g.Reduce) and op.kind == "max" and isinstance(node.args[0].op, g.View):
        return _is_never_negative(node.args[0].args[0], depth - 1) and node.args[0].op.fill.value in (0, -torch.inf)
    operands = (_is_never_negative(arg, depth - 1) for arg in node.args)
    match op:
        case g.Pointwise("abs" | "exp" | "sigmoid"):
            return True
        case g.Pointwise("maximum"):
            return any(operands)
        case g.Pointwise("minimum" | "add" | "mul" | "div" | "cast") | g.Concat() | g.Reduce("sum" | "max" | "min"):
            return all(operands)
        case g.View():
            return op.fill.value >= 0 and next(operands)
    return False


def _codes(b: Builder, steps: Node, zero: Node | int, dtype: DType) -> Node:
    """Rounds values that are in units of the scale."""
    moved = steps if isinstance(zero, int) and zero == 0 else b.pointwise("add", steps, zero)
    return to_bytes(b, b.pointwise("round", clamped(b, moved, dtype.lowest, dtype.highest)), dtype)


def _in_steps(b: Builder, x: Node, scale: Node) -> Node:
    return b.pointwise("mul", x, b.pointwise("div", 1, scale))


def _to_float8(b: Builder, steps: Node) -> Node:
    return b.cast(clamped(b, steps, -LARGEST_FLOAT8, LARGEST_FLOAT8), DType.F8E4M3)


def by_rows(b: Builder, x: Node, dtype: DType) -> QuantizedInput:
    """Each row gets a scale in each call, and as an integer a zero point too. A NaN or an infinity spoils its row."""
    x, dims = b.cast(x, DType.F32), (len(x.shape) - 1,)
    if dtype.is_float:
        scale = scale_for(b, b.reduce("max", b.pointwise("abs", x), dims), LARGEST_FLOAT8)
        return QuantizedInput(_to_float8(b, _in_steps(b, x, scale)), scale)
    low = b.pointwise("minimum", b.reduce("min", x, dims), 0)
    high = b.pointwise("maximum", b.reduce("max", x, dims), 0)
    # Halves, so that the width of the range cannot overflow.
    scale = scale_for(b, b.pointwise("sub", b.pointwise("mul", high, 0.5), b.pointwise("mul", low, 0.5)), _STEPS / 2)
    zero = b.pointwise("sub", dtype.lowest, b.pointwise("round", b.pointwise("div", low, scale)))
    return QuantizedInput(_codes(b, _in_steps(b, x, scale), zero, dtype), scale, b.cast(zero, DType.I32))


def by_images(b: Builder, x: Node, dtype: DType) -> QuantizedInput:
    """Each image gets a scale in each call. Its zero point is fixed, since the padding holds it."""
    one_sided, x = _is_never_negative(x), b.cast(x, DType.F32)
    channels_last = b.permute(x, (0, *range(2, len(x.shape)), 1))  # as it lies in memory
    largest = b.reduce("max", b.pointwise("abs", channels_last), range(1, len(x.shape)))
    if dtype.is_float:
        scale = scale_for(b, largest, LARGEST_FLOAT8)
        return QuantizedInput(_to_float8(b, _in_steps(b, x, scale)), scale)
    scale = scale_for(b, largest, _STEPS if one_sided else LARGEST_INT8)
    zero = int(dtype.lowest) + (0 if one_sided else LARGEST_INT8 + 1)
    return QuantizedInput(_codes(b, _in_steps(b, x, scale), zero, dtype), scale, zero)


def calibrated_steps(statistics: InputStatistics, dtype: DType) -> tuple[torch.Tensor, int]:
    """Returns the value of one step for each channel, and the zero point of all of them.

    A few channels are often far larger than the others. They get coarser steps, by the square root of their excess,
    and their weights are that much larger. The two operands so share the loss, as in SmoothQuant.
    """
    low, high = statistics.least.double().clamp(max=0), statistics.greatest.double().clamp(min=0)
    reach = torch.maximum(high, -low)
    coarseness = (reach / reach[reach > 0].median()).clamp(min=1).sqrt()
    least, greatest = float((low / coarseness).min()), float((high / coarseness).max())
    if dtype.is_float:
        step, zero = max(greatest, -least) * _FLOAT8_HEADROOM / LARGEST_FLOAT8, 0
    else:
        step = (greatest - least) / _STEPS
        zero = int(dtype.lowest) - round(least / step)
        step *= min(max(_ENOUGH_VALUES / (statistics.rows * len(reach)), 1) ** (1 / 8), 2)
    return (coarseness * step).clamp(min=torch.finfo(torch.float32).tiny).float(), zero


def by_calibration(b: Builder, x: Node, dim: int, steps: torch.Tensor, zero: int, dtype: DType) -> QuantizedInput:
    """The result has no scale: the caller multiplies the weights by `steps`. Values beyond the range are clipped."""
    inverse = b.constant((1 / steps).view(-1, *(1,) * (len(x.shape) - 1 - dim)))
    scaled = b.pointwise("mul", b.cast(x, DType.F32), inverse)
    return QuantizedInput(_to_float8(b, scaled) if dtype.is_float else _codes(b, scaled, zero, dtype), None, zero)

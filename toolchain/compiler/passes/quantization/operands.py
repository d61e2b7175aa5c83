"""The operands of a quantised product, before they are laid out for a kernel."""

from dataclasses import dataclass

from toolchain.compiler.ir.encoding import Shift
from toolchain.compiler.ir.graph import Node


@dataclass(frozen=True)
class QuantizedWeight:
    """Matrices [B, K, N] as `passes/matrices.py` orders them. Each node is a recipe: it reads only constants.

    A weight is its code, less or plus its group's shift as `shift` says, times its group's scale and its column's.
    Codes of 4 bits always have groups; one group may cover all of K.
    """

    codes: Node  # int8 or float8 [B, K, N]; with 4 bits, int8 from -8 to 7
    bits: int = 8
    column_scales: Node | None = None  # float32 [B, 1, N]
    group: int = 0
    scales: Node | None = None  # [B, ceil(K / group), N] of int8, float16, bfloat16 or float32
    shift: Shift = Shift.NONE
    shifts: Node | None = None  # of the scales' shape, and of any of their types
    rounds_left: bool = False  # as in `Encoding`; the scales are then int8, and there is no shift
    short_sums: bool = False  # as in `Encoding`
    name: str = ""


@dataclass(frozen=True)
class QuantizedInput:
    """A product's left operand as `(codes - zero) * scale`, in nodes of the graph.

    The scale and the zero point broadcast to the operand, and do not vary along the sum. A convolution's zero point is
    a number, which its padding holds too.
    """

    codes: Node  # int8, uint8 or float8
    scale: Node | None = None  # float32
    zero: Node | int = 0  # int32

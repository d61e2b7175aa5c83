"""How the weights of a product lie in memory, and what their stored bits mean."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Literal

from toolchain.compiler.ir.dtypes import DType

NIBBLE_BIAS = 8  # a 4-bit code is stored as this much more, so that it is not negative


@dataclass(frozen=True)
class Digit:
    """One dimension of a stored matrix [K, N]. Its index is `k // step % count`, or the same of `n`.

    A count of 0 marks the most significant digit of its axis, which has as many values as the matrix needs.
    """

    axis: Literal["k", "n"]
    step: int = 1
    count: int = 0

    def __repr__(self) -> str:
        return self.axis + (f"//{self.step}" if self.step > 1 else "") + (f"%{self.count}" if self.count else "")


# The dimensions of a stored matrix, outermost first. It is padded with zeros to fill them.
Layout = tuple[Digit, ...]

BY_COLUMNS: Layout = (Digit("n"), Digit("k"))


def in_panels(columns: int, *word: Digit) -> Layout:
    """Returns the layout of panels of that many columns. The digits of `word` keep neighbours along K together."""
    steps = max((digit.step * digit.count for digit in word), default=1)
    return Digit("n", columns), Digit("k", steps), Digit("n", 1, columns), *word


class Shift(StrEnum):
    """What a group has besides its scale."""

    NONE = "none"  # code * scale
    ZERO = "zero"  # (code - zero point) * scale
    OFFSET = "offset"  # code * scale + offset


@dataclass(frozen=True)
class Encoding:
    """A promise about a product's right operand, which lets a kernel read the stored words and not each element.

    The operand is computed inside the kernel from unmasked loads: one of the codes, and with a `group` one of the
    scales and perhaps one of the shifts. `loops.encoded_loads` finds them. Without a group, the operand is the code.
    """

    bits: int
    layout: Layout
    word: DType | None = None  # if set, the layout's last digits count the codes within one such word, lowest first
    group: int = 0  # the steps of the sum that share a scale
    scale_layout: Layout = ()  # of the scales and of the shifts, where `k` counts groups
    shift: Shift = Shift.NONE
    rounds_left: bool = False  # a kernel may round the left operand to 8 bits, with a scale for each group
    short_sums: bool = False  # see `passes.quantization.rounding.largest_short_sum`

    def __repr__(self) -> str:
        parts = [f"{self.bits} bits as {list(self.layout)}" + (f" in {self.word}" if self.word else "")]
        if self.group:
            parts.append(f"groups of {self.group} as {list(self.scale_layout)}")
        if self.shift is not Shift.NONE:
            parts.append(self.shift.value)
        parts += [name for name in ("rounds_left", "short_sums") if getattr(self, name)]
        return f"<{', '.join(parts)}>"

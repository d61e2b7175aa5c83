"""The statements of a kernel, as the record describes them, and the findings that refer to them."""

from collections.abc import Sequence
from typing import Literal

import msgspec

from toolchain.trace.record.json_io import Count, Handle, Quantity

# How a load or a store visits memory. "strided" skips elements, and "gathered" takes its positions from the data.
Access = Literal["contiguous", "strided", "gathered"]


class Statement(msgspec.Struct, frozen=True, array_like=True):
    """A value or an effect of a loop kernel. Its figures are those of one call, at the example sizes."""

    op: str  # "load", "store", a scalar operator such as "exp", or an aggregate such as "dot" or "sum"
    dtype: str  # "f32"
    shape: tuple[Count, ...]  # the extents of the loops that it varies over, outermost first
    nanoseconds: Quantity  # an estimate, for a nominal device
    access: Access | None = None  # this and the next two are those of a load or a store
    strides: tuple[int | None, ...] = ()  # in elements, for each of those loops; null if there is no fixed step
    operand: Count | None = None  # which of the launch's buffers


class RecordedFinding(msgspec.Struct, frozen=True):
    """A cost that an edit of the model would remove."""

    kind: str  # such as "float64" or "host_wait"
    node: str  # the pre-grad node at whose line the edit belongs
    message: str
    advice: str
    statements: dict[Handle, tuple[Count, ...]]  # those that bear the cost, by launch; none stands for all
    least_share: Quantity  # of the model's time, below which it is not worth reporting
    part: Quantity = 1.0  # of those statements' time that the edit would save
    host_nanoseconds: Quantity = 0.0  # an estimate of the time that it costs between launches


def only_moves_data(statements: Sequence[Statement]) -> bool:
    """Whether a kernel copies, rearranges or joins tensors, and computes nothing."""
    return all(one.op in ("load", "store", "const", "index", "where") for one in statements)

"""How much each launch computes and moves, at the sizes of one call."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from toolchain.trace.record.buffers import BufferTable
from toolchain.trace.record.formulas import evaluate

_MATRIX_ARITHMETIC = MappingProxyType(
    {name: name for name in ("bfloat16", "float16", "float32", "float64")}
    | {"int8": "int8", "uint8": "int8", "float8_e4m3fn": "float8", "float8_e5m2": "float8"}
)


@dataclass(frozen=True)
class Work:
    flops: int
    bytes: int
    weight_bytes: int  # the part of `bytes` that is known to be weights
    # "float32", "float64", or for matrix products also "bfloat16", "float16", "tf32", "tf32x3", "int8" and "float8"
    arithmetic: str


def launch_work(table: BufferTable, sizes: Mapping[str, int], device: str, tf32: bool, handles: range) -> list[Work]:
    """Returns the work of one call of each of those launches."""
    found = []
    for launch in (table.launches[handle - 1] for handle in handles):
        operands = [table.buffers[k] for k in launch.operands]
        moved = evaluate(launch.bytes, sizes)
        other_bytes = sum(evaluate(buffer.bytes, sizes) for buffer in operands if buffer.space != "weight")
        elementwise = "float64" if any(buffer.dtype == "float64" for buffer in operands) else "float32"
        matrix = "int8" if launch.rounds_left and device == "cpu" else _MATRIX_ARITHMETIC.get(launch.matrix or "")
        if matrix == "float32" and device == "cuda":
            matrix = "tf32" if tf32 else "tf32x3"
        found.append(Work(evaluate(launch.flops, sizes), moved, max(moved - other_bytes, 0), matrix or elementwise))
    return found


def footprint(work: Sequence[Work], weight_bytes: int, other_bytes: int) -> int:
    """Returns the bytes that one run touches. An embedding table counts only with the rows that are read."""
    return min(sum(launch.weight_bytes for launch in work), weight_bytes) + other_bytes

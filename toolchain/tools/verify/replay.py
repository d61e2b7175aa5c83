"""Runs the artifact as it was built, and looks through the launch hooks at what each launch wrote."""

import ctypes
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from toolchain.compiler.closeness import Comparison
from toolchain.errors import RunError
from toolchain.runtime.cuda_driver import Driver
from toolchain.runtime.hooks import LaunchEvent, Operand
from toolchain.runtime.model import Model
from toolchain.tools.verify.expected import ExpectedValue, compare_buffer
from toolchain.tools.verify.node_values import NodeValues
from toolchain.trace.record.buffers import BufferTable


@dataclass(eq=False)
class Write:
    """One buffer, after one call of a launch."""

    order: int
    handle: int
    sources: list["Write"] = field(repr=False)  # what the launch read, and what the buffer held
    comparison: Comparison | None  # None if PyTorch has no such value
    nans: int
    missing: tuple[str, ...]  # its pre-grad nodes that the source lacks


class Replay:
    def __init__(
        self, model: Model, table: BufferTable, expected: Mapping[tuple[int, int], ExpectedValue], tolerance: float
    ) -> None:
        self.writes: list[Write] = []
        self.outputs: dict[str, torch.Tensor] = {}
        self._model, self._table, self._expected, self._tolerance = model, table, expected, tolerance
        self._driver = Driver() if model.manifest.device == "cuda" else None
        self._latest: dict[int, Write] = {}  # by position in the table
        self._writers: dict[int, list[int]] = defaultdict(list)  # the handles that write each buffer
        for handle, work in enumerate(table.launches, 1):
            for k in work.written:
                self._writers[work.operands[k]].append(handle)

    def call(self, function: str, inputs: Sequence[torch.Tensor], eager_values: NodeValues) -> None:
        """Runs the model once, and records its writes. A run that fails a check keeps those that came before."""
        model = self._model[function]
        calls: Counter[int] = Counter()  # by handle
        earlier_nans: dict[int, torch.Tensor] = {}  # where the running launch's outputs held NaN before it
        self._latest = {k: write for k, write in self._latest.items() if self._table.buffers[k].space == "state"}

        def begin(launch: LaunchEvent) -> None:
            earlier_nans.clear()
            for position, operand in self._written(launch):
                if self._writers[position][-1] != launch.handle and (old := self._read(operand, launch)) is not None:
                    earlier_nans[position] = old.isnan()  # what is not yet written may hold anything

        def end(launch: LaunchEvent) -> None:
            operands = self._table.launches[launch.handle - 1].operands
            sources = [self._latest[position] for position in operands if position in self._latest]
            if not launch.outputs:  # a check
                self.writes.append(Write(len(self.writes), launch.handle, sources, None, 0, ()))
            for position, operand in self._written(launch):
                got, expected = self._read(operand, launch), self._expected.get((launch.handle, position))
                comparison, nans = None, 0
                if got is not None:
                    new_nans = got.isnan() & ~earlier_nans[position] if position in earlier_nans else got.isnan()
                    nans = int(new_nans.sum())
                    if expected:
                        comparison = compare_buffer(got, expected, eager_values, calls[launch.handle], self._tolerance)
                missing = tuple(name for name in expected.finished if name in eager_values.missing) if expected else ()
                self.writes.append(Write(len(self.writes), launch.handle, sources, comparison, nans, missing))
                self._latest[position] = self.writes[-1]
            calls[launch.handle] += 1

        try:
            with model.hooks(begin, end):
                self.outputs = model.run({port.name: x.clone() for port, x in zip(model.manifest.inputs, inputs)})
        except RunError:
            self.outputs = {}

    def last_write(self, space: str, place: int) -> Write | None:
        """Returns the last write to the input or output at that position."""
        places = {(self._table.buffers[k].space, self._table.buffers[k].place): w for k, w in self._latest.items()}
        return places.get((space, place))

    def _written(self, launch: LaunchEvent) -> list[tuple[int, Operand]]:
        work = self._table.launches[launch.handle - 1]
        return list(zip((work.operands[k] for k in work.written), launch.outputs))

    def _read(self, operand: Operand, launch: LaunchEvent) -> torch.Tensor | None:
        """Returns a copy of an operand, or None for a tensor that is empty, or whose size is not yet known."""
        if operand.bytes <= 0:
            return None
        raw = torch.empty(operand.bytes, dtype=torch.uint8)
        if self._driver:
            self._driver.download(raw.data_ptr(), operand.address, operand.bytes, launch.stream)
        else:
            ctypes.memmove(raw.data_ptr(), operand.address, operand.bytes)
        return raw.view(getattr(torch, operand.dtype)).as_strided(operand.shape, operand.strides)

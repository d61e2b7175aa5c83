"""Runs the artifact as it was built, and looks through the launch hooks at what each launch wrote."""

import ctypes
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from toolchain.compiler.verification.closeness import Comparison
from toolchain.compiler.verification.meanings import Meaning, judge
from toolchain.compiler.verification.references import References
from toolchain.errors import RunError
from toolchain.runtime.cuda_driver import Driver
from toolchain.runtime.hooks import LaunchEvent, Operand
from toolchain.runtime.model import Model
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
        self, model: Model, table: BufferTable, meanings: Mapping[tuple[int, int], Meaning], tolerance: float
    ) -> None:
        self.writes: list[Write] = []
        self.outputs: dict[str, torch.Tensor] = {}
        self._model, self._table, self._meanings, self._tolerance = model, table, meanings, tolerance
        self._driver = Driver() if model.manifest.device == "cuda" else None
        self._latest: dict[int, Write] = {}  # by position in the table
        self._writers = defaultdict[int, list[int]](list)
        for handle, work in enumerate(table.launches, 1):
            for k in work.written:
                self._writers[work.operands[k]].append(handle)

    def call(self, inputs: Sequence[torch.Tensor], known: References) -> None:
        """A run that fails a check leaves the writes that it got to."""
        model, times, before = self._model, Counter[int](), dict[int, torch.Tensor]()
        self._latest = {k: write for k, write in self._latest.items() if self._table.buffers[k].space == "state"}

        def begin(launch: LaunchEvent) -> None:
            before.clear()
            for position, operand in self._written(launch):
                if self._writers[position][-1] != launch.handle and (old := self._read(operand, launch)) is not None:
                    before[position] = old.isnan()  # what is not yet written may hold anything

        def end(launch: LaunchEvent) -> None:
            operands = self._table.launches[launch.handle - 1].operands
            sources = [self._latest[position] for position in operands if position in self._latest]
            if not launch.outputs:  # a check
                self.writes.append(Write(len(self.writes), launch.handle, sources, None, 0, ()))
            for position, operand in self._written(launch):
                got, meaning = self._read(operand, launch), self._meanings.get((launch.handle, position))
                comparison, nans = None, 0
                if got is not None:
                    nans = int((got.isnan() & ~before[position] if position in before else got.isnan()).sum())
                    comparison = judge(got, meaning, known, times[launch.handle], self._tolerance) if meaning else None
                missing = tuple(name for name in meaning.finished if name in known.missing) if meaning else ()
                self.writes.append(Write(len(self.writes), launch.handle, sources, comparison, nans, missing))
                self._latest[position] = self.writes[-1]
            times[launch.handle] += 1

        try:
            with model.hooks(begin, end):
                self.outputs = model.run({port.name: x.clone() for port, x in zip(model.manifest.inputs, inputs)})
        except RunError:
            self.outputs = {}

    def last_write(self, space: str, place: int) -> Write | None:
        """Of an input or an output."""
        places = {(self._table.buffers[k].space, self._table.buffers[k].place): w for k, w in self._latest.items()}
        return places.get((space, place))

    def _written(self, launch: LaunchEvent) -> list[tuple[int, Operand]]:
        work = self._table.launches[launch.handle - 1]
        return list(zip((work.operands[k] for k in work.written), launch.outputs))

    def _read(self, operand: Operand, launch: LaunchEvent) -> torch.Tensor | None:
        """None for a tensor that is empty, or whose size the data has yet to decide."""
        if operand.bytes <= 0:
            return None
        raw = torch.empty(operand.bytes, dtype=torch.uint8)
        if self._driver:
            self._driver.download(raw.data_ptr(), operand.address, operand.bytes, launch.stream)
        else:
            ctypes.memmove(raw.data_ptr(), operand.address, operand.bytes)
        return raw.view(getattr(torch, operand.dtype)).as_strided(operand.shape, operand.strides)

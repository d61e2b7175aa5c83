"""Runs an artifact, and copies through the launch hooks all the memory of one launch, before it and after."""

import ctypes
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from toolchain.errors import InputError, RunError, ToolchainError
from toolchain.runtime.cuda_driver import Driver
from toolchain.runtime.hooks import LaunchEvent, Operand
from toolchain.runtime.model import Model
from toolchain.tools.inputs import copies
from toolchain.tools.repro.program.captured import UNWRITTEN
from toolchain.trace import units
from toolchain.trace.record.buffers import BufferRecord, BufferTable

_TEMPORARY = ("arena", "output")  # the spaces that hold nothing before a run


@dataclass
class Block:
    """The memory of an operand, or of several that overlap."""

    address: int
    size: int
    written: bool
    before: bytearray | None = None  # None if nothing had been written there yet
    after: bytearray | None = None  # None unless the launch writes it


@dataclass(frozen=True)
class CapturedOperand:
    buffer: BufferRecord
    tensor: Operand
    written: bool
    block: int  # its position in `Capture.blocks`


@dataclass(frozen=True)
class Capture:
    event: LaunchEvent
    operands: list[CapturedOperand]  # in the order of the kernel's parameters
    blocks: list[Block]
    call: int  # from 1
    calls: int
    failure: str | None  # the run's error, if a check of this launch failed in some call
    failed: bool | None  # whether one failed in this call; None where a GPU does not tell


@dataclass
class _Survey:
    """What a first run shows."""

    calls: int = 0
    error: RunError | None = None
    # By position in the table, the most bytes that a buffer had. A branch writes its result before that has a size.
    sizes: dict[int, int] = field(default_factory=dict)


def capture(
    model: Model, table: BufferTable, handle: int, inputs: Mapping[str, np.ndarray], call: int | None
) -> Capture:
    """Captures that call of a launch. By default it is the call that fails a check, or else the first."""
    key = model.manifest.launches[handle - 1].key
    survey = _survey(model, table, handle, inputs)
    if not survey.calls:
        if survey.error:
            raise ToolchainError(f"{key} did not run, because the model failed before it: {survey.error}")
        raise ToolchainError(
            f"{key} did not run on these inputs: it is in a branch that was not taken or a loop of no trips, or its "
            "tensors are empty. Give inputs that reach it, with --inputs"
        )
    if call is not None and call > survey.calls:
        raise ToolchainError(f"{key} has no call {call}: it ran {units.counted(survey.calls, 'time')} on these inputs")

    failure = str(survey.error) if f"  in launch {key}" in str(survey.error).split("\n") else None
    if survey.error and not failure:
        warnings.warn(f"the run failed in another place than {key}: {survey.error}", stacklevel=2)
    call = call or (survey.calls if failure else 1)
    failed: bool | None = failure is not None and call == survey.calls
    if failure and model.manifest.device == "cuda" and survey.calls > 1:
        failed = None  # a GPU goes on after a failed check

    recorder = _Recorder(model, table, handle, call, survey.sizes)
    model.reset()
    _run(model, inputs, recorder)
    if recorder.event is None:
        raise ToolchainError(f"{key} did not run as often in a second run on the same inputs, so it was not captured")
    return Capture(recorder.event, recorder.operands, recorder.blocks, call, survey.calls, failure, failed)


def _survey(model: Model, table: BufferTable, handle: int, inputs: Mapping[str, np.ndarray]) -> _Survey:
    survey = _Survey()

    def begin(launch: LaunchEvent) -> None:
        survey.calls += _is_call(model, launch, handle)
        for position, tensor, _ in _operands(table, launch):
            survey.sizes[position] = max(survey.sizes.get(position, -1), tensor.bytes)

    try:
        with model.hooks(begin):
            model.run(copies(inputs))
    except InputError:
        raise
    except RunError as error:
        survey.error = error
    return survey


def _run(model: Model, inputs: Mapping[str, np.ndarray], recorder: "_Recorder") -> None:
    try:
        with model.hooks(recorder.begin, recorder.end):
            model.run(copies(inputs))
    except RunError:
        if not recorder.is_done:  # otherwise it is the model's own failure, which the survey saw
            raise


def _is_call(model: Model, launch: LaunchEvent, handle: int) -> bool:
    """The hooks also see a CUDA launch of no blocks, which is never made."""
    return launch.handle == handle and (model.manifest.device == "cpu" or bool(launch.grid))


def _operands(table: BufferTable, launch: LaunchEvent) -> list[tuple[int, Operand, bool]]:
    """Returns the operands in the kernel's order: where each is in the table, its tensor, and whether it is written."""
    work = table.launches[launch.handle - 1]
    inputs, outputs = iter(launch.inputs), iter(launch.outputs)
    return [
        (position, next(outputs if k in work.written else inputs), k in work.written)
        for k, position in enumerate(work.operands)
    ]


class _Recorder:
    """The hooks of the second run.

    Each buffer of the launch is filled with `UNWRITTEN` just before the run first writes to it. So no stale memory of
    this process ends up in the folder, and a kernel that leaves out a store cannot pass by finding its old result.
    """

    def __init__(self, model: Model, table: BufferTable, handle: int, call: int, sizes: Mapping[int, int]) -> None:
        self.event: LaunchEvent | None = None
        self.operands: list[CapturedOperand] = []
        self.blocks: list[Block] = []
        self.is_done = False
        self._table, self._handle, self._calls_left, self._sizes = table, handle, call, sizes
        self._model = model
        self._driver = Driver() if model.manifest.device == "cuda" else None
        self._unwritten = {k for k in table.launches[handle - 1].operands if table.buffers[k].space in _TEMPORARY}

    def begin(self, launch: LaunchEvent) -> None:
        if self.is_done:
            return
        operands = [(k, self._sized(k, tensor), written) for k, tensor, written in _operands(self._table, launch)]
        fresh = {k: tensor for k, tensor, written in operands if written and k in self._unwritten}
        self._unwritten -= fresh.keys()
        holding = [tensor for k, tensor, _ in operands if k not in fresh]
        blank = [tensor for tensor in fresh.values() if not any(_overlap(tensor, other) for other in holding)]
        for tensor in blank:
            self._fill(tensor, launch.stream)
        self._calls_left -= _is_call(self._model, launch, self._handle)
        if self._calls_left == 0:
            self._record(launch, operands, {(tensor.address, tensor.bytes) for tensor in blank})

    def end(self, launch: LaunchEvent) -> None:
        if self.event and not self.is_done:
            for block in self.blocks:
                block.after = self._read(block, launch.stream) if block.written else None
            self.is_done = True

    def _record(
        self, launch: LaunchEvent, operands: Sequence[tuple[int, Operand, bool]], blank: set[tuple[int, int]]
    ) -> None:
        block_of: dict[int, int] = {}
        for number, (position, tensor, written) in sorted(enumerate(operands), key=lambda pair: pair[1][1].address):
            if tensor.bytes < 0:
                raise ToolchainError(
                    f"cannot capture {launch.key}: the run never tells the size of {self._table.buffers[position].name}"
                )
            last = self.blocks[-1] if self.blocks else None
            if last and tensor.address < last.address + last.size:
                last.size = max(last.size, tensor.address + tensor.bytes - last.address)
                last.written |= written
            else:
                self.blocks.append(Block(tensor.address, tensor.bytes, written))
            block_of[number] = len(self.blocks) - 1
        for block in self.blocks:
            block.before = None if (block.address, block.size) in blank else self._read(block, launch.stream)
        self.operands = [
            CapturedOperand(self._table.buffers[position], tensor, written, block_of[number])
            for number, (position, tensor, written) in enumerate(operands)
        ]
        self.event = launch

    def _sized(self, position: int, tensor: Operand) -> Operand:
        return tensor if tensor.bytes >= 0 else tensor._replace(bytes=self._sizes.get(position, -1))

    def _fill(self, tensor: Operand, stream: int) -> None:
        if tensor.bytes <= 0:
            return
        if self._driver:
            self._driver.call("cuMemsetD8Async", tensor.address, UNWRITTEN, tensor.bytes, stream)
        else:
            ctypes.memset(tensor.address, UNWRITTEN, tensor.bytes)

    def _read(self, block: Block, stream: int) -> bytearray:
        data = bytearray(block.size)
        if block.size:
            to = ctypes.addressof(ctypes.c_char.from_buffer(data))
            if self._driver:
                self._driver.download(to, block.address, block.size, stream)
            else:
                ctypes.memmove(to, block.address, block.size)
        return data


def _overlap(one: Operand, other: Operand) -> bool:
    return one.address < other.address + other.bytes and other.address < one.address + one.bytes

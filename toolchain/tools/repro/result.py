"""What `tc repro` reports."""

import msgspec

from toolchain.trace.record.json_io import Count, Key
from toolchain.trace.record.origins import Frame


class ReproOperand(msgspec.Struct, frozen=True):
    name: str  # as the kernel's source has it
    dtype: str
    shape: tuple[int, ...]  # -1 is a size that the data decides after this launch
    strides: tuple[int, ...]  # in elements
    space: str  # "input", "output", "weight", "state" or "arena"
    node: str  # the post-grad node whose value it holds, or that reads it if it is a weight; "" if there is none
    written: bool


class ReproResult(msgspec.Struct, frozen=True, kw_only=True):
    """One launch, written as a program of its own."""

    artifact: str
    key: Key
    module: str | None  # that of its costliest node
    line: Frame | None  # that of its costliest node
    device: str
    folder: str
    command: str  # for a shell: it runs, checks and times the launch
    kernel: str  # the file in the folder that holds the kernel's source
    call: Count  # which of the launch's calls was captured, from 1
    calls: Count  # in one run of the model
    failure: str | None  # the run's error, if a check of this launch failed
    operands: list[ReproOperand]  # in the order of the kernel's parameters
    files: list[str]  # relative to the folder
    bytes: Count  # of all files

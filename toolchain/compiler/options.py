"""The few choices that a build takes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# Called as a build advances: (stage, units done, units in all). Stages with no units report (stage, 0, 0).
Progress = Callable[[str, int, int], None]


def no_progress(stage: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


@dataclass(frozen=True)
class Options:
    device: str | None = None  # "cpu" or "cuda"; None follows the inputs
    arch: str | None = None  # None is this machine's processor or GPU
    tf32: bool = False
    allow_fallback: bool = False
    math: str = "precise"  # "fast" picks cheaper exp, tanh and erf
    inline_kernels: bool = False  # on the CPU, compile the kernels as part of the wrapper
    quantize: str | None = None  # "int8" stores the weights of matrix products in 8 bits
    tune: bool = False  # time candidate schedules for the kernels that `tuning` does not know
    tuning: Path | None = None  # the file of schedules that won such timings
    provenance: int = 1  # 0 keeps stacks, module paths and generated sources out of the artifact
    dump: Path | None = None  # a folder that gets the IR after every pass

"""The few choices that a build takes."""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from types import MappingProxyType
from typing import Any

from toolchain.errors import BuildError

CHOICES = MappingProxyType(
    {
        "device": ("cpu", "cuda"),
        "math": ("precise", "fast"),
        "quantize": ("int8", "int4", "w8a8", "fp8"),
        "provenance": (0, 1, 2),
    }
)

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
    replaceable: bool = False  # no code depends on a weight's value, and the library can prepare new weights
    math: str = "precise"  # "fast" picks cheaper exp, tanh and erf
    inline_kernels: bool = False  # on the CPU, compile the kernels as part of the wrapper
    quantize: str | None = None  # "int8" stores the weights of matrix products in 8 bits
    tune: bool = False  # time candidate schedules for the kernels that `tuning` does not know
    tuning: Path | None = None  # the file of schedules that won such timings
    provenance: int = 2  # 1 drops the pass history; 0 keeps only the launches' keys in the artifact
    source_root: Path | None = None  # source paths under this folder are stored relative to it
    dump: Path | None = None  # a folder that gets the IR after every pass

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            if value is None and field.default is None:
                continue
            choices = (False, True) if field.type is bool else CHOICES.get(name)
            if choices and not (isinstance(value, type(choices[0])) and value in choices):
                raise BuildError(f"{name} is {' or '.join(map(repr, choices))}, not {value!r}")
        if self.arch is not None and not (isinstance(self.arch, str) and self.arch):
            raise BuildError(f"arch is a name such as 'avx2' or 'sm_90', not {self.arch!r}")
        if self.source_root is not None and not self.source_root.is_dir():
            raise BuildError(f"the source root {self.source_root} is not a folder")
        if self.dump is not None and self.dump.exists() and not self.dump.is_dir():
            raise BuildError(f"dump names {self.dump}, which is not a folder")


def as_path(name: str, value: object) -> Path:
    """The path that the Python API was given as its argument `name`."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise BuildError(f"{name} is a path, not {value!r}")
    return Path(text)


def options_from(output: Path, *, provenance_level: int | None = None, **given: Any) -> Options:
    """Returns the options of a build to `output`, from the keywords of `toolchain.build` or of `torch.compile`."""
    if given.get("device") is not None:
        given["device"] = str(given["device"]).partition(":")[0]  # the GPU is chosen when the model is loaded
    if provenance_level is not None:
        given["provenance"] = provenance_level
    if given.get("tune") and given.get("tuning") is None:
        given["tuning"] = output.parent / f"{output.stem}.tuning.json"
    for name in ("tuning", "source_root", "dump"):
        if given.get(name) is not None:
            given[name] = as_path(name, given[name])
    if given.get("source_root") is not None:
        given["source_root"] = given["source_root"].absolute()
    return Options(**given)

"""The few choices that a build takes."""

import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, fields
from math import inf
from pathlib import Path
from types import MappingProxyType
from typing import Any

from toolchain.compiler.custom_operators import Operators, checked_operators
from toolchain.errors import BuildError, BuildOptionError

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
    operators: Operators | None = None  # what the user's own operators mean
    replaceable: bool = False  # no code depends on a weight's value, and the library can prepare new weights
    math: str = "precise"  # "fast" picks cheaper exp, tanh and erf
    inline_kernels: bool = False  # on the CPU, compile the kernels as part of the wrapper
    quantize: str | None = None  # "int8" and "int4" round weights; "w8a8" and "fp8" round the products' inputs too
    calibrate: object = None  # inputs to measure the layers on: a `Path`, or calls as `calibration_data` gives them
    keep_float: tuple[str, ...] = ()  # modules, or patterns of them, that `quantize` leaves alone
    max_error: float | None = None  # further layers are left alone until no output's error is larger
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
        self._check_quantization()

    def _check_quantization(self) -> None:
        if not (isinstance(self.keep_float, tuple) and all(isinstance(name, str) and name for name in self.keep_float)):
            raise BuildOptionError(f"keep_float is a module's name, or a list of names, not {self.keep_float!r}")
        limit = self.max_error
        if limit is not None and (isinstance(limit, bool) or not isinstance(limit, int | float) or not 0 < limit < inf):
            raise BuildOptionError(f"--max-error is a relative error above 0, such as 0.01, not {limit!r}")
        given = {"--calibrate": self.calibrate, "--keep-float": self.keep_float or None, "--max-error": limit}
        if not self.quantize and (flags := [flag for flag, value in given.items() if value is not None]):
            raise BuildOptionError(f"{flags[0]} goes with --quantize {'|'.join(map(str, CHOICES['quantize']))}")
        if isinstance(self.calibrate, Path) and (self.calibrate.is_dir() or not self.calibrate.exists()):
            problem = "is a folder: save the inputs in one file" if self.calibrate.is_dir() else "does not exist"
            raise BuildError(f"--calibrate: {self.calibrate} {problem}")


def calibration_data(given: object) -> object:
    """Returns a path, or the data in a form that can be read again: an iterator gives its calls only once."""
    if isinstance(given, str | os.PathLike):
        return as_path("calibrate", given)
    if isinstance(given, Mapping):
        return {key: calibration_data(item) if _is_lazy(item) else item for key, item in given.items()}
    if hasattr(given, "shape"):
        return given
    if isinstance(given, Iterable) and not isinstance(given, bytes):
        return tuple(given)
    if isinstance(given, Sized) and hasattr(given, "__getitem__") and not isinstance(given, bytes):  # a Dataset
        return tuple(given[k] for k in range(len(given)))
    raise BuildOptionError(f"calibrate is a file, or an iterable of example calls, not {given!r:.60}")


def _is_lazy(value: object) -> bool:
    return isinstance(value, Iterable) and not (isinstance(value, Sequence | Mapping) or hasattr(value, "shape"))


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
    if given.get("operators") is not None:
        given["operators"] = checked_operators(given["operators"], Path.cwd())
    if given.get("calibrate") is not None:
        given["calibrate"] = calibration_data(given["calibrate"])
    if isinstance(limit := given.get("max_error"), numbers.Real) and not isinstance(limit, bool):
        given["max_error"] = float(limit)
    names = () if given.get("keep_float") is None else given["keep_float"]
    given["keep_float"] = (names,) if isinstance(names, str) or not isinstance(names, Iterable) else tuple(names)
    options = Options(**given)
    if options.quantize == "int8" and options.calibrate is not None and options.max_error is None:
        warnings.warn("--calibrate changes nothing in --quantize int8, unless there is a --max-error", stacklevel=1)
    return options

"""tc: an ahead-of-time compiler and profiler for PyTorch models.

`build` compiles a model to one file, and `load` runs that file. Only `build` needs PyTorch.
"""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolchain.compiler.options import Options, Progress, as_path, no_progress
from toolchain.errors import ArtifactError, BuildError, InputError, RunError, ToolchainError, UnsupportedError
from toolchain.version import VERSION as __version__

if TYPE_CHECKING:
    from toolchain.runtime.model import Model, load
else:

    def __getattr__(name: str) -> Any:
        """The loader imports NumPy, which the commands that only read an artifact need not wait for."""
        if name not in ("Model", "load"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("toolchain.runtime.model"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "ArtifactError",
    "BuildError",
    "InputError",
    "Model",
    "RunError",
    "ToolchainError",
    "UnsupportedError",
    "__version__",
    "build",
    "load",
]


def build(
    program: Any,
    output: str | os.PathLike[str] = "model.tc",
    *,
    device: Any = None,
    arch: str | None = None,
    dynamic_shapes: Any = None,
    tf32: bool = False,
    allow_fallback: bool = False,
    math: str = "precise",
    inline_kernels: bool = False,
    quantize: str | None = None,
    tune: bool = False,
    tuning: str | os.PathLike[str] | None = None,
    provenance: int = 2,
    provenance_level: int | None = None,
    source_root: str | os.PathLike[str] | None = None,
    dump: str | os.PathLike[str] | None = None,
    progress: Progress = no_progress,
) -> Path:
    """Compiles an `ExportedProgram`, `(module, args)` or `(module, args, kwargs)`, and returns the artifact's path.

    `device` is a name or a `torch.device`, and by default that of the inputs. `dynamic_shapes` is as for
    `torch.export.export`. `tuning` names a file of measured schedules to use; `tune` measures those that it lacks and
    adds them. `provenance`, or `provenance_level`, is 2 for everything, 1 for no pass history, and 0 for keys only.
    Source paths under `source_root` are stored relative to it. `dump` names a folder that gets the compiler's IR after
    every pass.
    """
    path = as_path("output", output)
    if not callable(progress):
        raise BuildError(f"progress is a function of (stage, done, total), not {progress!r}")
    kind = None if device is None else str(device).partition(":")[0]  # the card is chosen when the model is loaded
    if tune and tuning is None:
        tuning = path.parent / f"{path.stem}.tuning.json"
    options = Options(
        device=kind,
        arch=arch,
        tf32=tf32,
        allow_fallback=allow_fallback,
        math=math,
        inline_kernels=inline_kernels,
        quantize=quantize,
        tune=tune,
        tuning=None if tuning is None else as_path("tuning", tuning),
        provenance=provenance if provenance_level is None else provenance_level,
        source_root=None if source_root is None else as_path("source_root", source_root).absolute(),
        dump=None if dump is None else as_path("dump", dump),
    )
    try:
        from toolchain.compiler import driver
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise BuildError("building needs PyTorch, which is not installed: pip install torch") from error

    driver.build(program, path, options, dynamic_shapes, progress)
    return path

"""tc: an ahead-of-time compiler and profiler for PyTorch models.

`build` compiles a model to one file, and `load` runs that file. Only `build` needs PyTorch.
"""

import os
from pathlib import Path
from typing import Any

from toolchain.compiler.options import Options, Progress, no_progress
from toolchain.errors import ArtifactError, BuildError, InputError, RunError, ToolchainError, UnsupportedError
from toolchain.runtime.model import Model, load

__all__ = [
    "ArtifactError",
    "BuildError",
    "InputError",
    "Model",
    "RunError",
    "ToolchainError",
    "UnsupportedError",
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
    provenance: int = 1,
    dump: str | os.PathLike[str] | None = None,
    progress: Progress = no_progress,
) -> Path:
    """Compiles an `ExportedProgram`, `(module, args)` or `(module, args, kwargs)`, and returns the artifact's path.

    `device` is a name or a `torch.device`, and by default that of the inputs. `dynamic_shapes` is as for
    `torch.export.export`. `tuning` names a file of measured schedules to use; `tune` measures those that it lacks and
    adds them. `dump` names a folder that gets the compiler's IR after every pass.
    """
    from toolchain.compiler import driver

    kind = None if device is None else str(device).partition(":")[0]  # the card is chosen when the model is loaded
    if tune and tuning is None:
        tuning = Path(output).with_suffix(".tuning.json")
    options = Options(
        device=kind,
        arch=arch,
        tf32=tf32,
        allow_fallback=allow_fallback,
        math=math,
        inline_kernels=inline_kernels,
        quantize=quantize,
        tune=tune,
        tuning=None if tuning is None else Path(tuning),
        provenance=provenance,
        dump=None if dump is None else Path(dump),
    )
    driver.build(program, Path(output), options, dynamic_shapes, progress)
    return Path(output)

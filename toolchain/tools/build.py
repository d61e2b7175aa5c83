"""`toolchain.build`: from a model to an artifact and its trace folder."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, Union

from toolchain.compiler.collector import young_collections_only
from toolchain.compiler.custom_operators import Operators
from toolchain.compiler.options import Options, Progress, as_path, no_progress, options_from
from toolchain.errors import BuildError, BuildOptionError, OptionError
from toolchain.tools.arguments import PathArgument, whole_number
from toolchain.tools.builds import Inspection
from toolchain.tools.destinations import check_artifact_destination
from toolchain.trace.record.json_io import Quantity

if TYPE_CHECKING:
    import torch

    from toolchain.compiler.sources.generation.export import ExportedGeneration
    from toolchain.generation import LanguageModel

MOST_CONTEXT, MOST_BATCH = 1 << 24, 4096

Program: TypeAlias = Union[
    "torch.export.ExportedProgram",
    tuple[Callable[..., object], Sequence[object]],
    tuple[Callable[..., object], Sequence[object], Mapping[str, object]],
]
Source: TypeAlias = Union[PathArgument, Program, Mapping[str, Program], "torch.nn.Module", "LanguageModel"]


class BuildResult(Inspection, frozen=True, kw_only=True):
    """The inspection of a new artifact."""

    trace_folder: str
    build_seconds: Quantity


def build(
    program: Source,
    output: PathArgument = "model.tc",
    *,
    device: "str | torch.device | None" = None,
    arch: str | None = None,
    inputs: str | Sequence[str] = (),
    dynamic: str | Sequence[str] = (),
    dtype: "str | torch.dtype | None" = None,
    dynamic_shapes: Mapping[str, object] | Sequence[object] | None = None,
    task: str | None = None,
    context: int | None = None,
    batch: int | None = None,
    tf32: bool = False,
    operators: Operators | None = None,
    allow_fallback: bool = False,
    math: str = "precise",
    quantize: str | None = None,
    calibrate: PathArgument | Iterable[object] | None = None,
    keep_float: str | Iterable[str] = (),
    max_error: float | None = None,
    replaceable: bool = False,
    tune: bool = False,
    tuning: PathArgument | None = None,
    provenance: int = 2,
    source_root: PathArgument | None = None,
    dump: PathArgument | None = None,
    progress: Progress = no_progress,
    inline_kernels: bool = False,
    provenance_level: int | None = None,
) -> Path:
    """Compiles a model, and returns the artifact's path.

    program: an `ExportedProgram`, `(module, args)`, `(module, args, kwargs)`, or a SOURCE of `tc build`:
        "model.pt2", "file.py[:name]" or "hf:ORG/NAME". A method or a function may stand for the module.
        A dict of programs gives an artifact with those functions, which share their weights and state.
    device: a name or a `torch.device`; by default that of the inputs.
    arch: the processor or GPU to build for, such as "avx2" or "sm_90"; by default this machine's.
    inputs, dynamic, dtype: for a SOURCE, what `--input`, `--dynamic` and `--dtype` take.
    dynamic_shapes: for `(module, args)`, what `torch.export.export` takes. For a dict, that by function.
    task: "generate" builds a language model for `Model.generate`. It is given with no example: as a SOURCE, a model of
        transformers, a module with `forward(input_ids, step)`, or a `toolchain.generation.LanguageModel`.
    context, batch: with that task, the most tokens in a sequence, and how many sequences run together.
    tf32, math: trade accuracy for speed.
    quantize: "int8" or "int4" rounds the weights, and "w8a8" or "fp8" the products' inputs too.
    calibrate: inputs for `quantize` to measure the layers on: a file of one call or many, a text file, or an iterable
        of calls. A call is a tensor, a tuple of arguments, a dict of them by name, or `(args, kwargs)`.
    keep_float: modules that `quantize` leaves alone, with their children. `*` matches any text.
    max_error: leaves the fewest further layers alone that keep every output's relative L2 error within this,
        on the calibration inputs or else the example.
    operators: what custom operators mean: for each, a function of tensors or a `toolchain.NativeOperator`.
        These add to, and override, the `tc_operators` of a model file.
    allow_fallback: runs unsupported operators in PyTorch, which the artifact then needs.
    replaceable: lets `Model.load_weights` and `toolchain.replace_weights` change the weights later.
    tune: on CUDA, times candidate schedules and adds the fastest to the `tuning` file.
    tuning: a file of measured schedules to use.
    provenance: 2 keeps everything, 1 drops the pass history, and 0 leaves only keys in the artifact.
    source_root: source paths under this folder are stored relative to it.
    dump: a folder that gets the compiler's IR after every pass.
    progress: is called with `(stage, done, total)`.
    """
    path = as_path("output", output)
    if not callable(progress):
        raise BuildError(f"progress is a function of (stage, done, total), not {progress!r}")
    options = options_from(
        path,
        device=device,
        arch=arch,
        tf32=tf32,
        operators=operators,
        allow_fallback=allow_fallback,
        math=math,
        inline_kernels=inline_kernels,
        quantize=quantize,
        calibrate=calibrate,
        keep_float=keep_float,
        max_error=max_error,
        replaceable=replaceable,
        tune=tune,
        tuning=tuning,
        provenance=provenance,
        provenance_level=provenance_level,
        source_root=source_root,
        dump=dump,
    )
    if isinstance(options.calibrate, Path) and path.exists() and path.samefile(options.calibrate):
        raise BuildOptionError(f"the output {path} is the calibration file, which would be lost")
    if options.quantize and (options.device or options.arch not in (None, "native")):
        _check_target(options)
    exported: object = program
    if task not in (None, "generate"):
        raise BuildOptionError(f"task is 'generate' or left out, not {task!r}")
    if task:
        if inputs or dynamic or dynamic_shapes is not None:
            raise BuildOptionError("--task generate chooses the inputs and their sizes: give --context and --batch")
        exported = _export_generation(program, path, context, batch, dtype, progress)
    elif context is not None or batch is not None:
        raise BuildOptionError("--context and --batch go with --task generate")
    elif isinstance(program, str | os.PathLike):
        if dynamic_shapes is not None:
            raise BuildError("dynamic_shapes goes with (module, args). For a SOURCE, give dynamic=['NAME:DIM=SIZE']")
        exported = _export_source(os.fspath(program), path, inputs, dynamic, dtype, progress)
    elif inputs or dynamic or dtype is not None:
        raise BuildError(
            "inputs, dynamic and dtype go with a SOURCE such as 'model.py' or 'hf:ORG/NAME'. "
            "For (module, args), convert the module and its arguments yourself, and give dynamic_shapes"
        )
    _compile(program, exported, path, options, dynamic_shapes, progress)
    return path


def _check_target(options: Options) -> None:
    """Refuses a mode that the target cannot run, before a download and an export."""
    with needing_torch("building"):
        from toolchain.compiler import driver

    driver.choose_backend(options.device or ("cuda" if (options.arch or "").startswith("sm_") else "cpu"), options)


def _compile(
    source: object, exported: object, path: Path, options: Options, dynamic_shapes: object, progress: Progress
) -> None:
    """The runtime's largest part is the same for every device, so it compiles while the compiler is imported."""
    from toolchain.compiler.codegen.build.ahead import Ahead
    from toolchain.compiler.codegen.build.native import common_runtime_job
    from toolchain.compiler.codegen.cpp.machines import MACHINES

    with Ahead() as ahead:
        machine = MACHINES.get(options.arch or "")
        ahead.start([common_runtime_job(machine.foreign if machine else None)])
        with needing_torch("building"):
            from toolchain.compiler import driver
            from toolchain.compiler.accuracy.choice import Subject
            from toolchain.compiler.sources.generation.tokenizer_files import source_tokenizer
            from toolchain.compiler.sources.load import declared_operators

        if isinstance(source, str | os.PathLike):
            options = replace(options, operators={**declared_operators(os.fspath(source)), **(options.operators or {})})
        driver.build(
            exported, path, options, dynamic_shapes, progress, ahead, Subject(partial(source_tokenizer, source))
        )


@contextmanager
def needing_torch(task: str) -> Iterator[None]:
    """Surrounds imports that need PyTorch, and raises a BuildError if it is not installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise BuildError(f"{task} needs PyTorch, which is not installed: pip install torch") from error


@young_collections_only()
def _export_source(
    source: str,
    output: Path,
    inputs: str | Sequence[str],
    dynamic: str | Sequence[str],
    dtype: "str | torch.dtype | None",
    progress: Progress,
) -> dict[str, "torch.export.ExportedProgram"]:
    input_texts, dynamic_texts = _texts("inputs", inputs), _texts("dynamic", dynamic)
    check_artifact_destination(output, [source, source.rpartition(":")[0]], BuildOptionError)
    progress("Starting PyTorch", 0, 0)
    with needing_torch("building"):
        from toolchain.compiler.package import check_writable
        from toolchain.compiler.sources.input_specs import DynamicSpec, InputSpec
        from toolchain.compiler.sources.load import load_functions

    try:  # a malformed option is wrong usage, unlike one that does not fit the model
        for text in input_texts:
            InputSpec.parse(text)
        for text in dynamic_texts:
            DynamicSpec.parse(text)
    except BuildError as error:
        raise BuildOptionError(str(error)) from error
    check_writable(output)  # before a download and an export
    progress("Loading and exporting the model", 0, 0)
    dtype_name = None if dtype is None else str(dtype).removeprefix("torch.")
    return load_functions(source, input_texts, dynamic_texts, dtype_name)


@young_collections_only()
def _export_generation(
    source: Source, output: Path, context: int | None, batch: int | None, dtype: object, progress: Progress
) -> "ExportedGeneration":
    try:
        context = None if context is None else whole_number("context", context, 2, MOST_CONTEXT)
        batch = 1 if batch is None else whole_number("batch", batch, 1, MOST_BATCH)
    except OptionError as error:
        raise BuildOptionError(str(error)) from None
    text = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    check_artifact_destination(output, [text, text.rpartition(":")[0]], BuildOptionError)
    progress("Starting PyTorch", 0, 0)
    with needing_torch("building"):
        from toolchain.compiler.package import check_writable
        from toolchain.compiler.pytorch.deferred_casts import DeferredCasts
        from toolchain.compiler.sources.generation.export import export_generation
        from toolchain.compiler.sources.generation.load import load_language_model

    check_writable(output)
    progress("Loading and exporting the model", 0, 0)
    casts = DeferredCasts() if text.startswith("hf:") else None
    dtype_name = None if dtype is None else str(dtype).removeprefix("torch.")
    loaded = load_language_model(source, context, batch, dtype_name, casts)
    return export_generation(loaded.model, loaded.context, batch, casts)


def _texts(name: str, value: object) -> list[str]:
    if isinstance(value, str):
        return [value]
    if not (isinstance(value, tuple | list) and all(isinstance(text, str) for text in value)):
        raise BuildOptionError(f"{name} is a string or a list of strings, as `tc build` takes them, not {value!r}")
    return list(value)

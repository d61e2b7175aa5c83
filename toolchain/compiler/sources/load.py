"""The three kinds of SOURCE: `model.pt2`, `file.py[:name]` and `hf:ORG/NAME`."""

import contextlib
import importlib.util
import inspect
import itertools
import re
import sys
import traceback
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from toolchain.artifact.manifest import DEFAULT_FUNCTION
from toolchain.compiler.custom_operators import DECLARED_AS, Operators, checked_operators
from toolchain.compiler.export import patches
from toolchain.compiler.export.examples import split_call
from toolchain.compiler.export.export import export_program
from toolchain.compiler.export.functions import by_function, naming_function
from toolchain.compiler.frontend import signature
from toolchain.compiler.pytorch.deferred_casts import DeferredCasts
from toolchain.compiler.pytorch.internals import TRACING_LOCK
from toolchain.compiler.sources.huggingface.examples import with_shared_dimensions
from toolchain.compiler.sources.huggingface.load import load_pretrained
from toolchain.compiler.sources.huggingface.wrapper import Pretrained
from toolchain.compiler.sources.input_specs import (
    DynamicSpec,
    Example,
    InputSpec,
    example_for,
    is_convertible,
    parse_dtype,
    unknown_input,
)
from toolchain.errors import BuildError

Loaded: TypeAlias = Example | ExportedProgram
Spec = TypeVar("Spec", InputSpec, DynamicSpec)

_KINDS = "a SOURCE is model.pt2 (from torch.export.save), file.py[:function] or hf:ORG/NAME"
_QUANTISERS = {"quantized_decomposed": "torch.ao.quantization.fx._decomposed", "torchao": "torchao.quantization"}


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


def _define_operators(path: Path) -> None:
    """Imports the modules that define a quantiser's operators, if the saved program calls any."""
    with zipfile.ZipFile(path) as archive:
        graphs = b"".join(archive.read(name) for name in archive.namelist() if re.search(r"models/\w+\.json$", name))
    if b"triton_kernel_wrapper" in graphs:
        raise BuildError(
            f"{path} launches a Triton kernel, whose source a .pt2 file does not hold. Build the Python file that "
            "defines the model"
        )
    for namespace, module in _QUANTISERS.items():
        if f"torch.ops.{namespace}.".encode() in graphs:
            try:
                importlib.import_module(module)
            except ImportError as error:
                raise BuildError(f"{path} calls operators of {namespace}; install it ({error})") from error


def _load_saved(path: Path) -> ExportedProgram:
    if not zipfile.is_zipfile(path):
        raise BuildError(f"{path} is not a file from torch.export.save, or it is cut short")
    with zipfile.ZipFile(path) as archive:
        members = archive.namelist()
    if any(name.partition("/")[2] == "data.pkl" for name in members):
        raise BuildError(
            f"{path} is from torch.save or torch.jit.save, not from torch.export.save. Write a file.py whose "
            "model() loads it and returns (module, args), and build that"
        )
    logged: list[BaseException] = []
    try:
        _define_operators(path)
        with patches.reported_load_errors(logged.append), path.open("rb") as file:
            return torch.export.load(file)
    except BuildError:
        raise
    except Exception as error:
        # PyTorch tries the current format and logs why that failed. Then it tries the format of release 2.7.
        is_old_format = "serialized_exported_program.json" in members
        cause = _root_cause(error if is_old_format or not logged else logged[0])
        if is_old_format or re.search(r"(archive|schema) version", str(cause)):
            writer = "PyTorch 2.7 or earlier" if is_old_format else "another release of PyTorch"
            raise BuildError(
                f"{path} was saved by {writer}, in a format that PyTorch {torch.__version__} cannot read ({cause}). "
                "Export and save the model again with this release, or build the Python file that defines it"
            ) from error
        raise BuildError(f"{path} could not be read as a program from torch.export.save: {cause}") from error


def _raised(path: Path, error: BaseException) -> BuildError:
    """Returns the error to report for an exception from the user's file, with its last line there."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path.resolve())]
    place = f"{path}:{frames[-1].lineno} ({frames[-1].line})" if frames else str(path)
    return BuildError(f"{place} raised {type(error).__name__}: {error}")


def _package(path: Path) -> list[str]:
    """Returns the packages around a file, outermost first, and puts their root on the path for its imports."""
    folders = list(itertools.takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
    if folders and str(folders[-1].parent) not in sys.path:
        sys.path.insert(0, str(folders[-1].parent))
    return [folder.name for folder in reversed(folders)]


def _run_file(path: Path, name: str) -> object:
    """Returns the object of that name in the file, or its result if it is a function.

    The file runs as an imported module would, with its own folder on the path as for a script.
    """
    module_name = ".".join([*_package(path.resolve()), path.stem])
    # An earlier source of that name is replaced, so that what was built before does not show in the artifact.
    if module_name in sys.modules and not hasattr(sys.modules[module_name], "__tc_source__"):
        module_name += "_source"
    spec = importlib.util.spec_from_file_location(module_name, path.resolve())
    assert spec is not None and spec.loader is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    vars(module)["__tc_source__"] = True
    if str(path.resolve().parent) not in sys.path:
        sys.path.insert(0, str(path.resolve().parent))
    try:
        # Compiled here, so that no stale bytecode is read and none is left in the user's folder.
        exec(compile(path.read_bytes(), str(path.resolve()), "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise _raised(path, error) from error
    if not hasattr(module, name):
        own = [
            key for key, value in vars(module).items() if inspect.isfunction(value) and value.__module__ == module_name
        ]
        hint = f"name one of {', '.join(own)}, as in {path}:{own[0]}" if own else "it must return (module, args)"
        raise BuildError(f"{path} has no function named {name}; {hint}")
    found = getattr(module, name)
    try:
        return found() if callable(found) and not isinstance(found, torch.nn.Module | ExportedProgram) else found
    except (Exception, SystemExit) as error:
        raise _raised(path, error) from error


def _path_and_name(source: str) -> tuple[Path, str]:
    file, name = source, ""
    if ".py:" in source and not Path(source).exists():
        file, _, name = source.rpartition(":")
    return Path(file).expanduser(), name


def declared_operators(source: str) -> Operators:
    """Returns the operators that a Python SOURCE defined when it was loaded."""
    path = _path_and_name(source)[0].resolve()
    named = (sys.modules.get(".".join([*_package(path), path.stem]) + end) for end in ("", "_source"))
    files = [module for module in named if hasattr(module, "__tc_source__")] if path.suffix.lower() == ".py" else []
    return checked_operators(getattr(files[0], DECLARED_AS, {}), path.parent, DECLARED_AS) if files else {}


def load_file(source: str) -> object:
    path, name = _path_and_name(source)
    if not path.is_file():
        hub_like = "/" in source and not path.suffix.startswith((".py", ".pt")) and not source.startswith((".", "/"))
        hint = f"for a Hugging Face model, write hf:{source}" if hub_like or (path / "config.json").exists() else _KINDS
        raise BuildError(f"{path} {'is a folder' if path.is_dir() else 'does not exist'}; {hint}")
    if path.suffix.lower() == ".py":
        return _run_file(path, name or "model")
    if path.suffix.lower() == ".pt2" or (zipfile.is_zipfile(path) and path.suffix != ".tc"):
        return _load_saved(path)
    raise BuildError(f"{path} is of no kind that tc can build; {_KINDS}")


def _with_examples(exported: ExportedProgram, specs: Sequence[InputSpec]) -> ExportedProgram:
    """An exported program's signature is settled, so `--input` can only pick other sizes that it allows."""
    arguments = {argument.name: argument for argument in signature.arguments(exported)}
    values = {name: argument.example for name, argument in arguments.items()}
    for spec in specs:
        if spec.input not in arguments or not isinstance(fake := arguments[spec.input].fake, torch.Tensor):
            raise unknown_input("--input", spec.input, arguments)
        fixed = [isinstance(want, int) and want != have for want, have in zip(fake.shape, spec.shape)]
        if fake.dim() != len(spec.shape) or any(fixed) or spec.dtype not in (None, fake.dtype):
            raise BuildError(
                f"--input: {spec.input} was exported as {fake.dtype}{list(fake.shape)}; export it again to change that"
            )
        for dim, (want, have) in enumerate(zip(fake.shape, spec.shape)):
            allowed = exported.range_constraints.get(want.node.expr) if isinstance(want, torch.SymInt) else None
            # Export raises a minimum of 0 or 1 to 2 in places, and tc runs such sizes all the same.
            if allowed is not None and (have > allowed.upper or max(have, 2) < allowed.lower):
                limit = f"at most {allowed.upper}" if have > allowed.upper else f"at least {allowed.lower}"
                raise BuildError(f"--input: dimension {dim} of {spec.input} was exported to be {limit}, not {have}")
        values[spec.input] = example_for(InputSpec(spec.input, spec.shape, fake.dtype), values[spec.input])
    if missing := [n for n, x in values.items() if x is None and isinstance(arguments[n].fake, torch.Tensor)]:
        raise BuildError(f"--input: the program has no example of its own, so give {', '.join(missing)} too")
    exported.example_inputs = pytree.tree_unflatten(list(values.values()), exported.call_spec.in_spec)
    return exported


@contextlib.contextmanager
def seeded() -> Iterator[None]:
    """A file that makes random weights gives the same ones to `tc build` and to `tc verify`."""
    with TRACING_LOCK, torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def float_dtype(text: str | None) -> torch.dtype | None:
    dtype = None if text is None else parse_dtype(text)
    if dtype is not None and not is_convertible(dtype):
        raise BuildError(f"--dtype {text}: choose float32, float16, bfloat16 or float64")
    return dtype


@seeded()
def _load(source: str, inputs: Sequence[str], dtype: str | None, casts: DeferredCasts | None) -> dict[str, Loaded]:
    specs, floats = [InputSpec.parse(text) for text in inputs], float_dtype(dtype)
    if source.startswith("hf:"):
        example = load_pretrained(source.removeprefix("hf:"), specs, floats, casts)
        return {DEFAULT_FUNCTION: _with_float_inputs(example, specs, floats)}
    programs = by_function(load_file(source))
    loaded: dict[str, Loaded] = {}
    for name, program in programs.items():
        with naming_function(name, len(programs)):
            if isinstance(program, torch.nn.Module) and not specs:
                raise BuildError(f"{source} gives a module with no example; return (module, args), or add --input")
            call = (program, ()) if isinstance(program, torch.nn.Module) else program
            loaded[name] = call if isinstance(call, ExportedProgram) else Example(*split_call(call))
    for name, own in _share_out("--input", specs, loaded).items():
        with naming_function(name, len(programs)):
            loaded[name] = _adapted(source, loaded[name], own, floats)
    return loaded


def _share_out(option: str, specs: Sequence[Spec], loaded: Mapping[str, Loaded]) -> dict[str, list[Spec]]:
    """Gives each spec to the function that it names, or else to all that have such an input."""
    names = {name: _input_names(program) for name, program in loaded.items()}
    shares: dict[str, list[Spec]] = {name: [] for name in loaded}
    for spec in specs:
        function, _, own_name = spec.input.partition(".")
        if takers := [name for name in loaded if spec.input in names[name]]:
            for name in takers:
                shares[name].append(spec)
        elif function in loaded and own_name:
            shares[function].append(replace(spec, input=own_name))
        elif len(loaded) == 1:
            shares[next(iter(loaded))].append(spec)
        else:
            raise unknown_input(option, spec.input, (f"{name}.{one}" for name in loaded for one in names[name]))
    return shares


def _input_names(program: Loaded) -> list[str]:
    if isinstance(program, ExportedProgram):
        return [argument.name for argument in signature.arguments(program)]
    return list(dict.fromkeys([*program.leaves(), *inspect.signature(program.module.forward).parameters]))


def _adapted(source: str, program: Loaded, specs: Sequence[InputSpec], floats: torch.dtype | None) -> Loaded:
    if isinstance(program, ExportedProgram):
        kept = {x.dtype for x in program.state_dict.values() if is_convertible(x.dtype)}
        fakes = [argument.fake for argument in signature.arguments(program)]
        kept |= {x.dtype for x in fakes if isinstance(x, torch.Tensor) and is_convertible(x.dtype)}
        if floats is not None and kept - {floats}:
            raise BuildError(f"--dtype: {source} is already exported; convert the model before torch.export.export")
        return _with_examples(program, specs) if specs else program
    if floats is not None:
        program.module._apply(lambda x: x.to(floats) if is_convertible(x.dtype) else x)
    return _with_float_inputs(program.with_inputs(specs), specs, floats)


def _with_float_inputs(example: Example, specs: Sequence[InputSpec], floats: torch.dtype | None) -> Example:
    if floats is None:
        return example
    explicit = {spec.input: example.leaves()[spec.input] for spec in specs if spec.dtype is not None}
    return example.with_dtype(floats).with_leaves(explicit)


def load_models(source: str, inputs: Sequence[str] = (), dtype: str | None = None) -> dict[str, Any]:
    """Returns, by function, `(module, args, kwargs)` before any export, or the `ExportedProgram` if it is one."""
    loaded = _load(source, inputs, dtype, None)
    return {
        name: (one.module, one.args, one.kwargs) if isinstance(one, Example) else one for name, one in loaded.items()
    }


def export_example(
    example: Example, specs: Sequence[DynamicSpec] = (), casts: DeferredCasts | None = None
) -> ExportedProgram:
    wrapper = example.module if isinstance(example.module, Pretrained) else None
    if wrapper is not None:
        specs = with_shared_dimensions(example, specs)
    example, shapes = example.with_dynamic(specs)
    exported = export_program((example.module, example.args, example.kwargs), shapes if specs else None, casts)
    if wrapper is not None:
        wrapper.finish_export(exported)
    return exported


def load_functions(
    source: str, inputs: Sequence[str] = (), dynamic: Sequence[str] = (), dtype: str | None = None
) -> dict[str, ExportedProgram]:
    """Returns the programs that SOURCE and the options `--input`, `--dynamic` and `--dtype` describe, by name."""
    specs = [DynamicSpec.parse(text) for text in dynamic]
    casts = DeferredCasts() if source.startswith("hf:") else None
    loaded, exported = _load(source, inputs, dtype, casts), {}
    for name, own in _share_out("--dynamic", specs, loaded).items():
        with naming_function(name, len(loaded)):
            program = loaded[name]
            if isinstance(program, ExportedProgram) and own:
                raise BuildError(f"--dynamic: {source} is already exported; pass dynamic_shapes to torch.export.export")
            exported[name] = export_example(program, own, casts) if isinstance(program, Example) else program
    return exported

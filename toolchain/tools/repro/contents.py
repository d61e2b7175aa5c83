"""The files of a repro folder: the program, the kernel with all that it includes, the data and launch.json."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec

from toolchain.artifact.manifest import Manifest
from toolchain.artifact.recipes import CppRecipe, Recipes, TritonRecipe, TritonSchedule, with_includes
from toolchain.errors import ArtifactError
from toolchain.tools.repro.capture import Capture
from toolchain.tools.repro.program.captured import ALIGNMENT, Json
from toolchain.trace.record.formulas import evaluate
from toolchain.trace.record.json_io import encode

Files = dict[str, bytes | bytearray]

_PROGRAM = Path(__file__).parent / "program"
_RUNTIME = Path(__file__).parents[2] / "runtime" / "native"
_TRITON_WORKER = Path(__file__).parents[2] / "compiler" / "codegen" / "triton" / "compile" / "worker.py"
_HARNESS_FLAGS = ("-std=c++17", "-O1", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-fno-rtti")


def operand_names(found: Capture, schedule: TritonSchedule | None) -> list[str]:
    """Returns what the kernel's source calls each operand."""
    count = len(found.operands)
    return list(schedule.signature)[:count] if schedule else [f"p{k}" for k in range(count)]


def schedule_of(recipe: TritonRecipe, found: Capture) -> TritonSchedule:
    """Returns the schedule that the runtime picks at the launch's sizes."""
    rows = evaluate(recipe.rows, {f"n{k}": size for k, size in enumerate(found.event.integers)})
    return next((one for one in recipe.schedules if one.most_rows and rows <= one.most_rows), recipe.schedules[-1])


def program_files(manifest: Manifest, recipes: Recipes, source: str, found: Capture) -> Files:
    recipe = recipes.kernels[found.event.name]
    if isinstance(recipe, CppRecipe):
        schedule, (files, settings) = None, _cpp_program(recipe, recipes, source, found)
    else:
        schedule = schedule_of(recipe, found)
        files, settings = _triton_program(schedule, found)
    names = operand_names(found, schedule)
    data, blocks = _data(found, names)
    launch = {
        "key": found.event.key,
        "name": found.event.name,
        "arch": manifest.arch,
        "machine": manifest.machine,
        **settings,
        "operands": [
            {
                "name": name,
                "dtype": one.tensor.dtype,
                "shape": one.tensor.shape,
                "strides": one.tensor.strides,
                "written": one.written,
                "block": one.block,
                "offset": one.tensor.address - found.blocks[one.block].address,
                "bytes": one.tensor.bytes,
            }
            for name, one in zip(names, found.operands)
        ],
        "blocks": blocks,
        "checks": recipes.checks.get(found.event.handle, ()),
        "failed": found.failed,
    }
    return {**files, "captured.py": _standalone(_PROGRAM / "captured.py"), "launch.json": _readable(launch), **data}


def _cpp_program(recipe: CppRecipe, recipes: Recipes, source: str, found: Capture) -> tuple[Files, Json]:
    library = with_includes([source], (driver.file for driver in recipe.drivers), recipes.library.get)
    if missing := [driver.file for driver in recipe.drivers if driver.file not in library]:
        raise ArtifactError(f"the kernels' recipe file is damaged: it lacks {missing[0]}")
    harness = (_PROGRAM / "harness.cpp").read_text(encoding="utf-8")
    runtime = with_includes([harness], (), _runtime_file)
    texts = {"kernel.cpp": source, "runtime/harness.cpp": harness}
    texts |= {f"library/{name}": text for name, text in library.items()}
    texts |= {f"runtime/{name}": text for name, text in runtime.items()}
    units = [
        {"file": "kernel.cpp", "flags": recipe.flags},
        *({"file": f"library/{driver.file}", "flags": driver.flags} for driver in recipe.drivers),
        {"file": "runtime/harness.cpp", "flags": (*_HARNESS_FLAGS, f"-DTC_KERNEL={found.event.name}")},
    ]
    files: Files = {"run.py": _standalone(_PROGRAM / "run_cpu.py")}
    files |= {name: text.encode() for name, text in texts.items()}
    return files, {"sizes": found.event.integers, "units": units}


def _runtime_file(name: str) -> str | None:
    return (_RUNTIME / name).read_text(encoding="utf-8") if (_RUNTIME / name).is_file() else None


def _triton_program(schedule: TritonSchedule, found: Capture) -> tuple[Files, Json]:
    # What follows the operands is a value, or so many bytes of zeros. With no next launch, there is nothing to fetch.
    given: dict[str, Json] = {f"n{k}": {"value": size} for k, size in enumerate(found.event.integers)}
    given |= {"ahead": {"value": 0}, "ahead_bytes": {"value": 0}, "workspace": {"zeros": schedule.workspace_bytes}}
    given |= {"latch": {"zeros": 4}, "error": {"zeros": 24}, "handle": {"value": found.event.handle}}
    arguments = [{"name": name, "type": kind, **given.get(name, {})} for name, kind in schedule.signature.items()]
    files: Files = {
        "run.py": _standalone(_PROGRAM / "run_cuda.py"),
        "kernel.py": schedule.module.encode(),
        "worker.py": _standalone(_TRITON_WORKER),
    }
    return files, {"grid": found.event.grid, "options": schedule.options, "arguments": arguments}


def _data(found: Capture, names: Sequence[str]) -> tuple[Files, list[Json]]:
    """Returns the files of data/, each named after the first operand in its block, and a description of each block."""
    files: Files = {}
    blocks = []
    for number, block in enumerate(found.blocks):
        name = next(name for name, operand in zip(names, found.operands) if operand.block == number)
        described: Json = {"bytes": block.size, "remainder": block.address % ALIGNMENT, "before": None, "after": None}
        for moment, data, ending in (("before", block.before, "bin"), ("after", block.after, "expected.bin")):
            if data is not None:
                described[moment] = f"data/{name}.{ending}"
                files[described[moment]] = data
        blocks.append(described)
    return files, blocks


def _standalone(module: Path) -> bytes:
    """Returns a module of tc's, changed to import its fellows from its own folder."""
    return re.sub(rb"(?m)^from toolchain[\w.]* import ", b"import ", module.read_bytes())


def _readable(launch: Json) -> bytes:
    """Returns JSON with a line for each field, and for each item of a list of objects."""
    lines = []
    for name, value in launch.items():
        text = _one_line(value)
        if isinstance(value, list) and value:
            text = b"[\n" + b",\n".join(b"    " + _one_line(item) for item in value) + b"\n  ]"
        lines.append(b"  " + encode(name) + b": " + text)
    return b"{\n" + b",\n".join(lines) + b"\n}\n"


def _one_line(value: object) -> bytes:
    return msgspec.json.format(encode(value), indent=0)

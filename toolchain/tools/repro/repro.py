"""`toolchain.repro`: writes one launch, with its real inputs, as a small program."""

import shlex
from pathlib import Path

from msgspec.structs import replace

from toolchain.artifact import members
from toolchain.artifact.reader import Artifact
from toolchain.artifact.recipes import Recipes, TritonRecipe, decode_recipes
from toolchain.errors import ArtifactError, OptionError, QueryError, ToolchainError
from toolchain.runtime.model import load
from toolchain.tools.arguments import PathArgument, as_path, reporting_os_errors, whole_number
from toolchain.tools.builds import summarize_launches
from toolchain.tools.inputs import InputsArgument, load_inputs
from toolchain.tools.repro.capture import capture
from toolchain.tools.repro.contents import operand_names, program_files, schedule_of
from toolchain.tools.repro.folder import replaceable_files, write_folder
from toolchain.tools.repro.readme import readme
from toolchain.tools.repro.result import ReproOperand, ReproResult
from toolchain.trace.query.queries import answer
from toolchain.trace.record.launch import EXTERNAL_KINDS, LaunchSummary

_MOST_LISTED = 10


@reporting_os_errors()
def repro(
    path: PathArgument,
    key: str | int,
    output: PathArgument,
    *,
    inputs: InputsArgument | None = None,
    call: int | None = None,
) -> ReproResult:
    """Writes a folder whose `run.py` runs, checks and times one launch alone. This runs the artifact's code.

    key: a key, a handle, or any query of `toolchain.provenance` that matches one launch.
    output: a new or an empty folder, or an earlier repro that has not been edited.
    inputs: a file, or arrays and tensors by input name; by default the example that the artifact stores.
    call: which call of a launch in a loop, from 1; by default the one that fails a check, or else the first.
    """
    if not isinstance(key, str | int):
        raise OptionError(f"key is a string or a handle, not {key!r}")
    call = None if call is None else whole_number("call", call, 1)
    artifact_path, folder = as_path("path", path), as_path("output", output)
    replaceable_files(folder)
    with Artifact(artifact_path) as artifact:
        manifest, recipes = artifact.manifest, _recipes(artifact)
        launch = _find_launch(artifact, str(key))
        source, table = artifact.kernel_source(launch.name), artifact.buffer_table()
        if source is None or table is None or launch.name not in recipes.kernels:
            raise ArtifactError(f"{artifact_path} is damaged: it lacks the source or the recipe of {launch.name}")
        function = manifest.function_of(launch.handle).name
        arrays = load_inputs(artifact.for_function(function), inputs)
    with load(artifact_path) as model:
        found = capture(model[function], table, launch.handle, arrays, call)

    recipe = recipes.kernels[launch.name]
    schedule = schedule_of(recipe, found) if isinstance(recipe, TritonRecipe) else None
    result = ReproResult(
        artifact=str(artifact_path),
        key=launch.key,
        module=launch.module,
        line=launch.line,
        device=manifest.device,
        folder=str(folder),
        command=_command(folder),
        kernel="kernel.py" if schedule else "kernel.cpp",
        call=found.call,
        calls=found.calls,
        failure=found.failure,
        operands=[
            ReproOperand(name, *one.tensor[:3], one.buffer.space, one.buffer.node, one.written)
            for name, one in zip(operand_names(found, schedule), found.operands)
        ],
        files=[],
        bytes=0,
    )
    files = {"README.md": readme(result, manifest, schedule), **program_files(manifest, recipes, source, found)}
    write_folder(folder, files)
    return replace(result, files=list(files), bytes=sum(map(len, files.values())))


def _recipes(artifact: Artifact) -> Recipes:
    if not artifact.manifest.provenance:
        raise ArtifactError(
            f"{artifact.path} was built at provenance level 0, so it holds no kernel's source. Build it again with "
            "--provenance-level 1 or 2, which gives the same machine code and the same keys"
        )
    if members.RECIPES not in artifact.members:
        raise ArtifactError(
            f"{artifact.path} was built before tc had `tc repro`, so it does not say how its kernels are compiled and "
            "launched. Build it again with this tc; keys may change, and `tc inspect` lists them"
        )
    return decode_recipes(artifact.read(members.RECIPES))


def _find_launch(artifact: Artifact, query: str) -> LaunchSummary:
    record = artifact.provenance()
    matches = answer(record, query).launches
    if not matches:
        raise QueryError(f"no launch computes {query!r}; `tc provenance` says what became of it")
    if len(matches) > 1:
        listed = "".join(f"\n  {launch.key}" for launch in matches[:_MOST_LISTED])
        more = f"\n  and {len(matches) - _MOST_LISTED} more" if len(matches) > _MOST_LISTED else ""
        raise QueryError(f"{query!r} matches {len(matches)} launches. Name one:{listed}{more}")
    launch = summarize_launches(artifact.manifest, record)[matches[0].handle - 1]
    if launch.kind == "fallback":
        raise ToolchainError(
            f"{launch.key} is a fallback: PyTorch runs that operator, so tc has no kernel to write. "
            f"`tc provenance {launch.handle}` shows the operator and its line"
        )
    if launch.kind in EXTERNAL_KINDS:
        raise ToolchainError(
            f"{launch.key} runs code that tc did not generate, so tc has no kernel to write. "
            f"`tc provenance {launch.handle}` shows that code and the line that calls it"
        )
    return launch


def _command(folder: Path) -> str:
    script = str(folder / "run.py")
    return shlex.join(["python", f"./{script}" if script.startswith("-") else script])

"""`tc build`: from a model to an artifact and its trace folder."""

import shlex
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

import toolchain
from toolchain.artifact.reader import Artifact
from toolchain.cli.arguments import FILE, FLOAT_DTYPES, json_option
from toolchain.cli.commands.inspect import overview
from toolchain.cli.documents import describe_artifact
from toolchain.cli.render.output import Printer, print_json
from toolchain.cli.render.progress import show_progress
from toolchain.compiler.collector import young_collections_only
from toolchain.compiler.options import CHOICES
from toolchain.errors import ArtifactError, BuildError
from toolchain.trace.record.folder import trace_folder


def _architectures(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from toolchain.compiler.codegen.cpp.machines import MACHINES

    return [name for name in ("native", *MACHINES, "sm_80", "sm_90", "sm_100") if name.startswith(typed)]


@click.command("build")
@click.argument("source", shell_complete=lambda ctx, param, typed: [CompletionItem(typed, type="file")])
@click.option("--output", "-o", type=FILE, default="model.tc", show_default=True, help="The artifact to write.")
@click.option("--device", type=click.Choice(CHOICES["device"]), help="[default: where the example inputs are]")
@click.option("--dtype", type=FLOAT_DTYPES, help="Convert the floating-point weights and inputs first.")
@click.option(
    "--arch",
    metavar="A",
    shell_complete=_architectures,
    help="native, avx2, avx512, neon, generic, or sm_90 and the like.  [default: this machine]",
)
@click.option(
    "--input", "inputs", multiple=True, metavar="NAME=SHAPE[:DTYPE]", help="An example: input_ids=1x128:int64."
)
@click.option(
    "--dynamic", multiple=True, metavar="NAME:DIM=SIZE[:MIN..MAX]", help="A size that varies: input_ids:1=seq:1..512."
)
@click.option("--tf32", is_flag=True, help="On CUDA, let float32 matrix products use TF32.")
@click.option(
    "--allow-fallback", is_flag=True, help="Run unsupported operators in PyTorch, which the artifact then needs."
)
@click.option(
    "--math", type=click.Choice(CHOICES["math"]), default="precise", help="fast picks cheaper exp, tanh and erf."
)
@click.option("--inline-kernels", is_flag=True, help="On the CPU, compile the kernels as part of the wrapper.")
@click.option(
    "--quantize", type=click.Choice(CHOICES["quantize"]), help="Store the weights of matrix products in 8 bits."
)
@click.option("--tune", is_flag=True, help="Time candidate schedules here, and add the winners to the tuning file.")
@click.option("--tuning", type=FILE, help="The tuning file to use.  [default with --tune: OUTPUT.tuning.json]")
@click.option(
    "--provenance-level",
    "--provenance",
    "provenance",
    type=click.IntRange(0, 2),
    metavar="LEVEL",
    default=2,
    help="2 keeps everything, 1 drops the pass history, and 0 leaves only keys in the artifact.  [default: 2]",
)
@click.option(
    "--source-root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Store source paths relative to this folder.",
)
@click.option("--dump", type=click.Path(file_okay=False, path_type=Path), help="Write the IR after every pass here.")
@click.option("--quiet", "-q", is_flag=True, help="Print nothing but errors.")
@json_option
@young_collections_only()
def command(
    source: str,
    output: Path,
    dtype: str | None,
    inputs: tuple[str, ...],
    dynamic: tuple[str, ...],
    quiet: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Compile a model into an artifact.

    \b
    SOURCE is one of:
      model.pt2        a program saved by torch.export.save
      file.py[:name]   a function, `model` by default, that returns
                       (module, args), (module, args, kwargs) or an ExportedProgram
      hf:ORG/NAME      a model on Hugging Face

    --input and --dynamic may be repeated. Dimensions that are given the same SIZE name are tied together.
    """
    if output.exists() and any(
        Path(name).exists() and output.samefile(name) for name in (source, source.rpartition(":")[0])
    ):
        raise click.BadParameter(f"{output} is the source, which would be lost", param_hint="--output")
    if not _replaceable(output):
        raise click.BadParameter(f"{output} exists and is not an artifact, so it would be lost", param_hint="--output")

    start = time.perf_counter()
    with redirect_stdout(sys.stderr), show_progress(quiet) as progress:  # the model's own prints are not our output
        progress("Starting PyTorch", 0, 0)
        from toolchain.compiler.package import check_writable
        from toolchain.compiler.sources.load import load_source

        _check_syntax(inputs, dynamic)
        check_writable(output)  # before a download and an export
        progress("Loading and exporting the model", 0, 0)
        program = load_source(source, inputs, dynamic, dtype)
        path = toolchain.build(program, output, progress=progress, **options)
    seconds = time.perf_counter() - start

    with Artifact(path) as artifact:
        document = describe_artifact(artifact, artifact.provenance() if as_json and options["provenance"] else None)
    if as_json:
        print_json({**document, "trace_folder": str(trace_folder(path)), "build_seconds": seconds})
    elif not quiet:
        out = Printer()
        out.line((f"Built {path} in {seconds:.1f} s", "bold green"))
        shown = [(label, text) for label, text in overview(document) if label != "built by"]
        next_step = f"tc run {shlex.quote(str(path))} --profile"
        out.fields(
            [*shown, ("trace", str(trace_folder(path))), ("IR dumps", str(options["dump"] or "")), ("next", next_step)],
            "  ",
        )


def _replaceable(output: Path) -> bool:
    """A slip such as `-o model.pt2` must not destroy a file. A damaged `.tc` file is what a rebuild repairs."""
    if output.suffix == ".tc" or not output.is_file() or not output.stat().st_size:
        return True
    try:
        with Artifact(output):
            return True
    except ArtifactError:
        return False


def _check_syntax(inputs: tuple[str, ...], dynamic: tuple[str, ...]) -> None:
    """A malformed option is wrong usage, unlike one that does not fit the model."""
    from toolchain.compiler.sources.input_specs import DynamicSpec, InputSpec

    try:
        for text in inputs:
            InputSpec.parse(text)
        for text in dynamic:
            DynamicSpec.parse(text)
    except BuildError as error:
        raise click.UsageError(str(error)) from error

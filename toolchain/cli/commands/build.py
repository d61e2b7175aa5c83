"""`tc build`: from a model to an artifact and its trace folder."""

import shlex
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem
from msgspec.structs import asdict

from toolchain.artifact.reader import Artifact
from toolchain.cli.arguments import FILE, FLOAT_DTYPES, json_option
from toolchain.cli.render.inspection import overview
from toolchain.cli.render.output import Printer, print_json
from toolchain.cli.render.progress import show_progress
from toolchain.compiler.options import CHOICES
from toolchain.tools.build import BuildResult, build
from toolchain.tools.builds import inspect_artifact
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
@click.option("--task", type=click.Choice(["generate"]), help="Build a language model for `tc generate`.")
@click.option(
    "--context", type=int, metavar="N", help="The most tokens in a sequence.  [default: the model's, up to 4096]"
)
@click.option("--batch", type=int, metavar="N", help="How many sequences are generated together.  [default: 1]")
@click.option("--tf32", is_flag=True, help="On CUDA, let float32 matrix products use TF32.")
@click.option(
    "--allow-fallback", is_flag=True, help="Run unsupported operators in PyTorch, which the artifact then needs."
)
@click.option(
    "--math", type=click.Choice(CHOICES["math"]), default="precise", help="fast picks cheaper exp, tanh and erf."
)
@click.option(
    "--quantize",
    type=click.Choice(CHOICES["quantize"]),
    help="int8 and int4 round the weights; w8a8 and fp8 round the products' inputs too.",
)
@click.option("--calibrate", type=FILE, help="Inputs or text on which --quantize measures each layer's input.")
@click.option("--keep-float", multiple=True, metavar="MODULE", help="Do not quantise this module. * matches any text.")
@click.option(
    "--max-error", type=float, metavar="E", help="Keep the fewest layers in float that hold the relative L2 error to E."
)
@click.option("--replaceable", is_flag=True, help="Let the weights be replaced later, with no rebuild.")
@click.option("--tune", is_flag=True, help="On CUDA, time candidate schedules and add the fastest to the tuning file.")
@click.option("--tuning", type=FILE, help="The tuning file to use.  [default with --tune: OUTPUT.tuning.json]")
@click.option(
    "--provenance-level",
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
# These two gain nothing, and stay for the scripts that use them.
@click.option("--inline-kernels", is_flag=True, hidden=True)
@click.option("--provenance", "provenance_level", type=click.IntRange(0, 2), hidden=True)
def command(source: str, output: Path, quiet: bool, as_json: bool, **options: Any) -> None:
    """Compile a model into an artifact.

    \b
    SOURCE is one of:
      model.pt2        a program saved by torch.export.save
      file.py[:name]   a function, `model` by default, that returns
                       (module, args), (module, args, kwargs) or an ExportedProgram,
                       or a dict of those, for an artifact with several functions
      hf:ORG/NAME      a model on Hugging Face

    --input, --dynamic and --keep-float may be repeated. Dimensions with the same SIZE name are tied together.
    FUNCTION.NAME names the input of one function alone.
    """
    start = time.perf_counter()
    with redirect_stdout(sys.stderr), show_progress(quiet) as progress:  # the model's own prints are not tc's output
        path = build(source, output, progress=progress, **options)
    seconds = time.perf_counter() - start

    with Artifact(path) as artifact:
        record = artifact.provenance() if as_json and artifact.manifest.provenance else None
        inspection = inspect_artifact(artifact, record)
    result = BuildResult(**asdict(inspection), trace_folder=str(trace_folder(path)), build_seconds=seconds)
    if as_json:
        print_json(result)
    elif not quiet:
        _print_summary(result, options["dump"])


def _print_summary(result: BuildResult, dump: Path | None) -> None:
    out = Printer()
    out.line((f"Built {result.artifact} in {result.build_seconds:.1f} s", "bold green"))
    fields = [(label, text) for label, text in overview(result) if label != "built by"]
    fields += [
        ("trace", result.trace_folder),
        ("IR dumps", str(dump) if dump else ""),
        ("next", f"{_first_command(result)} {shlex.quote(result.artifact)} --profile"),
    ]
    out.fields(fields, "  ")


def _first_command(result: BuildResult) -> str:
    if result.generation is None:
        return "tc run"
    return "tc generate --audio FILE.wav" if result.generation.speech else "tc generate PROMPT"

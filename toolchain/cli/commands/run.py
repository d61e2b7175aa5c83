"""`tc run`: runs an artifact, times it and, with no rebuild, profiles it."""

from pathlib import Path

import click
import orjson

from toolchain.artifact.atomic import Drafts
from toolchain.artifact.tensor_files.formats import write_tensors
from toolchain.cli.arguments import (
    FILE,
    artifact_argument,
    find_artifact,
    json_option,
    optional_record,
    required_record,
    threads_option,
)
from toolchain.cli.destinations import check_destinations
from toolchain.cli.profiling import first_outputs, grouped, starting_inputs, time_model
from toolchain.cli.render.output import print_json
from toolchain.cli.render.profile_tables import print_run
from toolchain.runtime.model import load
from toolchain.trace.profile.chrome import chrome_trace


@click.command("run")
@artifact_argument
@click.option(
    "--inputs", type=FILE, help="An .npz, .npy, .safetensors, JSON or torch.save file.  [default: the example]"
)
@click.option("--output", "-o", type=FILE, help="Write the outputs to this .npz or .safetensors file.")
@threads_option
@click.option("--runs", type=click.IntRange(1), metavar="N", help="Timed runs.  [default: enough for a steady median]")
@click.option("--profile", is_flag=True, help="Time every launch. The next five options imply it.")
@click.option("--by", type=click.Choice(["kernel", "line", "module"]), help="Group the profile.")
@click.option("--memory", is_flag=True, help="Break peak memory down by source line.")
@click.option("--top", type=click.IntRange(1), metavar="N", help="Print only the N largest rows of a table.")
@click.option("--save", type=FILE, help="Write the profile to this JSON file.")
@click.option("--trace", type=FILE, help="Write the profile as a Chrome trace, for Perfetto.")
@click.option("--no-verify", is_flag=True, help="Do not check the weights against their checksum.")
@json_option
def command(
    path: Path | None,
    inputs: Path | None,
    output: Path | None,
    threads: int | None,
    runs: int | None,
    profile: bool,
    by: str | None,
    memory: bool,
    top: int | None,
    save: Path | None,
    trace: Path | None,
    no_verify: bool,
    as_json: bool,
) -> None:
    """Run an artifact, time it, and profile its launches."""
    profile = any([profile, by, memory, top, save, trace])
    if output and output.suffix.lower() not in (".npz", ".safetensors"):
        raise click.BadParameter(f"{output} must end in .npz or .safetensors", param_hint="--output")
    path = find_artifact(path)
    check_destinations(
        {"--output": output, "--save": save, "--trace": trace}, {"the artifact": path, "the file of inputs": inputs}
    )
    with load(path, threads, verify=not no_verify) as model:
        artifact = model.artifact
        record = (
            required_record(artifact) if by in ("line", "module") else optional_record(artifact) if profile else None
        )
        arrays = starting_inputs(artifact, inputs)
        outputs = first_outputs(model, arrays)
        if output:
            write_tensors(output, outputs, {port.name for port in model.manifest.outputs if port.dtype == "bfloat16"})
        document = time_model(model, arrays, outputs, runs, profile, record)
    document |= {"inputs_file": inputs and str(inputs), "output_file": output and str(output)}
    if by:
        document |= grouped(document, record, by)
    with Drafts() as drafts:
        if save:
            drafts.open(save).write(orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))
        if trace:
            drafts.open(trace).write(orjson.dumps(chrome_trace(document)))

    if as_json:
        if not inputs:
            click.echo("Using the example inputs stored at build time.", err=True)
        print_json(document)
    else:
        print_run(document, top, memory, [str(file) for file in (output, save, trace) if file])

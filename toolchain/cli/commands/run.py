"""`tc run`: runs an artifact, times it and, with no rebuild, profiles it."""

from pathlib import Path

import click

from toolchain.cli.arguments import FILE, artifact_argument, find_artifact, function_option, json_option, threads_option
from toolchain.cli.render.output import print_json
from toolchain.cli.render.profile import print_profile, print_timing
from toolchain.tools.profile import measure_latency, profile
from toolchain.trace.profile.document import Grouping, Profile, Timing


@click.command("run")
@artifact_argument
@function_option
@click.option(
    "--inputs", type=FILE, help="An .npz, .npy, .safetensors, JSON or torch.save file.  [default: the example]"
)
@click.option("--output", "-o", type=FILE, help="Write the outputs to this .npz or .safetensors file.")
@threads_option
@click.option("--runs", type=click.IntRange(1), metavar="N", help="Timed runs.  [default: enough for a steady median]")
@click.option("--profile", "with_profile", is_flag=True, help="Time every launch. The next five options imply it.")
@click.option("--by", type=click.Choice(["kernel", "line", "module"]), help="Group the profile.")
@click.option("--memory", is_flag=True, help="Break peak memory down by source line.")
@click.option("--top", type=click.IntRange(1), metavar="N", help="Print only the N largest rows of a table.")
@click.option("--save", type=FILE, help="Write the profile to this JSON file.")
@click.option("--trace", type=FILE, help="Write the profile as a Chrome trace, for Perfetto.")
@click.option("--no-verify", is_flag=True, help="Do not check the weights against their checksum.")
@json_option
def command(
    path: Path | None,
    function: str | None,
    inputs: Path | None,
    output: Path | None,
    threads: int | None,
    runs: int | None,
    with_profile: bool,
    by: Grouping | None,
    memory: bool,
    top: int | None,
    save: Path | None,
    trace: Path | None,
    no_verify: bool,
    as_json: bool,
) -> None:
    """Run an artifact, time it, and profile its launches."""
    path, verify = find_artifact(path), not no_verify
    result: Timing
    if any([with_profile, by, memory, top, save, trace]):
        result = profile(
            path,
            function=function,
            inputs=inputs,
            output=output,
            threads=threads,
            runs=runs,
            by=by,
            save=save,
            trace=trace,
            verify=verify,
        )
    else:
        result = measure_latency(
            path, function=function, inputs=inputs, output=output, threads=threads, runs=runs, verify=verify
        )

    written = [str(file) for file in (output, save, trace) if file]
    if as_json:
        if not inputs:
            click.echo("Using the example inputs stored at build time.", err=True)
        print_json(result)
    elif isinstance(result, Profile):
        print_profile(result, written, top, memory)
    else:
        print_timing(result, written)

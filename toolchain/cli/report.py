"""`tc report`: one self-contained HTML page. It loads no code from the artifact."""

from pathlib import Path

import click
import orjson

from toolchain.artifact.reader import Artifact
from toolchain.cli.arguments import FILE, artifact_argument, find_artifact, required_record
from toolchain.cli.documents import describe_artifact
from toolchain.cli.inspect import overview
from toolchain.errors import ToolchainError
from toolchain.trace.report import render_report


@click.command("report")
@artifact_argument
@click.option("--output", "-o", type=FILE, default="report.html", show_default=True, help="The page to write.")
@click.option("--profile", type=FILE, help="Add the times that `tc run --profile --json` wrote to this file.")
def command(path: Path | None, output: Path, profile: Path | None) -> None:
    """Write an HTML page that links source lines, graphs and code."""
    path = find_artifact(path)
    with Artifact(path) as artifact:
        if output.exists() and output.samefile(path):
            raise click.BadParameter(f"{output} is the artifact, which would be lost", param_hint="--output")
        record = required_record(artifact)
        document = describe_artifact(artifact, record)
        sources = {kernel.name: artifact.kernel_source(kernel.name) or "" for kernel in artifact.manifest.kernels}
    times = _read_times(profile, {launch.key for launch in record.launches}) if profile else None
    page = render_report(path.name, overview(document), record, document["launches"], sources, times)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8")
    click.echo(f"Wrote {output}")


def _read_times(profile: Path, keys: set[str]) -> dict[str, float]:
    data = profile.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        times = {launch["key"]: float(launch["time_us"]) for launch in orjson.loads(text)["launches"]}
    except (ValueError, KeyError, TypeError) as error:
        raise ToolchainError(f"{profile} is not the output of `tc run --profile --json`") from error
    if times.keys() != keys:
        raise ToolchainError(f"{profile} is the profile of another build: its launches are not this artifact's")
    return times

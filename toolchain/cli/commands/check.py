"""`tc check`: a gate for CI. It loads no code from the artifact."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from toolchain.artifact.reader import Artifact
from toolchain.cli.arguments import (
    FILE,
    artifact_argument,
    find_artifact,
    json_option,
    markdown_option,
    one_format,
    source_roots,
)
from toolchain.cli.budgets import COUNT, FIGURES, PERCENT, SIZE, find_settings
from toolchain.cli.documents import Document, totals
from toolchain.cli.render import markdown, units
from toolchain.cli.render.output import Column, Printer, print_json
from toolchain.errors import ArtifactError
from toolchain.trace.record.folder import read_trace_files, trace_folder
from toolchain.trace.record.origins import Fate


@click.command("check")
@artifact_argument
@click.option("--max-launches", type=COUNT, help="Launch sites.")
@click.option("--max-fallbacks", type=COUNT, help="Calls back into PyTorch.")
@click.option("--max-arena", type=SIZE, help="Memory for intermediates, like 64MiB.")
@click.option("--max-weights", type=SIZE, help="The weights.")
@click.option("--max-size", type=SIZE, help="The whole file.")
@click.option("--baseline", type=FILE, help="An earlier artifact: none of those five figures may grow beyond its.")
@click.option("--max-growth", type=PERCENT, help="Growth allowed.  [default: 0]")
@click.option("--config", type=FILE, help="A TOML file with [tool.tc].  [default: the nearest pyproject.toml]")
@click.option("--no-config", is_flag=True, help="Take budgets from the flags alone.")
@json_option
@markdown_option
def command(
    path: Path | None, config: Path | None, no_config: bool, as_json: bool, as_markdown: bool, **flags: Any
) -> None:
    """Check an artifact's integrity and budgets. A breach exits with 1.

    Budgets come from [tool.tc] in pyproject.toml, under the flags' names. A flag overrides the file.
    """
    one_format(as_json, as_markdown)
    if config and no_config:
        raise click.UsageError("--config and --no-config exclude each other")
    path = find_artifact(path)
    file, settings = find_settings(path, () if no_config else source_roots(path, None), config)
    settings |= {name: value for name, value in flags.items() if value is not None}
    baseline = settings.get("baseline")
    if flags["max_growth"] is not None and baseline is None:
        raise click.UsageError("--max-growth needs --baseline")

    checks, figures = _integrity(path)
    if figures:
        checks += [_budget(one, figures[one], settings[name]) for name, one in FIGURES.items() if name in settings]
        checks += _growth(figures, baseline, settings.get("max_growth", 0)) if baseline else []
    document = {
        "artifact": str(path),
        "passed": all(check["passed"] for check in checks),
        "config": file and str(file),
        "baseline": baseline and str(baseline),
        "totals": figures,
        "checks": checks,
    }
    if as_json:
        print_json(document)
    elif as_markdown:
        click.echo("\n".join(_markdown(document)))
    else:
        _print(document)
    if not document["passed"]:
        raise click.exceptions.Exit(1)


def _print(document: Document) -> None:
    out = Printer()
    rows = [["ok" if c["passed"] else "FAILED", units.label(c["name"]), c["detail"]] for c in document["checks"]]
    out.table([Column("", style="bold"), Column(""), Column("", spills=True)], rows)
    if document["config"]:
        out.line((f"Budgets from {document['config']}", "dim"))
    verdict, style = ("passes", "green") if document["passed"] else ("fails", "red")
    out.line((f"{document['artifact']} {verdict}.", style))


def _markdown(document: Document) -> list[str]:
    verdict = "passes" if document["passed"] else "fails"
    rows = [
        ["ok" if check["passed"] else "**FAILED**", units.label(check["name"]), markdown.text(check["detail"])]
        for check in document["checks"]
    ]
    title = f"### tc check: {markdown.code(document['artifact'], in_table=False)} {verdict}"
    return [title, "", *markdown.table(["", "check", "detail"], rows)]


def _budget(name: str, value: int, limit: int) -> Document:
    shown, allowed = units.total(name, value), units.total(name, limit)
    excess = f"over the limit of {allowed} by {units.total(name, value - limit)}"
    detail = f"{shown}, {f'within the limit of {allowed}' if value <= limit else excess}"
    return {"name": name, "passed": value <= limit, "detail": detail, "value": value, "limit": limit}


def _growth(figures: dict[str, int], baseline: Path, percent: float) -> list[Document]:
    try:
        with Artifact(baseline) as earlier:
            before = totals(earlier)
    except ArtifactError as error:
        return [{"name": "baseline", "passed": False, "detail": str(error)}]
    checks = []
    for name in FIGURES.values():
        check = _budget(name, figures[name], before[name] + int(round(before[name] * percent / 100, 6)))
        detail = f"{units.total(name, before[name])} -> {check['detail']}"
        checks.append(check | {"name": f"{name}_growth", "baseline": before[name], "detail": detail})
    return checks


def _integrity(path: Path) -> tuple[list[Document], dict[str, int]]:
    """The checks of the file itself and, if it is whole, its figures."""
    try:
        with Artifact(path) as artifact:
            artifact.verify()
            checks = [{"name": "checksums", "passed": True, "detail": f"all {len(artifact.members)} members are whole"}]
            has_folder = artifact.manifest.build_id is not None and trace_folder(path).exists()
            folder = [_attempt("trace_folder", _check_folder, artifact)] if has_folder else []
            if artifact.manifest.provenance or (folder and folder[0]["passed"]):
                checks.append(_attempt("provenance", _check_provenance, artifact))
            return checks + folder, totals(artifact)
    except ArtifactError as error:
        return [{"name": "checksums", "passed": False, "detail": str(error)}], {}


def _attempt(name: str, check: Callable[[Artifact], str], artifact: Artifact) -> Document:
    try:
        return {"name": name, "passed": True, "detail": check(artifact)}
    except ArtifactError as error:
        return {"name": name, "passed": False, "detail": str(error)}


def _check_folder(artifact: Artifact) -> str:
    files = read_trace_files(trace_folder(artifact.path), artifact.manifest.build_id)
    return f"its {len(files)} files are whole, and of this build"


def _check_provenance(artifact: Artifact) -> str:
    record = artifact.provenance()
    keys = [launch.key for launch in artifact.manifest.launches]
    if keys != [launch.key for launch in record.launches]:
        raise ArtifactError("the manifest and the provenance record list different launches")
    in_wrapper = set(re.findall(r"\[Provenance debug handles\] (\S+)", artifact.wrapper_source() or ""))
    if unshared := in_wrapper.symmetric_difference(keys):
        raise ArtifactError(f"the wrapper and the manifest disagree about {min(unshared)}")
    if empty := [launch.key for launch in record.launches if not launch.costs]:
        raise ArtifactError(f"{empty[0]} lists no node")
    in_regions = {name for node in record.post_grad.values() if node.op in ("cond", "while") for name in node.origins}
    for name, fate in record.fates.items():
        if fate is Fate.COMPUTED and name not in record.pre_to_keys and name not in in_regions:
            raise ArtifactError(f"the node {name} is said to be computed, but no launch lists it")
    return f"{units.counted(len(keys), 'launch')} and {units.counted(len(record.pre_grad), 'node')} are accounted for"

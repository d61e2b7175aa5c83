"""`tc check`: a gate for CI. It loads no code from the artifact."""

import re
from pathlib import Path
from typing import Any

import click

from toolchain.artifact.reader import Artifact
from toolchain.cli import units
from toolchain.cli.arguments import FILE, artifact_argument, find_artifact, json_option
from toolchain.cli.documents import Document, totals
from toolchain.cli.output import Column, Printer, print_json
from toolchain.errors import ArtifactError

_GROWTH = ("launches", "fallbacks", "arena_bytes", "weight_bytes", "file_bytes")


class _Size(click.ParamType):
    name = "size"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i)?)?b?", str(value).strip().lower())
        if not found:
            self.fail(f"{value!r} is not a size. Write it like 4096, 500kB or 1.5GiB.", param, ctx)
        power = " kmgt".index(found[2] or " ")
        return int(float(found[1]) * (1024 if found[3] else 1000) ** power)


@click.command("check")
@artifact_argument
@click.option("--max-launches", "launches", type=click.IntRange(0), metavar="N", help="Launch sites.")
@click.option("--max-fallbacks", "fallbacks", type=click.IntRange(0), metavar="N", help="Calls back into PyTorch.")
@click.option("--max-arena", "arena_bytes", type=_Size(), help="Memory for intermediates, like 64MiB.")
@click.option("--max-weights", "weight_bytes", type=_Size(), help="The weights.")
@click.option("--max-size", "file_bytes", type=_Size(), help="The whole file.")
@click.option("--baseline", type=FILE, help="An earlier artifact: none of those five figures may grow beyond its.")
@click.option("--max-growth", type=click.FloatRange(0, 1e9), metavar="PERCENT", help="Growth allowed.  [default: 0]")
@json_option
def command(
    path: Path | None, baseline: Path | None, max_growth: float | None, as_json: bool, **budgets: int | None
) -> None:
    """Check an artifact's integrity and budgets. A breach exits with 1."""
    if max_growth is not None and baseline is None:
        raise click.UsageError("--max-growth needs --baseline")
    path = find_artifact(path)
    checks, figures = _integrity(path)
    if figures:
        checks += [_budget(name, figures[name], limit) for name, limit in budgets.items() if limit is not None]
    if figures and baseline is not None:
        with Artifact(baseline) as earlier:
            before = totals(earlier)
        for name in _GROWTH:
            limit = int(before[name] * (100 + (max_growth or 0)) / 100)
            checks.append(_budget(name, figures[name], limit) | {"name": f"{name}_growth", "baseline": before[name]})

    passed = all(check["passed"] for check in checks)
    if as_json:
        print_json({"artifact": str(path), "passed": passed, "checks": checks})
    else:
        out = Printer()
        rows = [["ok" if c["passed"] else "FAILED", units.label(c["name"]), c["detail"]] for c in checks]
        out.table([Column("", style="bold"), Column(""), Column("", spills=True)], rows)
        out.line((f"{path} {'passes' if passed else 'fails'}.", "green" if passed else "red"))
    if not passed:
        raise click.exceptions.Exit(1)


def _budget(name: str, value: int, limit: int) -> Document:
    shown, allowed = units.total(name, value), units.total(name, limit)
    excess = f"over the limit of {allowed} by {units.total(name, value - limit)}"
    detail = f"{shown}, {f'within the limit of {allowed}' if value <= limit else excess}"
    return {"name": name, "passed": value <= limit, "detail": detail, "value": value, "limit": limit}


def _integrity(path: Path) -> tuple[list[Document], dict[str, int]]:
    """The checks of the file itself and, if it is whole, its figures."""
    checks = []
    name = "checksums"
    try:
        with Artifact(path) as artifact:
            artifact.verify()
            checks.append({"name": name, "passed": True, "detail": f"all {len(artifact.members)} members are whole"})
            if artifact.manifest.provenance:
                name = "provenance"
                checks.append({"name": name, "passed": True, "detail": _check_provenance(artifact)})
            return checks, totals(artifact)
    except ArtifactError as error:
        return [*checks, {"name": name, "passed": False, "detail": str(error)}], {}


def _check_provenance(artifact: Artifact) -> str:
    record = artifact.provenance()
    keys = [launch.key for launch in artifact.manifest.launches]
    if keys != [launch.key for launch in record.launches]:
        raise ArtifactError("the manifest and the provenance record list different launches")
    in_wrapper = set(re.findall(r"\w+:\d+", artifact.wrapper_source() or ""))
    if missing := [key for key in keys if key not in in_wrapper]:
        raise ArtifactError(f"the wrapper does not mention {missing[0]}")
    return f"{units.counted(len(keys), 'launch')} and {units.counted(len(record.pre_grad), 'node')} are accounted for"

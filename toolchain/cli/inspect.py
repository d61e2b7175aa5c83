"""`tc inspect`: what an artifact takes, gives and launches. It loads no code from the artifact."""

from pathlib import Path

import click

from toolchain.artifact.reader import Artifact
from toolchain.cli import units
from toolchain.cli.arguments import artifact_argument, find_artifact, json_option, optional_record
from toolchain.cli.documents import Document, describe_artifact
from toolchain.cli.output import Column, Printer, print_json


@click.command("inspect")
@artifact_argument
@json_option
def command(path: Path | None, as_json: bool) -> None:
    """Show an artifact's signature, memory and launches."""
    with Artifact(find_artifact(path)) as artifact:
        document = describe_artifact(artifact, optional_record(artifact))
    if as_json:
        print_json(document)
        return
    out = Printer()
    out.fields(overview(document))
    for part in ("inputs", "outputs"):
        out.heading(part.capitalize())
        rows = [[port["name"], units.tensor(port), "mutated" * port["mutated"]] for port in document[part]]
        out.table([Column("", style="cyan"), Column(""), Column("")], rows, "  ")
    if document["symbols"]:
        out.heading("Dynamic sizes (the other figures are for the example's)")
        out.table([Column("", style="cyan"), Column(""), Column("")], [*map(_symbol_row, document["symbols"])], "  ")
    out.heading("Launches")
    print_launches(out, document["launches"])


def overview(document: Document) -> list[tuple[str, str]]:
    launches = document["launches"]
    memory = [
        f"{units.size(document[f'{part}_bytes'])} {label}" for part, label in _MEMORY if document[f"{part}_bytes"]
    ]
    producer = ", ".join(f"{name} {version}" for name, version in document["producer"].items())
    fallbacks = ", ".join(document["fallback_ops"])
    work = units.flops(sum(launch["flops"] for launch in launches))
    return [
        ("artifact", f"{document['artifact']}, {units.size(document['file_bytes'])}"),
        ("device", f"{document['device']} ({document['arch']}{', TF32' * document['tf32']}) on {document['machine']}"),
        (
            "work",
            f"{units.counted(len(launches), 'launch')} of {units.counted(len(document['kernels']), 'kernel')}, {work}",
        ),
        ("memory", ", ".join(memory)),
        ("runtime", f"needs PyTorch, for {fallbacks}" if document["needs_pytorch"] else "standalone"),
        ("built by", f"{producer}; format {document['format_version']}, provenance level {document['provenance']}"),
    ]


_MEMORY = (("weight", "of weights"), ("arena", "arena"), ("state", "of state"))


def print_launches(out: Printer, launches: list[Document]) -> None:
    columns = [
        Column("work", right=True),
        Column("moved", right=True),
        Column("launch", style="cyan"),
        Column("module", spills=True),
        Column("line", style="green", spills=True),
        Column("resources", style="dim", spills=True),
    ]
    rows = [
        [
            units.flops(launch["flops"]),
            units.size(launch["bytes"]),
            launch["key"],
            units.module(launch["module"]),
            units.place(launch["line"]),
            units.resources(launch),
        ]
        for launch in launches
    ]
    out.table(columns, rows)


def _symbol_row(symbol: Document) -> list[str]:
    note = "depends on the data" if symbol["from_data"] else f"example {symbol['example']}"
    return [symbol["name"], units.span(symbol), note]

"""`tc inspect`: what an artifact takes, gives and launches. It loads no code from the artifact."""

from pathlib import Path

import click

from toolchain.cli.arguments import artifact_argument, find_artifact, json_option
from toolchain.cli.builds import graph_option, open_build, print_limits
from toolchain.cli.render import units
from toolchain.cli.render.output import Column, Printer, print_json
from toolchain.trace.query.build_view import Document

_FORMATS = {
    "aotinductor": "an AOTInductor package",
    "torch_trace": "a TORCH_TRACE log",
    "trace_folder": "a trace folder",
}


@click.command("inspect")
@artifact_argument
@graph_option
@json_option
def command(path: Path | None, graph: int | None, as_json: bool) -> None:
    """Show an artifact's signature, memory and launches.

    ARTIFACT may also be a trace folder, an AOTInductor .pt2 or a TORCH_TRACE log.
    """
    with open_build(find_artifact(path), graph) as build:
        document = build.document
    if as_json:
        print_json(document)
        return
    out = Printer()
    out.fields(overview(document) if document["format"] == "tc" else _foreign_overview(document))
    for part in filter(document.get, ("inputs", "outputs")):
        out.heading(part.capitalize())
        rows = [[port["name"], units.tensor(port), "mutated" * port["mutated"]] for port in document[part]]
        out.table([Column("", style="cyan"), Column(""), Column("")], rows, "  ")
    if document["symbols"]:
        out.heading("Dynamic sizes (the other figures are for the example's)")
        out.table([Column("", style="cyan"), Column(""), Column("")], [*map(_symbol_row, document["symbols"])], "  ")
    out.heading("Launches")
    print_launches(out, document["launches"])
    print_limits(out, build)


def overview(document: Document) -> list[tuple[str, str]]:
    launches = document["launches"]
    memory = [
        f"{units.size(document[f'{part}_bytes'])} {label}" for part, label in _MEMORY if document[f"{part}_bytes"]
    ]
    producer = ", ".join(f"{name} {version}" for name, version in document["producer"].items())
    fallbacks = ", ".join(document["fallback_ops"])
    work = units.flops(sum(launch["flops"] for launch in launches))
    lossy = {
        "TF32": document["tf32"],
        "fast math": document["math"] == "fast",
        f"{document['quantize']} weights": document["quantize"],
    }
    traits = ", ".join([document["arch"], *(name for name, used in lossy.items() if used)])
    return [
        ("artifact", f"{document['artifact']}, {units.size(document['file_bytes'])}"),
        ("device", f"{document['device']} ({traits}) on {document['machine']}"),
        (
            "work",
            f"{units.counted(len(launches), 'launch')} of {units.counted(len(document['kernels']), 'kernel')}, {work}",
        ),
        ("memory", ", ".join(memory)),
        ("runtime", f"needs PyTorch, for {fallbacks}" if document["needs_pytorch"] else "standalone"),
        ("built by", f"{producer}; format {document['format_version']}, provenance level {document['provenance']}"),
    ]


def _foreign_overview(document: Document) -> list[tuple[str, str]]:
    launches, weights = document["launches"], document["weight_bytes"]
    kernels = units.counted(len(document["kernels"]), "generated kernel")
    calls = units.counted(sum(launch["kind"] == "library" for launch in launches), "library call")
    return [
        ("build", f"{document['artifact']}, {_FORMATS[document['format']]}"),
        ("device", (document["device"] or "") + (f" ({document['arch']})" if document["arch"] else "")),
        ("work", f"{units.counted(len(launches), 'launch')}: {kernels}, {calls}"),
        ("memory", "" if weights is None else f"{units.size(weights)} of weights"),
        ("built by", ", ".join(f"{name} {version}" for name, version in document["producer"].items())),
    ]


_MEMORY = (("weight", "of weights"), ("arena", "arena"), ("state", "of state"))


def print_launches(out: Printer, launches: list[Document]) -> None:
    columns = [
        Column("time", right=True),
        Column("work", right=True),
        Column("moved", right=True),
        Column("launch", style="cyan"),
        Column("module", spills=True),
        Column("line", style="green", spills=True),
        Column("resources", style="dim", spills=True),
    ]
    rows = [
        [
            units.duration(launch["time_us"]) if "time_us" in launch else "",
            "" if launch["flops"] is None else units.flops(launch["flops"]),
            "" if launch["bytes"] is None else units.size(launch["bytes"]),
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

"""`tc provenance`: from a launch to its source lines, and from a line, module or node to its launches."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import click

from toolchain.cli.arguments import (
    FILE,
    artifact_argument,
    find_artifact,
    json_option,
    source_root_option,
    source_roots,
)
from toolchain.cli.builds import graph_option, open_build, print_limits
from toolchain.cli.commands.inspect import print_launches
from toolchain.cli.render.explanation import print_idle_nodes, print_launch, print_node
from toolchain.cli.render.listing import describe_listing, print_listings
from toolchain.cli.render.output import Printer, print_json
from toolchain.trace.profile.saved import load_profile
from toolchain.trace.query.annotated_source import listings
from toolchain.trace.query.build_view import Build, Document
from toolchain.trace.query.fusion_boundaries import boundaries
from toolchain.trace.query.queries import Answer, QueryError, Readers, answer, files_named, keys_of
from toolchain.trace.record.folder import launch_information
from toolchain.trace.record.origins import PreGradNode
from toolchain.trace.record.pass_history import PASS_MEANINGS
from toolchain.trace.record.record import Provenance, format_stack, headline_frame

_DETAILED = 2
_LISTED = 24
_BUILD_SUFFIXES = (".tc", ".pt2", ".log", ".trace")


@click.command("provenance")
@click.argument("query")
@artifact_argument
@click.option("--source", is_flag=True, help="Show the source lines of the matches, with launches in the margin.")
@click.option("--profile", type=FILE, help="Add times, from a profile that `tc run --save` wrote.")
@click.option("--all", "everything", is_flag=True, help="Show every match in full, and whole source files.")
@click.option("--code/--no-code", default=None, help="Show the generated code.  [default: if one kernel matches]")
@source_root_option
@graph_option
@json_option
def command(
    query: str,
    path: Path | None,
    source: bool,
    profile: Path | None,
    everything: bool,
    code: bool | None,
    source_root: Path | None,
    graph: int | None,
    as_json: bool,
) -> None:
    """Trace a launch to its source lines, or a line to its launches.

    \b
    QUERY is one of:
      cpp_fused_addmm_gelu_2:5   a launch's key, or its handle alone: 5
      cpp_fused_addmm_gelu_2     a kernel, with all of its launches
      linear_3                   a pre-grad or post-grad node
      encoder.layer.0            a module and all below it
      model.py:42                a source line, at any depth of the stack; or a range: model.py:40-50
      model.py                   a file, shown with launches in the margin

    * and ? are wildcards in names. A name with several meanings gives them all: put kernel:, pre:, post: or module:
    before it to pick one. ARTIFACT may also be a trace folder, an AOTInductor .pt2 or a TORCH_TRACE log.
    """
    if query.endswith(_BUILD_SUFFIXES) and Path(query).exists() and not (path and path.suffix in _BUILD_SUFFIXES):
        if path or not source:
            raise click.UsageError(f"the query comes first: tc provenance {path or 'QUERY'} {query}")
        query, path = "kernel:*", Path(query)
    path = find_artifact(path)
    with open_build(path, graph, needs_record=True) as build:
        record = build.record
        assert record is not None
        times = load_profile(profile, build.launches).times if profile else {}
        found = _answer(build, record, query)
        document = _describe(build, record, query, found, times, code is not False)
    files = files_named(record, query.strip().removeprefix("line:")) if found.kinds == ("line",) else set()
    if source or files:
        shown = listings(record, found.launches, times, source_roots(path, source_root), files, everything)
        document["sources"] = [describe_listing(listing, bool(profile)) for listing in shown]
    if as_json:
        print_json(document)
        return
    out = Printer()
    if "sources" in document:
        print_listings(out, document["sources"], sum(times.values()) if profile else None)
        if everything or len(found.launches) <= _LISTED:
            out.line()
            print_launches(out, document["launches"])
    else:
        _print_matches(out, build, record, found, document, everything)
    for kernel in document["kernels"] if code or (len(document["kernels"]) == 1 and "sources" not in document) else ():
        out.heading(f"Generated code of {kernel['name']}")
        out.code(kernel["source"], kernel["language"])
    print_limits(out, build)


def _answer(build: Build, record: Provenance, query: str) -> Answer:
    try:
        return answer(record, query)
    except QueryError as error:
        if build.is_foreign:
            raise QueryError(f"{error}\n{build.document['artifact']} has no module paths to look in.") from error
        raise


def _describe(
    build: Build, record: Provenance, query: str, found: Answer, times: Mapping[str, float], code: bool
) -> Document:
    apart: dict[str, list[Document]] = {}
    for boundary in boundaries(build):
        for key in (boundary["later"], boundary["earlier"]):
            apart.setdefault(key, []).append(boundary)
    readers = Readers(record)
    names = {launch.name for launch in found.launches}
    return {
        "query": query,
        "matched": found.kinds,
        "launches": [
            build.launches[launch.key]
            | launch_information(record, launch)
            | {"not_fused": apart.get(launch.key, [])}
            | ({"time_us": times[launch.key]} if times else {})
            for launch in found.launches
        ],
        "nodes": [_describe_node(record, readers, node) for node in found.nodes],
        "read_by": [] if found.launches else readers.of(found.post_grad),
        "kernels": [
            {"name": kernel["name"], "language": kernel["language"], "source": source}
            for kernel in build.document["kernels"]
            if code and kernel["name"] in names and (source := build.code(kernel["name"]))
        ],
        "lacks": build.document["lacks"],
    }


def _describe_node(record: Provenance, readers: Readers, node: PreGradNode) -> Document:
    line, keys = headline_frame(node.stack), keys_of(record, node.name)
    post_grad = record.pre_to_post.get(node.name, [])
    history = [
        {
            "pass": step.name,
            "meaning": PASS_MEANINGS.get(step.name, "rewritten"),
            "removed": step.removed,
            "added": step.added,
            "partners": step.partners,
        }
        for step in (record.history or {}).get(node.name, ())
    ]
    return {
        "name": node.name,
        "op": node.op,
        "fate": record.fates[node.name].value,
        "module": node.module,
        "line": asdict(line) if line else None,
        "stack_trace": format_stack(node.stack),
        "post_grad_nodes": post_grad,
        "launches": keys,
        "read_by": [] if keys or not post_grad else readers.of(post_grad),
        "history": None if record.history is None else history,
    }


def _print_matches(
    out: Printer, build: Build, record: Provenance, found: Answer, document: Document, everything: bool
) -> None:
    query, nodes = document["query"], document["nodes"]
    if len(found.kinds) > 1 and not build.is_foreign and "*" not in query:
        readings = " or ".join(f"{kind}:{query}" for kind in found.kinds)
        out.paragraph(f"{query} has several meanings, and all are shown. For one, ask for {readings}.", style="dim")
        out.line()
    in_full = len(nodes) <= _DETAILED or (everything and "pre" in found.kinds)
    for position, node in enumerate(nodes if in_full else ()):
        print_node(out, node)
        if found.launches or position + 1 < len(nodes):
            out.line()
    if in_full and nodes and record.history is None and not build.is_foreign:
        out.paragraph("Pass history is kept only at provenance level 2.", style="dim")
    if everything or len(found.launches) <= _DETAILED:
        for position, (launch, entry) in enumerate(zip(found.launches, document["launches"])):
            if position:
                out.line()
            print_launch(out, build, record, launch, entry)
    else:
        print_launches(out, document["launches"])
        out.line()
        out.paragraph(f"{len(found.launches)} launches. Ask for one key, or add --all, for nodes and stacks.")
    if not in_full and (idle := [node for node in nodes if not node["launches"]]):
        if found.launches:
            out.line()
        print_idle_nodes(out, idle, everything)
    if not nodes and not found.launches:
        readers = f" It is read by {', '.join(document['read_by'])}." if document["read_by"] else ""
        out.paragraph(f"It is an input, a weight or a state, so no launch computes it.{readers}")

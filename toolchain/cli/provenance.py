"""`tc provenance`: from a launch to its source lines, and from a line, module or node to its launches."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path

import click

from toolchain.artifact.reader import Artifact
from toolchain.cli import units
from toolchain.cli.arguments import artifact_argument, find_artifact, json_option, required_record
from toolchain.cli.documents import Document, describe_launch
from toolchain.cli.inspect import print_launches
from toolchain.cli.output import Column, Printer, print_json
from toolchain.trace.folder import launch_information
from toolchain.trace.origins import Frame, PreGradNode
from toolchain.trace.queries import FATE_MEANINGS, Answer, answer, keys_of
from toolchain.trace.record import LaunchRecord, Provenance, format_stack, headline_frame

_DETAILED_LAUNCHES = 2
_LISTED_NODES = 12


@click.command("provenance")
@click.argument("query")
@artifact_argument
@click.option("--all", "everything", is_flag=True, help="Show every match in full, however many there are.")
@click.option("--code/--no-code", default=None, help="Show the generated code.  [default: if one kernel matches]")
@json_option
def command(query: str, path: Path | None, everything: bool, code: bool | None, as_json: bool) -> None:
    """Trace a launch to its source lines, or a line to its launches.

    \b
    QUERY is one of:
      cpp_fused_addmm_gelu_2:5   a launch's key, or its handle alone: 5
      cpp_fused_addmm_gelu_2     a kernel, with all of its launches
      linear_3                   a pre-grad or post-grad node
      encoder.layer.0            a module and all below it; * is a wildcard
      model.py:42                a source line, at any depth of the stack

    A name with several meanings gives them all. Put kernel:, pre:, post: or module: before it to pick one.
    """
    if query.endswith(".tc") and Path(query).is_file() and not (path and path.is_file()):
        raise click.UsageError(f"the query comes first: tc provenance {path or 'QUERY'} {query}")
    with Artifact(find_artifact(path)) as artifact:
        record = required_record(artifact)
        found = answer(record, query)
        document = _describe(artifact, record, query, found, code is not False)
    if as_json:
        print_json(document)
        return

    out = Printer()
    if len(found.kinds) > 1:
        readings = " or ".join(f"{kind}:{query}" for kind in found.kinds)
        out.paragraph(f"{query} has several meanings, and all are shown. For one, ask for {readings}.", style="dim")
        out.line()
    if everything or len(found.launches) <= _DETAILED_LAUNCHES:
        for position, (launch, entry) in enumerate(zip(found.launches, document["launches"])):
            if position:
                out.line()
            _print_launch(out, record, launch, entry)
    else:
        print_launches(out, document["launches"])
        out.line()
        out.paragraph(f"{len(found.launches)} launches. Ask for one key, or add --all, for nodes and stacks.")
    _print_fates(out, record, found, everything)
    if code or len(document["kernels"]) == 1:
        for kernel in document["kernels"]:
            out.heading(f"Generated code of {kernel['name']}")
            out.code(kernel["source"], kernel["language"])


def _describe(artifact: Artifact, record: Provenance, query: str, found: Answer, code: bool) -> Document:
    manifest = artifact.manifest
    kernels = [manifest.kernel(name) for name in dict.fromkeys(launch.name for launch in found.launches)]
    return {
        "query": query,
        "matched": found.kinds,
        "launches": [
            describe_launch(manifest, manifest.launches[launch.handle - 1], record) | launch_information(record, launch)
            for launch in found.launches
        ],
        "nodes": [_describe_node(record, node) for node in found.nodes],
        "kernels": [
            {"name": kernel.name, "language": kernel.language, "source": artifact.kernel_source(kernel.name)}
            for kernel in kernels
            if kernel and code
        ],
    }


def _describe_node(record: Provenance, node: PreGradNode) -> Document:
    line = headline_frame(node.stack)
    return {
        "name": node.name,
        "op": node.op,
        "fate": record.fates[node.name].value,
        "module": node.module,
        "line": asdict(line) if line else None,
        "stack_trace": format_stack(node.stack),
        "post_grad_nodes": record.pre_to_post.get(node.name, []),
        "launches": keys_of(record, node.name),
    }


def _print_launch(out: Printer, record: Provenance, launch: LaunchRecord, entry: Document) -> None:
    headline, line = record.headline(launch), entry["line"]
    twins = [str(other.handle) for other in record.launches if other.name == launch.name and other is not launch]
    out.line((launch.key, "bold cyan"))
    out.fields(
        [
            ("module", _module_with_type(headline) if headline else ""),
            ("also in", ", ".join(map(units.module, entry["modules"][1:]))),
            ("line", f"{units.place(line)}  {line['text']}" if line else ""),
            ("work", f"{entry['kind']}, {units.flops(entry['flops'])}, {units.size(entry['bytes'])} moved"),
            ("resources", units.resources(entry)),
            ("same code", f"{'handles' if len(twins) > 1 else 'handle'} {', '.join(twins)}" if twins else ""),
        ],
        "  ",
    )
    _print_pre_grad(out, record, launch)
    out.heading("Post-grad nodes")
    text = record.post_grad_text.split("\n")
    for name in sorted(launch.nodes, key=lambda name: record.post_grad_lines.get(name, 0)):
        number = record.post_grad_lines.get(name)
        out.paragraph(name if number is None else text[number].strip(), "  ", hanging="    ")
    _print_stacks(out, record, launch)
    if launch.refusals:
        out.heading("Why it did not join an earlier launch")
        for refusal in launch.refusals:
            out.paragraph(refusal, "  ", hanging="  ")


def _module_with_type(node: PreGradNode) -> str:
    kind = node.module_type.rpartition(".")[2]
    return units.module(node.module) + (f"  [{kind}]" if kind else "")


def _print_pre_grad(out: Printer, record: Provenance, launch: LaunchRecord) -> None:
    shares = {node.name: share for node, share in record.shares(launch)}
    out.heading("Pre-grad nodes, with their estimated share of the work")
    rows = [
        [_percent(shares[node.name]) if node.name in shares else record.fates[node.name], *_node_cells(node)]
        for node in record.origins(launch)
    ]
    out.table([Column("", right=True), *_NODE_COLUMNS], rows, "  ")
    if not rows:
        out.line("  none: the launch copies a tensor that the model returns or stores unchanged")


def _percent(share: float) -> str:
    return "<1%" if share < 0.005 else f"{share:.0%}"


_NODE_COLUMNS = (Column(""), Column("", style="dim", clips=True), Column("", style="green", spills=True))


def _node_cells(node: PreGradNode) -> list[str]:
    line = headline_frame(node.stack)
    return [node.name, node.op, units.place(asdict(line) if line else None)]


def _print_stacks(out: Printer, record: Provenance, launch: LaunchRecord) -> None:
    """The stacks as one tree, so that the frames they share are printed once."""
    ends: dict[tuple[Frame, ...], list[str]] = {}
    for node in record.origins(launch):
        if node.stack:
            ends.setdefault(node.stack, []).append(node.name)
    if ends:
        out.heading("Stack, outermost call first")
    previous: tuple[Frame, ...] = ()
    for stack, names in ends.items():
        shared = next((k for k, pair in enumerate(zip(stack, previous)) if pair[0] != pair[1]), len(previous))
        for depth in range(min(shared, len(stack) - 1), len(stack)):
            frame, indent = stack[depth], " " * (2 + min(depth, 16))
            nodes = f"  <- {', '.join(names)}" if depth == len(stack) - 1 else ""
            out.paragraph(f"{units.place(asdict(frame))} in {frame.function}{nodes}", indent, "green", "      ")
            if frame.text:
                out.paragraph(frame.text, indent + "    ", hanging="  ")
        previous = stack


def _print_fates(out: Printer, record: Provenance, found: Answer, everything: bool) -> None:
    idle = [node for node in found.nodes if not keys_of(record, node.name)]
    if not idle:
        if not found.launches:
            out.line("It is an input, a weight or a state, so no launch computes it.")
        return
    if found.launches:
        out.line()
    out.line(("Nodes with no launch", "bold"))
    for fate, count in Counter(record.fates[node.name] for node in idle).items():
        nodes = [node for node in idle if record.fates[node.name] is fate]
        shown = nodes if everything else nodes[:_LISTED_NODES]
        out.paragraph(FATE_MEANINGS[fate], "  ")
        out.table(_NODE_COLUMNS, [_node_cells(node) for node in shown], "    ")
        if count > len(shown):
            out.line(f"    and {count - len(shown)} more, which --all lists")

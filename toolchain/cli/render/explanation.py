"""Puts the document of `tc provenance` into words: a launch in full, and what became of nodes."""

from collections.abc import Sequence
from dataclasses import asdict

from toolchain.cli.render import units
from toolchain.cli.render.output import Column, Printer
from toolchain.trace.query.build_view import Build, Document
from toolchain.trace.query.queries import FATE_MEANINGS
from toolchain.trace.record.origins import Fate, Frame, PreGradNode
from toolchain.trace.record.pass_history import DECOMPOSE
from toolchain.trace.record.record import LaunchRecord, Provenance, headline_frame

_LISTED_NODES = 12
_NODE_COLUMNS = (Column(""), Column("", style="dim", clips=True), Column("", style="green", spills=True))


def print_launch(out: Printer, build: Build, record: Provenance, launch: LaunchRecord, entry: Document) -> None:
    headline, line = record.headline(launch), entry["line"]
    twins = [str(other.handle) for other in record.launches if other.name == launch.name and other is not launch]
    work = "" if entry["flops"] is None else f", {units.flops(entry['flops'])}, {units.size(entry['bytes'])} moved"
    out.line((launch.key, "bold cyan"))
    out.fields(
        [
            ("module", _module_with_type(headline) if headline and not build.is_foreign else ""),
            ("also in", ", ".join(map(units.module, entry["modules"][1:]))),
            ("line", f"{units.place(line)}  {line['text']}" if line else ""),
            ("work", entry["kind"] + work),
            ("time", units.duration(entry["time_us"]) if "time_us" in entry else ""),
            ("resources", units.resources(entry)),
            ("same code", f"{'handles' if len(twins) > 1 else 'handle'} {', '.join(twins)}" if twins else ""),
        ],
        "  ",
    )
    _print_pre_grad(out, record, launch, not build.is_foreign)
    _print_passes(out, record, launch)
    out.heading("Post-grad nodes")
    text = record.post_grad_text.split("\n")
    for name in sorted(launch.nodes, key=lambda name: record.post_grad_lines.get(name, 0)):
        number = record.post_grad_lines.get(name)
        out.paragraph(name if number is None else text[number].strip(), "  ", hanging="    ")
    _print_stacks(out, record, launch)
    if entry["not_fused"]:
        out.heading("Why it is not fused with its neighbours")
    for boundary in entry["not_fused"]:
        neighbour = boundary["earlier" if boundary["later"] == launch.key else "later"]
        side = "after" if boundary["later"] == launch.key else "before"
        out.paragraph(f"{side} {neighbour}: " * bool(neighbour) + boundary["reason"], "  ", hanging="  ")


def _module_with_type(node: PreGradNode) -> str:
    kind = node.module_type.rpartition(".")[2]
    return units.module(node.module) + (f"  [{kind}]" if kind else "")


def _print_pre_grad(out: Printer, record: Provenance, launch: LaunchRecord, has_costs: bool) -> None:
    shares = {node.name: "<1%" if share < 0.005 else f"{share:.0%}" for node, share in record.shares(launch)}
    out.heading("Pre-grad nodes" + ", with their estimated share of the work" * has_costs)
    rows = []
    for node in record.origins(launch):
        line = headline_frame(node.stack)
        share = shares.get(node.name, record.fates[node.name].value) * has_costs
        rows.append([share, node.name, node.op, units.place(asdict(line) if line else None)])
    out.table([Column("", right=True), *_NODE_COLUMNS], rows, "  ")
    if not rows:
        out.line("  none" + ": the launch copies a tensor that the model returns or stores unchanged" * has_costs)


def _print_passes(out: Printer, record: Provenance, launch: LaunchRecord) -> None:
    rewritten: dict[str, list[str]] = {}
    for node in record.origins(launch):
        for step in (record.history or {}).get(node.name, ()):
            if step.name != DECOMPOSE:
                rewritten.setdefault(step.name, []).append(node.name)
    if rewritten:
        out.heading("Passes that rewrote them")
        out.fields([(name, ", ".join(nodes)) for name, nodes in rewritten.items()], "  ")


def _print_stacks(out: Printer, record: Provenance, launch: LaunchRecord) -> None:
    """The stacks as one tree, so that the frames they share are printed once."""
    ends: dict[tuple[Frame, ...], list[str]] = {stack: [] for stack in launch.stacks}
    for node in record.origins(launch):
        if node.stack in ends or (node.stack and not launch.stacks):
            ends.setdefault(node.stack, []).append(node.name)
    if ends:
        out.heading("Stack, outermost call first")
    previous: tuple[Frame, ...] = ()
    for stack, names in ends.items():
        shared = next((k for k, pair in enumerate(zip(stack, previous)) if pair[0] != pair[1]), len(previous))
        for depth in range(min(shared, len(stack) - 1), len(stack)):
            frame, indent = stack[depth], " " * (2 + min(depth, 16))
            nodes = f"  <- {', '.join(names)}" if names and depth == len(stack) - 1 else ""
            out.paragraph(f"{units.place(asdict(frame))} in {frame.function}{nodes}", indent, "green", "      ")
            if frame.text:
                out.paragraph(frame.text, indent + "    ", hanging="  ")
        previous = stack


def print_node(out: Printer, node: Document) -> None:
    """One pre-grad node in full: its fate, and the passes that led there."""
    line, fate = node["line"], Fate(node["fate"])
    is_launched = fate is Fate.COMPUTED and node["launches"]
    out.line((node["name"], "bold cyan"), f"  {node['op']}")
    out.fields(
        [
            ("line", f"{units.place(line)}  {line['text']}" if line else ""),
            ("fate", "computed" if is_launched else FATE_MEANINGS[fate]),
            ("launches", ", ".join(node["launches"])),
            ("read by", ", ".join(node["read_by"])),
            *((step["pass"], _step(step)) for step in node["history"] or ()),
        ],
        "  ",
    )


def _step(step: Document) -> str:
    removed, added = ", ".join(step["removed"]), ", ".join(step["added"])
    change = f" ({removed} -> {added or 'nothing'})" if removed and removed != added else ""
    change = f": {added}" if step["pass"] == DECOMPOSE else change
    return step["meaning"] + change + (f", shared with {', '.join(step['partners'])}" if step["partners"] else "")


def print_idle_nodes(out: Printer, nodes: Sequence[Document], everything: bool) -> None:
    out.line(("Nodes with no launch", "bold"))
    for fate in dict.fromkeys(node["fate"] for node in nodes):
        alike = [node for node in nodes if node["fate"] == fate]
        shown = alike if everything else alike[:_LISTED_NODES]
        out.paragraph(FATE_MEANINGS[Fate(fate)], "  ")
        out.table(_NODE_COLUMNS, [[node["name"], node["op"], units.place(node["line"])] for node in shown], "    ")
        if len(alike) > len(shown):
            out.line(f"    and {len(alike) - len(shown)} more, which --all lists")

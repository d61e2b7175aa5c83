"""The text that `tc provenance` prints: launches in full or as a table, what became of nodes, and source lines."""

from collections.abc import Sequence

from toolchain.cli.render.inspection import print_lacks, print_launches
from toolchain.cli.render.listing import print_listings
from toolchain.cli.render.output import Column, Printer
from toolchain.tools.provenance import Explanation, Operation, PassRewrite, ProvenanceResult, TracedLaunch, TracedNode
from toolchain.trace import units
from toolchain.trace.record.origins import FATE_MEANINGS, Fate, Frame, PreGradNode
from toolchain.trace.record.pass_history import DECOMPOSE
from toolchain.trace.record.record import LaunchRecord, Provenance, user_frame

_MOST_IN_FULL = 2
_MOST_UNDER_SOURCE = 24
_MOST_IDLE_NODES = 12
_NODE_COLUMNS = (Column(""), Column("", style="dim", clips=True), Column("", style="green", wraps=True))


def print_provenance(explanation: Explanation, everything: bool, always_code: bool) -> None:
    out, result = Printer(), explanation.result
    if result.sources is None:
        _print_matches(out, explanation, everything)
    else:
        print_listings(out, result.sources, explanation.total_us)
        if everything or len(result.launches) <= _MOST_UNDER_SOURCE:
            out.line()
            _print_table(out, result)
    if always_code or (len(result.kernels) == 1 and result.sources is None):
        for kernel in result.kernels:
            out.heading(f"Generated code of {kernel.name}")
            out.code(kernel.source, kernel.language)
    if result.trace:
        out.line()
        out.paragraph(result.trace.described())
    print_lacks(out, explanation.inspection)


def _print_table(out: Printer, result: ProvenanceResult) -> None:
    times_us = {launch.key: launch.time_us for launch in result.launches if launch.time_us is not None}
    print_launches(out, result.launches, times_us)


def _print_matches(out: Printer, explanation: Explanation, everything: bool) -> None:
    result, record = explanation.result, explanation.record
    query, nodes, launches = result.query, result.nodes, result.launches
    is_tc = explanation.inspection.format in ("tc", "trace_folder")
    if len(result.matched) > 1 and is_tc and "*" not in query:
        readings = " or ".join(f"{kind}:{query}" for kind in result.matched)
        out.paragraph(f"{query} has several meanings, and all are shown. For one, ask for {readings}.", style="dim")
        out.line()

    nodes_in_full = len(nodes) <= _MOST_IN_FULL or (everything and "pre" in result.matched)
    if nodes_in_full:
        for node in nodes:
            _print_node(out, node)
            if launches or node is not nodes[-1]:
                out.line()
        if nodes and record.history is None and is_tc:
            out.paragraph("Pass history is kept only at provenance level 2.", style="dim")

    if everything or len(launches) <= _MOST_IN_FULL:
        recorded = {launch.key: launch for launch in record.launches}
        for launch in launches:
            if launch is not launches[0]:
                out.line()
            _print_launch(out, record, recorded[launch.key], launch, is_tc)
    else:
        _print_table(out, result)
        out.line()
        out.paragraph(f"{len(launches)} launches. Ask for one key, or add --all, for nodes and stacks.")

    if not nodes_in_full and (idle := [node for node in nodes if not node.launches]):
        if launches:
            out.line()
        _print_idle_nodes(out, idle, everything)
    if not nodes and not launches:
        readers = f" It is read by {', '.join(result.read_by)}." if result.read_by else ""
        out.paragraph(f"It is an input, a weight or a state, so no launch computes it.{readers}")


def _print_launch(out: Printer, record: Provenance, recorded: LaunchRecord, launch: TracedLaunch, is_tc: bool) -> None:
    """Prints one launch in full. Only tc's own builds have module paths and costs."""
    costliest = record.costliest_node(recorded)
    same_code = [str(other.handle) for other in record.launches if other.name == launch.name and other is not recorded]
    work = launch.kind
    if launch.flops is not None and launch.bytes is not None:
        work += f", {units.flops(launch.flops)}, {units.size(launch.bytes)} moved"
    noun = "handles" if len(same_code) > 1 else "handle"
    out.line((launch.key, "bold cyan"))
    out.fields(
        [
            ("module", _module_with_type(costliest) if costliest and is_tc else ""),
            ("also in", ", ".join(map(units.module, launch.modules[1:]))),
            ("line", units.quoted_line(launch.line)),
            ("work", work),
            ("precision", launch.precision or ""),
            ("time", "" if launch.time_us is None else units.duration(launch.time_us)),
            ("resources", units.resources(launch)),
            ("same code", f"{noun} {', '.join(same_code)}" if same_code else ""),
        ],
        "  ",
    )
    _print_operations(out, launch)
    _print_pre_grad(out, record, recorded, is_tc)
    _print_passes(out, record, recorded)
    _print_post_grad(out, record, recorded)
    _print_stacks(out, record, recorded)
    _print_boundaries(out, launch)


def _operator(node: PreGradNode | TracedNode) -> str:
    return f"{node.op} (backward)" if node.backward else node.op


def _module_with_type(node: PreGradNode) -> str:
    class_name = node.module_type.rpartition(".")[2]
    return units.module(node.module) + (f"  [{class_name}]" if class_name else "")


def _percent(share: float) -> str:
    return "<1%" if share < 0.005 else f"{share:.0%}"


def _print_operations(out: Printer, launch: TracedLaunch) -> None:
    def strides(operation: Operation) -> str:
        steps = ", ".join("*" if step is None else str(step) for step in operation.strides)
        note = "" if operation.access == "contiguous" else f" {operation.access}"
        return f"({steps}){note}" if operation.access else ""

    rows = [
        [
            _percent(one.share),
            one.op,
            units.tensor(one.dtype, one.shape),
            strides(one),
            one.node,
            units.location(one.line),
        ]
        for one in launch.operations
    ]
    if rows:
        out.heading(f"Operations, with their {launch.attribution} share of the time")
        columns = [Column("share", right=True), Column("operation"), Column("over"), Column("strides")]
        out.table(
            [*columns, Column("node", style="dim", wraps=True), Column("line", style="green", wraps=True)], rows, "  "
        )


def _print_pre_grad(out: Printer, record: Provenance, launch: LaunchRecord, has_costs: bool) -> None:
    shares = {node.name: _percent(share) for node, share in record.charges(launch)}
    attribution = "measured" if launch.key in record.splits else "estimated"
    out.heading(f"Pre-grad nodes, with their {attribution} share of the time" if has_costs else "Pre-grad nodes")
    rows = []
    for node in record.origins(launch):
        share = shares.get(node.name, record.fates[node.name].value) if has_costs else ""
        rows.append([share, node.name, _operator(node), units.location(user_frame(node.stack))])
    out.table([Column("", right=True), *_NODE_COLUMNS], rows, "  ")
    if not rows:
        reason = ": the launch copies a tensor that the model returns or stores unchanged" if has_costs else ""
        out.line(f"  none{reason}")


def _print_passes(out: Printer, record: Provenance, launch: LaunchRecord) -> None:
    rewritten: dict[str, list[str]] = {}
    for node in record.origins(launch):
        for rewrite in (record.history or {}).get(node.name, ()):
            if rewrite.name != DECOMPOSE:
                rewritten.setdefault(rewrite.name, []).append(node.name)
    if rewritten:
        out.heading("Passes that rewrote them")
        out.fields([(name, ", ".join(nodes)) for name, nodes in rewritten.items()], "  ")


def _print_post_grad(out: Printer, record: Provenance, launch: LaunchRecord) -> None:
    out.heading("Post-grad nodes")
    lines = record.post_grad_text.split("\n")
    for name in sorted(launch.nodes, key=lambda name: record.post_grad_lines.get(name, 0)):
        number = record.post_grad_lines.get(name)
        out.paragraph(name if number is None else lines[number].strip(), "  ", hanging="    ")


def _print_stacks(out: Printer, record: Provenance, launch: LaunchRecord) -> None:
    """Prints the stacks as one tree, so that the frames which they share appear once."""
    nodes_by_stack: dict[tuple[Frame, ...], list[str]] = {stack: [] for stack in launch.stacks}
    for node in record.origins(launch):
        if node.stack in nodes_by_stack or (node.stack and not launch.stacks):
            nodes_by_stack.setdefault(node.stack, []).append(node.name)
    if nodes_by_stack:
        out.heading("Stack, outermost call first")
    previous: tuple[Frame, ...] = ()
    for stack, names in nodes_by_stack.items():
        innermost = len(stack) - 1  # always printed, since it carries the nodes' names
        shared = 0
        while shared < min(innermost, len(previous)) and stack[shared] == previous[shared]:
            shared += 1
        for depth in range(shared, len(stack)):
            frame, indent = stack[depth], " " * (2 + min(depth, 16))
            nodes = f"  <- {', '.join(names)}" if names and depth == innermost else ""
            out.paragraph(f"{units.location(frame)} in {frame.function}{nodes}", indent, "green", "      ")
            if frame.text:
                out.paragraph(frame.text, indent + "    ", hanging="  ")
        previous = stack


def _print_boundaries(out: Printer, launch: TracedLaunch) -> None:
    if launch.not_fused:
        out.heading("Why it is not fused with its neighbours")
    for boundary in launch.not_fused:
        if boundary.later != launch.key:
            neighbour = f"before {boundary.later}: "
        else:
            neighbour = f"after {boundary.earlier}: " if boundary.earlier else ""
        out.paragraph(neighbour + boundary.reason, "  ", hanging="  ")


def _print_node(out: Printer, node: TracedNode) -> None:
    """Prints one pre-grad node in full: its fate, and the passes that led there."""
    is_launched = node.fate is Fate.COMPUTED and node.launches
    out.line((node.name, "bold cyan"), f"  {_operator(node)}")
    out.fields(
        [
            ("line", units.quoted_line(node.line)),
            ("fate", "computed" if is_launched else FATE_MEANINGS[node.fate]),
            ("launches", ", ".join(node.launches)),
            ("read by", ", ".join(node.read_by)),
            *((rewrite.name, _describe_rewrite(rewrite)) for rewrite in node.history or ()),
        ],
        "  ",
    )


def _describe_rewrite(rewrite: PassRewrite) -> str:
    text, removed, added = rewrite.meaning, ", ".join(rewrite.removed), ", ".join(rewrite.added)
    if rewrite.name == DECOMPOSE:
        text += f": {added}"
    elif removed and removed != added:
        text += f" ({removed} -> {added or 'nothing'})"
    if rewrite.partners:
        text += f", shared with {', '.join(rewrite.partners)}"
    return text


def _print_idle_nodes(out: Printer, nodes: Sequence[TracedNode], everything: bool) -> None:
    out.line(("Nodes with no launch", "bold"))
    for fate in dict.fromkeys(node.fate for node in nodes):
        alike = [node for node in nodes if node.fate is fate]
        shown = alike if everything else alike[:_MOST_IDLE_NODES]
        out.paragraph(FATE_MEANINGS[fate], "  ")
        out.table(_NODE_COLUMNS, [[node.name, _operator(node), units.location(node.line)] for node in shown], "    ")
        if len(alike) > len(shown):
            out.line(f"    and {len(alike) - len(shown)} more, which --all lists")

"""Joins the exported program, the tensor graph and the plan into a provenance record, and checks that it is exact."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from toolchain.compiler.ir import graph as ir
from toolchain.compiler.ir.plan import External, Launch, Plan
from toolchain.compiler.ir.printing import print_graph
from toolchain.compiler.ir.program import Program
from toolchain.compiler.passes.history import History
from toolchain.compiler.passes.weights import is_plain_view
from toolchain.compiler.pipeline import STAGES
from toolchain.errors import InternalError
from toolchain.trace.record.origins import Fate, Frame, PreGradNode
from toolchain.trace.record.pass_history import DECOMPOSE, DECOMPOSE_DESCRIPTION, Rewrite
from toolchain.trace.record.record import LaunchRecord, PostGradNode, Provenance, user_frame
from toolchain.trace.record.source_paths import relative_path

# A pre-grad node may become several post-grad nodes. Its fate is the first of theirs in this order.
_PRECEDENCE = (Fate.COMPUTED, Fate.SIZE, Fate.CHECK, Fate.VIEW, Fate.FOLDED, Fate.DEAD)


def with_relative_paths(program: Program, root: Path | None) -> Program:
    """Returns the program with the source paths of its stacks made relative to `root`, if there is one."""
    if root is None:
        return program

    @cache
    def relative(frame: Frame) -> Frame:
        return replace(frame, file=relative_path(frame.file, root))

    nodes = (replace(node, stack=tuple(map(relative, node.stack))) for node in program.pre_grad)
    return replace(program, pre_grad=tuple(nodes))


def record_provenance(
    program: Program,
    graph: ir.Graph,
    names: Mapping[ir.Node, str],
    fates: Mapping[str, Fate],
    plan: Plan,
    history: History | None = None,
    first_handle: int = 1,
) -> Provenance:
    """Returns the record, or raises an InternalError if a node is unaccounted for.

    `fates` holds those that the front end and the passes decided. The others follow from `graph`.
    """
    pre_grad = {node.name: node for node in program.pre_grad}
    nodes = {names[node]: node for node in graph.walk()}
    sites = plan.sites()
    _fail_on(_plan_problems(nodes, sites, plan.elided, first_handle) + _unknown_origins(program.pre_grad, nodes))

    launched = {name for site in sites for name, _ in site.costs}
    final = _final_fates(pre_grad, nodes, launched, {**program.fates, **fates})
    _fail_on([f"pre-grad node {name} ({node.op}) has no fate" for name, node in pre_grad.items() if name not in final])

    post_grad = {name: PostGradNode(name, _kind(node), _own_origins(node, final)) for name, node in nodes.items()}
    record = Provenance(
        pre_grad=pre_grad,
        fates={name: final[name] for name in pre_grad},
        post_grad=post_grad,
        pre_grad_text=_print_pre_grad(program),
        post_grad_text=print_graph(graph, names),
        launches=tuple(_launch_record(site, nodes, post_grad, final) for site in sites),
        history=_rewrites(history, pre_grad) if history else None,
        pass_descriptions=_pass_descriptions() if history else {},
    )
    return _split_recomputed(record)


def joined_record(records: Mapping[str, Provenance]) -> Provenance:
    """Returns one record of an artifact's functions, which are given by name."""
    parts = list(records.values())
    if len(parts) == 1:
        return parts[0]
    histories = [part.history for part in parts if part.history is not None]
    return Provenance(
        pre_grad={name: node for part in parts for name, node in part.pre_grad.items()},
        fates={name: fate for part in parts for name, fate in part.fates.items()},
        post_grad={name: node for part in parts for name, node in part.post_grad.items()},
        pre_grad_text="\n\n".join(f"# function {name}\n{part.pre_grad_text}" for name, part in records.items()),
        post_grad_text="\n".join(f"# function {name}\n{part.post_grad_text}" for name, part in records.items()),
        launches=tuple(launch for part in parts for launch in part.launches),
        history={name: rewrites for one in histories for name, rewrites in one.items()} if histories else None,
        pass_descriptions=parts[0].pass_descriptions,
        findings=tuple(finding for part in parts for finding in part.findings),
    )


def _rewrites(history: History, names: Iterable[str]) -> dict[str, tuple[Rewrite, ...]]:
    return {name: tuple(history.rewrites[name]) for name in names if name in history.rewrites}


def _pass_descriptions() -> dict[str, str]:
    """Returns what each pass does. The record stores this, so that reading it needs no compiler."""
    return {DECOMPOSE: DECOMPOSE_DESCRIPTION} | {stage.name: stage.description for stage in STAGES if stage.description}


def _fail_on(problems: Sequence[str]) -> None:
    if problems:
        more = [f"and {len(problems) - 10} more"] if len(problems) > 10 else []
        raise InternalError("\n  ".join(["provenance is not exact:", *problems[:10], *more]))


def _plan_problems(
    nodes: Mapping[str, ir.Node], sites: Sequence[Launch | External], elided: frozenset[str], first_handle: int
) -> list[str]:
    problems = []
    for position, site in enumerate(sites, first_handle):
        if site.handle != position:
            problems.append(f"launch {site.key} is number {position} in the wrapper")
        if not site.costs:
            problems.append(f"launch {site.key} lists no node")
        problems += [f"launch {site.key} lists the unknown node {name}" for name, _ in site.costs if name not in nodes]
    launched = {name for site in sites for name, _ in site.costs}
    return problems + [
        f"post-grad node {name} {node!r}, from {', '.join(node.origins) or 'nowhere'}, is in no launch"
        for name, node in nodes.items()
        if name not in launched and name not in elided and _needs_launch(node)
    ]


def _unknown_origins(pre_grad: Sequence[PreGradNode], nodes: Mapping[str, ir.Node]) -> list[str]:
    known = {node.name for node in pre_grad}
    problems = [] if len(known) == len(pre_grad) else ["two pre-grad nodes have the same name"]
    return problems + [
        f"post-grad node {name} comes from the unknown pre-grad node {origin}"
        for name, node in nodes.items()
        for origin in node.origins
        if origin not in known
    ]


def _kind(node: ir.Node) -> str:
    return "gather" if isinstance(node.op, ir.View) and not is_plain_view(node) else type(node.op).__name__.lower()


def _needs_launch(node: ir.Node) -> bool:
    if isinstance(node.op, ir.Fallback | ir.Opaque):
        return True
    if isinstance(node.op, ir.Assert):
        return 0 not in node.args[0].shape
    return _node_fate(node) is Fate.COMPUTED and not node.subgraphs and 0 not in node.shape


def _node_fate(node: ir.Node) -> Fate:
    if isinstance(node.op, ir.Constant | ir.Full):
        return Fate.FOLDED
    if isinstance(node.op, ir.Input | ir.State | ir.Result) or is_plain_view(node):
        return Fate.VIEW
    if isinstance(node.op, ir.Assert | ir.Check):
        return Fate.CHECK
    return Fate.SIZE if isinstance(node.op, ir.ReadSize) else Fate.COMPUTED


def _final_fates(
    pre_grad: Mapping[str, PreGradNode], nodes: Mapping[str, ir.Node], launched: set[str], decided: Mapping[str, Fate]
) -> dict[str, Fate]:
    """Returns the fate of each pre-grad node.

    What is left of a node in the graph overrides what a pass decided, since the pass may have removed only a part.
    """
    parts: dict[str, set[Fate]] = defaultdict(set)
    for name, node in nodes.items():
        fate = _node_fate(node)
        if fate is Fate.COMPUTED and name not in launched and not node.subgraphs:
            fate = Fate.DEAD  # it has no elements, or none that is read
        for position, origin in enumerate(node.origins):
            earlier_operators = (pre_grad[other].op for other in node.origins[:position])
            is_duplicate = decided.get(origin) is Fate.MERGED and pre_grad[origin].op in earlier_operators
            if not is_duplicate:
                parts[origin].add(fate)

    fates = dict(decided)
    for name, found in parts.items():
        if Fate.CHECK in found and "assert" in pre_grad[name].op:
            fates[name] = Fate.CHECK  # though it may also compute a cast of its condition
        elif decided.get(name) is not Fate.MERGED or Fate.COMPUTED in found:
            fates[name] = min(found, key=_PRECEDENCE.index)
    return fates


def _own_origins(node: ir.Node, fates: Mapping[str, Fate]) -> tuple[str, ...]:
    """Returns a node's origins. A view leaves out those that are computed or merged, unless it has no others.

    Otherwise a launch that reads through the view would list the layer that ends in it, and equal views elsewhere.
    """
    origins = tuple(dict.fromkeys(node.origins))
    if is_plain_view(node):
        return tuple(name for name in origins if fates[name] not in (Fate.COMPUTED, Fate.MERGED)) or origins
    return origins


def _launch_record(
    site: Launch | External,
    nodes: Mapping[str, ir.Node],
    post_grad: Mapping[str, PostGradNode],
    fates: Mapping[str, Fate],
) -> LaunchRecord:
    """Returns a launch's nodes with their costs.

    A view that is part of a pre-grad node which another launch computes is left out, since this launch only reads or
    writes through it.
    """
    costs: dict[str, int] = defaultdict(int)
    for name, cost in site.costs:
        costs[name] += cost
    plain_views = {name for name in costs if is_plain_view(nodes[name]) and getattr(nodes[name].op, "mask", 1) == 1}
    if any(cost for name, cost in costs.items() if name not in plain_views):
        costs.update(dict.fromkeys(plain_views, 0))  # the store would have happened in any layout
    free_views = {name for name, cost in costs.items() if post_grad[name].op == "view" and not cost}
    own = {origin for name in costs if name not in free_views for origin in post_grad[name].origins}
    of_other_launches = {
        name
        for name in free_views
        if any(fates[origin] is Fate.COMPUTED and origin not in own for origin in post_grad[name].origins)
    }
    kept = [(name, cost) for name, cost in costs.items() if name not in of_other_launches] or list(costs.items())
    return LaunchRecord(site.name, site.handle, tuple(kept), site.refusals if isinstance(site, Launch) else ())


def _split_recomputed(record: Provenance) -> Provenance:
    """Gives a launch its own copy of a node that it computes again on behalf of only some of the node's origins.

    Every attention layer turns the same mask into a bias. That becomes one node with all the layers as its origins, and
    is cheap, so each layer's launch computes it. Without copies, each launch would name every layer.
    """
    shared = {
        name
        for name, keys in record.post_to_keys.items()
        if len(keys) > 1 and len(record.post_grad[name].origins) > 1 and record.post_grad[name].op != "view"
    }
    own = {
        launch.key: {origin for name in launch.nodes if name not in shared for origin in record.post_grad[name].origins}
        for launch in record.launches
    }
    post_grad: dict[str, PostGradNode] = {}
    renamed: dict[tuple[str, str], str] = {}
    lines = record.post_grad_text.split("\n")
    for name, node in record.post_grad.items():
        post_grad[name] = node
        if name not in shared:
            continue
        keys = record.post_to_keys[name]
        claimed = set().union(*(own[key] for key in keys))
        copies: dict[tuple[str, ...], str] = {}
        for key in keys:
            origins = tuple(o for o in node.origins if o in own[key] or o not in claimed) or node.origins
            renamed[key, name] = copies.setdefault(origins, f"{name}_{len(copies)}" if copies else name)
        if len(copies) > 1:
            post_grad |= {copy: PostGradNode(copy, node.op, origins) for origins, copy in copies.items()}
            number = record.post_grad_lines[name]
            code = lines[number].rpartition("  # ")[0]
            lines[number] = "\n".join(
                f"{code.replace(name, copy, 1)}  # {', '.join(origins)}" for origins, copy in copies.items()
            )
    launches = tuple(
        replace(one, costs=tuple((renamed.get((one.key, name), name), cost) for name, cost in one.costs))
        for one in record.launches
    )
    return replace(record, post_grad=post_grad, post_grad_text="\n".join(lines), launches=launches)


def _print_pre_grad(program: Program) -> str:
    """Returns the graph as text: a line for each node, with a comment wherever the source line changes."""
    lines = [_one_line(f"# inputs: {', '.join(port.name for port in program.signature.inputs)}")]
    previous = None
    for node in program.pre_grad:
        frame = user_frame(node.stack)
        if frame and (frame, node.module) != previous:
            module = f" ({node.module})" if node.module else ""
            lines += ["", _one_line(f"# {frame.file}:{frame.line} in {frame.function}{module}: {frame.text}")]
        previous = frame, node.module
        result = f": {node.result}" if node.result else ""
        lines.append(_one_line(f"{node.name}{result} = {node.op}({node.arguments})"))
    return "\n".join(lines)


def _one_line(text: str) -> str:
    return " ".join(text.splitlines())

"""From the post-grad graph to the launch plan: lowering, fusion and planning, in order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from toolchain.compiler.dump import Dump
from toolchain.compiler.fusion.axes import canonical
from toolchain.compiler.fusion.neighbours import join_neighbours
from toolchain.compiler.fusion.sweep import fuse
from toolchain.compiler.ir import loops, plan, shapes, sym
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.ir.plan import Launch, Plan, Space, Step
from toolchain.compiler.ir.printing import op_label, print_plan, print_steps
from toolchain.compiler.ir.sym import Expr, Sym
from toolchain.compiler.ir.verify import verify_plan
from toolchain.compiler.lowering.steps import lower
from toolchain.compiler.passes.weights import is_plain_view
from toolchain.compiler.planning.arena import Bounds, place_in_arena, place_in_sequence
from toolchain.compiler.planning.in_place import write_in_place
from toolchain.compiler.planning.naming import name_kernels, operator_word
from toolchain.compiler.planning.order import checks_first, lifetimes, with_handles
from toolchain.compiler.planning.sharing import share_kernels
from toolchain.compiler.target import Target
from toolchain.trace.record.origins import PreGradNode


def _traffic(launch: Launch) -> Sym:
    """The bytes that a launch must move: each buffer once, or less where it visits only a part."""
    kernel = launch.kernel
    extents = {a.name: shapes.estimate(a.extent) for a in kernel.axes}
    visits = [0] * len(launch.buffers)
    items: list[loops.Value | loops.Effect] = [*kernel.body, *kernel.effects]
    for item in items:
        if isinstance(item, loops.Load | loops.Store):
            names = sym.names(item.offset).union(*(kernel.varies[k] for k in loops.lookups(item.offset)))
            visits[item.param] += shapes.estimate(sym.product(e for name, e in extents.items() if name in names))
    sizes = [sym.product(buffer.shape) for buffer in launch.buffers]
    parts = [min(size, count) if isinstance(size, int) else size for size, count in zip(sizes, visits)]
    return sym.total(part * buffer.dtype.size for part, buffer in zip(parts, launch.buffers))


def _finished(step: Step, positions: Mapping[str, int]) -> Step:
    if not isinstance(step, Launch):
        return step
    costs = sorted(step.costs, key=lambda entry: positions[entry[0]])
    return replace(step, bytes=_traffic(step), costs=tuple(costs))


def _late_sizes(steps: Sequence[Step]) -> dict[Expr, list[Sym]]:
    late: dict[Expr, list[Sym]] = {}
    for step in plan.walk(steps):
        if isinstance(step, plan.ReadSize | plan.SetSize):
            choices = late.pop(step.symbol, [])  # listed last, after every size that its choices read
            late[step.symbol] = [*choices, step.value] if isinstance(step, plan.SetSize) else choices
    return late


def make_plan(
    graph: Graph,
    names: Mapping[Node, str],
    target: Target,
    pre_grad: Sequence[PreGradNode] = (),
    dump: Dump | None = None,
) -> Plan:
    dump = dump or Dump()
    lowered = lower(graph, names, target)
    steps = checks_first(lowered.steps)
    dump("lowered", partial(print_steps, steps))
    steps = fuse(steps)
    dump("fused", partial(print_steps, steps))
    steps, freed = write_in_place(steps)
    steps = plan.map_steps(steps, lambda step: canonical(step) if isinstance(step, Launch) else step)
    steps = join_neighbours(steps, target)
    steps = plan.map_steps(steps, partial(_finished, positions={name: k for k, name in enumerate(names.values())}))
    steps = share_kernels(steps)
    dump("in_place", partial(print_steps, steps))

    called = {node.name: operator_word(node.op) for node in pre_grad}
    working = (node for node in graph.walk() if node.origins and not is_plain_view(node))
    words = dict.fromkeys(names.values(), "") | {names[n]: called.get(n.origins[0], op_label(n)) for n in working}
    steps, kernels = name_kernels(with_handles(steps), words, target.device)

    lives, bounds = lifetimes(steps), Bounds(_late_sizes(steps))
    weights, weight_bytes = place_in_sequence(b for b in lives if b.space is Space.WEIGHT)
    states, state_bytes = place_in_sequence(b for b in lives if b.space is Space.STATE)
    arena, arena_bytes = place_in_arena({b: life for b, life in lives.items() if b.space is Space.ARENA}, bounds)
    launched = {name for step in plan.walk(steps) if isinstance(step, plan.Site) for name, _ in step.costs}
    result = Plan(
        steps=steps,
        kernels=kernels,
        inputs=lowered.inputs,
        outputs=lowered.outputs,
        capacities=tuple(
            shapes.span(*([bounds.of(e) for e in v] for v in (b.shape, b.strides))) for b in lowered.outputs
        ),
        offsets=weights | states | arena,
        arena_bytes=arena_bytes,
        weight_bytes=weight_bytes,
        state_bytes=state_bytes,
        elided=frozenset((lowered.elided | freed) - launched),
    )
    dump("plan", partial(print_plan, result))
    verify_plan(result)
    return result

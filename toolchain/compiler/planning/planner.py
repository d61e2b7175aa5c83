"""Makes the plan from finished steps: gives launches their handles and names, and buffers their places."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from toolchain.compiler.ir import plan
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.plan import Launch, Plan, Space, Step
from toolchain.compiler.ir.printing import op_label
from toolchain.compiler.ir.sym import Expr, Sym
from toolchain.compiler.lowering.steps import Lowered
from toolchain.compiler.passes.weights import is_plain_view
from toolchain.compiler.planning.arena import SizeBounds, place_in_arena
from toolchain.compiler.planning.linkage import Linkage
from toolchain.compiler.planning.naming import name_kernels, operator_word
from toolchain.compiler.planning.order import lifetimes, with_handles
from toolchain.compiler.target import Target
from toolchain.trace.record.origins import PreGradNode


def _late_sizes(steps: Sequence[Step]) -> dict[Expr, list[Sym]]:
    """Returns the symbols that are set during a run, each with the values that a `SetSize` gives it."""
    late: dict[Expr, list[Sym]] = {}
    for step in plan.walk(steps):
        if isinstance(step, plan.SetsSymbol):
            choices = late.pop(step.symbol, [])  # listed last, after every size that its choices read
            late[step.symbol] = [*choices, step.value] if isinstance(step, plan.SetSize) else choices
    return late


def _costs_in_graph_order(step: Step, positions: Mapping[str, int]) -> Step:
    if not isinstance(step, Launch):
        return step
    return replace(step, costs=tuple(sorted(step.costs, key=lambda entry: positions[entry[0]])))


def make_plan(
    steps: Sequence[Step],
    lowered: Lowered,
    names: Mapping[Node, str],
    pre_grad: Sequence[PreGradNode],
    target: Target,
    linkage: Linkage,
) -> Plan:
    """The plan that runs `steps`. `names` has every post-grad node, in order."""
    positions = {name: k for k, name in enumerate(names.values())}
    steps = plan.map_steps(steps, partial(_costs_in_graph_order, positions=positions))
    called = {node.name: operator_word(node.op) for node in pre_grad}
    working = (node for node in names if node.origins and not is_plain_view(node))
    words = dict.fromkeys(names.values(), "") | {names[n]: called.get(n.origins[0], op_label(n)) for n in working}
    steps, kernels = name_kernels(with_handles(steps, linkage.handles), words, target.device, linkage.kernel_names)
    linkage.handles += sum(isinstance(step, plan.Site) for step in plan.walk(steps))

    lives, bounds = lifetimes(steps), SizeBounds(_late_sizes(steps))
    weights = linkage.weights.place(b for b in lives if b.space is Space.WEIGHT)
    states = linkage.state.place(b for b in lives if b.space is Space.STATE)
    arena, arena_bytes = place_in_arena({b: life for b, life in lives.items() if b.space is Space.ARENA}, bounds)
    launched = {name for step in plan.walk(steps) if isinstance(step, plan.Site) for name, _ in step.costs}
    return Plan(
        steps=steps,
        kernels=kernels,
        inputs=lowered.inputs,
        outputs=lowered.outputs,
        capacities=tuple(map(bounds.span_of, lowered.outputs)),
        offsets=weights | states | arena,
        arena_bytes=arena_bytes,
        weight_bytes=linkage.weights.bytes,
        state_bytes=linkage.state.bytes,
        elided=frozenset(lowered.elided - launched),
        blank_state_bytes=linkage.blank_state_bytes,
    )

"""Text forms of the three IRs."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import loops, plan, sym
from toolchain.compiler.ir.graph import Graph, Node


def op_label(node: Node) -> str:
    """A node's operator in one word."""
    op = node.op
    if isinstance(op, g.Pointwise):
        return op.name
    if isinstance(op, g.Reduce | g.Scan):
        return op.kind if isinstance(op, g.Reduce) else f"cum{op.kind}"
    if isinstance(op, g.View):
        return "gather" if len(node.args) > 1 else "view" if op.mask == 1 else "pad"
    return type(op).__name__.lower()


def node_names(graph: Graph, prefix: str = "") -> dict[Node, str]:
    """A name for each node that is unique across subgraphs, of a form that no pre-grad name has."""
    counts: Counter[str] = Counter()
    names = {}
    for node in graph.walk():
        label = op_label(node)
        names[node] = f"{prefix}{label}_p{counts[label]}"
        counts[label] += 1
    return names


def _attributes(op: g.Op) -> Iterator[str]:
    for field in fields(op):
        value = getattr(op, field.name)
        named_by_label = field.name in ("name", "kind") and not isinstance(op, g.Input)
        if not (
            named_by_label or isinstance(value, Graph) or (field.default is not MISSING and value == field.default)
        ):
            yield f"{field.name}={value.value if isinstance(value, g.Full) else value!r}"


def _graph_lines(graph: Graph, names: Mapping[Node, str], indent: str) -> Iterator[str]:
    for node in graph.nodes:
        for number, subgraph in enumerate(node.subgraphs):
            yield f"{indent}# region {number} of {names[node]}"
            yield from _graph_lines(subgraph, names, indent + "    ")
        arguments = ", ".join([*(names[arg] for arg in node.args), *_attributes(node.op)])
        result = "" if node.type is g.NOTHING or isinstance(node.op, (*g.EFFECTS, g.MultiResult)) else f": {node.type}"
        shown = ", ".join(node.origins[:8]) + (", ..." if len(node.origins) > 8 else "")
        yield f"{indent}{names[node]}{result} = {op_label(node)}({arguments})" + (f"  # {shown}" if shown else "")
    for target, value in graph.updates:
        yield f"{indent}update({names[target]}, {names[value]})"
    yield f"{indent}return ({', '.join(names[output.node] for output in graph.outputs)})"


def print_graph(graph: Graph, names: Mapping[Node, str] | None = None) -> str:
    return "\n".join(_graph_lines(graph, names or node_names(graph), "")) + "\n"


def _where(mask: sym.Sym) -> str:
    return "" if mask == 1 else f" if {mask}"


def _value(value: loops.Value) -> str:
    if isinstance(value, loops.Const):
        return repr(value.literal.value)
    if isinstance(value, loops.Index):
        return str(value.formula)
    if isinstance(value, loops.Load):
        return f"p{value.param}[{value.offset}]{_where(value.mask)}"
    arguments = [f"v{k}" for k in value.operands]
    if isinstance(value, loops.Apply):
        return f"{value.name}({', '.join(arguments)})"
    own = fields(value)[len(fields(loops.Compound)) :]
    arguments += [f"{field.name}={given}" for field in own if (given := getattr(value, field.name)) is not None]
    return f"{type(value).__name__.lower()}({', '.join(arguments)})"


def _effect(effect: loops.Effect) -> str:
    if isinstance(effect, loops.Require):
        return f"require v{effect.condition} else fail {effect.site}"
    assign = "=" if effect.combine == "set" else f"{effect.combine}="
    store = f"p{effect.param}[{effect.offset}] {assign} v{effect.value}{_where(effect.mask)}"
    return f"inner {store}" if effect.inner else store


def print_kernel(kernel: loops.Kernel) -> str:
    params = [f"p{k}: out {p.dtype}" if p.written else f"p{k}: {p.dtype}" for k, p in enumerate(kernel.params)]
    axes = ", ".join(f"{axis.role} {axis.name} < {axis.extent}" for axis in kernel.axes)
    lines = [f"{kernel.kind}({', '.join([*params, *map(str, kernel.sizes)])}) over {axes or 'one point'}"]
    lines += [f"    v{k}: {value.dtype} = {_value(value)}" for k, value in enumerate(kernel.body)]
    return "\n".join(lines + [f"    {_effect(effect)}" for effect in kernel.effects]) + "\n"


def _step_lines(steps: Sequence[plan.Step], indent: str, with_kernels: bool) -> Iterator[str]:
    for step in steps:
        buffers = ", ".join(("&" if written else "") + buffer.name for buffer, written in plan.accesses(step))
        if isinstance(step, plan.Site):
            after = f" after {list(step.after)}" if step.after else ""
            nodes = ", ".join(name for name, _ in step.costs)
            yield f"{indent}{step.key if step.handle else 'launch'}({buffers}){after}  # {nodes}"
        elif isinstance(step, plan.CheckSizes):
            yield f"{indent}check {step.condition}"
        elif isinstance(step, plan.ReadSize | plan.SetSize):
            yield f"{indent}{step.symbol} = {step.value if isinstance(step, plan.SetSize) else buffers}"
        if isinstance(step, plan.Launch) and with_kernels:
            yield from (f"{indent}    {line}" for line in print_kernel(step.kernel).splitlines())
        titles: tuple[str, ...] = ("repeat:", f"while {buffers}:")
        if isinstance(step, plan.Branch):
            titles = (f"if {buffers}:", "else:")
        elif isinstance(step, plan.Repeat):
            titles = (f"for {step.symbol} in range({step.trips}):",)
        for title, region in zip(titles, plan.regions(step)):
            yield indent + title
            yield from _step_lines(region, indent + "    ", with_kernels)


def print_steps(steps: Sequence[plan.Step]) -> str:
    """Steps with each launch's kernel in place, as they are before kernels have names."""
    return "\n".join(_step_lines(steps, "", True)) + "\n"


def print_plan(whole: plan.Plan) -> str:
    lines = [f"# arena {whole.arena_bytes}, weights {whole.weight_bytes}, state {whole.state_bytes} bytes"]
    lines += [f"{b.name}: {b.dtype}{list(b.shape)} at {b.space} + {offset}" for b, offset in whole.offsets.items()]
    lines += [f"{name} = {print_kernel(kernel)}" for name, kernel in whole.kernels.items()]
    return "\n".join([*lines, *_step_lines(whole.steps, "", False)]) + "\n"

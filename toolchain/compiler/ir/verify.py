"""Checks of the three IRs. A failure is a bug in the stage that made the IR."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import loops, plan, printing, scalars, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.errors import InternalError


def _differ(a: Sequence[sym.Sym], b: Sequence[sym.Sym]) -> bool:
    """Whether two shapes certainly differ. Different formulas may be equal under the model's run-time checks."""
    return len(a) != len(b) or any(sym.eq(x, y) == 0 for x, y in zip(a, b) if x != y)


def _broadcasts(shape: sym.Shape, to: sym.Shape) -> bool:
    tail = to[len(to) - len(shape) :]
    return len(shape) <= len(to) and not _differ([t if s == 1 else s for s, t in zip(shape, tail)], tail)


def _node_problem(node: Node) -> str | None:
    op, args = node.op, node.args
    if isinstance(op, g.Pointwise):
        if not all(_broadcasts(arg.shape, node.shape) for arg in args):
            return "an operand does not broadcast to the result"
        return scalars.type_problem(op.name, [arg.dtype for arg in args], node.dtype)
    if isinstance(op, g.View | g.Scatter):
        data, domain = (args[:1], node) if isinstance(op, g.View) else (args[:2], args[1])
        if len(op.index) != len(args[0].shape) or any(x.dtype is not node.dtype for x in data):
            return "the index or the dtype does not fit the source"
        if not all(x.dtype is DType.I64 and _broadcasts(x.shape, domain.shape) for x in args[len(data) :]):
            return "index tensors must be int64 and broadcast to the domain"
    if isinstance(op, g.Concat):
        rest = [[e for d, e in enumerate(x.shape) if d != op.dim] for x in (node, *args)]
        if any(_differ(rest[0], other) for other in rest) or any(x.dtype is not node.dtype for x in args):
            return "the parts do not fit together"
    combine = op.kind if isinstance(op, g.Reduce | g.Scan) else op.combine if isinstance(op, g.Scatter) else "set"
    if combine != "set" and not (isinstance(op, g.Scatter) and node.dtype.is_half):
        name = scalars.COMBINE[scalars.ARG_REDUCTIONS.get(combine, combine)]
        return scalars.type_problem(name, [args[0].dtype] * 2, args[0].dtype)
    if isinstance(op, g.Softmax | g.Norm | g.Fourier | g.Factor) and node.dtype not in scalars.FLOATS:
        return "the operand must be float32 or float64"
    if isinstance(op, g.Matmul | g.Conv | g.Attention) and args[0].dtype is not args[1].dtype:
        left, right = args[0].dtype, args[1].dtype
        quantized = (left.is_float and right.is_float and right.size == 1) or (
            right is DType.I8 and (left.is_float or left is DType.U8)
        )
        if isinstance(op, g.Attention) or not (quantized or (left is DType.F32 and right.is_half)):
            return "the operands' dtypes differ"
    if isinstance(op, g.GroupedMatmul):
        if _differ(args[1].shape, (*args[2].shape, args[0].shape[-1], node.shape[-1])):
            return "the operands' shapes do not fit"
    elif isinstance(op, g.Matmul):
        a, b = args[0].shape, args[1].shape
        if len(b) < 2 or len(a) < len(b) - 1 or _differ((*a[: len(b) - 2], a[-1]), b[:-1]):
            return "the operands' shapes do not fit"
    if isinstance(op, g.Assert) and args[0].dtype is not DType.BOOL:
        return "the condition must be bool"
    return None


def verify_graph(graph: Graph) -> None:
    seen: set[Node] = set()
    for node in graph.nodes:
        problem = _node_problem(node)
        if node in seen or not seen.issuperset(node.args):
            problem = "it is listed twice, or before an operand"
        if not node.origins and node.args:
            problem = "it has no origin"
        if problem:
            raise InternalError(f"{node.op} on {list(node.args)} from {node.origins} is wrong: {problem}")
        for subgraph in node.subgraphs:
            verify_graph(subgraph)
        seen.add(node)
    if not seen.issuperset([*graph.inputs, *graph.results(), *(target for target, _ in graph.updates)]):
        raise InternalError("an input or a result is missing from the graph")


def _kernel_problems(kernel: loops.Kernel, symbols: frozenset[str]) -> Iterator[str]:
    known = {axis.name for axis in kernel.axes} | sym.names(*kernel.sizes) | symbols
    for k, item in enumerate(kernel.items):
        if any(read >= min(k, len(kernel.body)) for read in loops.reads(item)):
            yield f"item {k} reads a later value"
        elif len(sym.names(*item.formulas) - known) > len(loops.lookups(*item.formulas)):
            yield f"item {k} reads an unknown variable"
        elif isinstance(item, loops.Apply):
            if problem := scalars.type_problem(item.name, [kernel.body[a].dtype for a in item.args], item.dtype):
                yield problem
        elif isinstance(item, loops.Load | loops.Store):
            param = kernel.params[item.param]
            dtype = item.dtype if isinstance(item, loops.Load) else kernel.body[item.value].dtype
            if param.written != isinstance(item, loops.Store) or param.dtype is not dtype:
                yield f"item {k} does not fit its parameter"
    inner = {axis.name for axis in kernel.with_role(loops.Role.REDUCE, loops.Role.DEPTH)}
    for effect in kernel.effects:
        if not effect.inner and inner & sym.names(*effect.formulas).union(*(kernel.varies[k] for k in effect.operands)):
            yield "an outer effect varies over a reduce axis"


def verify_kernel(kernel: loops.Kernel, symbols: frozenset[str] = frozenset()) -> None:
    """`symbols` are the program's size symbols, which a kernel reads directly until it is in canonical form."""
    for problem in _kernel_problems(kernel, symbols):
        raise InternalError(f"{problem} in\n{printing.print_kernel(kernel)}")


def verify_steps(steps: Sequence[plan.Step], inputs: Sequence[plan.Buffer]) -> None:
    """Checks the kernels, and that every intermediate buffer is written before it is read."""
    every = list(plan.walk(steps))
    from_data = (step.symbol for step in every if isinstance(step, plan.SetsSymbol))
    symbols = sym.names(*from_data, *(extent for buffer in inputs for extent in buffer.shape))
    written: set[plan.Buffer] = set()
    for step in every:
        if isinstance(step, plan.Launch):
            verify_kernel(step.kernel, symbols)
        written.update(buffer for buffer, writes in plan.accesses(step) if writes)
        for buffer in [] if isinstance(step, plan.Loop) else plan.buffers_read(step):
            if buffer.space is plan.Space.ARENA and buffer not in written and 0 not in buffer.shape:
                raise InternalError(f"{buffer.name} is read before it is written")


def verify_plan(whole: plan.Plan) -> None:
    """Checks the kernels, the handles, and that no buffer is read early or shares memory with a live one."""
    for kernel in whole.kernels.values():
        verify_kernel(kernel)
    sites = whole.sites()
    for handle, site in enumerate(sites, sites[0].handle if sites else 1):
        if site.handle != handle or any(earlier >= handle for earlier in site.after):
            raise InternalError(f"the plan has {site.key} in place {handle}, after {site.after}")
    intact: set[plan.Buffer] = set()
    extents: list[tuple[int, int, plan.Buffer]] = []  # of the intact buffers of known size and place, in order
    for step in plan.walk(whole.steps):
        touched = [(b, written) for b, written in plan.accesses(step) if b.space is plan.Space.ARENA]
        for buffer in (b for b, written in touched if written and b not in intact):
            start, length = whole.offsets[buffer], sym.product(buffer.shape) * buffer.dtype.size
            if isinstance(start, int) and isinstance(length, int) and length:
                first = bisect_right(extents, start, key=lambda extent: extent[1])
                stop = bisect_left(extents, start + length, key=lambda extent: extent[0])
                intact.difference_update(overwritten for _, _, overwritten in extents[first:stop])
                extents[first:stop] = [(start, start + length, buffer)]
            intact.add(buffer)
        for buffer, _ in touched:
            if buffer not in intact and 0 not in buffer.shape and not isinstance(step, plan.Loop):
                raise InternalError(f"the plan uses {buffer.name} before it is written, or after it is overwritten")

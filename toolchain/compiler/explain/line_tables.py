"""Gives each launch of the record its line table: its statements, and the nodes that they come from."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from toolchain.compiler.codegen.cpp.products import is_convolution_3x3
from toolchain.compiler.codegen.sizes import SizeBindings
from toolchain.compiler.explain import estimates
from toolchain.compiler.explain.accesses import classify, varying_axes
from toolchain.compiler.explain.precision import precision_of
from toolchain.compiler.ir import loops, plan, shapes, sym
from toolchain.compiler.ir.loops import Kernel, Role
from toolchain.compiler.ir.plan import Launch, Plan, Step
from toolchain.compiler.ir.sym import Sym
from toolchain.errors import InternalError
from toolchain.trace.record import operators
from toolchain.trace.record.origins import Fate
from toolchain.trace.record.record import LaunchRecord, Provenance
from toolchain.trace.record.statements import Statement, only_moves_data

_TRIPS_OF_A_WHILE_LOOP = 8  # a guess, since the data decides


def with_line_tables(
    provenance: Provenance, whole: Plan, sizes: SizeBindings, device: str, views: frozenset[str]
) -> tuple[LaunchRecord, ...]:
    """`views` names the post-grad nodes that only view their operand."""
    described: dict[object, tuple[Statement, ...]] = {}  # equal layers are described once
    result = []
    for record, (site, trips) in zip(provenance.launches, _sites_with_trips(whole.steps, sizes, 1), strict=True):
        record = replace(record, trips=trips, fixed_nanoseconds=_fixed_time(site, sizes, device))
        if isinstance(site, Launch):
            elements = tuple(sizes.example(sym.product(buffer.shape)) for buffer in site.buffers)
            values = tuple(map(sizes.example, site.sizes))
            if (key := (site.name, values, elements)) not in described:
                described[key] = tuple(_describe(site.kernel, values, elements, device))
            statements = described[key]
            nodes = _nodes(site.kernel, record, statements, views)
            layouts = _layouts(site, statements, partial(_is_forced, provenance, record))
            record = replace(record, statements=statements, statement_nodes=nodes, layouts=layouts)
            record = replace(record, precision=precision_of(site.kernel))
        result.append(record)
    return tuple(result)


def _fixed_time(site: plan.Site, sizes: SizeBindings, device: str) -> float:
    """Nothing is known of a fallback's work, so it counts as a few passes over its operands."""
    rates = estimates.RATES[device]
    if isinstance(site, plan.Opaque) and not plan.calls_pytorch(site):
        return _rounded(rates.launch + sizes.example(site.bytes) * rates.byte)
    if not plan.calls_pytorch(site):
        return rates.launch
    moved = sum(sizes.example(sym.product(buffer.shape)) * buffer.dtype.size for buffer in site.inputs + site.outputs)
    return _rounded(estimates.CALLBACK + 4 * moved * rates.byte)


def _sites_with_trips(steps: Sequence[Step], sizes: SizeBindings, trips: int) -> Iterator[tuple[plan.Site, int]]:
    for step in steps:
        if isinstance(step, plan.Site):
            yield step, trips
        count = _TRIPS_OF_A_WHILE_LOOP if isinstance(step, plan.Loop) else 1
        if isinstance(step, plan.Repeat):
            count = max(sizes.example(step.trips), 0)
        for region in plan.regions(step):
            yield from _sites_with_trips(region, sizes, min(trips * count, 1 << 40))


def _describe(kernel: Kernel, sizes: Sequence[int], elements: Sequence[int], device: str) -> Iterator[Statement]:
    """`sizes` are the values of the kernel's size parameters, and `elements` the lengths of its buffers."""
    rates, accesses = estimates.RATES[device], classify(kernel, device)
    values = shapes.bind(sizes, "n")

    def number(e: Sym) -> int | None:
        found = sym.substitute(e, values)
        return found if isinstance(found, int) else None

    extents = {axis.name: max(number(axis.extent) or 0, 0) for axis in kernel.axes}
    inner = [extents[axis.name] for axis in kernel.with_role(Role.REDUCE, Role.DEPTH)]
    columns = math.prod(extents[axis.name] for axis in kernel.with_role(Role.COLUMN))
    for position, item in enumerate(kernel.items):
        axes = varying_axes(kernel, position)
        shape = tuple(extents[axis.name] for axis in axes)
        points = math.prod(shape)
        if isinstance(item, loops.Load | loops.Store):
            dtype, access = kernel.params[item.param].dtype, accesses[position]
            time = estimates.access_time(rates, dtype, access, points, elements[item.param])
            strides = tuple(_stride(kernel, item.offset, axis.name, number) for axis in axes)
            yield Statement(_label(item), str(dtype), shape, _rounded(time), access, strides, item.param)
            continue
        time = 0.0
        if isinstance(item, loops.Apply):
            scalar = estimates.is_scalar(item, device)
            time = estimates.operator_time(rates, item, kernel.body[item.args[-1]].dtype, points, scalar)
        elif isinstance(item, loops.Aggregate):
            time = estimates.aggregate_time(rates, item, kernel.body[item.args[0]].dtype, points, inner, columns)
            time *= estimates.WINOGRAD if device == "cpu" and is_convolution_3x3(kernel) else 1
        elif not isinstance(item, loops.Const):
            time = points * rates.instruction
        yield Statement(_label(item), str(item.dtype) if isinstance(item, loops.Value) else "", shape, _rounded(time))


def _rounded(time: float) -> float:
    return float(f"{time:.3g}")


def _stride(kernel: Kernel, offset: Sym, axis: str, number: Callable[[Sym], int | None]) -> int | None:
    if any(axis in kernel.varies[k] for k in loops.lookups(offset)):
        return None
    line = sym.linear(offset, axis)
    return number(line[0]) if line else None


def _label(item: loops.Value | loops.Effect) -> str:
    if isinstance(item, loops.Apply):
        return item.name
    if isinstance(item, loops.Running):
        return f"running {item.kind}"
    if isinstance(item, loops.Reduction):
        return item.kind if item.kind.startswith("arg") else f"reduce {item.kind}"
    return "attend" if isinstance(item, loops.Attend) else type(item).__name__.lower()


def _nodes(
    kernel: Kernel, launch: LaunchRecord, statements: Sequence[Statement], views: frozenset[str]
) -> tuple[str, ...]:
    """Returns the post-grad node of each statement.

    A chain of pointwise operators reads one tensor and writes one, however long it is. So those two accesses are no
    part of a cheap link's cost: they go to the aggregate at either end of the chain, or else to its costliest link.
    """
    nodes = [item.origin.node for item in kernel.items]
    if not all(nodes):
        raise InternalError(f"provenance is not exact: a statement of launch {launch.key} has no node")
    stores = {k: item for k, item in enumerate(kernel.items) if isinstance(item, loops.Store) and item.combine == "set"}
    stored = {store.value for store in stores.values()}
    for position, store in stores.items():
        *links, end = _chain(kernel, store.value, stored)
        if isinstance(kernel.body[end], loops.Aggregate):
            nodes[position] = nodes[end]
        elif working := [k for k in (end, *reversed(links)) if isinstance(kernel.body[k], loops.Apply)]:
            nodes[position] = nodes[max(working, key=lambda k: statements[k].nanoseconds)]
            if isinstance(kernel.body[end], loops.Load) and statements[end].access == "contiguous":
                nodes[end] = nodes[position]
        elif nodes[position] in views:
            nodes[position] = nodes[end]
    for position, aggregate in loops.values_of(kernel, loops.Aggregate).items():
        end = _chain(kernel, aggregate.args[0], set())[-1]
        if isinstance(kernel.body[end], loops.Load) and statements[end].access == "contiguous":
            nodes[end] = nodes[position]

    # A view that the launch only reads or writes through is none of its nodes, and a recomputed node has been renamed.
    costs = dict(launch.costs)
    costliest = max(costs, key=costs.__getitem__)
    return tuple(
        node if node in costs else next((name for name in costs if name.startswith(f"{node}_")), costliest)
        for node in nodes
    )


def _chain(kernel: Kernel, position: int, stored: set[int]) -> list[int]:
    """Follows a value back through its first operands that are as large as it is, and are not `stored` themselves."""
    chain, size = [position], kernel.body[position].dtype.size
    while isinstance(value := kernel.body[chain[-1]], loops.Apply):
        operands = [
            k
            for k in value.args
            if k not in stored and kernel.varies[k] == kernel.varies[position] and kernel.body[k].dtype.size >= size
        ]
        if not operands:
            break
        chain.append(min(operands, key=lambda k: (not isinstance(kernel.body[k], loops.Compound), k)))
    return chain


def _is_forced(provenance: Provenance, launch: LaunchRecord, view: str) -> bool:
    """Whether the model asked for a view's layout. One inside an earlier layer is the compiler's choice."""
    origin = provenance.reordering_origin(view)
    if origin is None or provenance.fates[origin] is not Fate.COMPUTED:
        return True
    op = provenance.pre_grad[origin].op
    is_spelled_out = operators.moves(op) or operators.operator_name(op) == "einsum"
    return is_spelled_out or any(origin in provenance.post_grad[node].origins for node in launch.nodes)


def _layouts(launch: Launch, statements: Sequence[Statement], is_forced: Callable[[str], bool]) -> Mapping[int, str]:
    """Returns the view that forced each strided or gathered access. How weights lie is the compiler's own choice.

    A launch that only copies exists for that view, so all its statements are the view's.
    """
    layouts = {
        position: item.origin.layout
        for position, (item, statement) in enumerate(zip(launch.kernel.items, statements))
        if isinstance(item, loops.Load | loops.Store) and not launch.kernel.params[item.param].constant
        if item.origin.layout and statement.access != "contiguous" and is_forced(item.origin.layout)
    }
    if len(set(layouts.values())) == 1 and only_moves_data(statements):
        return dict.fromkeys(range(len(statements)), *set(layouts.values()))
    return layouts

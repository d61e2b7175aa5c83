"""Lowers one operator call: by its entry in the registry, by its functional form, or by a decomposition."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from toolchain.compiler.frontend import operator_table
from toolchain.compiler.frontend.core import registry
from toolchain.compiler.frontend.core.functionalize import Ref, join_pairs, replay, steps_between, stored
from toolchain.compiler.frontend.core.meta import Meta
from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.registry import Lowering, LoweringKind
from toolchain.compiler.frontend.core.scalars import NUMBER_TYPES, as_operand, scalar_node
from toolchain.compiler.frontend.core.symbols import NoFormula, SizeEnv, Symbolic
from toolchain.compiler.frontend.core.values import Complex, Number, Refusal, Value, each_part
from toolchain.compiler.frontend.decompose import Decomposer
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.pytorch.arguments import leaves, mapped
from toolchain.compiler.pytorch.fakes import SYMBOLIC

_MAX_RECURSION = 4  # PyTorch's decompositions and its primitives are defined in terms of each other


class NoLowering(Refusal):
    """An operator with neither a lowering nor a decomposition."""

    def __init__(self, op: Any, detail: str = "") -> None:
        super().__init__(f"{op} has no lowering{detail}")


class _Parameter(NamedTuple):
    name: str
    default: Any
    by_name: bool
    is_size: bool


@cache
def _parameters(op: OpOverload) -> tuple[_Parameter, ...]:
    return tuple(
        _Parameter(a.name, a.default_value, a.kwarg_only, "int" in str(a.type).lower()) for a in op._schema.arguments
    )


def bind_scalar(c: OpCall, node: Node, fake: Any) -> Any:
    """Gives a number that comes out of a tensor the meaning that export's symbol for it has."""
    if not isinstance(fake, SYMBOLIC):
        return fake
    sizes, node = c.sizes, c.cast(node, NUMBER_TYPES[fake.node.pytype])
    # A retrace renames symbols. For an integer the replacement may also state an equality, which is checked below.
    expr = fake.node._expr if fake.node.pytype is int else fake.node.expr
    new = [symbol for symbol in expr.free_symbols if sizes.is_new(symbol)]
    if len(new) == 1:
        node = c.cast(node, NUMBER_TYPES[int]) if fake.node.pytype is bool else node
        sizes.scalars[new[0]] = (node, c.origins)
        lo, hi = sizes.range(new[0])
        if fake.node.pytype is int:  # export has simplified later formulas with this range
            for relation, words, limit in (("ge", "at least", lo), ("le", "at most", hi)):
                if isinstance(limit, int):
                    c.ensure(c.compare(relation, node, limit), f"the value {{value}} must be {words} {limit}", node)
    result = Symbolic.of(fake, sizes)
    if fake.node.pytype is int and fake.node.expr not in new:
        try:
            expected = scalar_node(c, result)
        except NoFormula:  # export wrote this symbol in terms of a later one
            sizes.scalars[fake.node.expr] = (node, c.origins)
        else:
            message = f"the value {{value}} must equal {sizes.describe(fake.node.expr)}"
            c.ensure(c.compare("eq", node, expected), message, node)
    return result


def conformed(c: OpCall, value: Value, meta: Meta) -> Value:
    """`value` in the dtype and the shape of `meta`. Sizes that export could not know take their meaning from it."""
    for raw, extent in zip(meta.raw_shape, value.shape):
        if isinstance(raw, torch.SymInt) and c.sizes.is_new(raw.node.expr):
            c.sizes.known[raw.node.expr] = extent
    if meta.is_complex and isinstance(value, Node):
        value = Complex(value, c.full(0, meta.dtype, value.shape))
    elif isinstance(value, Complex) and not meta.is_complex:
        value = value.re
    return each_part(lambda part: c.fit(c.cast(part, meta.dtype), meta.shape), value)


def results_of(c: OpCall, result: Any, fake: Any) -> Any:
    """What a lowering returned, as the interpreter holds it."""
    if isinstance(fake, list | tuple):
        return [results_of(c, item, part) for item, part in zip(result, fake, strict=True)]
    if isinstance(result, Number):
        return bind_scalar(c, result.node, fake)
    if not isinstance(fake, torch.Tensor) or result is None:
        return Symbolic.of(fake, c.sizes)
    meta = Meta(fake, c.sizes)
    value = result.read(c) if isinstance(result, Ref) else result
    fitted = conformed(c, value, meta)
    if not isinstance(result, Ref) or result.meta.torch_dtype is not meta.torch_dtype:
        return Ref.fresh(fitted, meta)
    before, after = (x.re if isinstance(x, Complex) else x for x in (value, fitted))
    return result.viewed(steps_between(before, after), meta, fitted)


def as_node(c: OpCall, value: Any) -> Node:
    """A tensor or a number as it crosses the boundary of a graph."""
    if isinstance(value, Ref):
        return join_pairs(c, value.read(c))
    if not isinstance(value, Symbolic | int | float):
        raise Refusal("a subgraph takes or gives something that is neither a tensor nor a number")
    return scalar_node(c, value)


def from_node(c: OpCall, node: Node, fake: Any) -> Any:
    """The other way: what `results_of` takes for a result that crossed a boundary."""
    return stored(node, Meta(fake, c.sizes)).read(c) if isinstance(fake, torch.Tensor) else Number(node)


def call_op(
    sizes: SizeEnv, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], fake: Any, active: tuple[Any, ...] = ()
) -> Any:
    """Tensors are `Ref`s and symbolic numbers are `Symbolic`s. `fake` is the result as export's tracing has it."""
    c = OpCall(sizes, [Meta(x, sizes) for x in leaves(fake) if isinstance(x, torch.Tensor)])
    is_complex = any(meta.is_complex for meta in c.metas) or any(
        x.meta.is_complex if isinstance(x, Ref) else isinstance(x, complex) for x in leaves([args, kwargs])
    )
    for entry in operator_table.lowerings(op, is_complex):
        result = _lower(c, entry, op, args, kwargs, is_complex)
        if result is not NotImplemented:
            return results_of(c, result, fake)
    if operator_table.is_random(op):
        raise Refusal(registry.RANDOM)
    if fake is not None and (functional := operator_table.functional_form(op)):
        return _call_variant(c, op, functional, args, kwargs, fake, active)
    if active.count(op) < _MAX_RECURSION:
        for decomposition in operator_table.decompositions(op):
            result = Decomposer(sizes, call_op, (*active, op)).run(decomposition, args, kwargs)
            if result is not NotImplemented:
                return results_of(c, mapped(lambda x: _decomposed(c, op, x), result), fake)
    if op in active:
        op = next(other for other in active[active.index(op) :] if other.namespace != "prims" or other is active[-1])
    raise NoLowering(op, " for complex tensors" if is_complex else "")


def _decomposed(c: OpCall, op: OpOverload, x: Any) -> Any:
    if isinstance(x, Symbolic):
        return Number(scalar_node(c, x))
    aliases = operator_table.is_composite(op) or any(r.alias_info for r in op._schema.returns)
    return x.read(c) if isinstance(x, Ref) and not aliases else x


def _call_variant(
    c: OpCall,
    op: OpOverload,
    functional: OpOverload,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    fake: Any,
    active: tuple[Any, ...],
) -> Any:
    outs = [a.name for a in op._schema.arguments if a.is_out]
    targets = [kwargs[name] for name in outs] if outs else args[0]
    result = call_op(c.sizes, functional, args, {k: v for k, v in kwargs.items() if k not in outs}, fake, active)
    if not op._schema.is_mutable:
        return mapped(lambda ref: Ref.fresh(ref.read(c), ref.meta), result)
    if functional.is_view:
        return result
    written = []
    for target, ref in zip(leaves(targets), leaves(result), strict=True):
        resized = outs and target.meta.shape != ref.meta.shape
        if not resized:
            target.write(c, conformed(c, ref.read(c), target.meta))
        written.append(ref if resized else target)
    return written if isinstance(fake, list | tuple) else written[0]


def _lower(
    c: OpCall, entry: Lowering, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], is_complex: bool
) -> Any:
    def converted(x: Any, is_size: bool) -> Any:
        if isinstance(x, Ref):
            return x if entry.kind is LoweringKind.ALIAS else x.read(c)
        if isinstance(x, Symbolic):
            return x.sizes.convert(x.expr) if is_size else as_operand(c, x)
        return [converted(item, is_size) for item in x] if isinstance(x, list | tuple) else x

    positional, named = [], {}
    for k, parameter in enumerate(_parameters(op)):
        given = args[k] if k < len(args) else kwargs.get(parameter.name, parameter.default)
        if not parameter.by_name:
            positional.append(converted(given, parameter.is_size))
        elif parameter.name not in registry.IMPLIED:
            named[parameter.name] = converted(given, parameter.is_size)
    if entry.kind is LoweringKind.VIEW:
        return _lower_view(c, entry, args[0], positional, named)
    if entry.kind is LoweringKind.PARTS and is_complex:
        return _lower_parts(c, entry, positional, named)
    return entry.function(c, *positional, **named)


def _lower_view(c: OpCall, entry: Lowering, parent: Ref, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    value = args[0]
    probe = value.re if isinstance(value, Complex) else value

    def alias(node: Node) -> Ref:
        steps = steps_between(probe, node)
        return parent.viewed(steps, parent.meta, replay(c, value, steps) if isinstance(value, Complex) else node)

    result = entry.function(c, probe, *args[1:], **kwargs)
    return result if result is NotImplemented else mapped(alias, result)


def _lower_parts(c: OpCall, entry: Lowering, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    def imaginary(x: Any) -> Any:
        return x.im if isinstance(x, Complex) else x

    def data(x: Any) -> Any:  # the first argument is data whatever its type; later real tensors are indices or masks
        return Complex(x, c.full(0, x.dtype, x.shape)) if isinstance(x, Node) else x

    args = [mapped(data, args[0]), *args[1:]]
    re = entry.function(c, *mapped(lambda x: x.re if isinstance(x, Complex) else x, args), **kwargs)
    if re is NotImplemented:
        return re
    im = entry.function(c, *mapped(imaginary, args), **kwargs)
    return Complex(re, c.fit(im, re.shape)) if isinstance(re, Node) else list(map(Complex, re, im))

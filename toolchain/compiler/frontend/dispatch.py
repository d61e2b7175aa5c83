"""Lowers one operator call: by its entry in the registry, by its functional form, or by a decomposition."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch._ops import OpOverload

from toolchain.compiler.frontend import operator_table
from toolchain.compiler.frontend.core import registry
from toolchain.compiler.frontend.core.functionalize import Ref, join_pairs, replay, steps_between, stored
from toolchain.compiler.frontend.core.meta import Meta
from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.registry import Lowering, LoweringKind
from toolchain.compiler.frontend.core.scalars import NUMBER_TYPES, as_operand, scalar_node
from toolchain.compiler.frontend.core.subclasses import Wrapped, taken_apart
from toolchain.compiler.frontend.core.symbols import NoFormula, SizeEnv, Symbolic
from toolchain.compiler.frontend.core.values import Complex, Number, Refusal, Value, each_part
from toolchain.compiler.frontend.decompose import Decomposer
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.pytorch.arguments import OpValue, leaves, mapped
from toolchain.compiler.pytorch.fakes import SYMBOLIC, Fake, is_wrapper, plain_tensors

_ALLOCATES = re.compile("aten::(new_)?empty(_like|_strided|_permuted)?")
_MAX_RECURSION = 4  # PyTorch's decompositions and its primitives are defined in terms of each other


class NoLowering(Refusal):
    """An operator with neither a lowering nor a decomposition."""

    def __init__(self, op: OpOverload | str, detail: str = "") -> None:
        super().__init__(f"{op} has no lowering{detail}")


class _Parameter(NamedTuple):
    name: str
    default: object
    keyword_only: bool
    is_size: bool


@cache
def _parameters(op: OpOverload) -> tuple[_Parameter, ...]:
    return tuple(
        _Parameter(a.name, a.default_value, a.kwarg_only, "int" in str(a.type).lower()) for a in op._schema.arguments
    )


def bind_scalar(c: OpCall, node: Node, fake: Fake) -> OpValue:
    """Binds export's symbol for a number that comes out of a tensor to `node`, and checks what export assumed."""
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


def conform(c: OpCall, value: Value, meta: Meta) -> Value:
    """Returns `value` with the dtype and the shape of `meta`. Sizes that export could not know are bound to its own."""
    for raw, extent in zip(meta.raw_shape, value.shape):
        if isinstance(raw, torch.SymInt) and c.sizes.is_new(raw.node.expr):
            c.sizes.known[raw.node.expr] = extent
    if meta.is_complex and isinstance(value, Node):
        value = Complex(value, c.full(0, meta.dtype, value.shape))
    elif isinstance(value, Complex) and not meta.is_complex:
        value = value.re
    return each_part(lambda part: c.fit(c.cast(part, meta.dtype), meta.shape), value)


def wrap_results(c: OpCall, result: OpValue, fake: Fake) -> OpValue:
    """Turns what a lowering returned into the interpreter's values: `Ref`s, `Symbolic`s, and lists of them."""
    if isinstance(fake, list | tuple):
        return [wrap_results(c, item, part) for item, part in zip(result, fake, strict=True)]
    if isinstance(result, Number):
        return bind_scalar(c, result.node, fake)
    if isinstance(result, Wrapped):
        return result
    if not isinstance(fake, torch.Tensor) or result is None:
        return Symbolic.of(fake, c.sizes)
    meta = Meta(fake, c.sizes)
    value = result.read(c) if isinstance(result, Ref) else result
    fitted = conform(c, value, meta)
    if not isinstance(result, Ref) or result.meta.torch_dtype is not meta.torch_dtype:
        return Ref.fresh(fitted, meta)
    before, after = (x.re if isinstance(x, Complex) else x for x in (value, fitted))
    return result.viewed(steps_between(before, after), meta, fitted)


def as_node(c: OpCall, value: object) -> Node:
    """Returns the node that carries a tensor or a number into or out of a graph."""
    if isinstance(value, Ref):
        return join_pairs(c, value.read(c))
    if isinstance(value, Wrapped):
        raise Refusal(f"it returns or carries a {value.kind.__name__}; only a weight may be a tensor subclass")
    if not isinstance(value, Symbolic | int | float):
        raise Refusal("a subgraph takes or gives something that is neither a tensor nor a number")
    return scalar_node(c, value)


def from_node(c: OpCall, node: Node, fake: Fake) -> Value | Number:
    """Reverses `as_node`: returns the value that such a node carries, in the form that `wrap_results` takes."""
    return stored(node, Meta(fake, c.sizes)).read(c) if isinstance(fake, torch.Tensor) else Number(node)


def results_from_nodes(c: OpCall, nodes: Iterator[Node], fake: Fake) -> OpValue:
    """Returns an operator's own results. It takes a node for each, and leaves the rest in `nodes`."""
    return wrap_results(c, mapped(lambda x: None if x is None else from_node(c, next(nodes), x), fake), fake)


def call_op(
    sizes: SizeEnv,
    op: OpOverload,
    args: Sequence[OpValue],
    kwargs: dict[str, OpValue],
    fake: Fake,
    active: tuple[OpOverload, ...] = (),
) -> OpValue:
    """Lowers one call, and returns its result.

    Tensors are `Ref`s and symbolic numbers are `Symbolic`s. `fake` is the result that export recorded. `active` holds
    the operators whose decompositions have led to this call, outermost first.
    """
    if (result := sizes.own_operators(sizes, op, args, kwargs, fake, active)) is not NotImplemented:
        return result
    c = OpCall(sizes, [Meta(x, sizes) for x in leaves(fake) if isinstance(x, torch.Tensor)])
    is_complex = any(meta.is_complex for meta in c.metas) or any(
        x.meta.is_complex if isinstance(x, Ref) else isinstance(x, complex) for x in leaves([args, kwargs])
    )
    for entry in operator_table.lowerings(op, is_complex):
        result = _lower(c, entry, op, args, kwargs, is_complex)
        if result is not NotImplemented:
            result = wrap_results(c, result, fake)
            if _ALLOCATES.fullmatch(op._schema.name):
                result.storage.uninitialized = result.storage.value
            return result
    if fake is not None and (functional := operator_table.functional_form(op)):
        return _call_functional_form(c, op, functional, args, kwargs, fake, active)
    if active.count(op) < _MAX_RECURSION:
        metas = [*c.metas, *(x.meta for x in leaves([args, kwargs]) if isinstance(x, Ref))]
        shared_device = metas[0].device if len({meta.device for meta in metas}) == 1 else "cpu"
        for decomposition in operator_table.decompositions(op):
            device = shared_device if operator_table.follows_device(op, decomposition) else "cpu"
            result = Decomposer(sizes, call_op, (*active, op), device=device).run(decomposition, args, kwargs)
            if result is not NotImplemented:
                return decomposition_results(c, op, result, fake)
    if op in active:
        # The decompositions went round in a circle. The message names an ATen operator in it, if there is one.
        circle = active[active.index(op) :]
        op = next((other for other in circle if other.namespace != "prims"), circle[-1])
    raise NoLowering(op, " for complex tensors" if is_complex else "")


def call_on_subclass(
    sizes: SizeEnv, op: OpOverload, args: Sequence[OpValue], kwargs: dict[str, OpValue], fake: Fake
) -> OpValue:
    """Lowers a call with a tensor subclass among its arguments, as the operators that the subclass runs for it."""
    if op.name() == "export::access_subclass_inner_tensor":
        return args[0].parts[args[1]]
    if op is torch.ops.aten._assert_tensor_metadata.default:
        return None

    def dispatched(operands: Sequence[OpValue], named: dict[str, OpValue]) -> OpValue:
        with torch._C.DisableTorchFunctionSubclass():  # export has traced through `__torch_function__` already
            return op(*operands, **named)

    return call_as(sizes, dispatched, op, [args, kwargs], fake)


def construct_subclass(args: Sequence[OpValue], fake: OpValue) -> Wrapped:
    """Lowers the `flat_apply` with which export records that the model wraps a tensor, as in a DTensor."""
    tensors = [x for x in args if isinstance(x, Ref)]
    if not is_wrapper(fake) or len(tensors) != 1 or len(plain_tensors(fake)) != 1:
        raise Refusal("it is supported only where it makes a tensor subclass around one tensor")
    if any(isinstance(extent, SYMBOLIC) for extent in fake.shape):
        raise Refusal(f"a {type(fake).__name__} cannot have a dynamic size")
    return taken_apart(fake, lambda *_: tensors[0])


def call_as(
    sizes: SizeEnv, function: Callable[..., object], op: OpOverload, args: Sequence[OpValue], fake: Fake
) -> OpValue:
    """Lowers a call of `op` as the operators that `function` runs on these arguments."""
    return decomposition_results(OpCall(sizes), op, Decomposer(sizes, call_op, (op,)).run(function, args, {}), fake)


def decomposition_results(c: OpCall, op: OpOverload, result: OpValue, fake: Fake) -> OpValue:
    """Turns what a `Decomposer` returned for `op` into the operator's own results."""
    return wrap_results(c, mapped(lambda x: _decomposition_result(c, op, x), result), fake)


def _decomposition_result(c: OpCall, op: OpOverload, x: object) -> object:
    if isinstance(x, Symbolic):
        return Number(scalar_node(c, x))
    aliases = operator_table.is_composite(op) or any(r.alias_info for r in op._schema.returns)
    return x.read(c) if isinstance(x, Ref) and not aliases else x


def _call_functional_form(
    c: OpCall,
    op: OpOverload,
    functional: OpOverload,
    args: Sequence[OpValue],
    kwargs: dict[str, OpValue],
    fake: Fake,
    active: tuple[OpOverload, ...],
) -> OpValue:
    """Lowers an in-place, `out=` or `*_copy` variant: it computes the result, and then writes or copies it."""
    outs = [a.name for a in op._schema.arguments if a.is_out]
    targets = [kwargs[name] for name in outs] if outs else args[0]
    # The functional form may have other defaults, or none.
    defaults = {a.name: a.default_value for a in op._schema.arguments[len(args) :] if a.has_default_value()}
    own = {parameter.name: parameter.default for parameter in _parameters(functional)}
    named = {k: v for k, v in defaults.items() if own.get(k, v) != v} | {
        k: v for k, v in kwargs.items() if k not in outs
    }
    result = call_op(c.sizes, functional, args, named, fake, active)
    if not op._schema.is_mutable:
        return mapped(lambda ref: Ref.fresh(ref.read(c), ref.meta), result)
    if functional.is_view:
        return result
    written = []
    for target, ref in zip(leaves(targets), leaves(result), strict=True):
        resized = outs and target.meta.shape != ref.meta.shape
        if not resized:
            target.write(c, conform(c, ref.read(c), target.meta))
        written.append(ref if resized else target)
    return written if isinstance(fake, list | tuple) else written[0]


def _lower(
    c: OpCall, entry: Lowering, op: OpOverload, args: Sequence[OpValue], kwargs: dict[str, OpValue], is_complex: bool
) -> OpValue:
    """Calls a registered lowering, with its arguments in the form that `core.registry` describes."""

    def converted(x: object, is_size: bool) -> object:
        if isinstance(x, Ref):
            return x if entry.kind is LoweringKind.ALIAS else x.read(c)
        if isinstance(x, Symbolic):
            return x.sizes.convert(x.expr) if is_size else as_operand(c, x)
        return [converted(item, is_size) for item in x] if isinstance(x, list | tuple) else x

    positional, named = [], {}
    for k, parameter in enumerate(_parameters(op)):
        given = args[k] if k < len(args) else kwargs.get(parameter.name, parameter.default)
        if not parameter.keyword_only:
            positional.append(converted(given, parameter.is_size))
        elif parameter.name not in registry.IMPLIED:
            named[parameter.name] = converted(given, parameter.is_size)
    if entry.kind is LoweringKind.VIEW:
        return _lower_view(c, entry, args[0], positional, named)
    if entry.kind is LoweringKind.PARTS and is_complex:
        return _lower_parts(c, entry, positional, named)
    return entry.function(c, *positional, **named)


def _lower_view(
    c: OpCall, entry: Lowering, parent: Ref, args: Sequence[OpValue], kwargs: dict[str, OpValue]
) -> OpValue:
    """Runs a view's lowering, and turns the View nodes that it built into steps on the argument's storage."""
    value = args[0]
    probe = value.re if isinstance(value, Complex) else value

    def alias(node: Node) -> Ref:
        steps = steps_between(probe, node)
        return parent.viewed(steps, parent.meta, replay(c, value, steps) if isinstance(value, Complex) else node)

    result = entry.function(c, probe, *args[1:], **kwargs)
    return result if result is NotImplemented else mapped(alias, result)


def _lower_parts(c: OpCall, entry: Lowering, args: Sequence[OpValue], kwargs: dict[str, OpValue]) -> OpValue:
    """Runs a lowering twice, on the real and on the imaginary parts of its complex arguments."""

    def imaginary(x: object) -> object:
        return x.im if isinstance(x, Complex) else x

    def as_complex(x: object) -> object:
        return Complex(x, c.full(0, x.dtype, x.shape)) if isinstance(x, Node) else x

    # The first argument is data, whatever its type. Later real tensors are indices or masks, which both parts use.
    args = [mapped(as_complex, args[0]), *args[1:]]
    re = entry.function(c, *mapped(lambda x: x.re if isinstance(x, Complex) else x, args), **kwargs)
    if re is NotImplemented:
        return re
    im = entry.function(c, *mapped(imaginary, args), **kwargs)
    return Complex(re, c.fit(im, re.shape)) if isinstance(re, Node) else list(map(Complex, re, im))

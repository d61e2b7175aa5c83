"""Corrects the strides that export recorded, where eager's kernels give others.

Export takes a result's strides from the operator's shape rule, which is written apart from its kernel. The two agree
on contiguous operands, but not always on others. So such a call is tried once, on real tensors of the example's layout.
A correction is carried on to whatever is computed from it.
"""

import contextlib
import operator
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily

from toolchain.compiler.pytorch.arguments import leaves, mapped
from toolchain.compiler.pytorch.fakes import SYMBOLIC, TYPICAL_SIZE, dense_order

_MOST_ELEMENTS = 2**26  # of a tensor that is made for a trial
# These would take long to try, and their shape rules are those that PyTorch's own compilers rely on.
_PRODUCTS = re.compile("^(linear|matmul|einsum|b?mm|addb?mm|baddbmm|lstm|gru|rnn_.*)$|conv(olution|_|.d)|attention")

Layout = tuple[tuple[int, ...], tuple[int, ...]]


def _example(x: Any) -> Any:
    if not isinstance(x, SYMBOLIC):
        return x
    expr, hint = x.node.expr, x.node.hint
    return x.node.pytype(expr.subs(dict.fromkeys(expr.free_symbols, TYPICAL_SIZE)) if hint is None else hint)


def _layout(x: torch.Tensor) -> Layout:
    return tuple(map(_example, x.shape)), tuple(map(_example, x.stride()))


def _is_static(x: torch.Tensor) -> bool:
    return not any(isinstance(n, SYMBOLIC) for n in x.shape)


def _dense_strides(shape: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    strides, step = [1] * len(shape), 1
    for d in reversed(order):
        strides[d], step = step, step * shape[d]
    return tuple(strides)


def _is_plain(x: torch.Tensor) -> bool:
    shape, strides = _layout(x)
    return strides == _dense_strides(shape, range(len(shape)))


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [x for x in leaves(tree) if isinstance(x, torch.Tensor)]


def _is_counted(x: torch.Tensor) -> bool:
    """Whether a size depends on the data."""
    return any(isinstance(n, SYMBOLIC) and n.node.hint is None for n in x.shape)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((n - 1) * step for n, step in zip(shape, strides)) if all(shape) else 0


def _can_try(op: OpOverload, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> bool:
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags or _PRODUCTS.search(op._opname):
        return False
    if any(x.is_cuda for x in operands):  # made-up indices could fail an assertion, which ends a CUDA context
        indexed = len(operands) > 1 and any(x.dtype in (torch.int32, torch.int64) for x in operands)
        if indexed or not torch.cuda.is_available() or op._opname in ("one_hot", "repeat_interleave"):
            return False
    return all(0 < _span(*_layout(x)) <= _MOST_ELEMENTS for x in (*operands, *results))


def _laid_out(fake: Any, layout: Layout | None) -> Any:
    """`fake` with the order of dimensions that `layout` has."""
    if layout is None or layout == _layout(fake) or len(layout[0]) != fake.dim() or 0 in layout[0]:
        return fake
    shape, strides = layout
    if not (_is_static(fake) and shape == fake.shape):
        order, recorded = dense_order(shape, strides), dense_order(*_layout(fake))
        wide = [[d for d in dims or () if shape[d] > 1] for dims in (order, recorded)]
        if order is None or wide[0] == wide[1]:
            return fake
        strides = _dense_strides(fake.shape, order)
    with _tracing(fake):
        return torch.empty_strided(fake.shape, strides, dtype=fake.dtype, device=fake.device)


def _with_unit_strides(fake: Any, layout: Layout | None) -> Any:
    """`fake`, in its own storage, with the strides that `layout` has for its dimensions of size 1."""
    if layout is None or layout == _layout(fake) or not _is_static(fake) or layout[0] != fake.shape:
        return fake
    with _tracing(fake):
        return fake.as_strided(fake.shape, [a if n == 1 else b for n, a, b in zip(*layout, fake.stride())])


def _tracing(fake: Any) -> contextlib.ExitStack:
    """Computes on fake tensors, and leaves no condition on sizes behind."""
    stack, env = contextlib.ExitStack(), fake.fake_mode.shape_env
    stack.enter_context(fake.fake_mode)
    if env is not None:
        stack.enter_context(env.suppress_guards())
        stack.enter_context(env.ignore_fresh_unbacked_symbols())
    return stack


def _each(function: Any, fake: Any, others: Sequence[Any]) -> Any:
    """`function` of each tensor among an operator's results and its counterpart; `fake` itself if none changes."""
    rest = iter(others)
    found = mapped(lambda x: function(x, next(rest, None)) if isinstance(x, torch.Tensor) else x, fake)
    return fake if all(a is b for a, b in zip(leaves(found), leaves(fake))) else found


def _shown(graph: fx.Graph) -> set[fx.Node]:
    """The nodes that lead to an output other than through a product, which lays out its result afresh."""
    found = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in found and not (isinstance(node.target, OpOverload) and _PRODUCTS.search(node.target._opname)):
            found.update(node.all_input_nodes)
    return found


class _Corrector:
    def __init__(self) -> None:
        self.values: dict[fx.Node, Any] = {}
        self.shown: set[fx.Node] = set()
        self.trials: dict[str, list[Layout]] = {}

    def value(self, node: fx.Node) -> Any:
        return self.values[node] if node in self.values else node.meta.get("val")

    def walk(self, module: fx.GraphModule) -> None:
        self.shown |= _shown(module.graph)
        for node in module.graph.nodes:
            fake = node.meta.get("val")
            if node.op == "call_function" and (results := _tensors(fake)) and all(map(_is_strided, results)):
                found = self._result(module, node, fake)
                if found is not fake:
                    self.values[node] = found

    def _result(self, module: fx.GraphModule, node: fx.Node, fake: Any) -> Any:
        op, changed = node.target, any(source in self.values for source in node.all_input_nodes)
        aliases = isinstance(op, OpOverload) and any(result.alias_info for result in op._schema.returns)
        if aliases and not changed and node not in self.shown:
            return fake
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.value)
        if op is operator.getitem:
            item = cast(Any, op)(*args) if changed else None
            return fake if item is None else item
        if isinstance(op, HigherOrderOperator) and op.name().startswith("wrap"):
            return self._region(module, node, fake)
        operands = _tensors(list(map(self.value, node.all_input_nodes)))
        if not isinstance(op, OpOverload) or not operands or not all(map(_is_strided, operands)):
            return fake
        if aliases:
            fake = self._retraced(op, args, kwargs, fake, aliases=True) if changed else fake
            # A view's rule differs from its kernel only in the stride that it gives a dimension of size 1.
            doubtful = node in self.shown and any(_is_static(x) and 1 in x.shape for x in _tensors(fake))
            if (
                doubtful
                and not op._schema.is_mutable
                and not _is_plain(operands[0])
                and _can_try(op, operands, _tensors(fake))
            ):
                return _each(_with_unit_strides, fake, self._tried(op, args, kwargs, False))
            return fake
        counted = len(operands) == 1 and any(map(_is_counted, _tensors(fake))) and not _is_counted(operands[0])
        doubtful = counted or not all(map(_is_plain, operands))
        if doubtful and _can_try(op, operands, _tensors(fake)) and (layouts := self._tried(op, args, kwargs, counted)):
            return _each(_laid_out, fake, layouts)
        return self._retraced(op, args, kwargs, fake, aliases=False) if changed else fake

    def _region(self, module: fx.GraphModule, node: fx.Node, fake: Any) -> Any:
        at = next(k for k, x in enumerate(node.args) if isinstance(x, fx.Node) and x.op == "get_attr")
        attribute: Any = node.args[at]
        body = module.get_submodule(attribute.target)
        assert isinstance(body, fx.GraphModule)
        for inner, outer in zip(body.graph.find_nodes(op="placeholder"), node.args[at + 1 :]):
            if isinstance(outer, fx.Node) and outer in self.values:
                self.values[inner] = self.values[outer]
        self.walk(body)
        output = body.graph.output_node()
        changed = any(source in self.values for source in output.all_input_nodes)
        return fx.node.map_arg(output.args[0], self.value) if changed else fake

    def _retraced(self, op: OpOverload, args: Any, kwargs: Any, fake: Any, aliases: bool) -> Any:
        """What the shape rule gives for the corrected operands."""
        with _tracing(_tensors([args, kwargs])[0]), torch.no_grad():
            args = mapped(lambda x: x.detach() if isinstance(x, torch.Tensor) else x, args)
            try:
                found = _tensors(op(*args, **kwargs))
            except Exception:
                return fake

        def chosen(old: Any, new: Any) -> Any:
            if aliases and new.dtype is old.dtype and str(new.shape) == str(old.shape):
                return new
            return _laid_out(old, _layout(new))

        return _each(chosen, fake, found)

    def _tried(self, op: OpOverload, args: Any, kwargs: Any, distinct: bool) -> list[Layout]:
        """The layouts of eager's results, or none if it does not take the made-up data."""

        def described(x: Any) -> Any:
            return (x.dtype, x.device, _layout(x)) if isinstance(x, torch.Tensor) else _example(x)

        def real(x: Any) -> Any:
            if not isinstance(x, torch.Tensor):
                return _example(x)
            count = _span(*_layout(x))
            if distinct:
                return torch.arange(count, device=x.device).to(x.dtype).as_strided(*_layout(x))
            is_index = x.dtype in (torch.int32, torch.int64)
            return torch.full((count,), int(not is_index), dtype=x.dtype, device=x.device).as_strided(*_layout(x))

        key = repr((op, mapped(described, [args, kwargs])))
        if key not in self.trials:
            with unset_fake_temporarily(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
                try:
                    results = op(*mapped(real, args), **mapped(real, kwargs))
                except Exception:
                    results = []
            self.trials[key] = list(map(_layout, _tensors(results)))
        return self.trials[key]


def _is_strided(x: torch.Tensor) -> bool:
    return isinstance(x, FakeTensor) and x.layout is torch.strided and not x.is_nested


def corrected_values(module: fx.GraphModule) -> Mapping[fx.Node, Any]:
    """What stands in for `meta["val"]`, for each node at which eager's strides are not the recorded ones."""
    corrector = _Corrector()
    corrector.walk(module)
    return corrector.values


def may_lack_copies(module: fx.GraphModule) -> bool:
    """Export drops `x.contiguous()` where it takes `x` to be contiguous. Whether it may have been wrong."""
    pairs = (
        pair
        for node, value in corrected_values(module).items()
        for pair in zip(_tensors(node.meta.get("val")), _tensors(value))
    )
    return any(
        n > 1 and a != b for old, new in pairs for n, a, b in zip(_layout(old)[0], _layout(old)[1], _layout(new)[1])
    )

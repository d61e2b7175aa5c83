"""Corrects the strides that export recorded, where eager's kernels give others.

Export takes a result's strides from the operator's meta function, which is written apart from its kernel. The two agree
on contiguous operands, but not always on others. So such a call is run once in eager, on made-up tensors with the
example's layout. A correction is carried on to whatever is computed from it.
"""

import contextlib
import operator
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import cast

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily

from toolchain.compiler.ir import shapes
from toolchain.compiler.pytorch.arguments import OpValue, leaves, mapped
from toolchain.compiler.pytorch.fakes import SYMBOLIC, TYPICAL_SIZE, dense_order

_MAX_ELEMENTS = 2**26  # of a real tensor that is made to try a call
# These would take long to try, and their meta functions are those that PyTorch's own compilers rely on.
_PRODUCTS = re.compile("^(linear|matmul|einsum|b?mm|addb?mm|baddbmm|lstm|gru|rnn_.*)$|conv(olution|_|.d)|attention")

Layout = tuple[tuple[int, ...], tuple[int, ...]]  # the shape and the strides in the example


def _example(x: OpValue) -> OpValue:
    """Returns the value that a symbolic number had in the example. Anything else is returned as it is."""
    if not isinstance(x, SYMBOLIC):
        return x
    expr, hint = x.node.expr, x.node.hint
    return x.node.pytype(expr.subs(dict.fromkeys(expr.free_symbols, TYPICAL_SIZE)) if hint is None else hint)


def _layout(x: torch.Tensor) -> Layout:
    return tuple(map(_example, x.shape)), tuple(map(_example, x.stride()))


def _is_static(x: torch.Tensor) -> bool:
    return not any(isinstance(n, SYMBOLIC) for n in x.shape)


def _dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    strides, step = [1] * len(shape), 1
    for d in reversed(order):
        strides[d], step = step, step * shape[d]
    return tuple(strides)


def _is_contiguous(x: torch.Tensor) -> bool:
    shape, strides = _layout(x)
    return strides == _dense_strides(shape, range(len(shape)))


def _tensors(tree: object) -> list[torch.Tensor]:
    return [x for x in leaves(tree) if isinstance(x, torch.Tensor)]


def _has_size_from_data(x: torch.Tensor) -> bool:
    """Whether a size depends on the data."""
    return any(isinstance(n, SYMBOLIC) and n.node.hint is None for n in x.shape)


def _can_run_in_eager(op: OpOverload, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> bool:
    if op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags or _PRODUCTS.search(op._opname):
        return False
    if any(x.is_cuda for x in operands):  # made-up indices could fail an assertion, which ends a CUDA context
        indexed = len(operands) > 1 and any(x.dtype in (torch.int32, torch.int64) for x in operands)
        if indexed or not torch.cuda.is_available() or op._opname in ("one_hot", "repeat_interleave"):
            return False
    return all(0 < shapes.span(*_layout(x)) <= _MAX_ELEMENTS for x in (*operands, *results))


def _with_layout(fake: FakeTensor, layout: Layout | None) -> torch.Tensor:
    """Returns a fake tensor like `fake`, whose dimensions lie in memory in the order that `layout` gives."""
    if layout is None or layout == _layout(fake) or len(layout[0]) != fake.dim() or 0 in layout[0]:
        return fake
    shape, strides = layout
    if not (_is_static(fake) and shape == fake.shape):
        order, recorded = dense_order(shape, strides), dense_order(*_layout(fake))
        if order is None or [d for d in order if shape[d] > 1] == [d for d in recorded or () if shape[d] > 1]:
            return fake
        strides = _dense_strides(fake.shape, order)
    with _fake_mode_without_guards(fake):
        return torch.empty_strided(fake.shape, strides, dtype=fake.dtype, device=fake.device)


def _with_unit_strides(fake: FakeTensor, layout: Layout | None) -> torch.Tensor:
    """Returns a view of `fake` whose dimensions of size 1 have the strides that `layout` gives."""
    if layout is None or layout == _layout(fake) or not _is_static(fake) or layout[0] != fake.shape:
        return fake
    with _fake_mode_without_guards(fake):
        return fake.as_strided(fake.shape, [a if n == 1 else b for n, a, b in zip(*layout, fake.stride())])


def _fake_mode_without_guards(tensor: torch.Tensor) -> contextlib.ExitStack:
    """Enters the fake mode of `tensor`, in such a way that computing in it adds no guard to the program."""
    mode = cast(FakeTensor, tensor).fake_mode
    stack, env = contextlib.ExitStack(), mode.shape_env
    stack.enter_context(mode)
    if env is not None:
        stack.enter_context(env.suppress_guards())
        stack.enter_context(env.ignore_fresh_unbacked_symbols())
    return stack


def _replace_tensors(function: Callable[..., torch.Tensor], fake: OpValue, others: Sequence[object]) -> OpValue:
    """Replaces the k-th tensor `x` in `fake` by `function(x, others[k])`. Returns `fake` itself if none changes."""
    rest = iter(others)
    found = mapped(lambda x: function(x, next(rest, None)) if isinstance(x, torch.Tensor) else x, fake)
    return fake if all(a is b for a, b in zip(leaves(found), leaves(fake))) else found


def _visible_in_outputs(graph: fx.Graph) -> set[fx.Node]:
    """Returns the nodes whose strides may reach an output. A product lays out its result afresh, and so stops them."""
    found = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in found and not (isinstance(node.target, OpOverload) and _PRODUCTS.search(node.target._opname)):
            found.update(node.all_input_nodes)
    return found


class _StrideCorrector:
    """Walks a graph in order, and collects in `values` the results whose strides it has corrected."""

    def __init__(self) -> None:
        self.values: dict[fx.Node, OpValue] = {}
        self.visible: set[fx.Node] = set()
        self.eager_layouts: dict[str, list[Layout]] = {}

    def value(self, node: fx.Node) -> OpValue:
        return self.values[node] if node in self.values else node.meta.get("val")

    def walk(self, module: fx.GraphModule) -> None:
        self.visible |= _visible_in_outputs(module.graph)
        for node in module.graph.nodes:
            fake = node.meta.get("val")
            if node.op == "call_function" and (results := _tensors(fake)) and all(map(_is_strided, results)):
                found = self._result(module, node, fake)
                if found is not fake:
                    self.values[node] = found

    def _view_result(self, node: fx.Node, op: OpOverload, operands: Sequence[torch.Tensor], fake: OpValue) -> OpValue:
        """A view's meta function differs from its kernel only in the stride that it gives a dimension of size 1."""
        results = _tensors(fake)
        has_unit_dimension = any(_is_static(x) and 1 in x.shape for x in results)
        if node not in self.visible or not has_unit_dimension or op._schema.is_mutable or _is_contiguous(operands[0]):
            return fake
        if not _can_run_in_eager(op, operands, results):
            return fake
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.value)
        return _replace_tensors(_with_unit_strides, fake, self._eager_layouts(op, args, kwargs, distinct=False))

    def _result(self, module: fx.GraphModule, node: fx.Node, fake: OpValue) -> OpValue:
        """Returns the node's result with eager's strides. That is `fake` itself if the recorded ones are right."""
        op = node.target
        operands_changed = any(source in self.values for source in node.all_input_nodes)
        is_view = isinstance(op, OpOverload) and any(result.alias_info for result in op._schema.returns)
        if is_view and not operands_changed and node not in self.visible:
            return fake
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self.value)
        if op is operator.getitem:
            item = operator.getitem(*cast(OpValue, args)) if operands_changed else None
            return fake if item is None else item
        if isinstance(op, HigherOrderOperator) and op.name().startswith("wrap"):
            return self._region(module, node, fake)
        operands = _tensors(list(map(self.value, node.all_input_nodes)))
        if not isinstance(op, OpOverload) or not operands or not all(map(_is_strided, operands)):
            return fake
        if is_view:
            if operands_changed:
                fake = self._from_meta_function(op, args, kwargs, fake, aliases=True)
            return self._view_result(node, op, operands, fake)
        results = _tensors(fake)
        # `nonzero`, `unique` and the like need distinct elements, or the result is too small to show a layout.
        counts_elements = (
            len(operands) == 1 and any(map(_has_size_from_data, results)) and not _has_size_from_data(operands[0])
        )
        may_differ = counts_elements or not all(map(_is_contiguous, operands))
        if may_differ and _can_run_in_eager(op, operands, results):
            layouts = self._eager_layouts(op, args, kwargs, distinct=counts_elements)
            if layouts:
                return _replace_tensors(_with_layout, fake, layouts)
        return self._from_meta_function(op, args, kwargs, fake, aliases=False) if operands_changed else fake

    def _region(self, module: fx.GraphModule, node: fx.Node, fake: OpValue) -> OpValue:
        """Corrects the body of an inlined region, such as that of `torch.no_grad`, and returns its results."""
        at = next(k for k, x in enumerate(node.args) if isinstance(x, fx.Node) and x.op == "get_attr")
        body = module.get_submodule(str(cast(fx.Node, node.args[at]).target))
        assert isinstance(body, fx.GraphModule)
        for inner, outer in zip(body.graph.find_nodes(op="placeholder"), node.args[at + 1 :]):
            if isinstance(outer, fx.Node) and outer in self.values:
                self.values[inner] = self.values[outer]
        self.walk(body)
        output = body.graph.output_node()
        changed = any(source in self.values for source in output.all_input_nodes)
        return fx.node.map_arg(output.args[0], self.value) if changed else fake

    def _from_meta_function(
        self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], fake: OpValue, aliases: bool
    ) -> OpValue:
        """Runs the operator's meta function again, on the corrected operands."""
        with _fake_mode_without_guards(_tensors([args, kwargs])[0]), torch.no_grad():
            args = mapped(lambda x: x.detach() if isinstance(x, torch.Tensor) else x, args)
            try:
                found = _tensors(op(*args, **kwargs))
            except Exception:
                return fake

        def chosen(old: FakeTensor, new: FakeTensor) -> torch.Tensor:
            if aliases and new.dtype is old.dtype and str(new.shape) == str(old.shape):
                return new
            return _with_layout(old, _layout(new))

        return _replace_tensors(chosen, fake, found)

    def _eager_layouts(
        self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object], distinct: bool
    ) -> list[Layout]:
        """Runs the call on real tensors, and returns the layouts of its results. If eager raises, there are none."""

        def described(x: object) -> object:
            return (x.dtype, x.device, _layout(x)) if isinstance(x, torch.Tensor) else _example(x)

        def real(x: object) -> object:
            if not isinstance(x, torch.Tensor):
                return _example(x)
            count = shapes.span(*_layout(x))
            if distinct:
                return torch.arange(count, device=x.device).to(x.dtype).as_strided(*_layout(x))
            is_index = x.dtype in (torch.int32, torch.int64)
            return torch.full((count,), int(not is_index), dtype=x.dtype, device=x.device).as_strided(*_layout(x))

        key = repr((op, mapped(described, [args, kwargs])))
        if key not in self.eager_layouts:
            with unset_fake_temporarily(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
                try:
                    results = op(*mapped(real, args), **mapped(real, kwargs))
                except Exception:
                    results = []
            self.eager_layouts[key] = list(map(_layout, _tensors(results)))
        return self.eager_layouts[key]


def _is_strided(x: torch.Tensor) -> bool:
    return isinstance(x, FakeTensor) and x.layout is torch.strided and not x.is_nested


def corrected_values(module: fx.GraphModule) -> Mapping[fx.Node, OpValue]:
    """Returns a replacement for `meta["val"]`, for each node at which eager's strides are not the recorded ones."""
    corrector = _StrideCorrector()
    corrector.walk(module)
    return corrector.values


def may_lack_copies(module: fx.GraphModule) -> bool:
    """Whether export may have dropped a needed `x.contiguous()`, as it does where it takes `x` to be contiguous."""
    for node, value in corrected_values(module).items():
        for recorded, corrected in zip(_tensors(node.meta.get("val")), _tensors(value)):
            shape, recorded_strides = _layout(recorded)
            _, true_strides = _layout(corrected)
            if any(extent > 1 and a != b for extent, a, b in zip(shape, recorded_strides, true_strides)):
                return True
    return False

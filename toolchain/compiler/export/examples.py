"""The example call that a model is exported with: checking it, adapting it to export, and comparing results on it."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import sympy
import torch
from torch.export import Dim, ExportedProgram
from torch.export.dynamic_shapes import _combine_args, _DimHint, _tree_map_with_path
from torch.utils import _pytree as pytree

from toolchain.compiler.closeness import compare
from toolchain.compiler.export.callables import Function
from toolchain.compiler.export.containers import exportable
from toolchain.errors import BuildError

# The positional and the keyword arguments of one call.
Arguments: TypeAlias = tuple[tuple[object, ...], dict[str, object]]
# `dynamic_shapes` as `torch.export.export` takes it: containers that mirror the arguments, with `Dim`s inside.
DynamicShapes: TypeAlias = dict[str, object] | tuple[object, ...] | list[object]
# The dynamic dimensions of each tensor in the example, by the tensor's id and then by position.
DynamicDims: TypeAlias = dict[int, dict[int, Dim | _DimHint]]


def split_call(program: object) -> tuple[torch.nn.Module, tuple[object, ...], dict[str, object]]:
    """Checks that `program` is `(module, args)` or `(module, args, kwargs)`, and returns the three parts.

    A method or a function in the module's place is made a module.
    """
    is_call = isinstance(program, tuple | list) and len(program) in (2, 3)
    if not (
        isinstance(program, tuple | list) and is_call and callable(program[0]) and not isinstance(program[0], type)
    ):
        given = type(program).__name__
        if isinstance(program, tuple | list):
            given = f"({', '.join(type(item).__name__ for item in program)})"
        raise BuildError(f"expected (module, args), (module, args, kwargs) or an ExportedProgram, but got {given}")
    module, args = program[0] if isinstance(program[0], torch.nn.Module) else Function(program[0]), program[1]
    kwargs = program[2] if len(program) == 3 else None
    if isinstance(args, Mapping) and kwargs is None:  # such as a tokenizer's result
        args, kwargs = (), args
    if isinstance(args, torch.Tensor | np.ndarray):
        args = (args,)
    if not isinstance(args, tuple | list) or not isinstance(kwargs, Mapping | None):
        raise BuildError("the example's args must be a tuple, and its kwargs a dict")
    args, kwargs = exportable((tuple(args), dict(kwargs or {})))
    return module, args, kwargs


def resized(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Returns `x` cut or repeated to `shape`, so that ids and masks stay valid. An empty tensor grows with zeros."""
    if not x.numel() and tuple(shape) != x.shape:
        return x.new_zeros(shape)
    for dim, extent in enumerate(shape):
        if extent != x.shape[dim]:
            x = x.index_select(dim, torch.arange(extent, device=x.device) % x.shape[dim])
    return x


def dynamic_dims(module: torch.nn.Module, example: Arguments, dynamic_shapes: DynamicShapes | None) -> DynamicDims:
    found: DynamicDims = {}

    def note(path: object, x: object, dims: Mapping[int, object] | Sequence[object] | None) -> None:
        if isinstance(x, torch.Tensor) and dims:
            items = dims.items() if isinstance(dims, Mapping) else enumerate(dims)
            found[id(x)] = {d: dim for d, dim in items if isinstance(dim, Dim | _DimHint) and d < x.dim()}

    if dynamic_shapes is not None:
        by_name = _combine_args(module, *example)
        arguments = by_name if isinstance(dynamic_shapes, dict) else type(dynamic_shapes)(by_name.values())
        _tree_map_with_path(note, arguments, dynamic_shapes, tree_name="inputs")
    return found


def for_tracing(example: Arguments, dims: DynamicDims) -> Arguments:
    """Returns the example with the changes that export needs.

    Export fixes a size that is 0 or 1 in the example, so such a size grows if it was asked to be dynamic. Export also
    takes a tensor that is passed twice for one input and ignores the other, so each repeat becomes a copy. It
    cannot trace a nested function that captures a view, so a view is detached from its base.
    """
    seen: set[int] = set()

    def adapted(x: torch.Tensor) -> torch.Tensor:
        shape = list(x.shape)
        for d, dim in dims.get(id(x), {}).items():
            must_be_dynamic = dim.type is Dim.DYNAMIC.type if isinstance(dim, _DimHint) else type(dim) is Dim
            if must_be_dynamic and shape[d] < 2 and (dim.max is None or dim.max > 1):
                shape[d] = max(2, dim.min or 0)
        is_repeat = id(x) in seen
        seen.add(id(x))
        if x._is_view():
            x = x.detach().requires_grad_(x.requires_grad)
        return resized(x, shape).clone() if is_repeat else resized(x, shape)

    return pytree.tree_map_only(torch.Tensor, adapted, example)


def stated_minima(exported: ExportedProgram, example: Arguments, dims: DynamicDims) -> dict[sympy.Symbol, int]:
    """Returns the minima given with `Dim.AUTO` and `Dim.DYNAMIC`, all of which export raises to at least 2."""
    names = set(exported.graph_signature.user_inputs)
    values = [node.meta["val"] for node in exported.graph.find_nodes(op="placeholder") if node.name in names]
    fakes = [value for value in values if isinstance(value, torch.Tensor)]
    tensors = [x for x in pytree.tree_leaves(example) if isinstance(x, torch.Tensor)]
    minima: dict[sympy.Symbol, int] = {}
    for x, fake in zip(tensors, fakes):
        for d, dim in dims.get(id(x), {}).items():
            size = fake.shape[d]
            if isinstance(dim, _DimHint) and dim.min and isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                minima[size.node.expr] = max(dim.min, minima.get(size.node.expr, 0))
    return minima


def same_result(ours: object, theirs: object) -> bool:
    """Whether two runs of one model gave the same value, up to rounding."""
    if not isinstance(ours, torch.Tensor) or not isinstance(theirs, torch.Tensor):
        return not isinstance(ours, torch.Tensor) and not isinstance(theirs, torch.Tensor) and bool(ours == theirs)
    tolerance = 1e-4 if theirs.element_size() > 2 else 2e-2
    return compare(ours, theirs, tolerance, per_element=True).passed

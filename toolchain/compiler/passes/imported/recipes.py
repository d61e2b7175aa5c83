"""Looks into recipes: joins nested ones, and reads a part of one without computing the rest."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from toolchain.compiler.ir import data, shapes, sym
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node, recipe_nodes
from toolchain.compiler.ir.sym import Shape, Sym
from toolchain.compiler.passes.weights import is_plain_view, is_unmasked_view, weight_value

_DEEPEST = 64  # operators in a row; no quantiser needs as many


def _inner_recipe(node: Node) -> Node | None:
    """A tensor of the model that `--dtype` converts has a recipe too, but its name stands for the converted value."""
    if not (isinstance(node.op, g.Constant) and isinstance(source := node.op.data.source, Node)):
        return None
    return source if data.parameters_of(data.leaves(source)) == node.op.data.parameters else None


def _by_formula(node: Node) -> Node:
    """Returns a plain view for a gather whose positions are `i // group`, as GPTQ's table of groups often is."""
    if not (isinstance(op := node.op, g.View) and len(node.args) == 2 and (count := node.args[1].numel) in node.shape):
        return node
    lookup = node.args[1]
    if count not in lookup.shape or (positions := weight_value(lookup)) is None:
        return node
    group = max(int((positions == 0).sum()), 1)
    if not torch.equal(positions.flatten(), torch.arange(count) // group):
        return node
    axis = shapes.axes(node.shape)[lookup.shape.index(count) - len(lookup.shape)]
    *index, mask = (sym.substitute(formula, {g.lookup_name(0): axis // group}) for formula in (*op.index, op.mask))
    return Builder().view(node.args[0], node.shape, index, mask, op.fill.value)


def opened(recipe: Node) -> Node | None:
    """Returns the recipe with those of its constants in their place, or None if that is too deep to look into."""
    new: dict[Node, Node] = {}
    for node in recipe_nodes(recipe):
        if inner := _inner_recipe(node):
            if (whole := opened(inner)) is None:
                return None
            new[node] = whole
        else:
            new[node] = _by_formula(replace(node, args=tuple(new[arg] for arg in node.args))) if node.args else node
    depths: dict[Node, int] = {}
    for node in recipe_nodes(new[recipe]):
        depths[node] = 1 + max((depths[arg] for arg in node.args), default=0)
    return new[recipe] if depths[new[recipe]] <= _DEEPEST else None


def compact_view(b: Builder, x: Node, shape: Shape, index: Sequence[Sym]) -> Node:
    """Returns the view of `x`, with a size of 1 along each axis that `index` does not read."""
    read = sym.names(*index)
    return b.view(x, [extent if f"i{d}" in read else 1 for d, extent in enumerate(shape)], index)


def through(view: Node, index: Sequence[Sym]) -> Shape:
    """Returns where in its source the elements of a plain view at `index` are."""
    assert isinstance(view.op, g.View)
    return tuple(sym.substitute(formula, shapes.bind(index)) for formula in view.op.index)


def sampled(r: Builder, x: Node, shape: Shape, index: Sequence[Sym]) -> Node:
    """As `compact_view`, but the index goes down to the constants, so that it is known which axes they vary along."""
    op = x.op
    if isinstance(op, g.Full):
        return r.add(op, (), x.dtype, (1,) * len(shape))
    if is_unmasked_view(x):
        return sampled(r, x.args[0], shape, through(x, index))
    if isinstance(op, g.Pointwise):
        args = [sampled(r, arg, shape, shapes.broadcast_index(arg.shape, index)) for arg in x.args]
        return r.add(op, args, x.dtype, shapes.broadcast_shapes(*(arg.shape for arg in args)))
    if isinstance(op, g.Concat) and index[op.dim] in (point := shapes.axes(shape)) and index[op.dim] != 0:
        axis = point.index(index[op.dim])
        others = sym.names(*index[: op.dim], *index[op.dim + 1 :])
        if shape[axis] == x.shape[op.dim] and f"i{axis}" not in others:
            return _sampled_parts(r, x.args, op.dim, shape, index, axis)
    return compact_view(r, x, shape, index)


def _sampled_parts(r: Builder, parts: Sequence[Node], dim: int, shape: Shape, index: Sequence[Sym], axis: int) -> Node:
    samples = []
    for part in parts:
        own = (*shape[:axis], part.shape[dim], *shape[axis + 1 :])
        samples.append(sampled(r, part, own, (*index[:dim], shapes.axes(own)[axis], *index[dim + 1 :])))
    common = shapes.broadcast_shapes(*(sample.shape for sample in samples))
    whole = (r.expand(x, (*common[:axis], part.shape[dim], *common[axis + 1 :])) for x, part in zip(samples, parts))
    return r.concat(list(whole), axis)


def narrowest_type(node: Node) -> DType:
    """Returns the type that the values had before any casts widened them."""
    if node.op == g.Pointwise("cast") and node.dtype in (DType.F32, DType.F64):
        inner = narrowest_type(node.args[0])
        return inner if inner.size < node.dtype.size else node.dtype
    if is_unmasked_view(node) or isinstance(node.op, g.Concat):
        types = set(map(narrowest_type, node.args))
        return types.pop() if len(types) == 1 else node.dtype
    return node.dtype


def variety(node: Node) -> int:
    """Estimates how many of a node's elements are not repeats of others."""
    counts: dict[Node, int] = {}
    for one in recipe_nodes(node):
        parts = [counts[arg] for arg in one.args]
        if isinstance(one.op, g.Full):
            count = 1
        elif isinstance(one.op, g.Pointwise):  # a shift by several distances takes several codes out of each word
            count = math.prod(parts) if one.op.name in ("shr", "shl", "truncdiv") else max(parts)
        elif is_plain_view(one):  # a slice has its share
            count = min(parts[0], -(-parts[0] * one.numel // max(one.args[0].numel, 1)))
        else:
            count = sum(parts) if isinstance(one.op, g.Concat) else one.numel
        counts[one] = min(count, one.numel)
    return counts[node]

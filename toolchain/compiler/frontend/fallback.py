"""Lowers a call that tc cannot compile to a node that calls back into PyTorch at run time."""

from collections.abc import Sequence

import orjson
import torch
from torch._ops import OpOverload

from toolchain.compiler.frontend.core.functionalize import Ref, stored
from toolchain.compiler.frontend.core.meta import Meta
from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.scalars import NUMBER_TYPES
from toolchain.compiler.frontend.core.symbols import NoFormula, SizeEnv, Symbolic
from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.frontend.dispatch import as_node, from_node, wrap_results
from toolchain.compiler.ir import graph as g
from toolchain.compiler.pytorch.arguments import OpValue, by_name, leaves, mapped
from toolchain.compiler.pytorch.fakes import SYMBOLIC, Fake
from toolchain.runtime.fallback import SizeRef, TensorRef, encode_call


def _stored_type(x: OpValue, sizes: SizeEnv) -> g.TensorType:
    if not isinstance(x, torch.Tensor):
        return g.TensorType(NUMBER_TYPES[x.node.pytype if isinstance(x, SYMBOLIC) else type(x)], ())
    meta = Meta(x, sizes)
    try:
        return g.TensorType(meta.dtype, meta.stored_shape)
    except NoFormula:
        raise Refusal("it has no lowering, and cannot run through PyTorch as its size depends on the data") from None


def call_fallback(
    sizes: SizeEnv, op: OpOverload, args: Sequence[object], kwargs: dict[str, OpValue], fake: Fake
) -> OpValue:
    """Adds a Fallback node. The operator works on copies, and those that it writes to come back as further results."""
    given = by_name(op, args, kwargs)
    writes = {a.name: a.alias_info.is_write for a in op._schema.arguments if a.alias_info}
    if not all(writes.values()):
        raise Refusal("it has no lowering, and cannot run through PyTorch as its result is a view of its argument")
    c = OpCall(sizes)
    operands: dict[Ref | Symbolic, g.Node] = {}

    def encoded(x: object) -> object:
        if not isinstance(x, Ref | Symbolic):
            return x
        if x not in operands:
            operands[x] = as_node(c, x)
        position = list(operands).index(x)
        if isinstance(x, Symbolic) and x.kind is not int:
            raise Refusal(
                f"it has no lowering, and a {x.kind.__name__} computed at run time cannot be passed to PyTorch"
            )
        return TensorRef(position, x.meta.is_complex) if isinstance(x, Ref) else SizeRef(position)

    try:
        call = encode_call(str(op), mapped(encoded, args), mapped(encoded, kwargs))
    except ValueError as error:
        raise Refusal(str(error)) from None
    targets = [x for x in leaves([given.get(name) for name in writes]) if isinstance(x, Ref)]
    if targets:
        call = orjson.dumps(orjson.loads(call) | {"mutated": [list(operands).index(x) for x in targets]}).decode()
    types = [_stored_type(x, sizes) for x in leaves(fake) if x is not None] + [operands[x].type for x in targets]
    nodes = iter(c.results(g.Fallback(tuple(types), call), *operands.values()))
    result = wrap_results(c, mapped(lambda x: None if x is None else from_node(c, next(nodes), x), fake), fake)
    for target, node in zip(targets, nodes, strict=True):
        target.write(c, stored(node, target.meta).read(c))
    if targets and any(r.alias_info for r in op._schema.returns):
        return targets[0] if isinstance(result, Ref) else targets
    return result

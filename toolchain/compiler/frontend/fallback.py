"""Lowers a call that tc does not compile to one node: a call back into PyTorch, or of a custom operator's C code."""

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
from toolchain.compiler.frontend.dispatch import as_node, results_from_nodes
from toolchain.compiler.ir import graph as g
from toolchain.compiler.pytorch.arguments import OpValue, by_name, leaves, mapped
from toolchain.compiler.pytorch.fakes import SYMBOLIC, Fake
from toolchain.runtime.fallback import SizeRef, TensorRef, encode_call


class WholeCall:
    """A call as JSON, with its operands and the types of its results. Those that it writes to are further results."""

    def __init__(
        self,
        sizes: SizeEnv,
        op: OpOverload,
        args: Sequence[object],
        kwargs: dict[str, OpValue],
        fake: Fake,
        cannot: str,
    ) -> None:
        """`cannot` starts the message of a refusal."""
        self.c, self._op, self._fake, self._cannot = OpCall(sizes), op, fake, cannot
        writes = {a.name: a.alias_info.is_write for a in op._schema.arguments if a.alias_info}
        if not all(writes.values()):
            raise Refusal(f"{cannot} as its result is a view of its argument")
        self.tensors = list(dict.fromkeys(x for x in leaves([args, kwargs]) if isinstance(x, Ref)))
        self.sizes = list(dict.fromkeys(x for x in leaves([args, kwargs]) if isinstance(x, Symbolic)))
        given = by_name(op, args, kwargs)
        written = leaves([given.get(name) for name in writes])
        self._targets = list(dict.fromkeys(x for x in written if isinstance(x, Ref)))
        self.mutated = [self.tensors.index(x) for x in self._targets]
        try:
            self.json = encode_call(str(op), mapped(self._encoded, args), mapped(self._encoded, kwargs))
        except ValueError as error:
            raise Refusal(str(error)) from None
        if self.mutated:
            self.json = orjson.dumps(orjson.loads(self.json) | {"mutated": self.mutated}).decode()
        self.nodes = [as_node(self.c, x) for x in self.tensors]
        own = (self._stored_type(x) for x in leaves(fake) if x is not None)
        self.types = (*own, *(self.nodes[k].type for k in self.mutated))

    def _encoded(self, x: object) -> object:
        if isinstance(x, Ref):
            return TensorRef(self.tensors.index(x), x.meta.is_complex)
        if not isinstance(x, Symbolic):
            return x
        if x.kind is not int:
            raise Refusal(f"{self._cannot} as it takes a {x.kind.__name__} computed at run time")
        return SizeRef(len(self.tensors) + self.sizes.index(x))

    def _stored_type(self, x: OpValue) -> g.TensorType:
        if not isinstance(x, torch.Tensor):
            return g.TensorType(NUMBER_TYPES[x.node.pytype if isinstance(x, SYMBOLIC) else type(x)], ())
        meta = Meta(x, self.c.sizes)
        try:
            return g.TensorType(meta.dtype, meta.stored_shape)
        except NoFormula:
            raise Refusal(f"{self._cannot} as its size depends on the data") from None

    def finish(self, results: Sequence[g.Node]) -> OpValue:
        """Makes the writes, and returns the operator's own result."""
        c, fake, targets, nodes = self.c, self._fake, self._targets, iter(results)
        result = results_from_nodes(c, nodes, fake)
        for target, node in zip(targets, nodes, strict=True):
            target.write(c, stored(node, target.meta).read(c))
        if targets and any(r.alias_info for r in self._op._schema.returns):
            return targets[0] if isinstance(result, Ref) else targets
        return result


def call_fallback(
    sizes: SizeEnv, op: OpOverload, args: Sequence[object], kwargs: dict[str, OpValue], fake: Fake
) -> OpValue:
    """Adds a Fallback node. The operator works on copies."""
    call = WholeCall(sizes, op, args, kwargs, fake, "it has no lowering, and cannot run through PyTorch")
    operands = [*call.nodes, *(as_node(call.c, size) for size in call.sizes)]
    return call.finish(call.c.results(g.Fallback(call.types, call.json), *operands))

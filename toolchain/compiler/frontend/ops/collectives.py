"""The functional collectives of `torch.distributed`. Each is an opaque launch on the caller's process group."""

from collections.abc import Sequence

import orjson
import torch.distributed as dist

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.opaque import Collective
from toolchain.compiler.ir.sym import Sym
from toolchain.runtime.collectives import REDUCTIONS, find_group

ops = Table()


def _named(*names: str) -> str:
    return " ".join(f"_c10d_functional{kind}::{name}" for name in names for kind in ("", "_autograd"))


def _exchange(
    c: OpCall, name: str, x: Node, group: object, rows: Sym | None = None, sizes: Sequence[Sym] = (), **fields: object
) -> Node:
    """Adds the launch. The result has `rows` rows, or with None takes the place of `x`."""
    if not isinstance(group, str):
        raise Refusal("export did not record its process group by name")
    if fields.get("reduction", "sum") not in REDUCTIONS:
        raise Refusal(f"the reduction {fields['reduction']} is not one of {', '.join(REDUCTIONS)}")
    known = find_group(group)
    size_now = None if known is None else dist.get_world_size(known)
    call = {"op": f"_c10d_functional.{name}.default", "collective": name, "group": group, "world_size": size_now}
    result = x.type if rows is None else g.TensorType(x.dtype, (rows, *x.shape[1:]))
    aliases = ((0, 0),) if rows is None else ()
    op = g.Opaque((result,), Collective(name), orjson.dumps(call | fields).decode(), tuple(sizes), aliases)
    return c.results(op, x)[0]


@ops.alias(_named("wait_tensor", "_wrap_tensor_autograd"))
def wait_tensor(c: OpCall, x: object) -> object:
    """The launches are ordered already."""
    return x


@ops.lower(_named("all_reduce"))
def all_reduce(c: OpCall, x: Node, reduction: str, group: object) -> Node:
    return _exchange(c, "all_reduce", x, group, reduction=reduction.lower())


@ops.lower(_named("broadcast"))
def broadcast(c: OpCall, x: Node, source: int, group: object) -> Node:
    return _exchange(c, "broadcast", x, group, source=source)


@ops.linear(_named("all_gather_into_tensor"))
def all_gather(c: OpCall, x: Node, world_size: int, group: object) -> Node:
    x = x if x.shape else c.reshape(x, (1,))
    return _exchange(c, "all_gather_into_tensor", x, group, x.shape[0] * world_size, world_size=world_size)


@ops.lower(_named("reduce_scatter_tensor"))
def reduce_scatter(c: OpCall, x: Node, reduction: str, world_size: int, group: object) -> Node:
    c.require(sym.eq(x.shape[0] % world_size, 0), f"{x.shape[0]} rows cannot be shared equally by {world_size} ranks")
    rows = x.shape[0] // world_size
    return _exchange(c, "reduce_scatter_tensor", x, group, rows, reduction=reduction.lower(), world_size=world_size)


@ops.linear(_named("all_to_all_single"))
def all_to_all(c: OpCall, x: Node, received: Sequence[Sym], sent: Sequence[Sym], group: object) -> Node:
    for rows in (*received, *sent):
        c.require(sym.le(0, rows), "a rank cannot send or receive fewer than 0 rows")
    c.require(sym.eq(sym.total(sent), x.shape[0]), f"the rows sent to the ranks must add up to {x.shape[0]}")
    return _exchange(c, "all_to_all_single", x, group, sym.total(received), (*received, *sent), world_size=len(sent))


@ops.lower(_named("all_reduce_coalesced"))
def all_reduce_each(c: OpCall, tensors: Sequence[Node], reduction: str, group: object) -> list[Node]:
    return [all_reduce(c, x, reduction, group) for x in tensors]


@ops.lower(_named("all_gather_into_tensor_coalesced"))
def all_gather_each(c: OpCall, tensors: Sequence[Node], world_size: int, group: object) -> list[Node]:
    return [all_gather(c, x, world_size, group) for x in tensors]


@ops.lower(_named("reduce_scatter_tensor_coalesced"))
def reduce_scatter_each(c: OpCall, tensors: Sequence[Node], reduction: str, size: int, group: object) -> list[Node]:
    return [reduce_scatter(c, x, reduction, size, group) for x in tensors]

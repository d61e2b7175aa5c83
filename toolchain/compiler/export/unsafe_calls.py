"""Keeps the inputs that tc makes up away from an eager kernel that would crash the process on them."""

import contextlib
from collections.abc import Sequence

from torch import fx
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from toolchain.compiler.pytorch.arguments import OpValue, by_name
from toolchain.compiler.pytorch.internals import private


def _is_embedding_bag(target: object) -> bool:
    return isinstance(target, OpOverload) and target.namespace == "aten" and "embedding_bag" in target._opname


class _RejectIdsWithoutBags(TorchDispatchMode):
    """Given ids but no bag, eager's `embedding_bag` may write outside its result. This raises instead."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        private(TorchDispatchMode, "supports_higher_order_operators")

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[OpValue] = (), kwargs: dict[str, OpValue] | None = None
    ) -> object:
        if _is_embedding_bag(func):
            given = by_name(func, args, kwargs or {})
            bags = given["offsets"].numel() - bool(given.get("include_last_offset"))
            if bags < 1 and given["indices"].numel():
                raise RuntimeError("embedding_bag was given ids, but no bag to put them in")
        return func(*args, **(kwargs or {}))


def rejecting_unsafe_calls(module: fx.GraphModule) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which such calls raise. It slows every operator, so a graph with none gets an empty one."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    is_needed = any(_is_embedding_bag(node.target) for graph in graphs for node in graph.nodes)
    return _RejectIdsWithoutBags() if is_needed else contextlib.nullcontext()

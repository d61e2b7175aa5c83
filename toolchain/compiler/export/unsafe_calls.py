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


def _is_attention(target: object) -> bool:
    return isinstance(target, OpOverload) and target.namespace == "aten" and "scaled_dot_product" in target._opname


def _is_roi_align(target: object) -> bool:
    return isinstance(target, OpOverload) and target.name() == "torchvision::roi_align"


def _may_be_unsafe(node: fx.Node) -> bool:
    if _is_attention(node.target):
        lengths = {str(arg.meta["val"].shape[-2]) for arg in node.args[1:3] if isinstance(arg, fx.Node)}
        return len(lengths) > 1
    return _is_embedding_bag(node.target) or _is_roi_align(node.target)


class _RejectUnsafeCalls(TorchDispatchMode):
    """Raises where eager would reach outside its tensors.

    Given ids but no bag, `embedding_bag` may write outside its result. Attention may have fewer values than keys.
    torchvision's `roi_align` checks neither that an image has pixels nor that a region's image exists.
    """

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
        if _is_attention(func):
            given = by_name(func, args, kwargs or {})
            if given["key"].shape[-2] != given["value"].shape[-2]:
                raise RuntimeError("an attention was given different numbers of keys and values")
        if _is_roi_align(func):
            images, regions = args[:2]
            if len(regions) and (not images.numel() or regions[:, 0].max() >= len(images)):
                raise RuntimeError("roi_align was given a region of an image that is empty or missing")
        return func(*args, **(kwargs or {}))


def rejecting_unsafe_calls(module: fx.GraphModule) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which such calls raise. It slows every operator, so a graph with none gets an empty one."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    is_needed = any(_may_be_unsafe(node) for graph in graphs for node in graph.nodes)
    return _RejectUnsafeCalls() if is_needed else contextlib.nullcontext()

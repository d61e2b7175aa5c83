"""Lets export trace through Triton, torchvision and DTensor. No patch imports its library."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._higher_order_ops.triton_kernel_wrap import TraceableTritonKernelWrapper
from torch._library.fake_impl import FakeImplCtx
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from toolchain.compiler.export.patches import replace_in_thread
from toolchain.compiler.pytorch.internals import private

# With more coordinates than this, torchvision's `batched_nms` keeps the classes apart exactly.
_MOST_SHIFTED_ON_CPU, _MOST_SHIFTED_ON_GPU = 4000, 100_000


@contextlib.contextmanager
def traceable_libraries() -> Iterator[None]:
    with _recorded_triton_launches(), _nms_of_any_count(), _batched_nms_without_a_loop(), _constant_dtensor_specs():
        yield


@contextlib.contextmanager
def _recorded_triton_launches() -> Iterator[None]:
    """A kernel that the model launches bare is recorded as if it had called `wrap_triton`."""

    def recording(original: Callable[..., object]) -> Callable[..., object]:
        def run(kernel: Any, *args: Any, **kwargs: Any) -> object:
            if not any(map(is_fake, (*args, *kwargs.values()))):
                return original(kernel, *args, **kwargs)
            kwargs.pop("warmup", None)
            return TraceableTritonKernelWrapper(kernel, None, kwargs.pop("grid"))(*args, **kwargs)

        return run

    with contextlib.ExitStack() as stack:
        if triton := sys.modules.get("triton"):
            for kind in (triton.JITFunction, triton.runtime.Autotuner):
                stack.enter_context(replace_in_thread(kind, "run", recording(kind.run)))
        yield


def _nms_of_any_count() -> contextlib.AbstractContextManager[None]:
    """torchvision's fake `nms` claims that at least two boxes are kept, which the program would then assert."""
    original = FakeImplCtx.create_unbacked_symint

    def count(context: FakeImplCtx, **bounds: Any) -> torch.SymInt:
        is_nms = private(context, "_op").name() == "torchvision::nms"
        return context.new_dynamic_size() if is_nms else original(context, **bounds)

    return replace_in_thread(FakeImplCtx, "create_unbacked_symint", count)


def _batched_nms(boxes: torch.Tensor, scores: torch.Tensor, classes: torch.Tensor, threshold: float) -> torch.Tensor:
    """Moves the classes apart for one `nms`. That rounds the boxes only where torchvision's own code does."""
    most = _MOST_SHIFTED_ON_CPU if boxes.device.type == "cpu" else _MOST_SHIFTED_ON_GPU
    largest = torch.cat([boxes.flatten(), boxes.new_full((1,), -torch.inf)]).max()
    apart = boxes + (classes.to(boxes) * (largest + 1))[:, None]
    if not statically_known_true(boxes.numel() <= most):
        reach = torch.cat([boxes.flatten().abs(), boxes.new_zeros(1)]).max().double().ceil()
        exact = boxes.double() + (classes * (2 * reach + 1))[:, None]
        is_large = torch.full((), boxes.numel(), device=boxes.device) > most
        apart, scores = torch.where(is_large, exact, apart), scores.double()
    return torch.ops.torchvision.nms(apart, scores, threshold)


@contextlib.contextmanager
def _batched_nms_without_a_loop() -> Iterator[None]:
    """torchvision's `batched_nms` branches on the number of boxes, and for many it loops over the classes in Python.

    Models hold the function itself, so its code is replaced, by a call of the loop that this thread then replaces.
    """
    with contextlib.ExitStack() as stack:
        if module := sys.modules.get("torchvision.ops.boxes"):
            text = "lambda boxes, scores, idxs, iou_threshold: _batched_nms_vanilla(boxes, scores, idxs, iou_threshold)"
            code, function = eval(compile(text, __file__, "eval")).__code__, module.batched_nms
            stack.enter_context(replace_in_thread(module, "_batched_nms_vanilla", _batched_nms))
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = code
        yield


@contextlib.contextmanager
def _constant_dtensor_specs() -> Iterator[None]:
    """Export records the making of a DTensor only if it may take the description of its shards for a constant."""
    with contextlib.ExitStack() as stack:
        module = sys.modules.get("torch.distributed.tensor._dtensor_spec")
        if module and module.DTensorSpec not in pytree.SUPPORTED_NODES:
            pytree.register_constant(module.DTensorSpec)
            stack.callback(private(pytree, "_deregister_pytree_node"), module.DTensorSpec)
        yield

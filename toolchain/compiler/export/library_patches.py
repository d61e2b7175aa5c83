"""Lets export trace through Triton, torchvision and `torch.distributed`. No patch imports its library."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._export import verifier
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._higher_order_ops.triton_kernel_wrap import TraceableTritonKernelWrapper, triton_kernel_wrapper_mutation
from torch._library.fake_impl import FakeImplCtx
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree
from torch.utils import _triton as triton_support

from toolchain.compiler.export.patches import replace_in_thread
from toolchain.compiler.pytorch.internals import private

# With more coordinates than this, torchvision's `batched_nms` keeps the classes apart exactly.
_MOST_SHIFTED_ON_CPU, _MOST_SHIFTED_ON_GPU = 4000, 100_000
_UNRECORDED = "barrier reduce gather scatter reduce_scatter alltoall send recv recv_anysource"


@contextlib.contextmanager
def traceable_libraries() -> Iterator[None]:
    with (
        _recorded_triton_launches(),
        _triton_launches_in_branches(),
        _nms_of_any_count(),
        _batched_nms_without_a_loop(),
        _constant_dtensor_specs(),
        _process_group_calls(),
        _asynchronous_collectives(),
    ):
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


@contextlib.contextmanager
def _triton_launches_in_branches() -> Iterator[None]:
    """Dynamo traces the bodies of `cond` and `while_loop`, and knows a kernel there only if it finds a GPU.

    Export then takes the launch for dead code, since it has no result, and its verifier misses that result.
    """
    has_triton, is_impure = triton_support.has_triton, torch.fx.Node.is_impure
    check_value = private(verifier, "_check_val")

    def has_kernels() -> bool:
        is_dynamo = sys._getframe(2).f_globals["__name__"] == "torch._dynamo.variables.builder"
        return (is_dynamo and "triton" in sys.modules) or has_triton()

    def check(node: torch.fx.Node) -> None:
        if node.target is triton_kernel_wrapper_mutation:
            node.meta.setdefault("val", None)
        check_value(node)

    def is_kept(node: torch.fx.Node, *args: Any, **kwargs: Any) -> bool:
        return node.target is triton_kernel_wrapper_mutation or is_impure(node, *args, **kwargs)

    with (
        replace_in_thread(triton_support, "has_triton", has_kernels),
        replace_in_thread(torch.fx.Node, "is_impure", is_kept),
        replace_in_thread(verifier, "_check_val", check),
    ):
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


class _FinishedWork:
    """The handle of a collective with `async_op=True`. The launches are ordered, so there is nothing to wait for."""

    def wait(self, timeout: object = None) -> bool:
        return True


def _asynchronous_collectives() -> contextlib.AbstractContextManager[None]:
    """Export refuses `async_op=True`. The call that waits at once gives the same tensors."""
    original = private(_NonStrictTorchFunctionHandler, "_override")

    def override(handler: object, called: Any, *operands: Any) -> tuple[Any, Any, Any]:
        function, args, kwargs = original(handler, called, *operands)
        if function is called or not kwargs.get("async_op"):
            return function, args, kwargs

        def finished(**named: object) -> _FinishedWork:
            function(**named)
            return _FinishedWork()

        return finished, args, kwargs | {"async_op": False}

    return replace_in_thread(_NonStrictTorchFunctionHandler, "_override", override)


@contextlib.contextmanager
def _process_group_calls() -> Iterator[None]:
    """Export turns some of the collectives that work in place into functional ones, and fails on the others later."""

    def broadcast(group: dist.ProcessGroup, tensors: list[torch.Tensor], options: Any) -> _FinishedWork:
        from torch.distributed import _functional_collectives as functional

        tensors[0].copy_(functional.broadcast(tensors[0], options.rootRank, group))
        return _FinishedWork()

    def refuse(*args: object, **kwargs: object) -> None:
        raise RuntimeError(
            "export does not record this call of torch.distributed; write it with all_reduce, broadcast, all_gather, "
            "reduce_scatter_tensor or all_to_all_single"
        )

    with contextlib.ExitStack() as stack:
        for name, replacement in ({"broadcast": broadcast} | dict.fromkeys(_UNRECORDED.split(), refuse)).items():
            stack.enter_context(replace_in_thread(dist.ProcessGroup, name, replacement))
        yield

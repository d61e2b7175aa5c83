"""Lets export record a Triton kernel that the model launches bare, as if it had called `wrap_triton`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch._higher_order_ops.triton_kernel_wrap import TraceableTritonKernelWrapper
from torch._subclasses.fake_tensor import is_fake

from toolchain.compiler.export.patches import _replace


def _recording(original: Callable[..., object]) -> Callable[..., object]:
    def run(kernel: Any, *args: Any, **kwargs: Any) -> object:
        if not any(map(is_fake, (*args, *kwargs.values()))):
            return original(kernel, *args, **kwargs)
        kwargs.pop("warmup", None)
        return TraceableTritonKernelWrapper(kernel, None, kwargs.pop("grid"))(*args, **kwargs)

    return run


@contextlib.contextmanager
def recorded_triton_launches() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if triton := sys.modules.get("triton"):  # a model that has a kernel has imported it
            for kind in (triton.JITFunction, triton.runtime.Autotuner):
                stack.enter_context(_replace(kind, "run", _recording(kind.run)))
        yield

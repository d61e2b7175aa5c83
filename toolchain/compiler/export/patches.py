"""The changes that tc makes to PyTorch for an export, each as a context manager.

A patch holds `TRACING_LOCK` while it is in place, so overlapping builds cannot undo patches in the wrong order. It acts
only in the thread that made it, and other threads get PyTorch's own behaviour. If the name that it replaces is gone, it
raises. `tests/frontend/test_patches.py` shows what goes wrong without each one.
"""

import contextlib
import inspect
import logging
import operator
import sys
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from types import FrameType, MethodType, ModuleType
from typing import Any
from unittest import mock

import torch
import torch._meta_registrations
import torch.export._trace
from torch import Tensor, fx
from torch._decomp.decompositions import upsample_compute_output_size
from torch._functorch import eager_transforms
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._subclasses import fake_impls, fake_tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention import flex_attention
from torch.nn.modules.module import register_module_buffer_registration_hook

from toolchain.compiler.export import meta_overrides
from toolchain.compiler.export.origins import OriginFinder
from toolchain.compiler.pytorch.fakes import storage_id
from toolchain.compiler.pytorch.internals import TRACING_LOCK, UntestedTorchError, private
from toolchain.trace.record.pytorch_files import is_pytorch_file

Patch = contextlib.AbstractContextManager[None]
aten = torch.ops.aten


# How a patch is put in place


class _PerThread:
    """A function or a method that is `replacement` in the thread that made it, and `original` in all others."""

    def __init__(self, original: Any, replacement: Any) -> None:
        self._original, self._replacement = original, replacement
        self._thread = threading.current_thread()

    def _current(self) -> Any:
        return self._replacement if threading.current_thread() is self._thread else self._original

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self._current()(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self._current().__get__(instance, owner)


class _PerThreadProperty(_PerThread):
    def __set__(self, instance: object, value: object) -> None:
        self._current().__set__(instance, value)

    def __delete__(self, instance: object) -> None:
        self._current().__delete__(instance)


@contextlib.contextmanager
def replace_in_thread(owner: type | ModuleType, name: str, replacement: object) -> Iterator[None]:
    """Replaces a function of a module, or a method or a property of a class."""
    with TRACING_LOCK:
        private(owner, name)
        original = inspect.getattr_static(owner, name)
        kind = _PerThreadProperty if inspect.isdatadescriptor(original) else _PerThread
        with mock.patch.object(owner, name, kind(original, replacement)):
            yield


@contextlib.contextmanager
def replace_for_all_threads(owner: ModuleType, name: str, replacement: object) -> Iterator[None]:
    """The replacement must itself act as the original does in other threads."""
    private(owner, name)
    with TRACING_LOCK, mock.patch.object(owner, name, replacement):
        yield


@contextlib.contextmanager
def _with_python_kernel(op: OpOverload, keys: Collection[Any], kernel: Callable[..., object] | None) -> Iterator[None]:
    """Replaces, or with None removes, an operator's Python kernels. Other traces wait for the lock."""
    kept = {key: function for key, function in op.py_kernels.items() if key not in keys}
    with TRACING_LOCK:
        try:
            with mock.patch.dict(op.py_kernels, kept | (dict.fromkeys(keys, kernel) if kernel else {}), clear=True):
                op._dispatch_cache.clear()
                yield
        finally:
            op._dispatch_cache.clear()


@contextlib.contextmanager
def _filter_log(name: str, keep: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    logger, log_filter = logging.getLogger(name), _PerThread(lambda record: True, keep)
    with TRACING_LOCK:
        logger.addFilter(log_filter)
        try:
            yield
        finally:
            logger.removeFilter(log_filter)


def _caller() -> FrameType:
    """Returns the innermost frame that is not part of a patch."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename == __file__ and frame.f_back is not None:
        frame = frame.f_back
    return frame


# Provenance


def whole_stack_traces(origins: OriginFinder) -> Patch:
    """Export keeps only the frames named `forward`, which hides the model's helper functions."""
    return replace_in_thread(fx.proxy.TracerBase, "_filter_traceback_frames", lambda tracer, frames: origins.stack())


def true_module_paths(origins: OriginFinder) -> Patch:
    """Once any module has two names, export records how each module was reached, which need not be a path."""
    tracer_class = private(proxy_tensor, "_ModuleStackTracer")
    recorded_path = private(tracer_class, "path_of_module")

    def path_of_module(tracer: fx.Tracer, module: torch.nn.Module) -> str:
        return origins.path_of(module, recorded_path(tracer, module))

    return replace_in_thread(tracer_class, "path_of_module", path_of_module)


def noted_operators(note: Callable[[fx.Node], None]) -> Patch:
    """Calls `note` on each node as it is traced."""
    original = private(proxy_tensor.PythonKeyTracer, "create_node")

    def create_node(*args: object, **kwargs: object) -> fx.Node:
        node = original(*args, **kwargs)
        note(node)
        return node

    return replace_in_thread(proxy_tensor.PythonKeyTracer, "create_node", create_node)


def modules_in_bodies(origins: OriginFinder) -> Patch:
    """Export records no module for the operators in the body of a branch or a loop."""

    def note(node: fx.Node) -> None:
        if node.op == "call_function" and (module := origins.module_in_body()):
            node.meta["nn_module_stack"] = {**node.meta.get("nn_module_stack", {}), module[0]: module}

    return noted_operators(note)


# Sizes and layouts


def kept_guard_stacks() -> Patch:
    """Export discards the stack that asked for each condition on sizes, which tells tc whether it must be checked."""
    return replace_in_thread(ShapeEnv, "cleanup", lambda env: None)


def reported_fixed_sizes(report: Callable[[], None]) -> Patch:
    """Calls `report` when a dynamic size becomes a constant. Export complains only at the end, and names no line."""
    original = private(ShapeEnv, "_set_replacement")

    def set_replacement(env: ShapeEnv, symbol: Any, value: Any, *args: object) -> None:
        if value.is_Integer and symbol not in env.replacements and not env.is_unbacked_symint(symbol):
            report()
        original(env, symbol, value, *args)

    return replace_in_thread(ShapeEnv, "_set_replacement", set_replacement)


def reported_branches(report: Callable[[torch.SymBool, FrameType], None]) -> Patch:
    """Calls `report` when the model's code branches on sizes. Export records no guard for `if n == 1` or `if n > 0`."""
    decide = torch.SymBool.__bool__

    def bound_method(condition: torch.SymBool) -> MethodType:
        frame = _caller()
        if frame.f_code is torch.SymInt.__bool__.__code__ and frame.f_back is not None:  # as in `if n - 1`
            frame = frame.f_back
        if not is_pytorch_file(frame.f_code.co_filename):
            report(condition, frame)
        return MethodType(decide, condition)

    # A property has returned by the time that PyTorch decides, so PyTorch still sees which frame asked.
    return replace_in_thread(torch.SymBool, "__bool__", property(bound_method))


def recorded_contiguous() -> Patch:
    """Export leaves `x.contiguous()` out where it takes `x` to be contiguous, even if in eager it is not."""

    def contiguous(x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        # If the operator returned `x` itself, export would take later uses of `x` for uses of the result.
        return aten.contiguous.default(aten.alias.default(x), memory_format=memory_format)

    return replace_in_thread(Tensor, "contiguous", contiguous)


@contextlib.contextmanager
def _replace_composite(op: OpOverload, rule: Callable[..., object]) -> Iterator[None]:
    """For fake tensors, runs `rule` in place of a composite operator. Its first argument is PyTorch's own kernel."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd

    def kernel(x: Tensor, *args: object, **kwargs: object) -> object:
        return rule(original, x, *args, **kwargs) if is_fake(x) else original(x, *args, **kwargs)

    with TRACING_LOCK:
        original = op.py_kernels.get(key) or partial(op._op_dk, key)
        with _with_python_kernel(op, (key,), _PerThread(original, kernel)):
            yield


@contextlib.contextmanager
def dynamic_recurrent_layers() -> Iterator[None]:
    """PyTorch finds the shapes of a recurrent layer step by step, which is slow and fixes the sequence's length."""
    with contextlib.ExitStack() as stack:
        for op in (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input):
            stack.enter_context(_replace_composite(op, meta_overrides.recurrent_layer))
        yield


def dynamic_max_pool1d() -> Patch:
    """PyTorch's shape function for `max_pool1d` fixes the length."""
    return _replace_composite(aten.max_pool1d.default, meta_overrides.max_pool1d)


def dynamic_pooling() -> Patch:
    """In PyTorch 2.11, the shape function for pooling fixes whether the stride divides a size."""
    return replace_in_thread(torch._meta_registrations, "div_rtn", operator.floordiv)


def integer_unique_counts() -> Patch:
    """In PyTorch 2.11, the shape function for `unique` gives the inverse and the counts the dtype of the input."""
    return replace_in_thread(fake_impls, "_unique", partial(meta_overrides.unique, private(fake_impls, "_unique")))


def _without_guards() -> contextlib.AbstractContextManager[object]:
    mode = detect_fake_mode()
    return mode.shape_env.suppress_guards() if mode and mode.shape_env else contextlib.nullcontext()


class _MaskWithoutLists(flex_attention.BlockMask):
    """Hands `flex_attention` one element in place of each list, which it does not read in eager or in tc."""

    def as_tuple(self, *args: Any, **kwargs: Any) -> Any:
        fields = super().as_tuple(*args, **kwargs)
        with _without_guards():
            return tuple(x.new_zeros([1] * x.dim()) if isinstance(x, Tensor) else x for x in fields)


@contextlib.contextmanager
def dynamic_block_masks() -> Iterator[None]:
    """Tracing a `BlockMask`'s lists fixes whether they have one block or several, although they are right for both."""

    def unguarded(function: Callable[..., object], *args: object, **kwargs: object) -> object:
        with _without_guards():
            result = function(*args, **kwargs)
        if type(result) is flex_attention.BlockMask and any(isinstance(n, torch.SymInt) for n in result.seq_lengths):
            result.__class__ = _MaskWithoutLists
        return result

    with contextlib.ExitStack() as stack:
        for name in ("_convert_mask_to_block_mask", "_create_sparse_block_from_block_mask"):
            stack.enter_context(
                replace_in_thread(flex_attention, name, partial(unguarded, private(flex_attention, name)))
            )
        yield


# Gradients


@contextlib.contextmanager
def interrupted_by_autograd(signal: type[BaseException]) -> Iterator[None]:
    """Export keeps the tensors that autograd saves as constants with no data. This raises `signal` before it can."""

    def interrupt(*_: object, **__: object) -> None:
        raise signal

    with (
        replace_in_thread(torch.autograd, "_engine_run_backward", interrupt),
        replace_in_thread(torch.autograd.forward_ad, "enter_dual_level", interrupt),
        replace_in_thread(eager_transforms, "grad_increment_nesting", interrupt),
    ):
        yield


@contextlib.contextmanager
def traced_below_autograd() -> Iterator[None]:
    """Makes export record what autograd runs, in this thread."""
    make_fx = private(torch.export._trace, "make_fx")
    with (
        replace_in_thread(
            torch.export._trace, "make_fx", lambda f, **given: make_fx(f, **given | {"pre_dispatch": False})
        ),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield


def watched_backward(watch: Callable[[Sequence[object]], Patch]) -> Patch:
    """Runs each backward pass in the context that `watch` gives for the results that it starts from."""
    original = private(torch.autograd, "_engine_run_backward")

    def run(results: Sequence[object], *args: object, **kwargs: object) -> object:
        with watch(results):
            return original(results, *args, **kwargs)

    return replace_in_thread(torch.autograd, "_engine_run_backward", run)


@contextlib.contextmanager
def whole_resizing() -> Iterator[None]:
    """Below autograd, export writes resizing as gathers, which are slow and do not always pick eager's pixels."""

    def with_sizes(op: OpOverload, x: Tensor, size: list[int] | None, *rest: Any) -> Tensor:
        *corners, factors = rest
        size = upsample_compute_output_size(x.shape, size, factors)
        return op(x, size, *corners, *(factors or [None] * len(size)))

    above = torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd
    meta = (torch._C.DispatchKey.Meta,)
    nearest = [f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]
    with contextlib.ExitStack() as stack:
        for name in (
            *nearest,
            "upsample_linear1d",
            "upsample_bilinear2d",
            "upsample_trilinear3d",
            "upsample_bicubic2d",
        ):
            packet, backward = getattr(aten, name), getattr(aten, f"{name}_backward").default
            stack.enter_context(_with_python_kernel(packet.default, above, None))
            stack.enter_context(_with_python_kernel(packet.vec, above, partial(with_sizes, packet.default)))
            stack.enter_context(_with_python_kernel(backward, meta, meta_overrides.resizing_gradient))
        yield


# State


def _memory(x: Tensor) -> str:
    """Describes the elements that a tensor refers to. It is text, as comparing dynamic sizes would add guards."""
    return repr((x.dtype, x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg(), storage_id(x)))


def unwritten_constants() -> Patch:
    """Export really runs arithmetic on a plain tensor and a number, so `self.count += 1` would change the module."""
    original = private(fake_tensor, "should_allow_numbers_as_tensors")
    return replace_in_thread(
        fake_tensor, "should_allow_numbers_as_tensors", lambda op: original(op) and not op._schema.is_mutable
    )


def traced_data_attribute() -> Patch:
    """Export loses track of `x.data`, and ignores an assignment to it."""
    original: Any = torch._C.TensorBase.data

    def get_data(x: Tensor) -> Tensor:
        return original.__get__(x) if is_pytorch_file(_caller().f_code.co_filename) else x.detach()

    def set_data(x: Tensor, value: Tensor) -> None:
        if is_pytorch_file(_caller().f_code.co_filename):
            original.__set__(x, value)
        elif _memory(x) != _memory(value):
            raise RuntimeError("export does not record an assignment to .data; write in place, with copy_")

    return replace_in_thread(Tensor, "data", property(get_data, set_data))


@contextlib.contextmanager
def reported_buffer_assignments(report: Callable[[torch.nn.Module, str, Tensor | None], None]) -> Iterator[None]:
    """Calls `report` for each assignment to a buffer, in place of export's own handling of them.

    Export keeps only assignments to the root module's buffers, and leaves its hook installed if the trace fails.
    """

    def install_nothing(root: torch.nn.Module, assigned: dict[str, str]) -> torch.utils.hooks.RemovableHandle:
        return unused_module.register_forward_hook(lambda *_: None)  # export needs a handle to remove

    unused_module = torch.nn.Module()
    with (
        replace_in_thread(torch.export._trace, "register_buffer_assignment_hook", install_nothing),
        register_module_buffer_registration_hook(_PerThread(lambda *_: None, report)),
    ):
        yield


# Messages


@contextlib.contextmanager
def no_printed_graph() -> Iterator[None]:
    """A failed export prints the graph so far, twice, which buries the error."""
    if "print" not in private(torch.export._trace, "_export").__code__.co_names:
        raise UntestedTorchError("a call of print in torch.export._trace._export")
    silent = _PerThread(print, lambda *_, **__: None)
    with TRACING_LOCK, mock.patch.object(torch.export._trace, "print", silent):  # a global that hides the built-in
        yield


def no_logged_search_for_user_code() -> Patch:
    """When a branch on data fails, PyTorch logs its own failure to find the line, which tc reports anyway."""
    return _filter_log(ShapeEnv.__module__, lambda record: not str(record.msg).startswith("Unable to find user code"))


def no_logged_shape_errors() -> Patch:
    """For sizes that do not fit, PyTorch logs a traceback of its own before it raises the error that tc reports."""
    return _filter_log(is_fake.__module__, lambda record: not record.exc_info)


def reported_load_errors(report: Callable[[BaseException], None]) -> Patch:
    """`torch.export.load` logs why it cannot read a file, and then raises an error that does not say."""

    def keep(record: logging.LogRecord) -> bool:
        if record.exc_info and record.exc_info[1]:
            report(record.exc_info[1])
        return not record.exc_info and "older format" not in str(record.msg)

    return _filter_log(torch.export.__name__, keep)

"""Stands in, during export, for those of PyTorch's rules for results' shapes and types that do not serve."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import is_fake

from toolchain.compiler.frontend.core.op_builder import per_dim

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _recurrent(real: Any, x: Tensor, initial: Any, *settings: Any) -> tuple[Tensor, ...]:
    """PyTorch's rule runs such a layer step by step, which fixes the sequence's length and takes long."""
    bidirectional, batch_first = settings[-2:]
    states = [initial] if isinstance(initial, Tensor) else initial
    batch, steps = x.shape[:2] if batch_first else reversed(x.shape[:2])
    like = [x] * (1 + len(states))
    if torch.is_autocast_enabled(x.device.type):  # one step shows the types
        like = real(x.narrow(int(batch_first), 0, 1), initial, *settings)
    output = like[0].new_empty(steps, batch, states[0].shape[2] * (1 + bidirectional))
    finals = (y.new_empty(state.shape) for y, state in zip(like[1:], states))
    return output.transpose(0, 1) if batch_first else output, *finals


def _pooled(
    real: Any,
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """PyTorch's rule for `max_pool1d` fixes the length, so here it only checks the other arguments."""
    size, step, margin, gap = (per_dim(v, 1)[0] for v in (kernel_size, stride or kernel_size, padding, dilation))
    settings = (kernel_size, stride, padding, dilation, ceil_mode)
    if isinstance(x.shape[-1], int):
        return real(x, *settings)
    real(x.new_empty(1, 1, gap * size), *settings)
    reach = gap * (size - 1) + 1
    slack = min(step - 1, reach - margin - 1) if ceil_mode else 0  # no window may start in the padding
    return x.new_empty(*x.shape[:-1], (x.shape[-1] + 2 * margin - reach + slack) // step + 1)


@contextlib.contextmanager
def _in_place_of(op: Any, rule: Callable[..., Any]) -> Iterator[None]:
    """`rule` takes PyTorch's own kernel, and then the operator's arguments."""
    real = op.py_kernels.get(_COMPOSITE) or partial(op._op_dk, _COMPOSITE)

    def kernel(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        return rule(real, x, *args, **kwargs) if is_fake(x) else real(x, *args, **kwargs)

    try:
        with mock.patch.dict(op.py_kernels, {_COMPOSITE: kernel}):
            op._dispatch_cache.clear()
            yield
    finally:
        op._dispatch_cache.clear()


def _distinct_values() -> contextlib.AbstractContextManager[Any]:
    """On torch 2.11, the rule gives the inverse and the counts the type of the input."""
    rule = fake_impls._unique

    def with_integers(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        values, *others = rule(*args, **kwargs)
        return values, *(x.new_empty(x.shape, dtype=torch.int64) for x in others)

    return mock.patch.object(fake_impls, "_unique", with_integers)


@contextlib.contextmanager
def own_shape_rules() -> Iterator[None]:
    aten = torch.ops.aten
    with contextlib.ExitStack() as stack:
        for op in (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input):
            stack.enter_context(_in_place_of(op, _recurrent))
        stack.enter_context(_in_place_of(aten.max_pool1d.default, _pooled))
        stack.enter_context(_distinct_values())
        yield

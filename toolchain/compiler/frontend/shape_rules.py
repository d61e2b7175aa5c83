"""Stands in, during export, for those of PyTorch's rules for results' shapes and types that do not serve."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import is_fake

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _empty_results(x: Tensor, initial: Any, *settings: Any) -> tuple[Tensor, ...]:
    bidirectional, batch_first = settings[-2:]
    states = [initial] if isinstance(initial, Tensor) else initial
    batch, steps = x.shape[:2] if batch_first else reversed(x.shape[:2])
    output = x.new_empty(steps, batch, states[0].shape[2] * (1 + bidirectional))
    return output.transpose(0, 1) if batch_first else output, *(x.new_empty(state.shape) for state in states)


@contextlib.contextmanager
def _recurrent_layers() -> Iterator[None]:
    """PyTorch's rule runs such a layer step by step, which fixes the sequence's length and takes long."""
    aten = torch.ops.aten
    layers = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
    saved = {op: op.py_kernels[_COMPOSITE] for op in layers if _COMPOSITE in op.py_kernels}

    def install(op: Any, kernel: Any) -> None:
        op.py_kernels[_COMPOSITE] = kernel
        op._dispatch_cache.clear()

    for op, real in saved.items():
        install(op, lambda x, *rest, real=real: (_empty_results if is_fake(x) else real)(x, *rest))
    try:
        yield
    finally:
        for op, real in saved.items():
            install(op, real)


def _distinct_values() -> contextlib.AbstractContextManager[Any]:
    """On torch 2.11, the rule gives the inverse and the counts the type of the input."""
    rule = fake_impls._unique

    def with_integers(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        values, *others = rule(*args, **kwargs)
        return values, *(x.new_empty(x.shape, dtype=torch.int64) for x in others)

    return mock.patch.object(fake_impls, "_unique", with_integers)


@contextlib.contextmanager
def own_shape_rules() -> Iterator[None]:
    with _recurrent_layers(), _distinct_values():
        yield

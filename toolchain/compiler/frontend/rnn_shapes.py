"""Lets export trace recurrent layers for any sequence length.

To learn the shapes of such a layer's results, PyTorch runs it step by step, which fixes the length and takes long.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _empty_results(x: Tensor, initial: Any, *settings: Any) -> tuple[Tensor, ...]:
    bidirectional, batch_first = settings[-2:]
    states = [initial] if isinstance(initial, Tensor) else initial
    batch, steps = x.shape[:2] if batch_first else reversed(x.shape[:2])
    output = x.new_empty(steps, batch, states[0].shape[2] * (1 + bidirectional))
    return output.transpose(0, 1) if batch_first else output, *(x.new_empty(state.shape) for state in states)


@contextlib.contextmanager
def recurrent_shapes() -> Iterator[None]:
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

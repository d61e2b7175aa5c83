"""Meta functions, which give the shapes and dtypes of an operator's results, to replace some of PyTorch's in an export.

Each takes PyTorch's own function first, and then the operator's arguments. `patches` says why each is needed.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from toolchain.compiler.pytorch.arguments import per_dim


def recurrent_layer(
    original: Callable[..., Sequence[Tensor]], x: Tensor, initial: Tensor | Sequence[Tensor], *settings: object
) -> tuple[Tensor, ...]:
    bidirectional, batch_first = map(bool, settings[-2:])
    states = [initial] if isinstance(initial, Tensor) else initial
    batch, steps = x.shape[:2] if batch_first else reversed(x.shape[:2])
    if torch.is_autocast_enabled(x.device.type):  # one step shows the results' dtypes
        prototypes = original(x.narrow(1 if batch_first else 0, 0, 1), initial, *settings)
    else:
        prototypes = [x] * (1 + len(states))
    directions = 2 if bidirectional else 1
    output = prototypes[0].new_empty(steps, batch, states[0].shape[2] * directions)
    final_states = (prototype.new_empty(state.shape) for prototype, state in zip(prototypes[1:], states))
    return output.transpose(0, 1) if batch_first else output, *final_states


def max_pool1d(
    original: Callable[..., Tensor],
    x: Tensor,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] = (),
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
) -> Tensor:
    settings = (kernel_size, stride, padding, dilation, ceil_mode)
    if isinstance(x.shape[-1], int):
        return original(x, *settings)
    size, step, margin, gap = (
        per_dim(value, 1)[0] for value in (kernel_size, stride or kernel_size, padding, dilation)
    )
    original(x.new_empty(1, 1, gap * size), *settings)  # checks the other arguments
    span = gap * (size - 1) + 1
    overhang = min(step - 1, span - margin - 1) if ceil_mode else 0  # no window may start in the padding
    return x.new_empty(*x.shape[:-1], (x.shape[-1] + 2 * margin - span + overhang) // step + 1)


def unique(original: Callable[..., Sequence[Tensor]], *args: object, **kwargs: object) -> tuple[Tensor, ...]:
    values, *inverse_and_counts = original(*args, **kwargs)
    return values, *(x.new_empty(x.shape, dtype=torch.int64) for x in inverse_and_counts)


def resizing_gradient(gradient: Tensor, output_size: object, input_size: list[int], *_: object) -> Tensor:
    """PyTorch's own shape functions for these take no dynamic size."""
    return gradient.new_empty(input_size).contiguous(memory_format=suggest_memory_format(gradient))

"""Converts a checkpoint's large tensors to another dtype only when they are read, so that they stay mapped.

A converted tensor is allocated and never written, so it takes no memory. Export reads only its type.
"""

from collections.abc import Sequence

import torch
from torch._ops import OpOverload
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from toolchain.compiler.pytorch.arguments import OpValue

_FEWEST_ELEMENTS = 1 << 18


class DeferredCasts(TorchDispatchMode):
    """While this mode is on, an operator that reads such a tensor gets a converted copy, which lasts for that call."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.is_deferring = True  # whether it defers the casts that it sees
        self._casts: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by storage: the blank tensor and its source

    def source_of(self, x: torch.Tensor) -> torch.Tensor | None:
        """Returns the tensor that `x` is the conversion of, or None if `x` holds its own values."""
        if type(x) not in (torch.Tensor, torch.nn.Parameter) or x.layout is not torch.strided:
            return None
        if (cast := self._casts.get(x.untyped_storage().data_ptr())) is None:
            return None
        return cast[1].as_strided(x.shape, x.stride(), cast[1].storage_offset() + x.storage_offset())

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[OpValue] = (), kwargs: dict[str, OpValue] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if self.is_deferring and func is torch.ops.aten._to_copy.default and self._is_worth_deferring(args[0], kwargs):
            blank = torch.empty(args[0].shape, dtype=kwargs["dtype"])
            self._casts[blank.untyped_storage().data_ptr()] = blank, args[0]
            return blank.view(blank.shape)
        if getattr(func, "is_view", False):
            return func(*args, **kwargs)
        if isinstance(func, OpOverload) and func._schema.is_mutable:
            pytree.tree_map_only(torch.Tensor, self._convert_for_good, (args, kwargs))
        args, kwargs = pytree.tree_map_only(torch.Tensor, self._converted, (args, kwargs))
        return func(*args, **kwargs)

    def _is_worth_deferring(self, x: torch.Tensor, options: dict[str, OpValue]) -> bool:
        dtype, device = options.get("dtype") or x.dtype, torch.device(options.get("device") or x.device)
        is_plain = x.device.type == device.type == "cpu" and x.is_contiguous() and self.source_of(x) is None
        is_float = dtype.is_floating_point and x.is_floating_point() and min(dtype.itemsize, x.element_size()) > 1
        return is_plain and is_float and dtype != x.dtype and x.numel() >= _FEWEST_ELEMENTS

    def _converted(self, x: torch.Tensor) -> torch.Tensor:
        return x if (source := self.source_of(x)) is None else source.to(x.dtype)

    def _convert_for_good(self, x: torch.Tensor) -> None:
        if self.source_of(x) is not None:
            blank, source = self._casts.pop(x.untyped_storage().data_ptr())
            blank.copy_(source)

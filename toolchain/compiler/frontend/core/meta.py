"""`Meta`: the dtype, the shape and the strides that a tensor has in eager PyTorch."""

from copy import copy
from functools import cached_property

import torch

from toolchain.compiler.frontend.core.symbols import NoFormula, SizeEnv
from toolchain.compiler.frontend.core.values import Refusal, part_dtype
from toolchain.compiler.ir import shapes
from toolchain.compiler.ir.sym import Shape
from toolchain.compiler.pytorch.fakes import SYMBOLIC, dense_order


class Meta:
    """A tensor's type and layout as eager PyTorch has them. Sizes are converted when they are first asked for."""

    def __init__(self, fake: torch.Tensor, sizes: SizeEnv) -> None:
        if fake.layout is not torch.strided or fake.is_nested:
            raise Refusal("sparse and nested tensors are not supported")
        self.torch_dtype, self.dtype, self.sizes = fake.dtype, part_dtype(fake.dtype), sizes
        self.device, self.is_lazy = fake.device.type, fake.is_conj() or fake.is_neg()
        self.raw_shape, self.raw_strides, self.raw_offset = tuple(fake.shape), fake.stride(), fake.storage_offset()

    @property
    def is_complex(self) -> bool:
        return self.torch_dtype.is_complex

    @cached_property
    def shape(self) -> Shape:
        shape = tuple(map(self.sizes.size, self.raw_shape))
        self.sizes.symbols.require_bounded(shape)
        return shape

    @property
    def stored_shape(self) -> Shape:
        """The shape at the boundary of a graph, where a complex tensor is a real one with a last dimension of 2."""
        return (*self.shape, 2) if self.is_complex else self.shape

    @cached_property
    def example(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and the strides in the example."""
        return tuple(map(self.sizes.example, self.raw_shape)), tuple(map(self.sizes.example, self.raw_strides))

    @cached_property
    def strides(self) -> Shape:
        if not any(isinstance(x, SYMBOLIC) for x in (*self.raw_shape, *self.raw_strides)):
            return self.raw_strides
        order = dense_order(*self.example)
        if order is None:
            try:
                return tuple(map(self.sizes.size, self.raw_strides))
            except NoFormula:  # a view of an input whose own strides are symbols
                order = sorted(range(len(self.shape)), key=lambda d: -self.example[1][d])
        return shapes.dense_strides(self.shape, order)

    def with_dtype(self, dtype: torch.dtype) -> "Meta":
        other = copy(self)
        other.torch_dtype, other.dtype = dtype, part_dtype(dtype)
        return other

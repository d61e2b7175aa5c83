"""Uniform and normal random numbers, from which the random operators make all others."""

import math
from collections.abc import Sequence

import torch

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.ops.support.terms import Term
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Sym

_WORD = 0xFFFFFFFF


def _significant_bits(dtype: DType) -> int:
    return 1 - round(math.log2(torch.finfo(dtype.torch).eps))


class Draws:
    """Each method returns new independent elements of one shape. Inside a loop, give it the number of the `trip`."""

    def __init__(self, c: OpCall, shape: Sequence[Sym], trip: Term | None = None) -> None:
        self.c, self.shape, self.trip = c, tuple(shape), trip

    def bits(self) -> Term:
        c, shape = self.c, self.shape
        position = Term(c, c.iota(shapes.flatten(shapes.axes(shape), shapes.dense_strides(shape)), shape))
        position = position if self.trip is None else position + self.trip * sym.product(shape)
        return Term(c, c.pointwise("philox", *c.sizes.streams.take(c), position.node))

    @staticmethod
    def _whole(bits: Term, count: int, dtype: DType) -> Term:
        """Returns the lowest `count` bits as a float."""
        return (bits.to(DType.I32) if count < 32 else bits).apply("and", 2**count - 1).to(dtype)

    def uniform(self, dtype: DType) -> Term:
        """Draws from [0, 1), in the compute type. `dtype` holds each number exactly."""
        count = _significant_bits(dtype)
        return self._whole(self.bits(), count, dtype.compute) * 2.0**-count

    def open_uniform(self, dtype: DType) -> Term:
        """Draws from (0, 1), in the compute type, so that a logarithm is finite and not zero."""
        return self._open(self.bits(), dtype.compute)

    def _open(self, bits: Term, dtype: DType) -> Term:
        count = 31 if dtype is DType.F32 else 63  # more than the type holds, which lengthens the tail towards zero
        below_one = 1 - 2.0 ** -_significant_bits(dtype)
        return ((self._whole(bits, count, dtype) + 0.5) * 2.0**-count).clamp(None, below_one)

    def exponential(self, dtype: DType) -> Term:
        return -self.open_uniform(dtype).apply("log")

    def normal(self, dtype: DType) -> Term:
        """The Box-Muller transform."""
        bits, dtype = self.bits(), dtype.compute
        radius = (self._open(bits, dtype).apply("log") * -2).apply("sqrt")
        turn = self._open(bits.apply("shr", 32) if dtype is DType.F32 else self.bits(), dtype)
        return radius * (turn * (2 * math.pi)).apply("cos")

    def below(self, count: Term | int) -> Term:
        """Draws int64 from 0 up to `count`, which is read as unsigned. A count of 0 stands for 2**64."""
        bits = self.bits().to(DType.U64)
        if isinstance(count, Term):
            return bits.apply("fmod", count.to(DType.U64)).to(DType.I64)
        if count & (count - 1) == 0:
            return bits.apply("and", (count - 1) % 2**64).to(DType.I64)
        if count > _WORD:
            return bits.apply("fmod", count).to(DType.I64)
        carry = (bits.apply("and", _WORD) * count).apply("shr", 32)  # the top of a 128-bit product saves a division
        return (bits.apply("shr", 32) * count + carry).apply("shr", 32).to(DType.I64)


def dropped_out(c: OpCall, x: Node, p: float) -> tuple[Node, Node]:
    """Returns dropout's result in the compute type, and which elements it kept."""
    wide = Term(c, c.cast(x, x.dtype.compute))
    kept = Draws(c, x.shape).uniform(wide.dtype) >= p
    return (wide * (kept.to(wide.dtype) * (1 / (1 - p) if p < 1 else 0))).node, kept.node

"""Builds a quantised product or embedding lookup from its operands, whoever quantised them."""

from collections.abc import Sequence
from dataclasses import replace

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.encoding import Encoding
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Shape, Sym
from toolchain.compiler.passes.matrices import ProductOp, matrix_index
from toolchain.compiler.passes.quantization.cuda_padding import sums_inside
from toolchain.compiler.passes.quantization.layouts import WORD_STEPS, choose_encoding, plain_encoding
from toolchain.compiler.passes.quantization.operands import QuantizedInput, QuantizedWeight
from toolchain.compiler.passes.quantization.storing import Reading, StoredWeight
from toolchain.compiler.passes.weights import store, weight_origins
from toolchain.compiler.target import Target

LONGEST_INTEGER_SUM = 1 << 16  # more products of 8-bit codes could overflow int32


def in_whole_words(r: Builder, x: Node, dim: int, run: Sym) -> Node:
    """Pads each `run` of elements along `dim` with zeros, to a whole number of the CPU's words."""
    padded = sym.ceildiv(run, WORD_STEPS) * WORD_STEPS
    if padded == run:
        return x
    shape = (*x.shape[:dim], x.shape[dim] // run * padded, *x.shape[dim + 1 :])
    index = list(shapes.axes(shape))
    which, within = index[dim] // padded, index[dim] % padded
    index[dim] = which * run + within
    return r.view(x, shape, index, sym.lt(within, run))


def channel_dim(product: Node) -> int:
    """Returns the dimension of a product's left operand that is summed."""
    return 1 if isinstance(product.op, g.Conv) else len(product.args[0].shape) - 1


def channels_summed(product: Node) -> Sym:
    """Returns how many neighbours along `channel_dim` one result reads."""
    return product.args[1].shape[1 if isinstance(product.op, g.Conv) else -2]


class QuantizedLayers:
    """Builds the quantised layers of one graph. Each weight is stored once, and siblings share what they can."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._stored: dict[tuple[QuantizedWeight, Encoding], StoredWeight] = {}
        self._codes: dict[tuple[Node, int, Sym], Node] = {}
        self._row_groups: dict[tuple[Node, Sym], Node] = {}

    def product(
        self, b: Builder, product: Node, left: Node | QuantizedInput, weight: QuantizedWeight, rest: Sequence[Node] = ()
    ) -> Node:
        """Returns what takes the place of `product`, a Matmul, a GroupedMatmul or a Conv that is no direct one.

        `rest` are its operands after the weights. The result is float32, or int32 for integers with no scale at all.
        A `QuantizedInput` needs weights with no groups, of int8 if it is an integer and of float8 if it is not.
        """
        op, shape = product.op, product.args[1].shape
        assert isinstance(op, ProductOp)
        given = left if isinstance(left, QuantizedInput) else QuantizedInput(left)
        if given.codes.dtype.is_int:
            given = self._for_integer_kernel(b, product, given)
            weight, shape = self._padded_weight(product, weight)
        stored, panel = self._store(b, product, op, given.codes.dtype, weight)
        # The CPU's tile reads plain panels of any element type, so they need no encoding.
        is_plain = panel and not weight.group and not given.codes.dtype.is_int
        new_op = replace(op, panel=panel, encoding=None if is_plain else stored.encoding)
        of_zero = None
        if isinstance(new_op, g.Conv):
            assert isinstance(given.zero, int)
            if self._target.device == "cuda" and given.zero != 0:
                of_zero = sums_inside(b, product, weight, given.zero)
            new_op = replace(new_op, fill=0 if of_zero else given.zero)
        right = stored.operand(b, Reading(shape, matrix_index(op, shape)), given.codes.dtype)
        dtype = DType.I32 if given.codes.dtype.is_int else DType.F32
        # Experts look these up by each row's group. Found before the product, they can join its epilogue.
        column_scales = stored.column_scales and self._by_column(b, product, stored.column_scales, rest)
        if given.zero != 0:
            of_zero = of_zero or self._sums_of_zero(b, product, weight, given.zero, rest)
        sums = b.add(new_op, (given.codes, right, *rest), dtype, product.shape)
        if of_zero:
            sums = b.pointwise("sub", sums, of_zero)
        for scale in filter(None, (column_scales, given.scale)):
            sums = b.pointwise("mul", b.cast(sums, DType.F32), scale)
        return sums

    def lookup(
        self, b: Builder, gather: Node, lookups: Sequence[Node], table: QuantizedWeight, tied: tuple[Node, DType] | None
    ) -> Node:
        """Returns what takes the place of `gather`, which reads a table [*N, K] and whose fill is zero.

        `tied` is a product that reads the same weights, and its left operand's type. The lookup reads its copy.
        """
        assert isinstance(gather.op, g.View)
        if tied:
            product, left = tied
            assert isinstance(product.op, g.Matmul)
            table = self._padded_weight(product, table)[0] if left.is_int else table
            stored = self._store(b, product, product.op, left, table)[0]
        else:
            stored = self._store_as(b, gather.args[0], table, plain_encoding(table))
        *place, column = gather.op.index
        row = shapes.flatten(place, shapes.dense_strides(gather.args[0].shape[:-1]))
        return b.cast(stored.values(b, Reading(gather.shape, (0, column, row), gather.op.mask, lookups)), gather.dtype)

    def _store(
        self, b: Builder, product: Node, op: ProductOp, left: DType, weight: QuantizedWeight
    ) -> tuple[StoredWeight, int]:
        depth = shapes.estimate(weight.codes.shape[1])
        if weight.group >= depth:  # one group may be as long as suits the kernels
            weight = replace(weight, group=-(-depth // 32) * 32)
        encoding, panel = choose_encoding(self._target, op, left, weight)
        return self._store_as(b, product.args[1], weight, encoding), panel

    def _store_as(self, b: Builder, original: Node, weight: QuantizedWeight, encoding: Encoding) -> StoredWeight:
        if (weight, encoding) not in self._stored:
            origins, b.origins = b.origins, weight_origins(original) or b.origins
            self._stored[weight, encoding] = StoredWeight(b, weight, encoding)
            b.origins = origins
        return self._stored[weight, encoding]

    def _padded_weight(self, product: Node, weight: QuantizedWeight) -> tuple[QuantizedWeight, Shape]:
        """Returns the weights of an integer product as its kernel takes them, and the right operand's shape."""
        shape, run = list(product.args[1].shape), channels_summed(product)
        if self._target.device != "cpu":
            return weight, tuple(shape)
        shape[1 if isinstance(product.op, g.Conv) else -2] = sym.ceildiv(run, WORD_STEPS) * WORD_STEPS
        if (key := (weight.codes, 1, run)) not in self._codes:
            self._codes[key] = in_whole_words(Builder(), *key)
        return replace(weight, codes=self._codes[key]), tuple(shape)

    def _for_integer_kernel(self, b: Builder, product: Node, given: QuantizedInput) -> QuantizedInput:
        """Returns the same values, in the signedness that the target's instructions take, and in whole words."""
        wanted = DType.U8 if self._target.unsigned_codes else DType.I8
        key = (given.codes, channel_dim(product), channels_summed(product))
        if key not in self._codes:
            codes = given.codes
            if codes.dtype is not wanted:
                codes = b.bitcast(b.pointwise("xor", codes, 128), wanted)
            self._codes[key] = in_whole_words(b, codes, *key[1:]) if self._target.device == "cpu" else codes
        moved = int(wanted.lowest - given.codes.dtype.lowest)
        if isinstance(given.zero, int):
            return QuantizedInput(self._codes[key], given.scale, given.zero + moved)
        zero = b.pointwise("add", given.zero, moved) if moved else given.zero
        return QuantizedInput(self._codes[key], given.scale, zero)

    def _sums_of_zero(
        self, b: Builder, product: Node, weight: QuantizedWeight, zero: Node | int, rest: Sequence[Node]
    ) -> Node:
        """Returns what the product gives for rows that hold nothing but the zero point."""
        r = Builder()
        totals = r.reduce("sum", r.cast(weight.codes, DType.I32), (1,))
        recipe = r.pointwise("mul", totals, zero) if isinstance(zero, int) else totals
        sums = self._by_column(b, product, store(b, recipe, f"{weight.name}.sum"), rest)
        return sums if isinstance(zero, int) else b.pointwise("mul", sums, zero)

    def _by_column(self, b: Builder, product: Node, values: Node, rest: Sequence[Node]) -> Node:
        """Returns `values`, which are [B, 1, N], so that they broadcast to the product's result."""
        shape = product.shape
        if isinstance(product.op, g.Conv):
            return b.reshape(values, (shape[1], *(1,) * (len(shape) - 2)))
        if isinstance(product.op, g.GroupedMatmul):
            groups = self._row_group(b, rest[0], shape[0])
            return b.view(values, shape, (g.looked_up(0), 0, shapes.axes(shape)[1]), lookups=[groups])
        batch = product.args[1].shape[:-2]
        return b.reshape(values, (*batch, *(1,) * (len(shape) - len(batch) - 1), shape[-1]) if batch else shape[-1:])

    def _row_group(self, b: Builder, ends: Node, rows: Sym) -> Node:
        """Returns int64 [rows, 1]: the group of each row, or the number of groups for a row that is in none."""
        if (ends, rows) not in self._row_groups:
            shape = (rows, ends.shape[0])
            row, group = (b.iota(axis, shape) for axis in shapes.axes(shape))
            candidates = b.pointwise("where", b.pointwise("lt", row, ends), group, b.iota(ends.shape[0]))
            self._row_groups[ends, rows] = b.reduce("min", candidates, (1,))
        return self._row_groups[ends, rows]

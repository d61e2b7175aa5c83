"""Finds a product's left operand that is dequantised just before it, so that the product can read the codes."""

from dataclasses import dataclass, replace

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Shape
from toolchain.compiler.passes.imported.recipes import compact_view, through
from toolchain.compiler.passes.quantization.operands import QuantizedInput
from toolchain.compiler.passes.quantization.products import channel_dim
from toolchain.compiler.passes.rewriting import joined
from toolchain.compiler.passes.weights import is_unmasked_view

_CODE_TYPES = (DType.I8, DType.U8, DType.F8E4M3, DType.F8E5M2)
_WIDE_INTEGERS = (DType.I16, DType.I32, DType.I64)  # each holds any code less any zero point


@dataclass(frozen=True)
class _Read:
    """The elements of a node at `index`, which is over the axes of the product's operand."""

    node: Node
    index: Shape

    def operand(self, position: int) -> "_Read":
        arg = self.node.args[position]
        if is_unmasked_view(self.node):
            return _Read(arg, through(self.node, self.index))
        return _Read(arg, shapes.broadcast_index(arg.shape, self.index))


@dataclass(frozen=True)
class DequantizedInput:
    """`(codes - zero) * scale`, and the nodes that compute it."""

    codes: _Read
    zero: _Read | int = 0
    scale: _Read | None = None
    steps: tuple[Node, ...] = ()

    @property
    def origins(self) -> tuple[str, ...]:
        return joined(*(node.origins for node in self.steps))

    def build(self, b: Builder, new: dict[Node, Node], shape: Shape) -> QuantizedInput:
        """`new` has the rebuilt node for each of the old graph, and `shape` is the operand's."""

        def side(read: _Read, dtype: DType) -> Node:
            return b.cast(compact_view(b, new[read.node], shape, read.index), dtype)

        codes = b.view(new[self.codes.node], shape, self.codes.index)
        zero = self.zero if isinstance(self.zero, int) else side(self.zero, DType.I32)
        return QuantizedInput(codes, side(self.scale, DType.F32) if self.scale else None, zero)


def find_input(product: Node) -> DequantizedInput | None:
    """Returns None unless the scale and the zero point are the same for all that one sum reads."""
    x = product.args[0]
    found = _dequantized(_Read(x, shapes.axes(x.shape)), x.dtype)
    if found is None:
        return None
    is_conv = isinstance(product.op, g.Conv)
    summed = {f"i{d}" for d in range(channel_dim(product), len(x.shape))}
    sides = [side for side in (found.zero, found.scale) if isinstance(side, _Read)]
    if any(sym.names(*side.index) & summed for side in sides) or (is_conv and isinstance(found.zero, _Read)):
        return None
    return found


def _dequantized(read: _Read, operand_type: DType) -> DequantizedInput | None:
    node, op = read.node, read.node.op
    if node.dtype in _CODE_TYPES:
        return DequantizedInput(read)
    name = op.name if isinstance(op, g.Pointwise) else "view" if is_unmasked_view(node) else ""
    if name not in ("view", "cast", "sub", "mul") or not (node.dtype.is_float or node.dtype in _WIDE_INTEGERS):
        return None
    if name == "mul":
        found = _scaled(read.operand(0), read.operand(1), operand_type)
    else:
        found = _dequantized(read.operand(0), operand_type)
    if found and name == "sub":
        found = _shifted(found, read.operand(1))
    if found and name == "cast":
        truncates = node.dtype.is_int and node.args[0].dtype.is_float
        rounds = node.dtype.is_half and node.dtype is not operand_type and (found.scale or found.zero != 0)
        found = None if truncates or rounds else found
    return found and replace(found, steps=(*found.steps, node))


def _scaled(first: _Read, second: _Read, operand_type: DType) -> DequantizedInput | None:
    """The codes may be either factor. The search is short, since it gives up at a second product."""
    for codes, scale in ((first, second), (second, first)):
        if codes.node.dtype.is_float and not _is_product(codes.node) and (found := _dequantized(codes, operand_type)):
            return replace(found, scale=_behind_views(scale))
    return None


def _is_product(node: Node) -> bool:
    while is_unmasked_view(node) or node.op in (g.Pointwise("cast"), g.Pointwise("sub")):
        node = node.args[0]
    return node.op == g.Pointwise("mul")


def _shifted(found: DequantizedInput, zero: _Read) -> DequantizedInput | None:
    dtype = found.codes.node.dtype
    if found.scale or found.zero != 0:
        return None
    zero = _behind_views(zero)
    if isinstance(zero.node.op, g.Full):
        value = zero.node.op.value
        is_code = value == 0 or (dtype.is_int and dtype.lowest <= value <= dtype.highest and value == int(value))
        return replace(found, zero=int(value)) if is_code else None
    source = zero.node
    while source.dtype.is_float and (source.op == g.Pointwise("cast") or is_unmasked_view(source)):
        source = source.args[0]
    return replace(found, zero=zero) if source.dtype.is_int and dtype.is_int else None


def _behind_views(read: _Read) -> _Read:
    """A broadcast shows only in the index into its source."""
    while is_unmasked_view(read.node):
        read = read.operand(0)
    return _Read(read.node, (0,) * len(read.index)) if isinstance(read.node.op, g.Full) else read

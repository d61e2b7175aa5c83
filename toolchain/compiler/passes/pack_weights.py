"""Lays out the weights of matrix products and convolutions in the order that the kernels read them.

The operand becomes a view of the packed constant, so the graph still means the same.
"""

from collections.abc import Container
from dataclasses import replace

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.encoding import BY_COLUMNS, in_panels
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.matrices import ProductOp, as_matrices, laid_out, matrix_index, stored_index
from toolchain.compiler.passes.rewriting import prune, rewrite
from toolchain.compiler.passes.weights import is_weight, store, weight_name, weight_origins
from toolchain.compiler.target import Target


def is_direct(conv: Node, target: Target) -> bool:
    """Whether groups have too few output channels for a matrix tile, so that the convolution runs as a reduction."""
    assert isinstance(conv.op, g.Conv)
    outputs = shapes.estimate(conv.shape[1]) // conv.op.groups
    if conv.op.groups > 1 and outputs < 4:
        return True
    # On the CPU, lanes then run along the image's rows.
    return target.device == "cpu" and outputs <= 8 and 2 * outputs <= shapes.estimate(conv.shape[-1])


def _pack(b: Builder, weight: Node, op: ProductOp, panel: int) -> Node:
    """Stores the weight in the kernel's order, and returns a view of that with the weight's own shape and values."""
    r, layout = Builder(), in_panels(panel) if panel else BY_COLUMNS
    stored = store(b, laid_out(r, as_matrices(r, op, weight), layout), weight_name(weight))
    return b.view(stored, weight.shape, stored_index(layout, matrix_index(op, weight.shape)))


def repeats_elements(weight: Node) -> bool:
    """Whether a batch of matrices is a broadcast of fewer, which packing would store many times."""
    source = weight
    while source.args:
        source = source.args[0]
    return len(weight.shape) > 2 and (not isinstance(source.op, g.Constant) or weight.numel > source.numel)


def tied_tables(graph: Graph) -> dict[Node, Node]:
    """Maps each constant whose transpose is a product's weights, as with tied embeddings, to that product."""
    tables = {}
    for node in graph.nodes:
        if isinstance(node.op, g.Matmul) and node.dtype.is_float and len((weight := node.args[1]).shape) == 2:
            transposes = weight.op == g.View(shapes.axes(weight.shape)[::-1], fill=g.Full(weight.dtype.convert(0)))
            if transposes and isinstance(weight.args[0].op, g.Constant) and weight.args[0].shape == weight.shape[::-1]:
                tables[weight.args[0]] = node
    return tables


def pack_weights(graph: Graph, target: Target, packed_elsewhere: Container[g.Data] = ()) -> Graph:
    """`packed_elsewhere` are the tied tables of the artifact's other functions."""
    done: dict[tuple[Node, int], Node] = {}
    tables = tied_tables(graph)

    def packed_for(b: Builder, product: Node) -> tuple[g.Op, Node]:
        """Returns the product's operator with its panel width set, and its packed weight."""
        assert isinstance(product.op, g.Matmul | g.Conv)
        op, weight = replace(product.op, panel=0 if product.dtype is DType.F64 else target.panel), product.args[1]
        key = (weight, op.groups if isinstance(op, g.Conv) else 0)
        if key not in done:
            b.origins = weight_origins(weight) or product.origins
            done[key] = _pack(b, weight, op, op.panel)
        return op, done[key]

    def packed_table(b: Builder, table: Node) -> Node | None:
        if table in tables:
            return packed_for(b, tables[table])[1]
        if not (isinstance(table.op, g.Constant) and table.op.data in packed_elsewhere):
            return None
        return _pack(b, Builder().permute(table, (1, 0)), g.Matmul(), 0 if table.dtype is DType.F64 else target.panel)

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        op = node.op
        if isinstance(op, g.View) and len(args) > 1 and (packed := packed_table(b, node.args[0])):
            # The lookup reads the packed copy, so that the table is stored once.
            assert isinstance(packed.op, g.View)
            b.origins, shape = node.origins, args[0].shape
            index = [sym.substitute(formula, shapes.bind(shapes.axes(shape)[::-1])) for formula in packed.op.index]
            return b.add(op, (b.view(packed.args[0], shape, index), *args[1:]), node.dtype, node.shape)
        if not (isinstance(op, g.Matmul | g.Conv) and node.dtype.is_float and is_weight(args[1])):
            return None
        if op.panel or op.encoding:  # quantised weights are laid out already
            return None
        if isinstance(op, g.Matmul) and repeats_elements(args[1]):
            return None
        if isinstance(op, g.Conv) and is_direct(node, target):
            weight, rank = args[1], len(args[1].shape)
            b.origins = weight_origins(weight) or node.origins
            stored = store(b, Builder().permute(weight, (*range(1, rank), 0)), weight_name(weight))
            packed = b.permute(stored, (rank - 1, *range(rank - 1)))
        else:
            op, packed = packed_for(b, node)
        b.origins = node.origins
        return b.add(op, (args[0], packed, *args[2:]), node.dtype, node.shape)

    return prune(rewrite(graph, rule))

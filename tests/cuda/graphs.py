"""Small tensor graphs, for testing kernels with no front end."""

import torch

from tests.cuda.launchers import run_graph
from toolchain.compiler.ir import shapes
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node, Output
from toolchain.compiler.ir.interpreter import evaluate_graph

TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-4, torch.float64: 1e-11}


def graph_of(make, inputs, input_shapes=None):
    """The graph that `make(builder, *nodes)` builds. `input_shapes` may hold symbolic sizes."""
    b = Builder()
    input_shapes = input_shapes or [tuple(x.shape) for x in inputs]
    nodes = [
        b.input(f"x{k}", DType.of(x.dtype), shape, shapes.dense_strides(shape))
        for k, (x, shape) in enumerate(zip(inputs, input_shapes))
    ]
    b.origins = ("test",)
    results = make(b, *nodes)
    results = [results] if isinstance(results, Node) else results
    return b.finish(nodes, [Output(node, shapes.dense_strides(node.shape)) for node in results])


def check(launcher, make, *inputs, input_shapes=None, sizes=None, tolerance=None, **changes):
    """Compares the kernels with the graph's reference meaning, which is computed by eager PyTorch."""
    got, error = run_graph(launcher, graph_of(make, inputs, input_shapes), inputs, sizes, **changes)
    assert error[0] == 0
    wanted = evaluate_graph(graph_of(make, inputs), list(inputs))
    for k, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
        limit = TOLERANCES.get(theirs.dtype, 0) if tolerance is None else tolerance
        torch.testing.assert_close(
            ours, theirs, rtol=limit, atol=limit, equal_nan=True, msg=lambda text, k=k: f"output {k}: {text}"
        )
    return got, wanted


def random(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape) + len(shape))
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(dtype)
    return torch.randint(
        0 if dtype is torch.bool else -100, 2 if dtype is torch.bool else 100, shape, generator=generator
    ).to(dtype)

"""Checks on a model that arrives quantised: it equals eager, keeps its size, and gets the expected kernels."""

import tempfile
from pathlib import Path

import torch
from torch import nn

import toolchain
from tests.support import assert_same
from toolchain.compiler.codegen.cpp.backend import CppBackend
from toolchain.compiler.codegen.triton.backend import TritonBackend
from toolchain.compiler.driver import plan_program
from toolchain.compiler.export.export import export_program
from toolchain.compiler.frontend.functions import import_functions
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.interpreter import evaluate_graph
from toolchain.compiler.options import Options
from toolchain.compiler.pytorch.fakes import plain_tensors


class Holder(nn.Module):
    """Calls a function on its inputs and then on tensors, which it holds as buffers."""

    def __init__(self, function, **tensors):
        super().__init__()
        self.function = function
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, *inputs):
        return self.function(*inputs, **self._buffers)


def codes(*shape, dtype=torch.int8):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype)


def scales(*shape, dtype=torch.float32):
    return ((torch.rand(shape) + 0.5) / 512).to(dtype)


def stored_bytes(model):
    return sum({x.data_ptr(): x.nbytes for whole in model.state_dict().values() for x in plain_tensors(whole)}.values())


def planned(model, *args, device="cpu", replaceable=False, dynamic=None, quantization=None):
    backend = CppBackend(Options()) if device == "cpu" else TritonBackend(Options(arch="sm_90"))
    (program,) = import_functions({"forward": export_program((model, args), dynamic)}, False, replaceable).programs
    return plan_program(program, backend.target, quantization=quantization)


def products(graph):
    """Describes each product's operands, as in "f32 x i8", "int x i8" or "f32 x 4/32" for bits in groups."""

    def described(node):
        left, right, encoding = node.args[0].dtype, node.args[1].dtype, node.op.encoding
        weights = f"{encoding.bits}/{encoding.group}" if encoding and encoding.group else right
        return f"{'int' if left.is_int and left.size == 1 else left} x {weights}"

    return [described(node) for node in graph.walk() if isinstance(node.op, g.Matmul | g.Conv)]


def check_graph(model, *args, kernels, growth=1.1, tolerance=None, **options):
    """Runs the post-grad graph in the interpreter. `growth` allows for the padding of small layers."""
    result = planned(model, *args, **options)
    with torch.no_grad():
        assert_same(evaluate_graph(result.graph, args), model(*args), tolerance)
    assert products(result.graph) == kernels, products(result.graph)
    assert result.plan.weight_bytes <= growth * stored_bytes(model) + 4096, result.plan.weight_bytes
    return result


def check_built(model, *args, tolerance=None, **options):
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        loaded = toolchain.load(toolchain.build((model, args), Path(folder, "m.tc"), **options))
        assert_same(loaded(*args), model(*args), tolerance)
    return loaded

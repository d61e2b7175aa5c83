"""Runs the front end's output under the reference evaluator, with no back end."""

import torch
from torch.utils import _pytree as pytree

from tests.support import Function
from toolchain.compiler.export.export import export_program
from toolchain.compiler.frontend.importer import import_program
from toolchain.compiler.ir.interpreter import evaluate_graph
from toolchain.compiler.ir.verify import verify_graph


def _leaves(tree):
    return [leaf for item in tree["items"] for leaf in _leaves(item)] if "items" in tree else [tree]


class Evaluated:
    """Called as the model is. Returns the flattened results."""

    def __init__(self, exported, allow_fallback=False):
        self.program = program = import_program(exported, allow_fallback)
        self.state = {}
        verify_graph(program.graph)
        computed = {origin for node in program.graph.walk() for origin in node.origins}
        assert computed | set(program.fates) == {node.name for node in program.pre_grad}
        assert not computed & set(program.fates)

    def __call__(self, *args, **kwargs):
        signature = self.program.signature
        trees = [leaf for _, tree in (*signature.positional, *signature.keywords) for leaf in _leaves(tree)]
        given = pytree.tree_leaves([args, [kwargs[name] for name, _ in signature.keywords]])
        inputs = [torch.as_tensor(x) for x, tree in zip(given, trees, strict=True) if tree["kind"] != "constant"]
        inputs = [torch.view_as_real(x) if x.is_complex() else x for x in inputs]
        outputs = evaluate_graph(self.program.graph, inputs, self.state)
        outputs = [torch.view_as_complex(x) if "complex" in p.dtype else x for x, p in zip(outputs, signature.outputs)]
        pick = {
            "constant": lambda leaf: leaf["value"],
            "tensor": lambda leaf: outputs[leaf["index"]],
            "scalar": lambda leaf: outputs[leaf["index"]].item(),
        }
        return [pick[leaf["kind"]](leaf) for leaf in _leaves(signature.result)]


def exported(model, *args, dynamic=None):
    if isinstance(model, torch.nn.Module):
        return export_program((model, args), dynamic)
    return export_program((Function(model), args), None if dynamic is None else (tuple(dynamic),))

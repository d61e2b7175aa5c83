"""Makes the provenance record of each node of the exported graph: its text, its module and its source stack."""

from typing import Any

import torch
from torch import fx
from torch.utils._dtype_abbrs import dtype_abbrs

from toolchain.compiler.pytorch.module_paths import recorded_module
from toolchain.compiler.pytorch.stacks import parse_stack
from toolchain.trace.record.origins import Frame, PreGradNode
from toolchain.trace.record.pytorch_files import is_pytorch_file


def _stack(node: fx.Node) -> tuple[Frame, ...]:
    return parse_stack(node.stack_trace or "")


def _type(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{dtype_abbrs.get(value.dtype, value.dtype)}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_type, value))})"
    return f"Sym({value})" if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else str(value)


def target_name(target: Any) -> str:
    if isinstance(target, torch._ops.OperatorBase):
        return str(target) if isinstance(target, torch._ops.OpOverload) else f"higher_order.{target.name()}"
    return f"{(getattr(target, '__module__', '') or '').lstrip('_')}.{getattr(target, '__name__', target)}"


def pre_grad_node(node: fx.Node, name: str, parent: PreGradNode | None) -> PreGradNode:
    """`parent` is the call whose subgraph holds `node`. It stands in where export recorded nothing."""
    neighbours = (node, *node.all_input_nodes, *node.users)
    stack = _stack(node) or (parent.stack if parent else next(filter(None, map(_stack, neighbours)), ()))
    path, kind = recorded_module(node)
    if parent and (not path or "GraphModule" in kind):
        path, kind = parent.module, parent.module_type
    elif "_empty_nn_module_stack" in path:
        path = kind = ""
    arguments = ", ".join([*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())])
    return PreGradNode(name, target_name(node.target), arguments, _type(node.meta.get("val")), stack, path, kind)


def place(node: PreGradNode) -> str:
    outside: list[Frame] = [frame for frame in node.stack if not is_pytorch_file(frame.file)] or list(node.stack)
    if not outside:
        return f"a call of {node.op} for which export recorded no line"
    return f"{outside[-1].file}:{outside[-1].line} in {outside[-1].function}: {outside[-1].text}"

"""Makes the provenance record of each node of the exported graph: its text, its module and its source stack."""

import torch
from torch import fx
from torch.utils._dtype_abbrs import dtype_abbrs

from toolchain.compiler.pytorch.export_notes import IS_BACKWARD
from toolchain.compiler.pytorch.module_paths import recorded_module
from toolchain.compiler.pytorch.stacks import parse_stack
from toolchain.trace.record.origins import Frame, PreGradNode
from toolchain.trace.record.pytorch_files import is_pytorch_file


def _stack(node: fx.Node) -> tuple[Frame, ...]:
    return parse_stack(node.stack_trace or "")


def _module(node: fx.Node) -> tuple[str, str]:
    """A quantiser inserts its calls with no module. Each belongs to the layer that it serves."""
    path, kind = recorded_module(node)
    is_inserted = not path and target_name(node.target).startswith(("quantized_decomposed.", "operator.getitem"))
    if is_inserted and "<locals>.Wrapper" in kind and (user := next(iter(node.users), None)) and user.op != "output":
        return _module(user)
    return path, kind


def _type(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"{dtype_abbrs.get(value.dtype, value.dtype)}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_type, value))})"
    return f"Sym({value})" if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else str(value)


def target_name(target: object) -> str:
    """Names what a node calls, as in `aten.add.Tensor`, `higher_order.cond` or `operator.getitem`."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target)
    if isinstance(target, torch._ops.OperatorBase):
        return f"higher_order.{target.name()}"
    module = getattr(target, "__module__", "") or ""
    return f"{module.lstrip('_')}.{getattr(target, '__name__', target)}"


def pre_grad_node(node: fx.Node, name: str, parent: PreGradNode | None) -> PreGradNode:
    """Returns the record of a node, under `name`.

    `parent` is the call whose subgraph holds the node. It lends its stack and its module where export recorded none.
    """
    stack = _stack(node)
    if not stack and parent:
        stack = parent.stack
    elif not stack:
        neighbours = (*node.all_input_nodes, *node.users)
        stack = next(filter(None, map(_stack, neighbours)), ())
    path, kind = _module(node)
    if parent and (not path or "GraphModule" in kind):
        path, kind = parent.module, parent.module_type
    elif "_empty_nn_module_stack" in path:
        path = kind = ""
    arguments = ", ".join([*map(repr, node.args), *(f"{key}={value!r}" for key, value in node.kwargs.items())])
    result, backward = _type(node.meta.get("val")), node.meta.get(IS_BACKWARD, bool(parent and parent.backward))
    return PreGradNode(name, target_name(node.target), arguments, result, stack, path, kind, backward)


def place(node: PreGradNode) -> str:
    """Says, for a message, which line of the model made a call. Lines inside PyTorch are the last resort."""
    outside: list[Frame] = [frame for frame in node.stack if not is_pytorch_file(frame.file)] or list(node.stack)
    if not outside:
        return f"a call of {node.op} for which export recorded no line"
    return f"{outside[-1].file}:{outside[-1].line} in {outside[-1].function}: {outside[-1].text}"

"""Exports the compiled part of a Dynamo graph, keeping the source lines and the modules that Dynamo saw."""

import contextlib
import inspect
import re
from collections.abc import Collection, Sequence

import torch
from torch import fx
from torch.export import Dim, ExportedProgram

from toolchain.compiler.dynamo.partition import Part, PartInput
from toolchain.compiler.export.export import export_program
from toolchain.compiler.pytorch.arguments import OpValue

_ORIGIN = "tc_origin"  # a key of a node's "custom" meta, which export hands on to the operators that it traces
_DEVICES = ("cpu", "cuda")


def _module_path(source: str) -> str:
    """Turns Dynamo's expression for a module into its path: `L['self']._modules['layers'][0]` is `layers.0`."""
    inner = re.sub(r"^[LG]\['\w+'\]", "", source).replace("._modules", "")
    return ".".join(re.findall(r"\w+", inner))


class _PartAsModule(torch.nn.Module):
    """A module that runs the part. The frozen weights are its buffers, and the other inputs are its arguments."""

    def __init__(self, part: Part, args: Sequence[OpValue], frozen: Collection[int]) -> None:
        super().__init__()
        self.weights = torch.nn.Module()
        for k in frozen:
            self.weights._buffers[part.inputs[k].name] = args[k].detach()
        # Export records autocast only where the model itself enters it.
        casts = {d: torch.get_autocast_dtype(d) for d in _DEVICES if torch.is_autocast_enabled(d)}

        def forward(*given: object) -> object:
            rest = iter(given)
            inputs = [self.weights._buffers[x.name] if k in frozen else next(rest) for k, x in enumerate(part.inputs)]
            with contextlib.ExitStack() as stack, fx.traceback.preserve_node_meta():
                for device, dtype in casts.items():
                    stack.enter_context(torch.autocast(device, dtype))
                return fx.Interpreter(part.module).run(*inputs)

        names = [x.name for k, x in enumerate(part.inputs) if k not in frozen]
        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward


def _dynamic_shape(x: PartInput, sizes: bool, numbers: bool) -> object:
    """Returns an input's entry in `dynamic_shapes`."""
    if isinstance(x.dynamic, bool):
        return Dim.AUTO if x.dynamic and numbers else None
    if not (x.dynamic and sizes):
        return None
    return dict.fromkeys(x.dynamic, Dim.AUTO(min=1))  # for a size of 0, Dynamo captures another graph


def _example(x: object) -> object:
    """Returns an input without its autograd history, and without Dynamo's marks, which export would act on."""
    if not isinstance(x, torch.Tensor):
        return x
    return x.clone() if x.is_inference() else x.detach()


def capture(
    part: Part, args: Sequence[OpValue], frozen: Collection[int], sizes: bool, numbers: bool
) -> ExportedProgram:
    """Exports the part for the inputs `args`.

    `frozen` holds the positions of the inputs that become weights. `sizes` and `numbers` say whether the dimensions and
    the Python numbers that Dynamo made dynamic stay so.
    """
    origins = list(part.module.graph.nodes)
    for k, node in enumerate(origins):
        node.meta["custom"] = {_ORIGIN: k}
    model = _PartAsModule(part, args, frozen)
    passed = [k for k in range(len(args)) if k not in frozen]
    shapes = tuple(_dynamic_shape(part.inputs[k], sizes, numbers) for k in passed)
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for device in filter(torch.is_autocast_enabled, _DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        exported = export_program((model, [_example(args[k]) for k in passed]), shapes if any(shapes) else None)
    for module in exported.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
            if (k := node.meta.get("custom", {}).get(_ORIGIN)) is not None and node.op == "call_function":
                modules = origins[k].meta.get("nn_module_stack", {})
                node.meta["nn_module_stack"] = {key: (_module_path(p), kind) for key, (p, kind) in modules.items()}
            else:
                node.meta.pop("nn_module_stack", None)
    return exported

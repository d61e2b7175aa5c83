"""Traces a model that takes gradients.

Export records operators before autograd sees them, and so loses the tensors that autograd saves for the backward pass.
Such a model is traced below autograd instead, where the backward pass is a run of plain operators.
"""

import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import fx
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from toolchain.compiler.export.origins import OriginFinder
from toolchain.compiler.export.patches import replace_in_thread
from toolchain.compiler.pytorch.export_notes import IS_BACKWARD
from toolchain.compiler.pytorch.internals import private

_PLACE = ("stack_trace", "nn_module_stack")


class TakesGradients(BaseException):
    """Ends an ordinary trace at the first use of autograd. No `except Exception` in the model can catch it."""


class BackwardOrigins:
    """Gives each backward operator the line and the module of the forward one that it differentiates.

    Autograd numbers its nodes as it makes them, and makes each just before the forward operator is traced.
    """

    def __init__(self, origins: OriginFinder) -> None:
        self._origins, self._engine = origins, private(torch.autograd.graph, "_engine_run_backward").__code__
        self._next_numbers: list[int] = []  # for each traced operator: the number that autograd's next node gets
        self._operators: list[fx.Node] = []

    def note(self, node: fx.Node) -> None:
        if node.op != "call_function":
            return
        if running := private(torch._C, "_current_autograd_node")():
            position = bisect_right(self._next_numbers, running._sequence_nr())
            if position < len(self._operators):  # a parameter's accumulator has no forward operator
                forward = self._operators[position].meta
                node.meta |= {key: forward[key] for key in _PLACE if key in forward}
                if own := self._origins.stack(inside=self._engine):  # a hook, or a backward function of the model's
                    node.meta["stack_trace"] = f"{forward.get('stack_trace', '').rstrip()}\n{''.join(own.format())}"
            node.meta[IS_BACKWARD] = True
        self._next_numbers.append(private(torch.autograd, "_get_sequence_nr")())
        self._operators.append(node)


@contextmanager
def refusing_outside_optimizers() -> Iterator[None]:
    """An optimizer that was made before the trace has state that is no buffer of the module.

    One that the call makes steps its parameters one by one, in operators that tc then fuses.
    """
    tracing_thread, made = threading.current_thread(), WeakSet[Optimizer]()
    original = Optimizer.add_param_group

    def add_group(optimizer: Optimizer, param_group: dict[str, Any]) -> None:
        made.add(optimizer)
        original(optimizer, param_group)
        param_group.update({name: False for name in ("foreach", "fused") if name in param_group})

    def check(optimizer: Optimizer, *_: object) -> None:
        if threading.current_thread() is tracing_thread and optimizer not in made:
            raise RuntimeError(
                f"this {type(optimizer).__name__} was made before the call, so an artifact could not keep its state. "
                "Update the parameters in place, and keep any moments in buffers"
            )

    with register_optimizer_step_pre_hook(check), replace_in_thread(Optimizer, "add_param_group", add_group):
        yield

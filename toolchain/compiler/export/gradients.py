"""Traces a model that takes gradients.

Export records operators before autograd sees them, and so loses the tensors that autograd saves for the backward pass.
Such a model is traced below autograd instead, where the backward pass is a run of plain operators.
"""

import threading
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import fx
from torch._subclasses.fake_tensor import is_fake
from torch.optim.optimizer import register_optimizer_step_pre_hook

from toolchain.compiler.pytorch.export_notes import IS_BACKWARD
from toolchain.compiler.pytorch.internals import private

_PLACE = ("stack_trace", "nn_module_stack")


class TakesGradients(BaseException):
    """Ends an ordinary trace at the first use of autograd. No `except Exception` in the model can catch it."""


class BackwardOrigins:
    """Gives each backward operator the line and the module of the forward one that it differentiates.

    Autograd numbers its nodes as it makes them, and makes each just before the forward operator is traced.
    """

    def __init__(self) -> None:
        self._next_numbers: list[int] = []  # for each traced operator: the number that autograd's next node gets
        self._operators: list[fx.Node] = []

    def note(self, node: fx.Node) -> None:
        if running := private(torch._C, "_current_autograd_node")():
            position = bisect_right(self._next_numbers, running._sequence_nr())
            if position < len(self._operators):  # a parameter's accumulator has no forward operator
                forward = self._operators[position].meta
                node.meta |= {key: forward[key] for key in _PLACE if key in forward}
            node.meta[IS_BACKWARD] = True
        self._next_numbers.append(private(torch.autograd, "_get_sequence_nr")())
        self._operators.append(node)


@contextmanager
def refusing_outside_optimizers() -> Iterator[None]:
    """A trace gives the module stand-ins for its parameters. An optimizer made earlier would step the real ones."""
    tracing_thread = threading.current_thread()

    def check(optimizer: torch.optim.Optimizer, *_: object) -> None:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        if threading.current_thread() is tracing_thread and not all(map(is_fake, parameters)):
            raise RuntimeError(
                f"this {type(optimizer).__name__} was made before the call, so an artifact could not keep its state. "
                "Update the parameters in place, and keep any moments in buffers"
            )

    with register_optimizer_step_pre_hook(check):
        yield

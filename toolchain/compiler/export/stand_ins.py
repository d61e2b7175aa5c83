"""Makes a trace's stand-ins for the parameters and buffers take their place everywhere.

Export swaps only those in the modules' own tables. One that the model keeps elsewhere, such as in a list or a closure,
would be a constant with no gradient, and a write to it would change the user's module.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler
from torch._functorch import utils as functorch_utils
from torch.overrides import TorchFunctionMode

from toolchain.compiler.export import patches
from toolchain.compiler.pytorch.internals import private


def copy_gradient_hooks(source: Tensor, target: Tensor, shown: Tensor) -> None:
    """A hook that takes the parameter gets `shown`."""

    def showing(hook: Callable[[Tensor], None]) -> Callable[[Tensor], None]:
        return lambda _: hook(shown)

    if target.requires_grad:
        for hook in (private(source, "_backward_hooks") or {}).values():
            target.register_hook(hook)
        for hook in (private(source, "_post_accumulate_grad_hooks") or {}).values():
            target.register_post_accumulate_grad_hook(showing(hook))


def _named_tensors(module: torch.nn.Module) -> dict[str, Tensor]:
    return dict([*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)])


def _leaves_behind(results: Sequence[object]) -> Iterator[Tensor]:
    waiting: list[Any] = [x.grad_fn for x in results if isinstance(x, Tensor)]
    seen = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            yield from [node.variable] if hasattr(node, "variable") else []


class StandIns(TorchFunctionMode):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._module, self._real = module, _named_tensors(module)
        self._by_id: dict[int, Tensor] = {}

    def _swapped(self, x: Any) -> Any:
        if type(x) in (list, tuple):
            return type(x)(map(self._swapped, x))
        return self._by_id.get(id(x), x)

    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        return function(*self._swapped(args), **{name: self._swapped(x) for name, x in (kwargs or {}).items()})

    def _start(self, *_: object) -> None:
        for name, stand_in in _named_tensors(self._module).items():
            if (real := self._real.get(name, stand_in)) is not stand_in and id(real) not in self._by_id:
                copy_gradient_hooks(real, stand_in, real)
                self._by_id[id(real)] = stand_in

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        unwrap = private(functorch_utils, "unwrap_dead_wrappers")  # an `autograd.Function` passes its arguments to it
        with (
            self._module.register_forward_pre_hook(self._start, prepend=True),
            self._module.register_forward_hook(lambda *_: self._by_id.clear()),
            patches.replace_in_thread(functorch_utils, "unwrap_dead_wrappers", lambda x: unwrap(self._swapped(x))),
            self,
        ):
            yield

    @contextlib.contextmanager
    def in_backward(self, results: Sequence[object]) -> Iterator[None]:
        """Autograd runs the model's hooks and backward functions outside this mode, and outside export's own."""
        if missed := {id(leaf) for leaf in _leaves_behind(results)} & self._by_id.keys():
            name = next(name for name, real in self._real.items() if id(real) in missed)
            raise RuntimeError(f"export cannot follow {name} here; take it from its module in the call")
        with self, _NonStrictTorchFunctionHandler():
            yield

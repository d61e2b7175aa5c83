"""Finds models that take another Python branch when a dynamic size is 1.

Export traces as if each dynamic size were at least 2, and records no guard for `if n == 1`. Many such branches are
short cuts that change nothing, like skipping the causal mask of a single token. So where the model's own code has one,
eager and the exported graph both run at size 1, and that size is refused only if they differ.
"""

import contextlib
import sys
import sysconfig
from collections.abc import Iterator
from types import MethodType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from toolchain.compiler.frontend.inputs import resized
from toolchain.compiler.frontend.stacks import is_pytorchs

REFUSED = "tc_sizes_above_one"  # a key of the graph module's meta: {symbol: where the model branches on it}


class Branch(NamedTuple):
    condition: Any
    taken: bool
    place: str


@contextlib.contextmanager
def recording_branches() -> Iterator[list[Branch]]:
    """Installed libraries are trusted: trying their short cuts would add two runs of the model to most builds."""
    branches: list[Branch] = []
    decide, libraries = torch.SymBool.__bool__, sysconfig.get_path("purelib")

    def recorded(condition: torch.SymBool) -> Any:
        frame = sys._getframe(1)
        file = frame.f_code.co_filename
        if not file.startswith(libraries) and not is_pytorchs(file) and condition.node.hint is not None:
            branches.append(Branch(condition.node, bool(condition.node.hint), f"{file}:{frame.f_lineno}"))
        return MethodType(decide, condition)

    # A property has returned before PyTorch decides, so PyTorch still sees which frame asked.
    with mock.patch.object(torch.SymBool, "__bool__", property(recorded)):
        yield branches


def _run(function: Any, module: torch.nn.Module, example: Any) -> list[Any]:
    """The results, the inputs and the buffers after a call that leaves no trace."""
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, example)
    saved = [
        (owner, name, x, x.clone()) for owner in module.modules() for name, x in owner.named_buffers(recurse=False)
    ]
    try:
        with torch.no_grad():
            found = pytree.tree_leaves([function(*args, **kwargs), args, kwargs, list(module.buffers())])
        return pytree.tree_map_only(torch.Tensor, torch.clone, found)
    finally:
        for owner, name, buffer, value in saved:
            setattr(owner, name, buffer)
            buffer.detach().copy_(value)


def _agree(module: torch.nn.Module, exported: ExportedProgram, example: Any) -> bool:
    try:
        want, got = _run(module, module, example), _run(exported.module(check_guards=False), module, example)
        for ours, theirs in zip(got, want, strict=True):
            if isinstance(theirs, torch.Tensor):
                slack = 1e-4 if theirs.element_size() > 2 else 2e-2
                torch.testing.assert_close(ours, theirs, rtol=slack, atol=slack, equal_nan=True)
            elif ours != theirs:
                return False
    except Exception:
        return False
    return True


def mark_refused(module: torch.nn.Module, exported: ExportedProgram, branches: list[Branch]) -> None:
    users = set(exported.graph_signature.user_inputs)
    fakes = [n.meta["val"] for n in exported.graph.find_nodes(op="placeholder") if n.name in users]
    shapes: list[Any] = [fake.shape for fake in fakes if isinstance(fake, torch.Tensor)]
    sizes = [extent.node for shape in shapes for extent in shape if isinstance(extent, torch.SymInt)]
    hints = {s: size.shape_env.size_hint(s) for size in sizes for s in size.expr.free_symbols}
    suspects = {
        symbol: branch.place
        for branch in reversed(branches)
        for symbol in branch.condition.expr.free_symbols & hints.keys()
        if branch.condition.expr.subs(hints | {symbol: 1}) == (not branch.taken)
    }
    refused = exported.graph_module.meta[REFUSED] = {}
    for symbol, place in suspects.items():
        point = hints | {symbol: 1}
        wanted = iter([int(n.node.expr.subs(point)) if isinstance(n, torch.SymInt) else n for n in s] for s in shapes)
        leaves, structure = pytree.tree_flatten(exported.example_inputs)
        leaves = [resized(x, next(wanted)) if isinstance(x, torch.Tensor) else x for x in leaves]
        if not _agree(module, exported, pytree.tree_unflatten(leaves, structure)):
            refused[symbol] = place

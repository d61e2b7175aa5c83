"""Finds models that take another Python branch when a dynamic size is 1.

Export traces as if each dynamic size were at least 2, and records no guard for `if n == 1`. Many such branches are
short cuts that change nothing, like skipping the causal mask of a single token. So where the model has one, eager and
the exported graph both run at that size, which is refused only if they differ.
"""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from toolchain.compiler.export.module_snapshot import Snapshot
from toolchain.compiler.frontend.stacks import is_pytorchs
from toolchain.compiler.sources.input_specs import resized

REFUSED = "tc_refused_sizes"  # a key of the graph module's meta: {symbols that must not all be 1: the branch's place}


class Branch(NamedTuple):
    condition: Any
    taken: bool
    place: str


@contextlib.contextmanager
def recording_branches() -> Iterator[list[Branch]]:
    branches: list[Branch] = []
    decide = torch.SymBool.__bool__

    def recorded(condition: torch.SymBool) -> Any:
        frame = sys._getframe(1)
        if frame.f_code is torch.SymInt.__bool__.__code__:  # `if n - 1`
            frame = sys._getframe(2)
        file = frame.f_code.co_filename
        if not is_pytorchs(file) and condition.node.hint is not None:
            branches.append(Branch(condition.node, bool(condition.node.hint), f"{file}:{frame.f_lineno}"))
        return MethodType(decide, condition)

    # A property has returned before PyTorch decides, so PyTorch still sees which frame asked.
    with mock.patch.object(torch.SymBool, "__bool__", property(recorded)):
        yield branches


def _in_eager(module: torch.nn.Module, examples: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """The last results and inputs, and the buffers, after calls that leave no trace."""
    before, copies = Snapshot(module), {id(x): x.clone() for x in module.buffers()}
    try:
        for owner in module.modules():
            owner._buffers.update({name: copies.get(id(x)) for name, x in owner._buffers.items()})
        for args, kwargs in pytree.tree_map_only(torch.Tensor, torch.clone, examples):
            found = pytree.tree_leaves([module(*args, **kwargs), args, kwargs])
        return found, dict(module.named_buffers(remove_duplicate=False))
    finally:
        before.restore()


class _Unchecked(fx.Interpreter):
    """Runs a graph without its checks on sizes. Those that the model itself asks for, tc makes in any case."""

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return None if target is torch.ops.aten._assert_scalar.default else target(*args, **kwargs)


def _as_exported(exported: ExportedProgram, examples: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    specs, weights = exported.graph_signature.input_specs, exported.state_dict | exported.constants
    buffers = {str(s.target): weights[str(s.target)].clone() for s in specs if s.kind is InputKind.BUFFER}
    weights |= buffers
    for example in examples:
        given = pytree.tree_map_only(torch.Tensor, torch.clone, pytree.tree_leaves(example))
        rest = iter(given)
        inputs = [next(rest) if s.kind is InputKind.USER_INPUT else weights[str(s.target)] for s in specs]
        found = [*_Unchecked(exported.graph_module).run(*inputs), *given]
    return found, buffers


def same_result(ours: Any, theirs: Any) -> bool:
    if not isinstance(theirs, torch.Tensor):
        return bool(ours == theirs)
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not (theirs.is_floating_point() or theirs.is_complex()) or not theirs.numel():
        return torch.equal(ours, theirs)
    slack = 1e-4 if theirs.element_size() > 2 else 2e-2
    typical = float(theirs.abs().nan_to_num(0, 0, 0).median())
    return torch.allclose(ours, theirs, rtol=slack, atol=slack * typical, equal_nan=True)


def _agree(module: torch.nn.Module, exported: ExportedProgram, *examples: Any) -> bool:
    """A model with state is tried after another call too, since its first state may hide a branch."""
    try:
        with torch.no_grad():
            with torch.random.fork_rng(devices=[]):
                want, kept = _in_eager(module, examples)
            with torch.random.fork_rng(devices=[]):
                got, buffers = _as_exported(exported, examples)
        pairs = [*zip(got, want, strict=True), *((x, kept[name]) for name, x in buffers.items() if name in kept)]
        if not all(same_result(*pair) for pair in pairs):
            return False
        again = len(examples) == 1 and any(x._version for x in buffers.values())
        return not again or _agree(module, exported, exported.example_inputs, *examples)
    except Exception:
        return False


def _suspects(branches: Sequence[Branch], hints: Mapping[Any, int]) -> dict[frozenset[Any], str]:
    """The sets of symbols that send a branch the other way when they are 1."""
    found: dict[frozenset[Any], str] = {}
    for condition, taken, place in dict.fromkeys((b.condition.expr, b.taken, b.place) for b in branches):
        symbols = sorted(condition.free_symbols & hints.keys(), key=str)
        for ones in (*([symbol] for symbol in symbols), symbols):
            with contextlib.suppress(ZeroDivisionError):
                if ones and condition.subs({**hints, **dict.fromkeys(ones, 1)}) == (not taken):
                    found.setdefault(frozenset(ones), place)
    return found


def mark_refused(module: torch.nn.Module, exported: ExportedProgram, branches: Sequence[Branch]) -> None:
    users = set(exported.graph_signature.user_inputs)
    fakes = [n.meta["val"] for n in exported.graph.find_nodes(op="placeholder") if n.name in users]
    shapes: list[Any] = [fake.shape for fake in fakes if isinstance(fake, torch.Tensor)]
    sizes = [extent.node for shape in shapes for extent in shape if isinstance(extent, torch.SymInt)]
    hints = {s: int(size.shape_env.backed_var_to_val[s]) for size in sizes for s in size.expr.free_symbols}
    lowest = {s: exported.range_constraints[s].lower if s in exported.range_constraints else 0 for s in hints}
    refused: dict[frozenset[Any], str] = {}
    exported.graph_module.meta[REFUSED] = refused
    for ones, place in _suspects(branches, hints).items():
        # Export states 2 as the minimum of some sizes that may be 1.
        if any(lowest[symbol] > 2 for symbol in ones) or any(fewer < ones for fewer in refused):
            continue
        values = hints | dict.fromkeys(ones, 1)
        wanted = iter([int(n.node.expr.subs(values)) if isinstance(n, torch.SymInt) else n for n in s] for s in shapes)
        leaves, structure = pytree.tree_flatten(exported.example_inputs)
        leaves = [resized(x, next(wanted)) if isinstance(x, torch.Tensor) else x for x in leaves]
        if not _agree(module, exported, pytree.tree_unflatten(leaves, structure)):
            refused[ones] = place

"""Turns guards, the conditions that export assumed about the inputs' sizes, into run-time checks."""

from collections.abc import Iterator, Sequence

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import _has_uninterpretable_sympy_function
from torch.utils._sympy import functions

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.scalars import check
from toolchain.compiler.frontend.core.symbols import SizeEnv, Symbolic
from toolchain.compiler.frontend.signature import Argument
from toolchain.compiler.frontend.sizes.guard_parser import recorded_guards
from toolchain.compiler.frontend.sizes.incidental_guards import is_among
from toolchain.compiler.ir import sym
from toolchain.compiler.pytorch.arguments import leaves
from toolchain.compiler.pytorch.export_notes import ExportNotes, RefusedSize, notes_of
from toolchain.compiler.pytorch.fakes import SYMBOLIC
from toolchain.compiler.pytorch.internals import private
from toolchain.compiler.pytorch.size_ranges import shape_env_of


def _first_reader(exported: ExportedProgram, condition: sympy.Basic, sizes: SizeEnv) -> tuple[str, ...]:
    """Returns the origins for the check of a guard.

    A guard on a number or on a rounded size may need a kernel, which belongs to the first operator that uses the value.
    """
    parts = [e for e in sympy.preorder_traversal(condition) if e in sizes.scalars or type(e).__name__.endswith("ToInt")]
    calls = [node for node in exported.graph.nodes if node.op == "call_function"]
    if not parts:
        return tuple(node.name for node in calls[:1]) if condition.has(functions.ToFloat, sympy.Float) else ()
    for node in calls:
        for value in leaves([source.meta.get("val") for source in (node, *node.all_input_nodes)]):
            numbers = value.shape if isinstance(value, torch.Tensor) else [value]
            if any(isinstance(x, SYMBOLIC) and x.node.expr.has(*parts) for x in numbers):
                return (node.name,)
    return tuple(node.name for node in calls[:1])


def _check_refused_size(c: OpCall, refused: RefusedSize) -> None:
    sizes = sorted(map(c.sizes.convert, refused.symbols), key=str)
    rule = f"{' and '.join(map(str, sizes))} must not {'all be' if len(sizes) > 1 else 'be'} {refused.size}"
    if refused.place:
        reason = f"the model then takes a branch at {refused.place} that export left out"
    else:
        reason = "export assumed so, and the model then does something else; use torch.cond for that case"
    c.require(1 - sym.product(sym.eq(size, refused.size) for size in sizes), f"{rule}: {reason}")


def _assertions_left_out(exported: ExportedProgram) -> Iterator[sympy.Basic]:
    """Yields the conditions that export deferred to run time, and then dropped as it could not write them as nodes."""
    env = shape_env_of(exported)
    if env is not None:
        for assertion in private(env, "deferred_runtime_asserts").get(None, ()):  # those on the inputs' sizes alone
            if _has_uninterpretable_sympy_function(assertion.expr):
                yield assertion.expr.xreplace(env.replacements)


def check_guards(
    exported: ExportedProgram, c: OpCall, arguments: Sequence[Argument], skipped: frozenset[sympy.Basic]
) -> None:
    """Adds a check for each guard that is not in `skipped`, and for each size of 0 or 1 that the export refused."""
    for refused in (notes_of(exported) or ExportNotes()).refused_sizes:
        _check_refused_size(c, refused)
    for condition in (*recorded_guards(exported, arguments), *_assertions_left_out(exported)):
        if is_among(condition, skipped, c.sizes):
            continue
        if condition.free_symbols and not any(map(c.sizes.is_new, condition.free_symbols)):
            c.origins = c.sizes.builder.origins = _first_reader(exported, condition, c.sizes)
            check(c, Symbolic(condition, bool, c.sizes), "the inputs' sizes must satisfy {}")
    c.sizes.builder.origins = ()

"""Finds the incidental guards: those that only PyTorch's own meta functions asked for.

A meta function has short cuts for empty, broadcast and contiguous tensors, and records a guard when it passes one by.
Its general path is right for those tensors too, so such a guard needs no check at run time.
"""

import re
from collections.abc import Sequence
from traceback import FrameSummary

import sympy
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import uninteresting_files

from toolchain.compiler.frontend.core.scalars import rules_out_one
from toolchain.compiler.frontend.core.symbols import SizeEnv
from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.pytorch.internals import private
from toolchain.compiler.pytorch.size_ranges import shape_env_of
from toolchain.trace.record.pytorch_files import is_pytorch_file


def _is_incidental(condition: sympy.Basic, frame: object) -> bool:
    """Whether a guard is a meta function's test for a short cut. `frame` is the one that asked for it."""
    if not isinstance(frame, FrameSummary) or not is_pytorch_file(frame.filename):
        return False
    about_layout = "_prims_common" in frame.filename and re.search("contiguous|dense|stride|perm", frame.name)
    return isinstance(condition, sympy.Ne) or rules_out_one(condition) or bool(about_layout)


def _asker(stack: Sequence[FrameSummary]) -> FrameSummary | None:
    """Returns the frame that asked for a guard. Inside an operator, that is the last frame of PyTorch's dispatch."""
    skipped = uninteresting_files()
    last = max((k for k, frame in enumerate(stack) if frame.filename not in skipped), default=None)
    if last is None:
        return None
    in_operator = [frame for frame in stack[last + 1 :] if frame.name in ("__torch_function__", "__torch_dispatch__")]
    return in_operator[-1] if in_operator else stack[last]


def incidental_guards(exported: ExportedProgram) -> frozenset[sympy.Basic]:
    """Returns the guards that need no check. A saved program has lost the stacks that tell, so it has none."""
    env = shape_env_of(exported)
    if env is None:
        return frozenset()
    asked: list[tuple[sympy.Basic, object]] = [
        (guard.expr, guard.sloc.framework_loc) for guard in private(env, "guards")
    ]
    for item in (item for items in private(env, "deferred_runtime_asserts").values() for item in items):
        asked.append((item.expr, _asker(item.stack.summary())))
    verdicts = [(expr.xreplace(env.replacements), _is_incidental(expr, frame)) for expr, frame in asked]
    needed = {expr for expr, is_incidental in verdicts if not is_incidental}
    return frozenset({expr for expr, _ in verdicts} - needed)


def is_among(condition: sympy.Basic, conditions: frozenset[sympy.Basic], sizes: SizeEnv) -> bool:
    """Whether `condition` is one of `conditions`. They are compared as formulas, since export's spelling varies."""
    if not conditions:
        return False
    if condition in conditions:
        return True
    plain = [e for e in (condition, *conditions) if not e.has(sympy.Float)]
    known = [e for e in plain if all(symbol in sizes.known for symbol in e.free_symbols)]
    try:
        return known[:1] == [condition] and sizes.convert(condition) in map(sizes.convert, known[1:])
    except Refusal:
        return False

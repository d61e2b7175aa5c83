"""Finds and emits the sliding window of a reduction, such as a depthwise convolution or a pooling.

Neighbouring points read the same inputs at different taps. If several are reduced together, each input is loaded once
for all of them, and only the few at the ends of that stretch can be padding.
"""

from collections.abc import Callable
from dataclasses import dataclass

from toolchain.compiler.codegen.cpp.lanes import Emitter, conjuncts
from toolchain.compiler.ir import loops, sym
from toolchain.compiler.ir.loops import Axis, Kernel, Role
from toolchain.compiler.ir.sym import Sym

MOST_TAPS = 9  # the steps along one direction are unrolled


@dataclass(frozen=True)
class Window:
    position: Axis
    tap: Axis
    taps: int
    stride: int
    sliding: tuple[int, ...]  # the values that depend on the two axes through `stride * position + tap` alone
    # Padding, as tests `e >= 0`. Every mask of a term has `line_tests`, which hold or fail for all taps and positions.
    line_tests: tuple[Sym, ...]
    end_tests: tuple[Sym, ...]  # these move with the window


def find_window(kernel: Kernel, position: Axis, vector: Axis) -> Window | None:
    """Returns the window that moves along `position` in a kernel with one reduction, if lanes run along `vector`."""
    (reduction,) = loops.values_of(kernel, loops.Reduction).values()
    term = kernel.needed_for(reduction.args)
    for tap in reversed(kernel.with_role(Role.REDUCE)):
        if not isinstance(taps := tap.extent, int) or not 1 < taps <= MOST_TAPS:
            continue
        for stride in range(1, taps // 2 + 1):  # windows that overlap less share too little
            sliding = _sliding_values(kernel, term, position, tap, stride)
            if any(isinstance(kernel.body[k], loops.Load) for k in sliding):
                masks = [conjuncts(e) for k in term for e in kernel.body[k].formulas if _has_tests(e)]
                uniform = [e for e in dict.fromkeys(e for tests in masks for e in tests) if _is_uniform(e, vector)]
                line = [e for e in uniform if {position.name, tap.name}.isdisjoint(sym.names(e))]
                shared = tuple(e for e in line if all(e in tests for tests in masks))
                ends = tuple(e for e in uniform if position.name in sym.names(e))
                return Window(position, tap, taps, stride, sliding, shared, ends)
    return None


def _has_tests(formula: Sym) -> bool:
    return any(atom.kind == "nonneg" for atom in sym.atoms(formula))


def _is_uniform(test: Sym, vector: Axis) -> bool:
    return vector.name not in sym.names(test) and not loops.lookups(test)


def _sliding_values(kernel: Kernel, term: list[int], position: Axis, tap: Axis, stride: int) -> tuple[int, ...]:
    moving = {position.name, tap.name}

    def slides(e: Sym) -> bool:
        by_position, by_tap = sym.linear(e, position.name), sym.linear(e, tap.name)
        if not (by_position and by_tap):
            return False
        return by_position[0] == stride * by_tap[0] and moving.isdisjoint(sym.names(by_tap[0]))

    unshared: set[int] = set()
    for k in term:
        value = kernel.body[k]
        parts = [e for formula in value.formulas for e in conjuncts(formula) or [formula]]
        if not (all(map(slides, parts)) and unshared.isdisjoint(loops.reads(value))):
            unshared.add(k)
    return tuple(k for k in term if k not in unshared and not moving.isdisjoint(kernel.varies[k]))


def _at_worst(test: Sym, window: Window, copies: int) -> Sym | None:
    """Returns an end test for point number `copy` of a group, in the group in which it is likeliest to fail.

    It is None unless that depends on nothing but `copy` and the tap. The compiler then knows it in the unrolled code.
    """
    line, copy = sym.linear(test, window.position.name), sym.axis("copy", copies)
    if line is None or not isinstance(line[0], int):
        return None
    worst = line[1] + line[0] * (copy if line[0] > 0 else window.position.extent - copies + copy)
    return worst if sym.names(worst) <= {"copy", window.tap.name} else None


def emit_line(emit: Emitter, window: Window, copies: int, add_terms: Callable[[str], None]) -> None:
    """Emits the taps along the window's direction, for the `copies` positions from the variable `first` on.

    `add_terms` emits the terms of each `copy` that a given C++ loop visits.
    """
    tap, every_copy = window.tap.name, f"TC_UNROLLED(copy, {copies})"
    inside = " && ".join(f"{emit.text(e)} >= 0" for e in window.line_tests)
    settled = dict.fromkeys(window.line_tests, "true")
    for e in window.end_tests:
        if (worst := _at_worst(e, window, copies)) is not None:
            settled[e] = f"({emit.text(worst)} >= 0 || {emit.text(e)} >= 0)"
    with emit.scope(f"if ({inside})" if inside else ""), emit.settling(settled):
        stride, span = window.stride, (copies - 1) * window.stride + window.taps
        with emit.scope(f'_Pragma("GCC unroll {span}") for (int at = 0; at < {span}; ++at)'):
            emit.out.line(f"const int64_t copy = smaller(at / {stride}, {copies - 1}), {tap} = at - {stride} * copy;")
            emit.out.line(f"const int64_t {window.position.name} = first + copy;")
            for k in window.sliding:
                emit.value(k)
            add_terms(
                f"{every_copy} if (const int64_t {tap} = at - {stride} * copy; {tap} >= 0 && {tap} < {window.taps})"
            )
    if inside:  # padding still takes part: it may meet an infinite weight, or be no neutral term
        taps = f'_Pragma("GCC unroll 1") for (int64_t {tap} = 0; {tap} < {window.taps}; ++{tap})'
        with emit.scope(f"else {taps}"), emit.settling(dict.fromkeys(window.line_tests, "false")):
            add_terms(every_copy)

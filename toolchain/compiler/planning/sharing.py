"""Gives one kernel to launches whose kernels differ only in offsets and literals, as the steps of an unrolled loop do.

An offset that differs becomes a size parameter, and a literal that differs is read from a small weight of the launch.
Whatever all the launches agree on stays in the code.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from toolchain.compiler.ir import loops, plan, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Data, Full
from toolchain.compiler.ir.loops import Kernel
from toolchain.compiler.ir.plan import Buffer, Launch, Space, Step
from toolchain.compiler.ir.sym import Sym

FEWEST_SHARED = 4  # a smaller family keeps its own kernels: constants in the code are a little faster


def _formula_fields(item: loops.Value | loops.Effect) -> tuple[str, ...]:
    if isinstance(item, loops.Load | loops.Store):
        return "offset", "mask"
    return ("formula",) if isinstance(item, loops.Index) else ()


def _formula_pattern(e: Sym, offsets: list[int]) -> Hashable:
    """The formula without its constant term, which is appended to `offsets`, as are those inside its atoms."""

    def atom_pattern(atom: sym.Atom) -> Hashable:
        return (atom.kind, _formula_pattern(atom.args[0], offsets), *atom.args[1:]) if atom.args else atom

    offsets.append(sym.terms(e).get((), 0))
    return tuple((c, *map(atom_pattern, monomial)) for monomial, c in sym.terms(e).items() if monomial)


def _with_offsets(e: Sym, offsets: Iterator[Sym]) -> Sym:
    """The formula with new constant terms, taken in the order in which `_formula_pattern` lists them."""

    def rebuilt(atom: sym.Atom) -> Sym:
        if not atom.args:
            return sym.from_terms({(atom,): 1})
        return sym.apply(atom.kind, [_with_offsets(atom.args[0], offsets), *atom.args[1:]])

    constant = next(offsets)
    return constant + sym.total(c * sym.product(map(rebuilt, m)) for m, c in sym.terms(e).items() if m)


def _kernel_pattern(kernel: Kernel) -> tuple[Hashable, list[int]]:
    """Returns a key that is the same for all kernels of a family, and this kernel's offsets."""
    offsets: list[int] = []
    parts: list[Hashable] = [kernel.kind, kernel.axes, kernel.params, kernel.sizes]
    for item in kernel.items:
        if isinstance(item, loops.Const):
            parts.append(item.dtype)
            continue
        formulas = _formula_fields(item)
        compared = {name: v for name, v in vars(item).items() if name != "origin"}
        fields = (_formula_pattern(v, offsets) if name in formulas else v for name, v in compared.items())
        parts.append((type(item).__name__, *fields))
    return tuple(parts), offsets


def _literal(kernel: Kernel, position: int) -> Full:
    value = kernel.body[position]
    assert isinstance(value, loops.Const)
    return value.literal


class _Family:
    """Kernels that differ only in offsets and literals, and one general kernel that can replace them all."""

    def __init__(self, members: Mapping[Kernel, list[int]]) -> None:
        self._numbers = {kernel: number for number, kernel in enumerate(members)}
        first = next(iter(members))
        # For each new size parameter: its value in each member, and its variable.
        self._sizes: dict[tuple[int, ...], sym.Expr] = {}
        offsets = iter([self._offset(column, len(first.sizes)) for column in zip(*members.values())])
        # For each new weight, which holds the literals of one dtype: their positions in the body.
        self._literals: dict[DType, list[int]] = defaultdict(list)
        for position, value in enumerate(first.body):
            if isinstance(value, loops.Const) and any(_literal(other, position) != value.literal for other in members):
                self._literals[value.dtype].append(position)

        def generalised(item: loops.Value | loops.Effect) -> loops.Value | loops.Effect:
            changes = {name: _with_offsets(getattr(item, name), offsets) for name in _formula_fields(item)}
            return replace(item, **changes)  # type: ignore[arg-type]

        body, effects = list(map(generalised, first.body)), tuple(map(generalised, first.effects))
        for param, (dtype, positions) in enumerate(self._literals.items(), len(first.params)):
            for offset, position in enumerate(positions):
                body[position] = loops.Load(dtype, param, offset)
        params = (*first.params, *(loops.Param(dtype, written=False, constant=True) for dtype in self._literals))
        sizes = (*first.sizes, *self._sizes.values())
        self._kernel = replace(first, params=params, sizes=sizes, body=tuple(body), effects=effects)  # type: ignore[arg-type]

    def _offset(self, values: Sequence[int], first_size: int) -> Sym:
        """Returns a formula that gives each member its own offset, adding a size parameter `n` if needed.

        The formula is `least + step * n`, which keeps the alignment that all the offsets share.
        """
        least = min(values)
        step = math.gcd(*(value - least for value in values))
        if step == 0:
            return least
        counts = tuple((value - least) // step for value in values)
        if counts not in self._sizes:
            self._sizes[counts] = sym.size(f"n{first_size + len(self._sizes)}", 0, max(counts))
        return least + step * self._sizes[counts]

    def shared(self, launch: Launch, name: str) -> Launch:
        """The launch on the family's kernel. `name` starts the names of its new weights."""
        weights = []
        for dtype, positions in self._literals.items():
            data = torch.tensor([_literal(launch.kernel, k).value for k in positions], dtype=dtype.torch)
            shape, node = (len(positions),), launch.costs[0][0]
            weights.append(Buffer(f"{name}_{dtype}", Space.WEIGHT, dtype, shape, (1,), data=Data(data), node=node))
        counts = (values[self._numbers[launch.kernel]] for values in self._sizes)
        kernel = self._kernel.with_origins(item.origin for item in launch.kernel.items)
        return replace(launch, kernel=kernel, buffers=(*launch.buffers, *weights), sizes=(*launch.sizes, *counts))


def share_kernels(steps: Sequence[Step]) -> tuple[Step, ...]:
    """The steps with one kernel for each family. The kernels must be in canonical form."""
    by_pattern: dict[Hashable, dict[Kernel, list[int]]] = defaultdict(dict)
    for kernel in dict.fromkeys(step.kernel for step in plan.walk(steps) if isinstance(step, Launch)):
        pattern, offsets = _kernel_pattern(kernel)
        by_pattern[pattern][kernel] = offsets
    families: dict[Kernel, _Family] = {}
    for members in by_pattern.values():
        if len(members) >= FEWEST_SHARED:
            families.update(dict.fromkeys(members, _Family(members)))
    if not families:
        return tuple(steps)
    numbers = itertools.count()

    def share(step: Step) -> Step:
        if isinstance(step, Launch) and (family := families.get(step.kernel)):
            return family.shared(step, f"literals{next(numbers)}")
        return step

    return plan.map_steps(steps, share)

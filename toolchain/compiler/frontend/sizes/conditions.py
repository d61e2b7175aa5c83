"""Recovers conditions on the inputs' sizes that export has simplified away.

Export's size symbols are positive, so the value that it records for `n > 0` is just True. The comparison is still in
the graph, and `torch.cond(n > 0, ...)` must take its other branch when `n` is 0.
"""

import operator
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import sympy
import torch
from torch import fx

from toolchain.compiler.frontend.core.symbols import NoFormula, SizeEnv, Symbolic

_COMPARISONS: Mapping[object, type[sympy.Rel]] = MappingProxyType(
    {
        operator.eq: sympy.Eq,
        operator.ne: sympy.Ne,
        operator.lt: sympy.Lt,
        operator.le: sympy.Le,
        operator.gt: sympy.Gt,
        operator.ge: sympy.Ge,
    }
)
_CONNECTIVES: Mapping[object, type[sympy.Basic]] = MappingProxyType(
    {operator.and_: sympy.And, operator.or_: sympy.Or, torch.sym_not: sympy.Not}
)


def _expression(value: object) -> sympy.Basic:
    return value.expr if isinstance(value, Symbolic) else sympy.sympify(value)


def _recorded(argument: object) -> sympy.Basic:
    value = argument.meta["val"] if isinstance(argument, fx.Node) else argument
    return value.node.expr if isinstance(value, torch.SymBool | torch.SymInt) else sympy.sympify(value)


def _comparison(node: fx.Node, operands: Sequence[sympy.Basic], sizes: SizeEnv) -> Symbolic | None:
    symbols = set().union(*(operand.free_symbols for operand in operands))
    if _recorded(node).free_symbols or not all(operand.is_integer for operand in operands):
        return None
    if not symbols or not all(symbol.is_positive and symbol in sizes.known for symbol in symbols):
        return None
    condition = _COMPARISONS[node.target](*operands, evaluate=False)
    try:
        is_constant = isinstance(sizes.convert(condition), int)
    except NoFormula:
        return None
    return None if is_constant else Symbolic(condition, bool, sizes)


def unsimplified(node: fx.Node, args: Sequence[object], sizes: SizeEnv) -> Symbolic | None:
    """Returns the true value of a node that computes a condition, or None if the recorded value will do."""
    if node.target in _COMPARISONS:
        return _comparison(node, list(map(_expression, args)), sizes)
    if node.target in _CONNECTIVES:
        operands = list(map(_expression, args))
        if isinstance(node.meta["val"], bool | torch.SymBool) and operands != list(map(_recorded, node.args)):
            # As numbers, the operands are safe from sympy, which would simplify them again.
            flags = [sympy.Eq(sympy.Dummy(integer=True), 1) for _ in operands]
            for flag, operand in zip(flags, operands):
                sizes.known[flag.lhs] = sizes.convert(operand)
            return Symbolic(_CONNECTIVES[node.target](*flags), bool, sizes)
    return None

"""Warns of the operators that tc compiles correctly, but that run slower than in eager by design.

docs/operators.md lists them with their figures.
"""

import re
import warnings

from toolchain.compiler.frontend.pre_grad import place
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.program import Program
from toolchain.errors import SlowOperatorWarning

_LONG_SERIES = re.compile(r"aten\.(special_)?(\w*bessel_\w+|i[01]e?|zeta|digamma|polygamma)_?\.")
# The loops of these operators are not the slow kind: each trip does little, or a great deal.
_QUICK_LOOPS = re.compile(
    r"aten\.(lu_unpack|linalg_lu|linalg_lu_solve|lu_solve|searchsorted|bucketize|embedding_bag)\."
)


def why_slow(node: Node, operator: str, device: str) -> str | None:
    """Returns why the node is slow, or None. `operator` is that of a pre-grad node that it comes from."""
    op = node.op
    if not operator.startswith("aten."):
        return None
    if isinstance(op, g.While | g.Repeat) and not _QUICK_LOOPS.match(operator):
        if not any(isinstance(inner.op, g.Matmul | g.Factor) for inner in op.body.walk()):
            return "it is a loop in which every step passes over the whole tensor"
    elif _LONG_SERIES.match(operator):
        return "it sums a long series for every element"
    elif op == g.Pointwise("lgamma") and device == "cpu":
        return "it calls the C library for one element at a time"
    elif isinstance(op, g.Fourier) and not isinstance(op.length, int):
        return "a transform of dynamic length is a product with its whole matrix"
    elif isinstance(op, g.Scatter) and op.combine == "prod" and device == "cuda" and node.args[2:]:
        return "a GPU has no atomic multiplication"
    return None


def warn_of_slow_operators(program: Program, device: str) -> None:
    """Gives one warning for each line of the model that calls such an operator."""
    calls = {call.name: call for call in program.pre_grad}
    messages: dict[str, None] = {}
    for node in program.graph.walk():
        for call in (calls[name] for name in node.origins):
            if reason := why_slow(node, call.op, device):
                messages[f"this may be much slower than in eager PyTorch, since {reason}: {place(call)}"] = None
    for message in messages:
        warnings.warn(
            f"{message}\nIf the profile shows it, keep that step outside the model.", SlowOperatorWarning, stacklevel=1
        )

"""Which operators tc compiles, and how.

Every module under `ops/` has an `ops = Table()` and fills it. Operators are named as text: "add" is every functional
overload of `aten.add`, "add.Tensor" is one of them, and "prims::rev" is in another namespace. In-place, `out=` and
`*_copy` variants follow from the functional operator, and need no entry.

A lowering is called as `function(call, *arguments)`, with every argument of the schema and its default filled in.
Keyword-only arguments arrive by name, except for those in `IMPLIED`, which show in the result's type. Tensors arrive
as `Node`s, symbolic sizes as `Sym`s and other symbolic numbers as `Number`s. It returns a node or a sequence of nodes,
raises `Refusal`, or returns `NotImplemented` to leave this call to a decomposition.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

IMPLIED = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})
RANDOM = "it draws random numbers; if it is dropout or the like, call model.eval() before the export"
# PyTorch decomposes these, but into operators that tc refuses; or they are not for models at all.
Function = TypeVar("Function", bound=Callable[..., Any])


class LoweringKind(Enum):
    REAL = "real"
    PARTS = "parts"
    VIEW = "view"
    ALIAS = "alias"
    COMPLEX = "complex"
    DECOMPOSITION = "decomposition"


@dataclass(frozen=True)
class Lowering:
    kind: LoweringKind
    function: Callable[..., Any]


class Table:
    """One module's lowerings. Each method takes operator names separated by spaces, and gives a decorator."""

    def __init__(self) -> None:
        self.entries: list[tuple[str, Lowering]] = []

    def _adding(self, kind: LoweringKind, names: str) -> Callable[[Function], Function]:
        def add(function: Function) -> Function:
            for name in names.split():
                self.entries.append((name if "::" in name else f"aten::{name}", Lowering(kind, function)))
            return function

        return add

    def lower(self, names: str) -> Callable[[Function], Function]:
        """Real tensors in, new tensors out."""
        return self._adding(LoweringKind.REAL, names)

    def linear(self, names: str) -> Callable[[Function], Function]:
        """As `lower`, for an operator that treats the real and the imaginary parts of complex tensors alike."""
        return self._adding(LoweringKind.PARTS, names)

    def view(self, names: str) -> Callable[[Function], Function]:
        """The results are unmasked views of the first argument, and alias it."""
        return self._adding(LoweringKind.VIEW, names)

    def alias(self, names: str) -> Callable[[Function], Function]:
        """Tensors arrive as `aliases.Ref`s, and results may be `Ref`s: for operators that depend on the layout."""
        return self._adding(LoweringKind.ALIAS, names)

    def complex(self, names: str) -> Callable[[Function], Function]:
        """Used when an argument or a result is complex. Such tensors are `Complex` pairs."""
        return self._adding(LoweringKind.COMPLEX, names)

    def decompose(self, names: str) -> Callable[[Function], Function]:
        """A function of PyTorch tensors, with the operator's own signature, in terms of other operators."""
        return self._adding(LoweringKind.DECOMPOSITION, names)

"""`Table`: how the modules under `ops/` register their lowerings. docs/extending.md has examples.

Every such module has an `ops = Table()` and fills it. Operators are named as text: "add" is every functional overload
of `aten.add`, "add.Tensor" is one of them, and "prims::rev" is in another namespace. In-place, `out=` and `*_copy`
variants follow from the functional operator, and need no entry.

A lowering is called as `function(call, *arguments)`, with every argument of the schema and its default filled in.
Keyword-only arguments arrive by name, except for those in `IMPLIED`, which show in the result's type. Tensors arrive
as `Node`s, symbolic sizes as `Sym`s and other symbolic numbers as `Number`s. It returns a node or a sequence of nodes,
raises `Refusal`, or returns `NotImplemented` to leave this call to a decomposition.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import TypeVar

from toolchain.compiler.pytorch.arguments import OpValue

IMPLIED = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})
Function = TypeVar("Function", bound=Callable[..., object])


class LoweringKind(Enum):
    """Says what a lowering takes and returns. Each kind is described at its method of `Table`."""

    REAL = "real"
    PARTS = "parts"
    VIEW = "view"
    ALIAS = "alias"
    COMPLEX = "complex"
    DECOMPOSITION = "decomposition"


@dataclass(frozen=True)
class Lowering:
    kind: LoweringKind
    function: Callable[..., OpValue]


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
        """Registers a lowering that takes real tensors and returns new ones."""
        return self._adding(LoweringKind.REAL, names)

    def linear(self, names: str) -> Callable[[Function], Function]:
        """Like `lower`, but it also serves complex tensors, by running on the real and on the imaginary parts."""
        return self._adding(LoweringKind.PARTS, names)

    def view(self, names: str) -> Callable[[Function], Function]:
        """Registers a lowering whose results are unmasked views of the first argument, and alias it."""
        return self._adding(LoweringKind.VIEW, names)

    def alias(self, names: str) -> Callable[[Function], Function]:
        """Registers a lowering that depends on strides or storage. It takes `Ref`s, and may return them."""
        return self._adding(LoweringKind.ALIAS, names)

    def complex(self, names: str) -> Callable[[Function], Function]:
        """Registers a lowering for calls with a complex argument or result. Such tensors are `Complex` pairs."""
        return self._adding(LoweringKind.COMPLEX, names)

    def decompose(self, names: str) -> Callable[[Function], Function]:
        """Registers a function of PyTorch tensors that has the operator's signature and calls other operators."""
        return self._adding(LoweringKind.DECOMPOSITION, names)

"""Which operators tc compiles, and how.

Every module under `ops/` has an `ops = Table()` and fills it. Operators are named as text: "add" is every functional
overload of `aten.add`, "add.Tensor" is one of them, and "prims::rev" is in another namespace. In-place, `out=` and
`*_copy` variants follow from the functional operator, and need no entry.

A lowering is called as `function(call, *arguments)`, with every argument of the schema and its default filled in.
Keyword-only arguments arrive by name, except for those in `IMPLIED`, which show in the result's type. Tensors arrive
as `Node`s, symbolic sizes as `Sym`s and other symbolic numbers as `Number`s. It returns a node or a sequence of nodes,
raises `Refusal`, or returns `NotImplemented` to leave this call to a decomposition.
"""

import importlib
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import cache
from types import MappingProxyType
from typing import Any, TypeVar

import torch
import torch._prims
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from toolchain.compiler.frontend.torch_internals import private
from toolchain.errors import InternalError

IMPLIED = frozenset({"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"})
RANDOM = "it draws random numbers; if it is dropout or the like, call model.eval() before the export"
# PyTorch decomposes these, but into operators that tc refuses; or they are not for models at all.
_DEAD_ENDS = re.compile(
    "backward|sparse|quantized|quantize_weight|qparams|obs_fake_quant|fbgemm|cudnn|cufft|nnpack|vulkan|xla|nested|packed|prepack|batch_dim|"
    "^_test_|_dual$|sobol|lanczos|rowwise|histogram|ctc_loss|ldl_|^(linalg_)?(svd|eigh|eigvals)$|^s(spadd)?mm$|coalesce|"
    "^(thnn|slow)_conv|^(corrcoef|cov|get_gradients|set_data|retain_grad|pin_memory|_saturate_weight_to_fp16)$"
)
Function = TypeVar("Function", bound=Callable[..., Any])


class Kind(Enum):
    REAL = "real"
    PARTS = "parts"
    VIEW = "view"
    ALIAS = "alias"
    COMPLEX = "complex"
    DECOMPOSITION = "decomposition"


@dataclass(frozen=True)
class Entry:
    kind: Kind
    function: Callable[..., Any]


class Table:
    """One module's lowerings. Each method takes operator names separated by spaces, and gives a decorator."""

    def __init__(self) -> None:
        self.entries: list[tuple[str, Entry]] = []

    def _adding(self, kind: Kind, names: str) -> Callable[[Function], Function]:
        def add(function: Function) -> Function:
            for name in names.split():
                self.entries.append((name if "::" in name else f"aten::{name}", Entry(kind, function)))
            return function

        return add

    def lower(self, names: str) -> Callable[[Function], Function]:
        """Real tensors in, new tensors out."""
        return self._adding(Kind.REAL, names)

    def linear(self, names: str) -> Callable[[Function], Function]:
        """As `lower`, for an operator that treats the real and the imaginary parts of complex tensors alike."""
        return self._adding(Kind.PARTS, names)

    def view(self, names: str) -> Callable[[Function], Function]:
        """The results are unmasked views of the first argument, and alias it."""
        return self._adding(Kind.VIEW, names)

    def alias(self, names: str) -> Callable[[Function], Function]:
        """Tensors arrive as `aliases.Ref`s, and results may be `Ref`s: for operators that depend on the layout."""
        return self._adding(Kind.ALIAS, names)

    def complex(self, names: str) -> Callable[[Function], Function]:
        """Used when an argument or a result is complex. Such tensors are `Complex` pairs."""
        return self._adding(Kind.COMPLEX, names)

    def decompose(self, names: str) -> Callable[[Function], Function]:
        """A function of PyTorch tensors, with the operator's own signature, in terms of other operators."""
        return self._adding(Kind.DECOMPOSITION, names)


@cache
def entries() -> Mapping[str, tuple[Entry, ...]]:
    package = importlib.import_module("toolchain.compiler.frontend.ops")
    found: dict[str, tuple[Entry, ...]] = {}
    for module in pkgutil.iter_modules(package.__path__):
        table = getattr(importlib.import_module(f"{package.__name__}.{module.name}"), "ops", Table())
        for name, entry in table.entries:
            if any(other.kind is entry.kind for other in found.get(name, ())):
                raise InternalError(f"{name} has two lowerings of kind {entry.kind.value}")
            found[name] = (*found.get(name, ()), entry)
    return MappingProxyType(found)


@cache
def _entries_of(op: OpOverload) -> tuple[Entry, ...]:
    """The entries of this overload, then those of all its kin."""
    shared = () if op._schema.is_mutable else entries().get(op._schema.name, ())
    return (*entries().get(f"{op._schema.name}.{op._overloadname}", ()), *shared)


def lowerings(op: OpOverload, is_complex: bool = False) -> list[Entry]:
    unfit = (Kind.DECOMPOSITION, Kind.REAL if is_complex else Kind.COMPLEX)
    return sorted((e for e in _entries_of(op) if e.kind not in unfit), key=lambda e: e.kind is not Kind.COMPLEX)


def is_composite(op: OpOverload) -> bool:
    """Whether eager PyTorch itself runs `op` as a sequence of other operators."""
    return op._can_decompose()


def is_random(op: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags and not is_composite(op)


@cache
def _aten_forms_of_prims() -> Mapping[OpOverload, Callable[..., Any]]:
    """Returns, for each primitive operator that PyTorch's decompositions use, its definition in ATen operators."""
    prims = (op for op in vars(torch._prims).values() if isinstance(op, OpOverload) and op.namespace == "prims")
    return MappingProxyType({op: private(op, "impl_aten") for op in prims})


def decompositions(op: OpOverload) -> list[Callable[..., Any]]:
    """Ways to write `op` in other operators, best first. Each may return `NotImplemented`."""
    found = [entry.function for entry in _entries_of(op) if entry.kind is Kind.DECOMPOSITION]
    if is_composite(op):
        found.append(op.decompose)
    elif op.namespace == "prims" and op in _aten_forms_of_prims():
        found.append(_aten_forms_of_prims()[op])
    elif op in decomposition_table and not is_random(op):
        found.append(decomposition_table[op])
    return found


def _overloads(namespace: str, name: str) -> Iterator[OpOverload]:
    packet = getattr(getattr(torch.ops, namespace), name, None)
    return (getattr(packet, overload) for overload in (packet.overloads() if packet else ()))


def _inputs(op: OpOverload) -> list[str]:
    return [str(a.type) for a in op._schema.arguments if not a.is_out and a.name not in IMPLIED]


@cache
def functional_form(op: OpOverload) -> OpOverload | None:
    """The operator whose result an in-place, `out=` or `*_copy` variant stores."""
    name = op._schema.name.partition("::")[2]
    if not op._schema.is_mutable:
        views = _overloads(op.namespace, name.removesuffix("_copy")) if name.endswith("_copy") else ()
        others = [other for other in views if other.is_view]
    elif any(argument.is_out for argument in op._schema.arguments):
        others = list(_overloads(op.namespace, name))
    elif name.endswith("_"):
        others = list(_overloads(op.namespace, f"__{name[3:]}" if name.startswith("__i") else name[:-1]))
    else:
        return None
    return next((o for o in others if o is not op and not o._schema.is_mutable and _inputs(o) == _inputs(op)), None)


def supported_operators() -> dict[str, str]:
    """Each ATen operator that tc has a way to compile: "lowered" directly, or "decomposed" into other operators."""
    names = {name.partition(".")[0] for name in (*torch._C._dispatch_get_all_op_names(), *entries())}
    found = {}
    for name in sorted(name.removeprefix("aten::") for name in names if name.startswith("aten::")):
        forms = [functional_form(op) or op for op in _overloads("aten", name)]
        known = [op for op in forms if torch._C._dispatch_has_kernel(op.name())]
        known = [op for op in known if torch.Tag.nondeterministic_seeded not in op.tags]
        if any(lowerings(op) or lowerings(op, is_complex=True) for op in forms):
            found[f"aten.{name}"] = "lowered"
        elif not _DEAD_ENDS.search(name) and any(decompositions(op) for op in known):
            found[f"aten.{name}"] = "decomposed"
    return found

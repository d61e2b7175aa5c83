"""Looks up the ways to compile an operator: its lowerings, its functional form and its decompositions."""

import importlib
import pkgutil
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from types import MappingProxyType

import torch
import torch._prims
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from toolchain.compiler.frontend import ops
from toolchain.compiler.frontend.core.registry import IMPLIED, Lowering, LoweringKind, Table
from toolchain.compiler.pytorch.internals import private
from toolchain.errors import InternalError

# `tc ops` leaves these out. PyTorch decomposes them into operators that tc refuses, or they are not for inference.
_DEAD_ENDS = re.compile(
    "backward|sparse|quantized|quantize_weight|qparams|obs_fake_quant|fbgemm|cudnn|cufft|nnpack|vulkan|xla|nested|packed|prepack|batch_dim|"
    "^_test_|_dual$|sobol|lanczos|rowwise|histogram|ctc_loss|ldl_|^(linalg_)?(svd|eigh|eigvals)$|^s(spadd)?mm$|coalesce|"
    "^(thnn|slow)_conv|^(corrcoef|cov|get_gradients|set_data|retain_grad|pin_memory|_saturate_weight_to_fp16)$"
)


@cache
def entries() -> Mapping[str, tuple[Lowering, ...]]:
    """Imports every module under `ops/`, and returns their lowerings by the operator's name."""
    found: dict[str, tuple[Lowering, ...]] = {}
    for module in pkgutil.iter_modules(ops.__path__):
        table = getattr(importlib.import_module(f"{ops.__name__}.{module.name}"), "ops", Table())
        for name, entry in table.entries:
            if any(other.kind is entry.kind for other in found.get(name, ())):
                raise InternalError(f"{name} has two lowerings of kind {entry.kind.value}")
            found[name] = (*found.get(name, ()), entry)
    return MappingProxyType(found)


@cache
def _entries_of(op: OpOverload) -> tuple[Lowering, ...]:
    """Returns the entries that name this overload, and then those that name the operator as a whole."""
    shared = () if op._schema.is_mutable else entries().get(op._schema.name, ())
    return (*entries().get(f"{op._schema.name}.{op._overloadname}", ()), *shared)


def lowerings(op: OpOverload, is_complex: bool = False) -> list[Lowering]:
    """Returns the lowerings to try for a call, in order. Those written for complex tensors come first."""
    excluded = (LoweringKind.DECOMPOSITION, LoweringKind.REAL if is_complex else LoweringKind.COMPLEX)
    usable = [entry for entry in _entries_of(op) if entry.kind not in excluded]
    return sorted(usable, key=lambda entry: entry.kind is not LoweringKind.COMPLEX)


def is_composite(op: OpOverload) -> bool:
    """Whether eager PyTorch itself runs `op` as a sequence of other operators."""
    return op._can_decompose()


@cache
def _aten_forms_of_prims() -> Mapping[OpOverload, Callable[..., object]]:
    """Returns, for each primitive operator that PyTorch's decompositions use, its definition in ATen operators."""
    prims = (op for op in vars(torch._prims).values() if isinstance(op, OpOverload) and op.namespace == "prims")
    return MappingProxyType({op: private(op, "impl_aten") for op in prims})


def decompositions(op: OpOverload) -> list[Callable[..., object]]:
    """Returns the ways to write `op` in other operators, best first. Each may return `NotImplemented`."""
    found = [entry.function for entry in _entries_of(op) if entry.kind is LoweringKind.DECOMPOSITION]
    if is_composite(op):
        found.append(op.decompose)
    elif op.namespace == "prims" and op in _aten_forms_of_prims():
        found.append(_aten_forms_of_prims()[op])
    elif op in decomposition_table and torch.Tag.nondeterministic_seeded not in op.tags:
        found.append(decomposition_table[op])
    return found


def follows_device(op: OpOverload, decomposition: Callable[..., object]) -> bool:
    """Whether the decomposition runs on the device that the operator's tensors share, and not always on the CPU.

    Those that PyTorch has in Python copy what each device's kernel does. Those in C++ stay on the CPU, since on a GPU
    they may call cuDNN. The quantiles do not: on the CPU, PyTorch 2.11 reads the value of their argument.
    """
    if decomposition != op.decompose:
        return decomposition is decomposition_table.get(op)
    is_in_python = op.namespace == "aten" and torch._C.DispatchKey.CompositeImplicitAutograd in op.py_kernels
    return is_in_python or op._schema.name in ("aten::quantile", "aten::nanquantile")


def _overloads(namespace: str, name: str) -> Iterator[OpOverload]:
    packet = getattr(getattr(torch.ops, namespace), name, None)
    return (getattr(packet, overload) for overload in (packet.overloads() if packet else ()))


def _inputs(op: OpOverload) -> list[str]:
    return [str(a.type) for a in op._schema.arguments if not a.is_out and a.name not in IMPLIED]


@cache
def functional_form(op: OpOverload) -> OpOverload | None:
    """For an in-place, `out=` or `*_copy` variant, returns the operator that computes its result."""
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
    """Returns each ATen operator that tc can compile, marked "lowered" or "decomposed"."""
    names = {name.partition(".")[0] for name in (*torch._C._dispatch_get_all_op_names(), *entries())}
    found = {}
    for name in sorted(name.removeprefix("aten::") for name in names if name.startswith("aten::")):
        forms = [functional_form(op) or op for op in _overloads("aten", name)]
        known = [op for op in forms if torch._C._dispatch_has_kernel(op.name())]
        if any(lowerings(op) or lowerings(op, is_complex=True) for op in forms):
            found[f"aten.{name}"] = "lowered"
        elif not _DEAD_ENDS.search(name) and any(decompositions(op) for op in known):
            found[f"aten.{name}"] = "decomposed"
    return found

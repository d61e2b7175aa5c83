"""`OwnOperators`: what the front end asks about a call before it looks for a lowering of tc's own."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket

from toolchain.compiler.custom_operators import NativeOperator, Operators
from toolchain.compiler.frontend.core.functionalize import Ref, Storage
from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.symbols import SizeEnv, Symbolic
from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.frontend.decompose import Decomposer
from toolchain.compiler.frontend.dispatch import call_op, decomposition_results
from toolchain.compiler.frontend.fallback import WholeCall
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.opaque import NativeCode
from toolchain.compiler.ir.sym import Sym
from toolchain.compiler.pytorch.arguments import OpValue, by_name, leaves
from toolchain.compiler.pytorch.fakes import Fake
from toolchain.compiler.pytorch.internals import private
from toolchain.errors import BuildOptionError


class OwnOperators:
    def __init__(self, given: Operators) -> None:
        self._definitions = {op: definition for key, definition in given.items() for op in _overloads(key)}

    def __call__(
        self,
        sizes: SizeEnv,
        op: OpOverload | HigherOrderOperator,
        args: Sequence[OpValue],
        kwargs: dict[str, OpValue],
        fake: Fake,
        active: tuple[OpOverload, ...],
    ) -> OpValue:
        """Lowers the call, or returns `NotImplemented`. Inside its own definition, an operator has tc's meaning."""
        if isinstance(op, HigherOrderOperator):
            return _call_triton(sizes, op, kwargs)
        definition = None if op in active else self._definitions.get(op) or _body_of_triton_op(op)
        if definition is None:
            return NotImplemented
        args, kwargs = _with_defaults(op, args, kwargs)
        if isinstance(definition, NativeOperator):
            return _call_native(sizes, op, definition, args, kwargs, fake)
        kept = _read_only(op, args, kwargs)
        result = Decomposer(sizes, call_op, (*active, op), "the definition").run(definition, args, kwargs)
        if written := [name for name, storage, value in kept if storage.value is not value]:
            raise Refusal(f"its definition writes to {written[0]}, which the operator does not mark as mutated")
        if result is NotImplemented:
            return result
        _check_results(result, fake)
        return decomposition_results(OpCall(sizes), op, result, fake)


def _call_triton(sizes: SizeEnv, op: HigherOrderOperator, kwargs: dict[str, OpValue]) -> OpValue:
    if not op.name().startswith("triton_kernel_wrapper"):
        raise Refusal(f"its definition calls {op.name()}, which only the model itself may")
    from toolchain.compiler.frontend.opaque.triton_launch import launch_triton  # importing Triton takes a second

    return launch_triton(sizes, kwargs) or None


def _overloads(key: object) -> list[OpOverload]:
    """Returns the operators that a key of the user's table names."""
    found: object = key._opoverload if isinstance(key, CustomOpDef) else key
    if isinstance(key, str):
        found = torch.ops
        for part in key.replace("::", ".").split("."):
            found = getattr(found, part, None)
    if isinstance(found, OpOverloadPacket):
        return [getattr(found, name) for name in found.overloads()]
    if not isinstance(found, OpOverload):
        raise BuildOptionError(
            f"{key!r:.80} names no operator. Give 'namespace::name', an entry of torch.ops or a custom_op, "
            "and import the module that defines it first"
        )
    return [found]


def _body_of_triton_op(op: OpOverload) -> Callable[..., object] | None:
    """Returns the function that `torch.library.triton_op` made into this operator, if it did."""
    kernel = private(OPDEFS[op.name()], "_init_fn") if op.name() in OPDEFS else None
    if not (inspect.isfunction(kernel) and kernel.__qualname__.startswith("triton_op.")):
        return None
    return inspect.getclosurevars(kernel).nonlocals["fn"]


def _with_defaults(
    op: OpOverload, args: Sequence[OpValue], kwargs: dict[str, OpValue]
) -> tuple[list[OpValue], dict[str, OpValue]]:
    """Returns every argument of the schema, in its order. Only those that are keyword-only come by name."""
    given = by_name(op, args, kwargs)
    values = [(parameter, given.get(parameter.name, parameter.default_value)) for parameter in op._schema.arguments]
    return [x for p, x in values if not p.kwarg_only], {p.name: x for p, x in values if p.kwarg_only}


def _read_only(
    op: OpOverload, args: Sequence[OpValue], kwargs: dict[str, OpValue]
) -> list[tuple[str, Storage, object]]:
    """Returns the name, the storage and its value for each tensor that the schema does not let the operator write."""
    given = by_name(op, args, kwargs)
    tensors = [(p, x) for p in op._schema.arguments for x in leaves([given.get(p.name)]) if isinstance(x, Ref)]
    writable = {id(x.storage) for p, x in tensors if p.is_write}
    return [(p.name, x.storage, x.storage.value) for p, x in tensors if id(x.storage) not in writable]


def _check_results(result: OpValue, fake: Fake) -> None:
    def described(results: Sequence[tuple[torch.dtype, int]]) -> str:
        return ", ".join(f"a {rank}-d {dtype} tensor" for dtype, rank in results) or "no tensor"

    given = [(x.meta.torch_dtype, len(x.meta.raw_shape)) for x in leaves(result) if isinstance(x, Ref)]
    wanted = [(x.dtype, x.dim()) for x in leaves(fake) if isinstance(x, torch.Tensor)]
    if given != wanted:
        raise Refusal(f"its definition returns {described(given)}, but the operator returns {described(wanted)}")


def _call_native(
    sizes: SizeEnv, op: OpOverload, native: NativeOperator, args: list[OpValue], kwargs: dict[str, OpValue], fake: Fake
) -> OpValue:
    call = WholeCall(sizes, op, args, kwargs, fake, "it cannot be an operator in C")
    code = NativeCode(
        native.function or op._schema.name.partition("::")[2],
        Path(native.source),
        tuple(map(str, native.flags)),
        tuple(map(Path, native.include_dirs)),
        tuple(map(str, native.link_flags)),
        native.capturable,
        native.strided,
        native.device,
    )
    aliases = tuple(enumerate(call.mutated, len(call.types) - len(call.mutated)))
    formulas = tuple(size.sizes.convert(size.expr) for size in call.sizes)
    workspace = _workspace(sizes, op, native, args, kwargs)
    return call.finish(call.c.results(g.Opaque(call.types, code, call.json, formulas, aliases, workspace), *call.nodes))


def _workspace(
    sizes: SizeEnv, op: OpOverload, native: NativeOperator, args: list[OpValue], kwargs: dict[str, OpValue]
) -> Sym:
    if isinstance(native.workspace, int):
        return native.workspace
    count = Decomposer(sizes, call_op, (op,), "the workspace function").run(native.workspace, args, kwargs)
    if isinstance(count, Symbolic) and count.kind is int:
        return sym.maximum(count.sizes.convert(count.expr), 0)
    if not isinstance(count, int) or count < 0:
        raise Refusal("its workspace function must return a whole number of bytes")
    return count

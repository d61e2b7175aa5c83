"""Assertions, and numbers that come out of tensors."""

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Number, Operand
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node

ops = Table()


@ops.lower("_assert_async")
def assert_async(c: OpCall, x: Node, message: str = "an assertion failed") -> None:
    c.ensure(c.cast(x, DType.BOOL), message)


@ops.lower("_assert_scalar")
def assert_scalar(c: OpCall, x: Operand, message: str) -> None:
    c.ensure(c.tensor(x, DType.BOOL), message)


@ops.alias("_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size")
def settled_by_export(c: OpCall, *_: object, **__: object) -> None:
    """Types cannot change after export, and a number's range is checked where the number is made."""


@ops.lower("item _local_scalar_dense")
def item(c: OpCall, x: Node) -> Number:
    return Number(c.reshape(x, ()))


@ops.lower("is_nonzero")
def is_nonzero(c: OpCall, x: Node) -> Number:
    return item(c, c.cast(x, DType.BOOL))


ops.alias("_has_same_storage_numel")(lambda *_: None)  # forward-mode autograd has acted on the answer in the trace

"""Recognises the products that cuBLASLt computes exactly as the kernel defines them: 16 bits, with at most a bias."""

from toolchain.compiler.codegen.triton.scheduling.matrices import plain_operands, result_matrices
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Apply, Dot, Kernel, Kind, Load, Store

_NO_BIAS = (-1, 0, 0)


def library_product(kernel: Kernel) -> tuple[int, ...] | None:
    """Returns the fields of `LibraryProduct` in cuda/blas.h other than the algorithm's rank, or None."""
    if kernel.kind is not Kind.CONTRACTION or kernel.sizes or len(kernel.effects) != 1:
        return None
    (store,) = kernel.effects
    operands, result = plain_operands(kernel), result_matrices(kernel).get(store)
    if not (operands and result and result.is_aligned and isinstance(store, Store)):
        return None
    dtype = kernel.params[result.param].dtype
    if not dtype.is_half or any(param.dtype is not dtype for param in kernel.params):
        return None
    total = _operands_of(kernel, store.value, "cast")
    if not total:
        return None
    terms = _operands_of(kernel, total[0], "add") or total
    if not isinstance(kernel.body[terms[0]], Dot):
        return None
    bias = _NO_BIAS
    if len(terms) == 2:
        widened = _operands_of(kernel, terms[1], "cast")
        load = kernel.body[widened[0]] if widened else None
        if not isinstance(load, Load) or (load.offset, load.mask) != (result.inner.var, 1):
            return None
        bias = (load.param, 0, 0)
    extents = (int(sym.bounds(axis.extent)[1]) for axis in kernel.axes)
    places = (n for m in (operands.left, operands.right[0], result) for n in (m.param, m.start, m.stride))
    return (int(dtype is DType.BF16), *extents, *places, *bias)


def _operands_of(kernel: Kernel, k: int, operator: str) -> tuple[int, ...]:
    value = kernel.body[k]
    return value.args if isinstance(value, Apply) and value.name == operator else ()

"""Says in which types a launch computes."""

from toolchain.compiler.ir import loops
from toolchain.compiler.ir.loops import Kernel


def precision_of(kernel: Kernel) -> str | None:
    """Returns the types that a product multiplies, as in "float32 x int8", or one name if both are that float type.

    For any other kernel it is the widest float type among its tensors, or else the widest type.
    """
    products = [_product(kernel, value) for value in kernel.body if isinstance(value, loops.Dot | loops.Attend)]
    if products:
        return ", ".join(dict.fromkeys(products))
    types = [param.dtype for param in kernel.params]
    widest = max(types, key=lambda dtype: (dtype.is_float, dtype.size), default=None)
    return None if widest is None else widest.value


def _product(kernel: Kernel, product: loops.Dot | loops.Attend) -> str:
    left, right = (kernel.body[position].dtype for position in product.args[:2])
    if isinstance(product, loops.Dot) and (encoding := product.encoding) and (encoding.group or encoding.bits < 8):
        codes = kernel.body[loops.encoded_loads(kernel, product).codes].dtype  # these may be whole words
        return f"{left.value} x {codes.value if codes.is_float else f'int{encoding.bits}'}"
    return left.value if left is right and left.size > 1 else f"{left.value} x {right.value}"

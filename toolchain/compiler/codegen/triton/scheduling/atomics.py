"""Which scatters combine their elements, and which of those have no atomic instruction."""

from toolchain.compiler.ir.loops import Kernel, Role, Store


def combining_store(kernel: Kernel) -> Store | None:
    return next((e for e in kernel.effects if isinstance(e, Store) and e.combine != "set"), None)


def needs_swap_loop(kernel: Kernel) -> bool:
    """Whether points may collide, in a way of combining for which the GPU has no atomic instruction."""
    store = combining_store(kernel)
    if store is None or not kernel.with_role(Role.REDUCE):
        return False
    dtype = kernel.params[store.param].dtype
    return dtype.size < 4 or store.combine == "prod"

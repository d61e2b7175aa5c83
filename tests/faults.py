"""Plants a fault in one kernel of a build, after the provenance has been recorded."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from toolchain.compiler import driver
from toolchain.compiler.ir import loops
from toolchain.compiler.ir.graph import Full


def scaled(old, new):
    """The literal `old` becomes `new`."""
    return lambda v: replace(v, literal=Full(new)) if isinstance(v, loops.Const) and v.literal.value == old else v


def swapped(old, new):
    """The scalar operator `old` becomes `new`."""
    return lambda v: replace(v, name=new) if isinstance(v, loops.Apply) and v.name == old else v


@contextmanager
def planted(word, fault):
    """Builds in the block change the first kernel that has `word` in its name and that the fault applies to."""
    choose_backend, changed = driver.choose_backend, []

    def faulty_backend(*arguments):
        backend = choose_backend(*arguments)
        compile_kernels, integers, swaps = backend.compile, backend.integers, {}

        def compile_wrongly(kernels, *rest, **options):
            faulty = {name: replace(k, body=tuple(map(fault, k.body))) for name, k in kernels.items() if word in name}
            changed.append(next(name for name in faulty if faulty[name].body != kernels[name].body))
            swaps[kernels[changed[-1]]] = faulty[changed[-1]]
            return compile_kernels({**kernels, changed[-1]: faulty[changed[-1]]}, *rest, **options)

        backend.compile = compile_wrongly
        backend.integers = lambda launch: integers(replace(launch, kernel=swaps.get(launch.kernel, launch.kernel)))
        return backend

    with mock.patch.object(driver, "choose_backend", faulty_backend):
        yield changed

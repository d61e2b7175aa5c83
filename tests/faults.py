"""Plants a fault in one kernel of a build, after the provenance has been recorded."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from toolchain.compiler import driver
from toolchain.compiler.ir import loops
from toolchain.compiler.ir.graph import Full
from toolchain.compiler.ir.plan import map_steps


def scaled(old, new):
    """The literal `old` becomes `new`."""
    return lambda v: replace(v, literal=Full(new)) if isinstance(v, loops.Const) and v.literal.value == old else v


def swapped(old, new):
    """The scalar operator `old` becomes `new`."""
    return lambda v: replace(v, name=new) if isinstance(v, loops.Apply) and v.name == old else v


@contextmanager
def planted(word, fault):
    """Builds in the block change the first kernel that has `word` in its name and that the fault applies to."""
    plan_program, changed = driver.plan_program, []

    def plan_wrongly(*arguments):
        planned = plan_program(*arguments)
        kernels = planned.plan.kernels
        faulty = {name: replace(k, body=tuple(map(fault, k.body))) for name, k in kernels.items() if word in name}
        changed.append(name := next(name for name in faulty if faulty[name].body != kernels[name].body))
        steps = map_steps(
            planned.plan.steps, lambda s: replace(s, kernel=faulty[name]) if getattr(s, "name", "") == name else s
        )
        return replace(planned, plan=replace(planned.plan, steps=steps, kernels={**kernels, name: faulty[name]}))

    with mock.patch.object(driver, "plan_program", plan_wrongly):
        yield changed

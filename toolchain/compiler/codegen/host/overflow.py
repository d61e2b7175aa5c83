"""Finds the products of sizes that could overflow int64, so that a call checks them before it computes with them."""

from collections.abc import Iterator

from toolchain.compiler.codegen.sizes import SizeBindings
from toolchain.compiler.ir import plan, shapes, sym
from toolchain.compiler.ir.loops import Kernel
from toolchain.compiler.ir.plan import Plan
from toolchain.compiler.ir.sym import Monomial, Sym

LIMIT = 2**62  # half of int64's range, which leaves room for constant terms and for rounding sizes up


def risky_terms(whole: Plan, sizes: SizeBindings) -> dict[Monomial, int]:
    """Returns each product of sizes, with its largest coefficient in any formula of the wrapper or the kernels.

    No formula overflows if the sum of these terms' magnitudes is under `LIMIT`. The result is empty if the sizes'
    ranges prove that already. A size from the data counts as its upper bound, or as 1 if it has none.
    """
    from_data = {atom.name: int(atom.hi) if 0 <= atom.hi < 2**31 else 1 for atom in sizes.from_data}
    terms: dict[Monomial, int] = {}
    for formula in dict.fromkeys(_formulas(whole) if sizes.bindings else ()):
        for polynomial in _polynomials(sym.substitute(formula, from_data)):
            for monomial, coefficient in sym.terms(polynomial).items():
                if monomial:
                    terms[monomial] = max(terms.get(monomial, 0), abs(coefficient))
    extremes = (sym.bounds(sym.from_terms({monomial: coefficient})) for monomial, coefficient in terms.items())
    return terms if sum(max(-low, high) for low, high in extremes) >= LIMIT else {}


def _polynomials(e: Sym) -> list[Sym]:
    """The formula, and those inside its divisions, maxima and conditions."""
    return [e, *(argument for atom in sym.atoms(e) for argument in atom.args)]


def _formulas(whole: Plan) -> Iterator[Sym]:
    yield whole.arena_bytes
    yield from (capacity * buffer.dtype.size for capacity, buffer in zip(whole.capacities, whole.outputs))
    for step in plan.walk(whole.steps):
        if isinstance(step, plan.CheckSizes):
            yield step.condition
        elif isinstance(step, plan.SetSize):
            yield step.value
    launches = (site for site in whole.sites() if isinstance(site, plan.Launch) and site.sizes)
    for name, values in dict.fromkeys((launch.name, launch.sizes) for launch in launches):
        arguments = shapes.bind(values, "n")
        yield from (sym.substitute(extreme, arguments) for extreme in _kernel_extremes(whole.kernels[name]))


def _kernel_extremes(kernel: Kernel) -> Iterator[Sym]:
    """The number of the kernel's points, and the extreme values of its index formulas, in terms of its sizes."""
    yield sym.product(axis.extent for axis in kernel.axes)
    own = sym.names(*kernel.sizes)
    formulas = (formula for item in kernel.items for formula in item.formulas)
    for polynomial in dict.fromkeys(p for formula in formulas for p in _polynomials(formula)):
        extremes = (sym.upper(polynomial), sym.upper(-polynomial))
        yield from (extreme for extreme in extremes if extreme is not None and sym.names(extreme) <= own)

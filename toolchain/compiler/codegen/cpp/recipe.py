"""States how a C++ kernel is compiled, for the artifact."""

from collections.abc import Sequence

from toolchain.artifact.recipes import CppRecipe, Driver
from toolchain.compiler.codegen.build.native import BASE_FLAGS, Job


def cpp_recipe(flags: Sequence[str], drivers: Sequence[Job]) -> CppRecipe:
    """The source of each of `drivers` is one line, which includes a file of the library."""
    units = (Driver(job.source.split('"')[1], (*BASE_FLAGS, *job.flags)) for job in drivers)
    return CppRecipe((*BASE_FLAGS, *flags), tuple(dict.fromkeys(units)))

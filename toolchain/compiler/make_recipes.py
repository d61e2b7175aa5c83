"""Gathers the kernels' recipes, with the files of the C++ library that they were compiled against."""

from collections.abc import Mapping

from toolchain.artifact.recipes import CppRecipe, Recipes, encode_recipes, with_includes
from toolchain.compiler.codegen.backend import KernelCode
from toolchain.compiler.codegen.cpp.source import LIBRARY
from toolchain.compiler.ir.plan import Launch, Plan


def make_recipes(plan: Plan, code: Mapping[str, KernelCode]) -> bytes:
    kernels = {name: recipe for name in plan.kernels if (recipe := code[name].recipe)}
    in_cpp = {name: recipe for name, recipe in kernels.items() if isinstance(recipe, CppRecipe)}
    drivers = [driver.file for recipe in in_cpp.values() for driver in recipe.drivers]
    library = with_includes((code[name].source for name in in_cpp), drivers, _library_file)
    launches = (site for site in plan.sites() if isinstance(site, Launch) and site.failures)
    checks = {launch.handle: tuple(failure.message for failure in launch.failures) for launch in launches}
    return encode_recipes(Recipes(kernels, library, checks))


def _library_file(name: str) -> str | None:
    return (LIBRARY / name).read_text(encoding="utf-8") if (LIBRARY / name).is_file() else None

"""Exports the functions of an artifact: one program, or a dict of them by name."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.export import ExportedProgram

from toolchain.artifact.manifest import DEFAULT_FUNCTION
from toolchain.compiler.export.export import export_program
from toolchain.compiler.options import Progress
from toolchain.errors import BuildError

MOST_FUNCTIONS = 256
_FUNCTION_NAME = re.compile(r"[A-Za-z_]\w{0,63}", re.ASCII)


def by_function(source: object) -> dict[str, object]:
    """Returns the programs by name. A single method or function has its own name, and a module `forward`."""
    if not isinstance(source, Mapping):
        function = source[0] if isinstance(source, tuple | list) and source else None
        own = function.__name__ if inspect.isroutine(function) else ""
        return {own if _FUNCTION_NAME.fullmatch(own) and own != "__call__" else DEFAULT_FUNCTION: source}
    if not 0 < len(source) <= MOST_FUNCTIONS:
        raise BuildError(f"an artifact has 1 to {MOST_FUNCTIONS} functions, but the dict has {len(source)}")
    for name in source:
        if not (isinstance(name, str) and _FUNCTION_NAME.fullmatch(name)):
            raise BuildError(
                f"{name!r:.80} cannot name a function: "
                "use up to 64 ASCII letters, digits and underscores, with no digit first"
            )
    return dict(source)


@contextmanager
def naming_function(name: str, count: int) -> Iterator[None]:
    """If there are several functions, a BuildError from the block says which one it is about."""
    try:
        yield
    except BuildError as error:
        if count > 1:
            error.args = (f"in the function {name!r}: {error}",)
        raise


def export_functions(source: object, dynamic_shapes: Any, progress: Progress) -> dict[str, ExportedProgram]:
    """For a dict of programs, `dynamic_shapes` is a dict too, with an entry for each function that has any."""
    programs = by_function(source)
    shapes = dict.fromkeys(programs, dynamic_shapes)
    if isinstance(source, Mapping) and dynamic_shapes is not None:
        if not (isinstance(dynamic_shapes, Mapping) and dynamic_shapes.keys() <= programs.keys()):
            raise BuildError(
                f"dynamic_shapes is a dict with a key for each function that has any: {', '.join(programs)}"
            )
        shapes = {name: dynamic_shapes.get(name) for name in programs}
    exported = {}
    for name, program in programs.items():
        if not isinstance(program, ExportedProgram):
            progress("Exporting", 0, 0)
        with naming_function(name, len(programs)):
            exported[name] = export_program(program, shapes[name])
    return exported

"""Finds, in the model's source, an assignment to a tensor attribute that export has left out.

`self.total = self.total + x` leaves nothing in the graph under `strict=True`, nor in any export if `total` is a plain
attribute. The program would start from the same value in every call. The assignment shows only in the source, so it is
found only if that can be read, and reported only if the recorded stacks prove that it ran.
"""

import ast
import linecache
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from toolchain.errors import UnsupportedError
from toolchain.trace.record.origins import Frame, PreGradNode
from toolchain.trace.record.pytorch_files import is_pytorch_file

_CONVERSIONS = ("to", "type", "type_as", "detach", "contiguous", "clone", "float", "double", "half", "bfloat16", "cuda")


def _targets(statement: ast.AST) -> Iterator[str]:
    """Yields the attributes of `self` that a statement assigns to. Converting the attribute does not count."""
    if not isinstance(statement, ast.Assign):
        return
    value = statement.value
    while isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute) and value.func.attr in _CONVERSIONS:
        value = value.func.value
    for target in statement.targets:
        for item in target.elts if isinstance(target, ast.Tuple | ast.List) else [target]:
            match item:
                case ast.Attribute(ast.Name("self"), name) if ast.unparse(value) != f"self.{name}":
                    yield name


def _that_ran(block: Sequence[ast.stmt], lines: Collection[int]) -> Iterator[ast.stmt]:
    """Yields the statements of a block that certainly ran, given that those on `lines` did."""

    def holds_a_line(statement: ast.stmt) -> bool:
        return any(statement.lineno <= line <= (statement.end_lineno or 0) for line in lines)

    last_known = max((k for k, statement in enumerate(block) if holds_a_line(statement)), default=None)
    if last_known is None:
        return
    for k, statement in enumerate(block):
        yield statement
        if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
            yield from _that_ran(getattr(statement, "body", ()), lines)
            yield from _that_ran(getattr(statement, "orelse", ()), lines)
        may_leave = any(isinstance(x, ast.Return | ast.Break | ast.Continue) for x in ast.walk(statement))
        if k >= last_known and may_leave:
            return


def _assigned(file: str, frames: Collection[Frame]) -> Iterator[tuple[str, int]]:
    """Yields the attributes that the functions of these frames assigned to, each with the line that does it."""
    source = linecache.getlines(file)
    if any(f.line > len(source) or source[f.line - 1].strip() != f.text for f in frames):
        return  # the file is gone, or has changed since the export
    try:
        tree = ast.parse("".join(source))
    except (SyntaxError, ValueError):
        return
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        for statement in _that_ran(function.body, {f.line for f in frames if f.function == function.name}):
            yield from ((name, statement.lineno) for name in _targets(statement))


def refuse_lost_state(nodes: Sequence[PreGradNode], unchanged: Collection[str]) -> None:
    """Raises `UnsupportedError` if the model assigned to a tensor that the exported program never writes.

    `unchanged` holds the paths of the buffers and tensor attributes that the program reads and never writes.
    """
    owners = {path.rpartition(".")[0] for path in unchanged}
    frames: dict[tuple[str, str], set[Frame]] = defaultdict(set)
    for node in nodes:
        if node.module in owners:
            # The owner's `forward` is the last one on the stack. The frames after it are its helpers.
            start = max((k for k, frame in enumerate(node.stack) if frame.function == "forward"), default=0)
            for frame in node.stack[start:]:
                if not is_pytorch_file(frame.file):
                    frames[node.module, frame.file].add(frame)
    for (module, file), found in frames.items():
        names = {path.rpartition(".")[2] for path in unchanged if path.rpartition(".")[0] == module}
        if not any(f"self.{name}" in line for line in linecache.getlines(file) if "=" in line for name in names):
            continue
        for name, line in _assigned(file, found):
            if name in names:
                raise UnsupportedError(
                    f"tc cannot compile this model: it assigns to self.{name} at {file}:{line} "
                    f"({linecache.getline(file, line).strip()}), but export has left that out, so each call would "
                    "start from the same value. Make the tensor a buffer with register_buffer, and write to it in "
                    f"place: self.{name}.copy_(...)"
                )

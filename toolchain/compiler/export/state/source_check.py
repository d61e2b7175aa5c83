"""Finds state that export has lost.

`self.total = self.total + x` leaves nothing in the graph under `strict=True`, nor in any export if `total` is a plain
attribute. The program would start from the same value in every call. The assignment shows only in the model's source,
so it is found where that is at hand, and where it certainly ran.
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
    """The attributes of `self` to which a statement gives other contents."""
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
    """The statements that certainly ran, given that those on `lines` did."""

    def holds_one(statement: ast.stmt) -> bool:
        return any(statement.lineno <= line <= (statement.end_lineno or 0) for line in lines)

    last = max((k for k, statement in enumerate(block) if holds_one(statement)), default=None)
    for k, statement in enumerate(block if last is not None else ()):
        yield statement
        for inner in ("body", "orelse") if not isinstance(statement, ast.FunctionDef | ast.ClassDef) else ():
            yield from _that_ran(getattr(statement, inner, ()), lines)
        leaves = (ast.Return, ast.Break, ast.Continue)
        if last is not None and k >= last and any(isinstance(x, leaves) for x in ast.walk(statement)):
            return


def _assigned(file: str, frames: Collection[Frame]) -> Iterator[tuple[str, int]]:
    """The attributes that the functions of these frames assigned to, each with the line."""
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
    """`unchanged` are the paths of the buffers and tensor attributes that the program reads and never writes."""
    owners = {path.rpartition(".")[0] for path in unchanged}
    frames: dict[tuple[str, str], set[Frame]] = defaultdict(set)
    for node in nodes:
        if node.module in owners:  # its `forward` is the last on the stack, and what follows are helpers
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

"""Turns a kernel and a schedule into a self-contained Triton module."""

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import MappingProxyType

from toolchain.compiler.codegen.triton.emit.attention import emit_attention
from toolchain.compiler.codegen.triton.emit.contraction import emit_contraction
from toolchain.compiler.codegen.triton.emit.dependent_launch import fetches_ahead, first_weight
from toolchain.compiler.codegen.triton.emit.factor import emit_factor
from toolchain.compiler.codegen.triton.emit.fourier import emit_fourier
from toolchain.compiler.codegen.triton.emit.key_sort import emit_key_sort
from toolchain.compiler.codegen.triton.emit.operators import stored_as
from toolchain.compiler.codegen.triton.emit.pointwise import emit_pointwise
from toolchain.compiler.codegen.triton.emit.reduction import emit_reduction, emit_scan
from toolchain.compiler.codegen.triton.emit.scope import pointer_name
from toolchain.compiler.codegen.triton.emit.segments import emit_segments
from toolchain.compiler.codegen.triton.emit.sort import emit_sort
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Kernel, Kind, Require
from toolchain.compiler.ir.sym import Sym

_EMITTERS = MappingProxyType(
    {
        Kind.POINTWISE: emit_pointwise,
        Kind.SCATTER: emit_pointwise,
        Kind.REDUCTION: emit_reduction,
        Kind.SCAN: emit_scan,
        Kind.SORT: emit_sort,
        Kind.KEY_SORT: emit_key_sort,
        Kind.SEGMENTS: emit_segments,
        Kind.FOURIER: emit_fourier,
        Kind.FACTOR: emit_factor,
        Kind.CONTRACTION: emit_contraction,
        Kind.ATTENTION: emit_attention,
    }
)
_IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice"


@dataclass(frozen=True)
class Source:
    """A Triton function without its name.

    Its arguments are the buffers, the sizes and, where used, `ahead, ahead_bytes`, `workspace` and `latch, error,
    handle`.
    """

    signature: tuple[tuple[str, str], ...]  # (argument, Triton's name for its type)
    body: str
    grid: Sym  # over the kernel's size parameters
    statements: tuple[int | None, ...]  # of each line of the body: a position in `Kernel.items`, or None

    def function(self, name: str) -> str:
        return f"@triton.jit\ndef {name}({', '.join(argument for argument, _ in self.signature)}):\n{self.body}"

    def module(self, name: str) -> str:
        return "\n\n\n".join([_IMPORTS, *_device_functions(self.body), self.function(name)]) + "\n"

    def statements_by_line(self) -> dict[int, int]:
        """Returns the statement of each line of the module that has one. Lines count from 1."""
        first = self.module("kernel").count("\n") - len(self.statements) + 1
        return {line: position for line, position in enumerate(self.statements, first) if position is not None}


def reports_failures(kernel: Kernel) -> bool:
    return any(isinstance(effect, Require) for effect in kernel.effects)


def emit(kernel: Kernel, schedule: Schedule) -> Source:
    """Returns the kernel's source. Its indices are 32-bit if the bounds of every formula allow, and else 64-bit."""
    for wide in (False, True):
        writer = Writer(wide)
        sizes = [writer.declare(f"n{i}") for i in range(len(kernel.sizes))]
        if fetches_ahead(kernel, schedule):
            writer.line(f"fetch_ahead({pointer_name(kernel, first_weight(kernel) or 0)}, ahead, ahead_bytes)")
        grid = _EMITTERS[kernel.kind](writer, kernel, schedule)
        if not writer.overflows and all(sym.bounds(size)[1] < 2**30 for size in kernel.sizes):
            break
    signature = [
        (pointer_name(kernel, i), "*" + _signature_type(stored_as(p.dtype))) for i, p in enumerate(kernel.params)
    ]
    signature += [(size, "i64" if wide else "i32") for size in sizes]
    if fetches_ahead(kernel, schedule):
        signature += [("ahead", "i64"), ("ahead_bytes", "i32")]
    if schedule.split > 1:
        signature.append(("workspace", "*i32"))
    if reports_failures(kernel):
        signature += [("latch", "*i32"), ("error", "*i64"), ("handle", "i64")]
    return Source(tuple(signature), "\n".join(writer.lines), grid, tuple(writer.statements))


def _signature_type(dtype: DType) -> str:
    return re.sub("^f", "fp", str(dtype))


@cache
def _prelude() -> Mapping[str, str]:
    text = Path(__file__).with_name("prelude.py").read_text()
    functions = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
    return MappingProxyType({node.name: f"@triton.jit\n{ast.get_source_segment(text, node)}" for node in functions})


def _device_functions(body: str) -> list[str]:
    """The prelude's functions that `body` needs. Each of them calls only earlier ones."""
    words = set(re.findall(r"\w+", body))
    used: list[str] = []
    for name, text in reversed(list(_prelude().items())):
        if name in words:
            used.insert(0, text)
            words.update(re.findall(r"\w+", text.split('"""')[-1]))
    return used

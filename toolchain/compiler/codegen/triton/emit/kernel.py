"""Turns a kernel and a schedule into a self-contained Triton module."""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import MappingProxyType

from toolchain.compiler.codegen.triton.emit.attention import emit_attention
from toolchain.compiler.codegen.triton.emit.contraction import emit_contraction, uses_workspace
from toolchain.compiler.codegen.triton.emit.dependent_launch import fetches_ahead, first_weight
from toolchain.compiler.codegen.triton.emit.factor import emit_factor
from toolchain.compiler.codegen.triton.emit.fourier import emit_fourier
from toolchain.compiler.codegen.triton.emit.held import emit_held
from toolchain.compiler.codegen.triton.emit.key_sort import emit_key_sort
from toolchain.compiler.codegen.triton.emit.operators import signature_type, stored_as
from toolchain.compiler.codegen.triton.emit.pointwise import emit_pointwise
from toolchain.compiler.codegen.triton.emit.reduction import emit_reduction, emit_scan
from toolchain.compiler.codegen.triton.emit.scope import pointer_name
from toolchain.compiler.codegen.triton.emit.segments import emit_segments
from toolchain.compiler.codegen.triton.emit.sort import emit_sort
from toolchain.compiler.codegen.triton.emit.specialised.attention import emit_specialised_attention
from toolchain.compiler.codegen.triton.emit.specialised.product import emit_specialised_product
from toolchain.compiler.codegen.triton.emit.streamed import emit_streamed
from toolchain.compiler.codegen.triton.emit.strips import emit_strips
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule
from toolchain.compiler.ir import sym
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
_GLUON_IMPORTS = f"""{_IMPORTS}
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

bulk_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # its name in Triton 3.6
async_load = getattr(hopper.async_copy, "async_load", None) or hopper.async_copy.async_copy_global_to_shared
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret"""


@dataclass(frozen=True)
class Source:
    """A Triton function without its name.

    Its arguments are the buffers, the sizes and, where used, `ahead, ahead_bytes`, `workspace` and `latch, error,
    handle`.
    """

    signature: tuple[tuple[str, str], ...]  # (argument, Triton's name for its type)
    body: str
    grid: Sym  # over the kernel's size parameters
    statements: tuple[int | None, ...]  # of each of the module's last lines: a position in `Kernel.items`, or None
    partitions: str = ""  # the functions of a warp-specialised kernel's warps
    is_gluon: bool = False  # it is in Triton's lower-level language, in which layouts and shared memory are explicit

    def function(self, name: str) -> str:
        header = f"def {name}({', '.join(argument for argument, _ in self.signature)}):"
        return f"{self.partitions}@{'gluon' if self.is_gluon else 'triton'}.jit\n{header}\n{self.body}"

    def module(self, name: str) -> str:
        text = "\n\n\n".join([*_device_functions(self.partitions + self.body), self.function(name)]) + "\n"
        if self.is_gluon:  # Gluon shares Triton's operators, but for this one
            return f"{_GLUON_IMPORTS}\n\n\n{text.replace('tl.full(', 'gl.full(')}"
        return f"{_IMPORTS}\n\n\n{text}"

    def statements_by_line(self) -> dict[int, int]:
        """Returns the statement of each line of the module that has one. Lines count from 1."""
        first = self.module("kernel").count("\n") - len(self.statements) + 1
        return {line: position for line, position in enumerate(self.statements, first) if position is not None}


def reports_failures(kernel: Kernel) -> bool:
    return any(isinstance(effect, Require) for effect in kernel.effects)


def _emitter(kernel: Kernel, schedule: Schedule) -> Callable[[Writer, Kernel, Schedule], Sym]:
    if schedule.consumers:
        return emit_specialised_product if kernel.kind is Kind.CONTRACTION else emit_specialised_attention
    if schedule.slices:
        return emit_streamed if schedule.streamed else emit_held
    return emit_strips if schedule.strip > 1 else _EMITTERS[kernel.kind]


def emit(kernel: Kernel, schedule: Schedule) -> Source:
    """Returns the kernel's source. Its indices are 32-bit if the bounds of every formula allow, and else 64-bit."""
    for wide in (False, True):
        writer = Writer(wide, is_gluon=schedule.consumers > 0 or schedule.slices > 0)
        sizes = [writer.declare(f"n{i}") for i in range(len(kernel.sizes))]
        if fetches_ahead(kernel, schedule):
            writer.line(f"fetch_ahead({pointer_name(kernel, first_weight(kernel) or 0)}, ahead, ahead_bytes)")
        grid = _emitter(kernel, schedule)(writer, kernel, schedule)
        if not writer.overflows and all(sym.bounds(size)[1] < 2**30 for size in kernel.sizes):
            break
    signature = [
        (pointer_name(kernel, i), "*" + signature_type(stored_as(p.dtype))) for i, p in enumerate(kernel.params)
    ]
    signature += [(size, "i64" if wide else "i32") for size in sizes]
    if fetches_ahead(kernel, schedule):
        signature += [("ahead", "i64"), ("ahead_bytes", "i32")]
    if uses_workspace(kernel, schedule):
        signature.append(("workspace", "*i32"))
    if reports_failures(kernel):
        signature += [("latch", "*i32"), ("error", "*i64"), ("handle", "i64")]
    statements = (*(statement for _, statement in writer.functions), None, None, *writer.statements)
    partitions = "".join(f"{line}\n" for line, _ in writer.functions)
    return Source(tuple(signature), "\n".join(writer.lines), grid, statements, partitions, writer.is_gluon)


@cache
def _prelude() -> Mapping[str, str]:
    text = "".join(Path(__file__).with_name(name).read_text() for name in ("prelude.py", "prelude_codes.py"))
    functions = [node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)]
    return MappingProxyType(
        {
            node.name: f"@{ast.unparse(node.decorator_list[0])}\n{ast.get_source_segment(text, node)}"
            for node in functions
        }
    )


def _device_functions(body: str) -> list[str]:
    """The prelude's functions that `body` needs. Each of them calls only earlier ones."""
    words = set(re.findall(r"\w+", body))
    used: list[str] = []
    for name, text in reversed(list(_prelude().items())):
        if name in words:
            used.insert(0, text)
            words.update(re.findall(r"\w+", text.split('"""')[-1]))
    return used

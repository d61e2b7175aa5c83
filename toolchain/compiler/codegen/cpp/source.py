"""A kernel's C++, and the parts of the library that it calls."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import MappingProxyType

from toolchain.compiler.codegen.build.native import Job
from toolchain.compiler.codegen.cpp.machines import Machine
from toolchain.compiler.codegen.cpp.products import is_convolution_3x3, panel_function
from toolchain.compiler.codegen.cpp.schedule import schedule
from toolchain.compiler.codegen.cpp.syntax import CppWriter, memory_type
from toolchain.compiler.codegen.cpp.tasks import emit_tasks
from toolchain.compiler.codegen.cpp.tiles import emit_tiles
from toolchain.compiler.ir import loops
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Kernel, Kind
from toolchain.compiler.ir.scalars import SCALAR_OPS

LIBRARY = Path(__file__).parent / "library"

_FLAGS = ("-O2", "-fwrapv", "-fno-math-errno", "-fno-strict-aliasing", "-fno-tree-vectorize", "-w", "-Wno-psabi")
# The library's files that run each kind of kernel that works on blocks.
_DRIVERS: Mapping[Kind, tuple[str, ...]] = MappingProxyType(
    {
        Kind.CONTRACTION: ("panel", "product"),
        Kind.ATTENTION: ("panel", "attention"),
        Kind.FOURIER: ("panel", "fourier"),
        Kind.FACTOR: ("factor",),
    }
)
_PARAMETERS = "(tc_cpu* cpu, void* const* buffers, const int64_t* sizes)"


def kernel_flags(machine: Machine) -> tuple[str, ...]:
    """Returns the compiler's flags for a kernel.

    They forbid fused multiply-adds, so a product and a sum round twice as in eager, and alike in every kernel.
    """
    return (*_FLAGS, *machine.flags, "-ffp-contract=off")


@dataclass(frozen=True)
class CppSource:
    """A kernel's C++ without its name, so that a rebuild finds it in the cache."""

    machine: Machine
    preamble: str
    functions: str
    entry: str  # the body of the function that a launch calls
    statements: tuple[int | None, ...]  # for each line of `functions`: the statement that it is part of

    @cached_property
    def symbol(self) -> str:
        return f"tc_kernel_{hashlib.sha256(self.text('').encode()).hexdigest()[:24]}"

    def code(self, name: str) -> str:
        return f'{self.functions}extern "C" void {name}{_PARAMETERS} {self.entry}'

    def text(self, name: str) -> str:
        return f"{self.preamble}using namespace tc::kernels;\n\n{self.code(name)}"

    def declaration(self, name: str) -> str:
        return f'extern "C" tc_cpu_kernel {name} __asm__("{self.symbol}");'

    def inlined(self, name: str) -> str:
        """Returns the code that replaces the declaration in the wrapper, for `--inline-kernels`."""
        space, entry = f"tc::kernels::{name}_code", f"TC_INLINE void entry{_PARAMETERS} {self.entry}"
        code = f"namespace {space} {{\n{self.functions}{entry}}}\n"
        return f"{self.preamble}{code}constexpr Inlined<{space}::entry> {name};"


def _is_elementary(value: loops.Value) -> bool:
    """Whether the value needs a function of library/elementary.h, which most kernels need not parse."""
    if not (isinstance(value, loops.Apply) and value.dtype.is_float and SCALAR_OPS[value.name].cost >= 8):
        return False
    return value.dtype is DType.F64 or value.name not in ("exp", "log", "erf", "tanh", "sigmoid", "sqrt", "rsqrt")


def kernel_source(kernel: Kernel, machine: Machine, fast_math: bool = False, blocking: str = "{}") -> CppSource:
    """`blocking` is C++ for the `Blocking` of library/matrix.h."""
    out = CppWriter()
    if kernel.kind in _DRIVERS:
        headers, entry = ["matrix.h"], emit_tiles(kernel, machine.lanes, blocking, out)
    else:
        headers = ["vector_math.h", "sort.h"] if kernel.kind is Kind.SORT else ["vector_math.h"]
        entry = emit_tasks(kernel, schedule(kernel, machine.lanes), machine.lanes, out)
        out.line("")
    if any(map(_is_elementary, kernel.body)):
        headers.append("elementary.h")
    functions, statements = out.text(), tuple(out.statements)
    with out.block(""):
        entry()
    preamble = "#define TC_FAST_MATH\n" if fast_math else ""
    preamble += "".join(f'#include "{header}"\n' for header in headers)
    return CppSource(machine, preamble, functions, out.text().removeprefix(functions), statements)


def library_jobs(kernel: Kernel, machine: Machine) -> list[Job]:
    """Returns a compile job for each part of `library/` that the kernel calls."""
    files = ("sort",) if kernel.kind is Kind.SORT else _DRIVERS.get(kernel.kind, ())
    if is_convolution_3x3(kernel):
        files += ("winograd",)
    aggregates = [value for value in kernel.body if isinstance(value, loops.Aggregate)]
    real = memory_type(aggregates[-1].dtype) if aggregates else ""
    dots = list(loops.values_of(kernel, loops.Dot).values())
    if dots and dots[0].dtype.is_int and dots[0].panel:
        files = ("product",)
    elif dots and dots[0].dtype.is_int:
        files, real = ("panel", "integer_product"), "float"  # words are transposed as floats are
    panels = filter(None, (panel_function(kernel, dot) for dot in dots))
    jobs = [library_job(file, f"TC_REAL={real}", machine) for file in files]
    return jobs + [library_job(panel.file, panel.define, machine) for panel in panels]


def library_job(file: str, define: str, machine: Machine) -> Job:
    flags = (*_FLAGS, *machine.flags, "-ffp-contract=fast", f"-D{define}")
    return Job(f'#include "{file}.cpp"\n', flags, (LIBRARY,), machine.foreign)


def library_digest() -> str:
    """Returns a hash of `library/`. Two builds run the same code for a kernel if this and its source are the same."""
    files = sorted(path for path in LIBRARY.iterdir() if path.suffix in (".h", ".cpp"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files) + repr(_FLAGS).encode()).hexdigest()[:12]

"""Generates each kernel's C++ and compiles it, with the parts of the library that it calls."""

import hashlib
from pathlib import Path

from toolchain.compiler.codegen.backend import KernelCode
from toolchain.compiler.codegen.cpp.machines import Machine, find_machine
from toolchain.compiler.codegen.cpp.rows import emit_rows
from toolchain.compiler.codegen.cpp.schedule import schedule
from toolchain.compiler.codegen.cpp.syntax import Writer, memory_type
from toolchain.compiler.codegen.cpp.tiles import emit_tiles, is_convolution_3x3
from toolchain.compiler.codegen.native import Job, compile_objects
from toolchain.compiler.ir import loops
from toolchain.compiler.ir.loops import Kernel, Kind
from toolchain.compiler.ir.plan import Launch, Plan
from toolchain.compiler.ir.sym import Shape
from toolchain.compiler.options import Options, Progress
from toolchain.compiler.target import Target

LIBRARY = Path(__file__).parent / "library"
NAME = "TC_KERNEL_NAME"  # stands for the kernel's name, so that the source depends on the kernel alone

_FLAGS = ("-O2", "-fwrapv", "-fno-math-errno", "-fno-strict-aliasing", "-fno-tree-vectorize", "-w", "-Wno-psabi")


def kernel_source(kernel: Kernel, machine: Machine) -> str:
    out = Writer()
    matrix = kernel.kind in (Kind.CONTRACTION, Kind.ATTENTION)
    out.line(f'#include "{"matrix.h" if matrix else "vector_math.h"}"')
    if kernel.kind is Kind.SORT:
        out.line('#include "sort.h"')
    out.line("using namespace tc;")
    out.line("")
    if matrix:
        entry = emit_tiles(kernel, machine.lanes, out)
    else:
        entry = emit_rows(kernel, schedule(kernel, machine.lanes), machine.lanes, out)
        out.line("")
    with out.block(f'extern "C" void {NAME}(tc_cpu* cpu, void* const* buffers, const int64_t* sizes)'):
        entry()
    return out.text()


def _library_jobs(kernel: Kernel, machine: Machine) -> list[Job]:
    parts = {Kind.CONTRACTION: ["panel", "product"], Kind.ATTENTION: ["panel", "attention"], Kind.SORT: ["sort"]}
    files = parts.get(kernel.kind, []) + (["winograd"] if is_convolution_3x3(kernel) else [])
    real = next((memory_type(value.dtype) for value in kernel.body if isinstance(value, loops.Aggregate)), "")
    flags = (*_FLAGS, *machine.flags, "-ffp-contract=fast", f"-DTC_REAL={real}")
    return [Job(f'#include "{file}.cpp"\n', flags, (LIBRARY,)) for file in files]


class CppBackend:
    def __init__(self, options: Options) -> None:
        self.machine = find_machine(options.arch)
        self.target = Target("cpu", self.machine.name, self.machine.panel, min_rows=16, split_length=32768)

    def compile(self, plan: Plan, progress: Progress) -> dict[str, KernelCode]:
        kernels = plan.kernels
        sources = {name: kernel_source(kernel, self.machine) for name, kernel in kernels.items()}
        symbols = {
            name: f"tc_kernel_{hashlib.sha256(text.encode()).hexdigest()[:24]}" for name, text in sources.items()
        }
        # A product and a sum stay two roundings, as in eager, so a value that two kernels compute is the same in both.
        flags = (*_FLAGS, *self.machine.flags, "-ffp-contract=off")
        own = {name: Job(text.replace(NAME, symbols[name]), flags, (LIBRARY,)) for name, text in sources.items()}
        shared = {name: _library_jobs(kernel, self.machine) for name, kernel in kernels.items()}
        jobs = list(dict.fromkeys([*(job for needed in shared.values() for job in needed), *own.values()]))
        objects = dict(zip(jobs, compile_objects(jobs, progress, "Compiling kernels")))
        return {
            name: KernelCode(
                language="cpp",
                source=sources[name].replace(NAME, name),
                declaration=f'extern "C" tc_cpu_kernel {name} __asm__("{symbols[name]}");',
                objects=tuple(objects[job] for job in (own[name], *shared[name])),
            )
            for name in kernels
        }

    def grid(self, launch: Launch) -> Shape:
        return ()

    def integers(self, launch: Launch) -> Shape:
        return launch.sizes

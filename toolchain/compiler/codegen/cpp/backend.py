"""The CPU back end: C++ kernels, compiled in bundles or as part of the wrapper."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from toolchain.compiler.codegen.backend import KernelCode, MachineLines
from toolchain.compiler.codegen.build.ahead import Ahead
from toolchain.compiler.codegen.build.line_info import object_lines
from toolchain.compiler.codegen.build.native import find_compiler
from toolchain.compiler.codegen.build.processors import available_processors
from toolchain.compiler.codegen.cpp.bundles import bundle_job, bundles
from toolchain.compiler.codegen.cpp.forecast import likely_files
from toolchain.compiler.codegen.cpp.machines import find_machine
from toolchain.compiler.codegen.cpp.recipe import cpp_recipe
from toolchain.compiler.codegen.cpp.source import (
    LIBRARY,
    CppSource,
    kernel_flags,
    kernel_source,
    library_digest,
    library_job,
    library_jobs,
)
from toolchain.compiler.codegen.cpp.tune import tuner
from toolchain.compiler.codegen.sizes import SizeBindings
from toolchain.compiler.codegen.tuning.staging import Weights
from toolchain.compiler.codegen.tuning.tuning_file import add_winners, read_winners
from toolchain.compiler.ir.graph import Graph
from toolchain.compiler.ir.loops import Kernel
from toolchain.compiler.ir.plan import Launch, Opaque, Plan
from toolchain.compiler.ir.sym import Shape
from toolchain.compiler.options import Options, Progress
from toolchain.compiler.target import Target
from toolchain.trace.record.record import Provenance


class CppBackend:
    def __init__(self, options: Options, ahead: Ahead | None = None) -> None:
        self.machine, self._options = find_machine(options.arch), options
        if self.machine.foreign:
            find_compiler(self.machine.foreign)
        if options.tune:
            tuner.check_processor(self.machine)
        self._winners = read_winners(options.tuning, options.tune)
        self._ahead = ahead or Ahead()
        self.target = Target(
            "cpu",
            self.machine.name,
            self.machine.panel,
            min_rows=16,
            split_length=32768,
            fourier_radices=(2, 3, 5, 7, 11, 13),
            machine=self.machine.foreign,
            unsigned_codes=self.machine.family == "x86_64",
        )

    def compile_ahead(self, graph: Graph) -> None:
        """Starts on the parts of the library that the graph is likely to need."""
        self._ahead.start(library_job(file, "TC_REAL=float", self.machine) for file in likely_files(graph))

    def tune(self, plan: Plan, sizes: SizeBindings, weights: Weights, progress: Progress) -> None:
        fast_math = self._options.math == "fast"
        found = tuner.tune_plan(plan, sizes, weights, self.machine, fast_math, self._winners, progress)
        self._winners |= found
        if self._options.tuning:
            add_winners(self._options.tuning, found)

    def _source(self, kernel: Kernel) -> CppSource:
        blocking = tuner.stored_blocking(kernel, self.machine, self._winners)
        return kernel_source(kernel, self.machine, self._options.math == "fast", str(blocking))

    def compile(self, plan: Plan, progress: Progress, record: Provenance | None = None) -> dict[str, KernelCode]:
        inline = self._options.inline_kernels
        sources = {name: self._source(kernel) for name, kernel in plan.kernels.items()}
        bundled = {bundle_job(group): group for group in ([] if inline else bundles(sources.values()))}
        holders = {source.symbol: job for job, group in bundled.items() for source in group}
        own = {name: [] if inline else [holders[source.symbol]] for name, source in sources.items()}
        shared = {name: library_jobs(kernel, self.machine) for name, kernel in plan.kernels.items()}
        jobs = list(dict.fromkeys(job for needed in (*shared.values(), *own.values()) for job in needed))
        objects = self._ahead.objects(jobs, progress, "Compiling kernels")
        with ThreadPoolExecutor(available_processors()) as pool:
            lines = {
                name: pool.submit(_machine_lines, sources[name], objects[job]) for name in own for job in own[name]
            }
        tools = {"kernel_library": library_digest()}
        return {
            name: KernelCode(
                language="cpp",
                source=source.text(name),
                declaration=source.inlined(name) if inline else source.declaration(name),
                objects=tuple(objects[job] for job in (*own[name], *shared[name])),
                flags=kernel_flags(self.machine) if inline else (),
                include_dirs=(LIBRARY,) if inline else (),
                tools=tools,
                machine_lines=lines[name].result() if name in lines else None,
                recipe=cpp_recipe(kernel_flags(self.machine), shared[name]),
            )
            for name, source in sources.items()
        }

    def grid(self, launch: Launch | Opaque) -> Shape:
        return ()

    def integers(self, launch: Launch) -> Shape:
        return launch.sizes


def _machine_lines(source: CppSource, compiled: Path) -> MachineLines | None:
    found = object_lines(compiled, source.symbol, source.machine.foreign)
    if found is None:
        return None
    statements = dict(enumerate(source.statements, 1))
    return MachineLines(source.symbol, found.offsets, [statements.get(line) for line in found.lines])

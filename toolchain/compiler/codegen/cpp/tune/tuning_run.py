"""Runs a plan's kernels in this process, with blocking that the caller chooses."""

from collections import defaultdict
from collections.abc import Mapping

from toolchain.compiler.codegen.cpp.in_process import KernelLibrary, LaunchTable
from toolchain.compiler.codegen.cpp.machines import Machine
from toolchain.compiler.codegen.cpp.source import kernel_source, library_jobs
from toolchain.compiler.codegen.sizes import SizeBindings
from toolchain.compiler.codegen.tuning.staging import Weights, staged_launches, staged_memory
from toolchain.compiler.ir.plan import Plan
from toolchain.compiler.options import Progress


class TuningRun:
    def __init__(
        self, plan: Plan, sizes: SizeBindings, weights: Weights, machine: Machine, fast_math: bool, progress: Progress
    ) -> None:
        sources = {}
        for name, kernel in plan.kernels.items():  # a product takes its blocking as two more sizes
            count = len(kernel.sizes)
            sources[name] = kernel_source(kernel, machine, fast_math, f"{{sizes[{count}], sizes[{count + 1}]}}")
        jobs = [job for kernel in plan.kernels.values() for job in library_jobs(kernel, machine)]
        self._memory, self._launches = staged_memory(plan, sizes, "cpu", weights), staged_launches(plan, sizes)
        self._library = KernelLibrary(sources, jobs, progress, "Compiling candidates")
        self._table = LaunchTable(
            [self._library.numbers[launch.name] for launch in self._launches],
            [[self._memory[buffer].data_ptr() for buffer in launch.buffers] for launch in self._launches],
            [[*map(sizes.example, launch.sizes), 0, 0] for launch in self._launches],
        )

    def run(self, blockings: Mapping[str, tuple[int, int]]) -> dict[str, float]:
        """Runs the plan once, and returns the microseconds of each kernel over all its launches."""
        for launch, integers in zip(self._launches, self._table.integers):
            integers[-2:] = blockings.get(launch.name, (0, 0))
        spent: dict[str, float] = defaultdict(float)
        for launch, microseconds in zip(self._launches, self._library.run(self._table)):
            spent[launch.name] += microseconds
        return spent

    def close(self) -> None:
        self._library.close()

"""Runs a plan's kernels in this process, on the runtime's own thread pool, with blocking that the caller chooses."""

import ctypes
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from toolchain.compiler.codegen.build import native
from toolchain.compiler.codegen.cpp.bundles import bundle_job
from toolchain.compiler.codegen.cpp.machines import Machine
from toolchain.compiler.codegen.cpp.source import kernel_source, library_jobs
from toolchain.compiler.codegen.sizes import SizeBindings
from toolchain.compiler.codegen.tuning.staging import staged_launches, staged_memory
from toolchain.compiler.ir.plan import Plan
from toolchain.compiler.options import Progress
from toolchain.errors import BuildError
from toolchain.runtime.abi import load_image


def _load(plan: Plan, machine: Machine, fast_math: bool, progress: Progress) -> ctypes.CDLL:
    """Compiles the kernels into a library in which a product takes its blocking as two more sizes."""
    jobs = [job for kernel in plan.kernels.values() for job in library_jobs(kernel, machine)]
    lines = ['#include "tuning_run.cpp"']
    for name, kernel in plan.kernels.items():
        count = len(kernel.sizes)
        source = kernel_source(kernel, machine, fast_math, f"{{sizes[{count}], sizes[{count + 1}]}}")
        jobs.append(bundle_job([source]))
        lines.append(source.declaration(name))
    lines.append(f"tc_cpu_kernel* const tc::tuned_kernels[] = {{{', '.join(plan.kernels)}}};")
    jobs.append(native.Job("\n".join(lines), ("-O1",), (Path(__file__).parent,)))
    return load_image(native.link_library(native.compile_objects(jobs, progress, "Compiling candidates")))


class TuningRun:
    def __init__(self, plan: Plan, sizes: SizeBindings, machine: Machine, fast_math: bool, progress: Progress) -> None:
        self._library = _load(plan, machine, fast_math, progress)
        self._memory, self._launches = staged_memory(plan, sizes, "cpu"), staged_launches(plan, sizes)
        self._buffers, self._integers, rows = [], [], []  # the table points into the first two
        numbers = {name: number for number, name in enumerate(plan.kernels)}
        for launch in self._launches:
            buffers = np.array([self._memory[buffer].data_ptr() for buffer in launch.buffers], np.int64)
            integers = np.array([*map(sizes.example, launch.sizes), 0, 0], np.int64)
            self._buffers.append(buffers)
            self._integers.append(integers)
            rows.append([numbers[launch.name], buffers.ctypes.data, integers.ctypes.data, 0])
        self._table = np.array(rows, np.int64)  # each row is a TimedLaunch of tuning_run.cpp
        if not self._library.tc_model_start_threads():
            raise BuildError("--tune cannot start its threads")

    def run(self, blockings: Mapping[str, tuple[int, int]]) -> dict[str, float]:
        """Runs the plan once, and returns the microseconds of each kernel over all its launches."""
        for launch, integers in zip(self._launches, self._integers):
            integers[-2:] = blockings.get(launch.name, (0, 0))
        self._library.tc_model_time_launches(ctypes.c_void_p(self._table.ctypes.data), len(self._table))
        spent: dict[str, float] = defaultdict(float)
        for launch, row in zip(self._launches, self._table):
            spent[launch.name] += float(row[-1]) / 1e3
        return spent

    def close(self) -> None:
        self._library.tc_model_stop_threads()

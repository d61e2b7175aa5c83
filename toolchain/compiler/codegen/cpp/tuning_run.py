"""Runs a plan's kernels in this process, on the runtime's own thread pool, with blocking that the caller chooses."""

import ctypes
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from toolchain.compiler.codegen.build import native
from toolchain.compiler.codegen.cpp.machines import Machine
from toolchain.compiler.codegen.cpp.source import LIBRARY, kernel_source, library_jobs
from toolchain.compiler.codegen.host.sizes import SizeBindings
from toolchain.compiler.codegen.tuning.staging import staged_launches, staged_memory
from toolchain.compiler.ir.plan import Plan
from toolchain.compiler.options import Progress
from toolchain.errors import BuildError


def _load(plan: Plan, machine: Machine, fast_math: bool, progress: Progress) -> ctypes.CDLL:
    """In this library, a product takes its blocking after its sizes."""
    jobs = [job for kernel in plan.kernels.values() for job in library_jobs(kernel, machine)]
    lines = ['#include "rehearsal.cpp"']
    for name, kernel in plan.kernels.items():
        count = len(kernel.sizes)
        source = kernel_source(kernel, machine, fast_math, f"{{sizes[{count}], sizes[{count + 1}]}}")
        jobs.append(source.job())
        lines.append(source.declaration(name))
    lines.append(f"tc_cpu_kernel* const tc::rehearsed[] = {{{', '.join(plan.kernels)}}};")
    jobs.append(native.Job("\n".join(lines), ("-O1",), (LIBRARY,)))
    image = native.link_library(native.compile_objects(jobs, progress, "Compiling candidates"))
    with tempfile.TemporaryDirectory(prefix="tc-tune-") as folder:
        path = Path(folder, "rehearsal.so")
        path.write_bytes(image)
        return ctypes.CDLL(str(path))


class Rehearsal:
    def __init__(self, plan: Plan, sizes: SizeBindings, machine: Machine, fast_math: bool, progress: Progress) -> None:
        self._library = _load(plan, machine, fast_math, progress)
        self._memory, self._launches = staged_memory(plan, sizes, "cpu"), staged_launches(plan, sizes)
        self._buffers = [np.array([self._memory[b].data_ptr() for b in at.buffers], np.int64) for at in self._launches]
        self._integers = [np.array([*map(sizes.example, at.sizes), 0, 0], np.int64) for at in self._launches]
        numbers = {name: number for number, name in enumerate(plan.kernels)}
        steps = zip(self._launches, self._buffers, self._integers)
        self._steps = np.array([[numbers[at.name], b.ctypes.data, n.ctypes.data, 0] for at, b, n in steps], np.int64)
        if not self._library.tc_model_start_rehearsal():
            raise BuildError("--tune cannot start its threads")

    def run(self, blockings: Mapping[str, tuple[int, int]]) -> dict[str, float]:
        """The microseconds of each kernel, over all its launches."""
        for launch, integers in zip(self._launches, self._integers):
            integers[-2:] = blockings.get(launch.name, (0, 0))
        self._library.tc_model_rehearse(ctypes.c_void_p(self._steps.ctypes.data), len(self._steps))
        spent: dict[str, float] = defaultdict(float)
        for launch, step in zip(self._launches, self._steps):
            spent[launch.name] += float(step[-1]) / 1e3
        return spent

    def close(self) -> None:
        self._library.tc_model_stop_rehearsal()

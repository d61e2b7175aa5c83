"""Runs CPU kernels in this process, on the runtime's own thread pool, with no wrapper and no artifact."""

import ctypes
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from toolchain.compiler.codegen.build import native
from toolchain.compiler.codegen.cpp.bundles import bundle_job, bundles
from toolchain.compiler.codegen.cpp.source import CppSource
from toolchain.compiler.options import Progress
from toolchain.errors import BuildError
from toolchain.runtime.abi import load_image


class LaunchTable:
    """Launches that can be run again and again. The caller keeps their buffers alive, and may change `integers`."""

    def __init__(self, kernels: Sequence[int], addresses: Sequence[Sequence[int]], sizes: Sequence[Sequence[int]]):
        self._buffers = [np.array(row, np.int64) for row in addresses]
        self.integers = [np.array(row, np.int64) for row in sizes]
        rows = [[k, own.ctypes.data, n.ctypes.data, 0] for k, own, n in zip(kernels, self._buffers, self.integers)]
        self.rows = np.array(rows, np.int64).reshape(-1, 4)  # each is a TimedLaunch of in_process.cpp


class KernelLibrary:
    def __init__(
        self, sources: Mapping[str, CppSource], others: Sequence[native.Job], progress: Progress, stage: str
    ) -> None:
        """`others` are the parts of `library/` that the kernels call."""
        self.numbers = {name: number for number, name in enumerate(sources)}
        lines = ['#include "in_process.cpp"', *(source.declaration(name) for name, source in sources.items())]
        lines.append(f"tc_cpu_kernel* const tc::listed_kernels[] = {{{', '.join(sources)}}};")
        jobs = [*dict.fromkeys(others), *map(bundle_job, bundles(sources.values()))]
        jobs.append(native.Job("\n".join(lines), ("-O1",), (Path(__file__).parent,)))
        self._library = load_image(native.link_library(native.compile_objects(jobs, progress, stage)))
        if not self._library.tc_model_start_threads():
            raise BuildError("the build cannot start its threads")

    def run(self, table: LaunchTable) -> list[float]:
        """Runs the launches in order, and returns the microseconds of each."""
        self._library.tc_model_time_launches(ctypes.c_void_p(table.rows.ctypes.data), len(table.rows))
        return (table.rows[:, -1] / 1e3).tolist()

    def close(self) -> None:
        self._library.tc_model_stop_threads()

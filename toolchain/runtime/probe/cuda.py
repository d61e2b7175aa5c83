"""Times the PTX probes on a GPU, through the driver alone."""

import ctypes
from collections.abc import Collection
from contextlib import ExitStack

from toolchain.errors import RunError
from toolchain.runtime.cuda_driver import DeviceAttribute, Driver
from toolchain.runtime.probe import ptx
from toolchain.trace.profile.roofline import Ceilings, Peak, bandwidth_curve, working_sets

_SMALLEST_BYTES, _LARGEST_BYTES = 4 << 20, 1 << 30
_TRIALS = 5


def measure_cuda(index: int, arithmetic: Collection[str], footprint: int) -> Ceilings:
    driver = Driver()
    with driver.primary_context(index) as gpu, ExitStack() as cleanup:
        timer = _Timer(driver, gpu, cleanup)
        compute = {kind: timer.peak(kind) for kind in arithmetic}
        sizes = working_sets(_SMALLEST_BYTES, footprint, _LARGEST_BYTES)
        data = timer.allocate(sizes)
        rates = {size: timer.rate(ptx.memory_probe(), data, size) for size in sizes}
        return Ceilings(driver.name(gpu), compute, bandwidth_curve(rates))


class _Timer:
    def __init__(self, driver: Driver, gpu: int, cleanup: ExitStack) -> None:
        self._driver, self._cleanup = driver, cleanup
        self._processors = driver.attribute(gpu, DeviceAttribute.MULTIPROCESSORS)
        self._capability = driver.capability(gpu)
        self._start, self._stop = (self._create("cuEventDestroy_v2", "cuEventCreate", 0) for _ in range(2))
        self._functions: dict[str, int] = {}

    def peak(self, arithmetic: str) -> Peak:
        if arithmetic == "tf32x3":  # float32 products, by whichever is faster
            fma, tf32 = self.peak("float32"), self.peak("tf32")
            peaks = [fma, Peak(tf32.flops_per_s / 3, f"three TF32 {tf32.instructions}")]
        elif arithmetic in ("int8", "float8"):  # tensor cores take twice as many 8-bit operands as 16-bit ones
            half = self.peak("float16")
            peaks = [Peak(2 * half.flops_per_s, f"twice float16 {half.instructions}")]
        else:
            probes = ptx.compute_probes(arithmetic, self._capability)
            peaks = [Peak(self.rate(probe), probe.instructions) for probe in probes]
        return max(peaks, key=lambda peak: peak.flops_per_s)

    def allocate(self, sizes: list[int]) -> int:
        """Allocates the largest of the sizes that the GPU has room for, and removes larger ones from the list."""
        while True:
            try:
                return self._create("cuMemFree_v2", "cuMemAlloc_v2", sizes[-1])
            except RunError:
                sizes.pop()
                if not sizes:
                    raise

    def rate(self, probe: ptx.Probe, data: int = 0, size: int = 1) -> float:
        """Returns the best rate of a few launches. Each follows an untimed one, which hides the host's delays."""
        driver, blocks = self._driver, probe.blocks * self._processors
        if probe.text not in self._functions:
            module = self._create("cuModuleUnload", "cuModuleLoadData", probe.text.encode())
            self._functions[probe.text] = driver.get("cuModuleGetFunction", module, b"tc_probe")
        times, milliseconds = [], ctypes.c_float()
        for _ in range(_TRIALS):
            for event in (self._start, self._stop):
                driver.launch(self._functions[probe.text], blocks, ptx.THREADS, (data, size - 1, probe.trips))
                driver.call("cuEventRecord", event, 0)
            driver.call("cuStreamSynchronize", 0)
            driver.call("cuEventElapsedTime", ctypes.byref(milliseconds), self._start, self._stop)
            times.append(milliseconds.value)
        return probe.work * blocks * probe.trips / (min(times) / 1e3)

    def _create(self, destroy: str, create: str, argument: int | bytes) -> int:
        handle = self._driver.get(create, argument)
        self._cleanup.callback(self._driver.call, destroy, handle)
        return handle

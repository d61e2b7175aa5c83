"""Measures the GPU's own limits, and times work on it by the device's clock."""

import gc
import statistics
from collections.abc import Callable

import torch


def device_seconds(call: Callable[[], object], calls: int = 10, rounds: int = 7) -> float:
    """The median time of a call, when calls are queued back to back."""
    times = []
    for _ in range(rounds):
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        call()
        start.record()
        for _ in range(calls):
            call()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) / 1e3 / calls)
    return statistics.median(times)


def copy_bandwidth(size: int = 1 << 29) -> float:
    """Bytes read and written a second, in a copy of `size` bytes."""
    source = torch.randn(size // 4, device="cuda")
    target = torch.empty_like(source)
    return 2 * size / device_seconds(lambda: target.copy_(source))


def matmul_rate(dtype: torch.dtype, size: int = 4096) -> float:
    """Operations a second in cuBLAS's product of two square matrices."""
    a, b = (torch.randn(size, size, device="cuda").to(dtype) for _ in range(2))
    return 2 * size**3 / device_seconds(lambda: a @ b.T)


def memory_in_use() -> int:
    """On the whole card."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free


def _outside_torch() -> int:
    return memory_in_use() - torch.cuda.memory_reserved()


def memory_needed(call: Callable[[], object]) -> int:
    """What `call` takes from the driver and keeps, and the most that it holds of PyTorch's cached memory.

    The driver reports on the whole card, so nothing else may allocate meanwhile.
    """
    gc.collect()  # else what earlier work left behind would be freed meanwhile
    before = _outside_torch() + torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return _outside_torch() + torch.cuda.max_memory_allocated() - before

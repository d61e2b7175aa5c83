"""The least time that a case could take on this machine, from its measured arithmetic peak and memory bandwidth."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import gpu_probes, probes
from benchmarks.cases import Case, Inputs


def count_work(case: Case, module: torch.nn.Module, args: Inputs) -> tuple[int, int]:
    """The operations of eager's matrix products, convolutions and attention, and the elements of their weights.

    A table that is only looked up in does not count, since a run reads few of its rows.
    """
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(*(arg[:1] for arg in args))
    layers = (layer for layer in module.modules() if not isinstance(layer, torch.nn.Embedding))
    weights = {id(weight): weight.numel() for layer in layers for weight in layer.parameters(recurse=False)}
    return case.batch * counter.get_total_flops(), sum(weights.values())


def measure_floor(case: Case, flops: int, weights: int, threads: int) -> dict[str, float]:
    dtype = getattr(torch, case.dtype)
    size = weights * dtype.itemsize
    if case.device == "cuda":
        peak, bandwidth = gpu_probes.matmul_rate(dtype), gpu_probes.copy_bandwidth()
    else:
        peak, bandwidth = probes.peak_flops(case.arch, threads), probes.read_bandwidth(case.arch, threads, size + 2**20)
    floor = max(flops / peak, size / bandwidth)
    return {"peak_gflops": peak / 1e9, "bandwidth_gbs": bandwidth / 1e9, "floor_ms": floor * 1e3}

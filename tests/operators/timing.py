"""Times one operator against eager, on one of PyTorch's samples scaled to a realistic size."""

import fcntl
import math
import os
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import toolchain
from benchmarks.cliffs import median_milliseconds
from tests.operators.samples import chosen_samples, operators
from tests.support import Function

MOST_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 24}  # in any operand or result
LONG_ENOUGH = {"cpu": 10e-3, "cuda": 1e-3}  # seconds in eager, at which a sample stops growing


@contextmanager
def _device_to_itself():
    with open(Path(tempfile.gettempdir(), "tc-operator-timing.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _tensors(tree):
    return [x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _every_dimension(x, factor, first):
    """Equal sizes stay equal, and the values keep their range."""
    shape = [n * factor if n > 1 else n for n in x.shape]
    if not x.numel() or x.is_complex():
        return x.new_ones(shape)
    if x.is_floating_point():
        return x.new_empty(shape).uniform_().mul_(x.max() - x.min()).add_(x.min())
    return torch.randint(int(x.min()), int(x.max()) + 1, shape, device=x.device).to(x.dtype)


def _batch_only(x, factor, first):
    return x.repeat(factor, *[1] * (x.dim() - 1)) if x.dim() and x.shape[:1] == first.shape[:1] else x


def _grown(sample, device):
    """The sample at the largest size that eager accepts within the limits, or None if it cannot grow to them."""
    first = _tensors(sample.args)[0]
    for scale in (_every_dimension, _batch_only):
        factor = 1
        with suppress(Exception):  # eager refuses these sizes
            while factor < MOST_ELEMENTS[device]:
                factor = math.ceil(factor * (1.3 if scale is _every_dimension and first.dim() > 1 else 2))
                args, kwargs = pytree.tree_map_only(
                    torch.Tensor, lambda x, f=factor, scale=scale: scale(x, f, first), (sample.args, sample.kwargs)
                )
                larger = replace(sample, args=args, kwargs=kwargs)
                inputs = larger.tensors()
                larger(inputs)
                start = time.perf_counter()
                largest = max(x.numel() for x in _tensors((inputs, larger(inputs))))
                if device == "cuda":
                    torch.cuda.synchronize()
                if 2 * largest > MOST_ELEMENTS[device] or time.perf_counter() - start > LONG_ENOUGH[device]:
                    return larger
    return None


def _usable_samples(name, dtype, device):
    """Those with the most elements come first."""
    samples = [s for s in chosen_samples(operators()[name], dtype, device, 12, 0) if _tensors(s.args)]
    samples = [s for s in samples if all(x.numel() and x.layout is torch.strided for x in _tensors(s.args))]
    return sorted(samples, key=lambda sample: -_tensors(sample.args)[0].numel())[:3]


def _end_if_gpu_has_failed():
    """After a failed assertion in one of eager's kernels, only a new process can use the GPU."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        os._exit(1)


def _only_views(sample):
    inputs = sample.tensors()
    held = {x.untyped_storage().data_ptr() for x in inputs}
    return all(x.untyped_storage().data_ptr() in held for x in _tensors(sample(inputs)))


@torch.no_grad()
def time_operator(name, dtype, device):
    """An operator that only views its operand is not timed: eager does no work for it, and an artifact must copy."""
    try:
        with _device_to_itself():
            samples = (_grown(sample, device) for sample in _usable_samples(name, getattr(torch, dtype), device))
            sample = next(filter(None, samples), None)
            if device == "cuda":
                _end_if_gpu_has_failed()
            if sample is None or _only_views(sample):
                return {"status": "unscalable", "samples": 0, "detail": ""}
        inputs = sample.tensors()
        with tempfile.TemporaryDirectory() as folder:
            path = toolchain.build(
                (Function(lambda *tensors: tuple(sample(tensors))), tuple(inputs)), Path(folder, "m.tc"), device=device
            )
            with _device_to_itself(), toolchain.load(path, threads=1) as model:
                calls = [lambda: sample.op(*sample.args, **sample.kwargs), lambda: model(*inputs)]
                eager, ours = median_milliseconds(*calls, device, rounds=1, settle=False)
    except toolchain.ToolchainError as error:
        return {"status": "refused", "samples": 0, "detail": str(error).splitlines()[0][:100]}
    except Exception as error:
        return {"status": "error", "samples": 0, "detail": f"{type(error).__name__}: {error}"[:300]}
    return {"status": "passed", "samples": 1, "detail": str(sample), "eager_ms": eager, "tc_ms": ours}

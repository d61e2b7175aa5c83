"""Samples a CUDA model's kernels, and counts the samples in each statement of each launch.

That happens in a process of its own. CUPTI so never attaches to the caller, where it would slow later launches and
get in the way of `torch.profiler`, and a crash in it costs only the samples.
"""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from toolchain.artifact import members
from toolchain.artifact.addresses import SHARED
from toolchain.artifact.instructions import decode_instructions
from toolchain.errors import RunError, ToolchainError
from toolchain.runtime.cuda_driver import Driver
from toolchain.runtime.model import Model, current_gpu, load
from toolchain.runtime.probe.cupti import Cupti, PcSampler
from toolchain.runtime.probe.sampler import SampleCounts
from toolchain.runtime.probe.stalls import statement_counts

_PATIENCE_SECONDS = 120  # for starting and loading, beyond the runs themselves
_RANGE_SECONDS = 0.1  # the GPU's buffer is emptied this often
_SHORTEST_PERIOD = 11  # it grows with a run that outlasts a range, so that the samples fit that buffer


class _Request(NamedTuple):
    path: Path
    build_id: str | None
    device_index: int
    inputs: Mapping[str, np.ndarray]
    seconds: float
    run_seconds: float


def can_sample_gpu(model: Model) -> bool:
    return members.INSTRUCTIONS in model.artifact.members


def sample_gpu(model: Model, inputs: Mapping[str, np.ndarray], seconds: float, run_seconds: float) -> SampleCounts:
    """Runs a copy of the model for `seconds`, and at least once, which takes about `run_seconds`."""
    request = _Request(model.artifact.path, model.manifest.build_id, current_gpu(), inputs, seconds, run_seconds)
    command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
    try:
        done = subprocess.run(
            command,
            input=pickle.dumps(request),
            capture_output=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            timeout=_PATIENCE_SECONDS + seconds + 10 * run_seconds,
        )
    except subprocess.TimeoutExpired:
        raise RunError("the sampling process did not finish") from None
    except OSError as error:
        raise RunError(f"the sampling process did not start: {error.strerror}") from error
    if done.returncode or not done.stdout:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RunError(last_words or f"the sampling process ended with status {done.returncode}")
    return pickle.loads(done.stdout)


def serve() -> None:
    """The sampling process. It reads a request, and writes the counts or else one line on why there are none."""
    with open(os.dup(1), "wb") as answer:
        os.dup2(2, 1)  # whatever a library prints stays out of the answer
        try:
            pickle.dump(_sample(pickle.load(sys.stdin.buffer)), answer)
        except ToolchainError as error:
            sys.exit(" ".join(str(error).split()))


def _sample(request: _Request) -> SampleCounts:
    driver = Driver()
    cupti = Cupti(driver.release().major)
    period = _SHORTEST_PERIOD + int(request.run_seconds / _RANGE_SECONDS).bit_length()
    with (
        driver.primary_context(request.device_index),
        closing(PcSampler(cupti, driver.get("cuCtxGetCurrent"), period)) as sampler,
        load(request.path, device_index=request.device_index, verify=False) as model,
        ExitStack() as resources,
    ):
        if model.manifest.build_id != request.build_id:
            raise RunError(f"{request.path} has been replaced since it was timed")
        bench = resources.enter_context(model.bench(request.inputs))
        table = decode_instructions(model.artifact.read(members.INSTRUCTIONS))
        library = model.artifact.read(members.LIBRARY)
        # Profiled runs make one launch at a time, so none waits for the one ahead. CUPTI 12.8 may not recognise their
        # kernels, and then plain runs serve.
        for run in (bench.profile, bench.time):
            _sample_runs(sampler, run, request.seconds)
            counts = statement_counts(table, library, cupti.crc, sampler.stalls, sampler.library_samples)
            if any(own.keys() - {SHARED} for own in counts.values()):
                return counts
    if not any(any(own.values()) for own in counts.values()):
        raise RunError("CUPTI found no samples in the model's kernels")
    return counts


def _sample_runs(sampler: PcSampler, run: Callable[[], object], seconds: float) -> None:
    """`seconds` include the time in which CUPTI decodes the samples, which is most of it if the GPU is busy."""
    run()
    deadline = None
    while deadline is None or time.perf_counter() < deadline:
        with sampler.sampling():
            start = time.perf_counter()
            deadline = deadline or start + seconds  # the first range is slow to start
            run()
            while time.perf_counter() < start + min(_RANGE_SECONDS, seconds):
                run()

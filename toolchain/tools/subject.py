"""An artifact that is loaded and has run once, ready to be timed and sampled."""

import statistics
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from toolchain.artifact.manifest import Manifest
from toolchain.artifact.tensor_files.formats import write_tensors
from toolchain.errors import ToolchainError
from toolchain.runtime.bench import Bench
from toolchain.runtime.model import Model, load
from toolchain.runtime.probe.gpu_sampler import can_sample_gpu, sample_gpu
from toolchain.runtime.probe.sampler import SampleCounts, Sampler, can_sample, worker_threads
from toolchain.tools.inputs import InputsArgument, copies, inputs_file, load_inputs
from toolchain.tools.timing import Samples
from toolchain.trace.profile.document import Latency, Output, Timing
from toolchain.trace.record.formulas import solve

_SAMPLING_SECONDS = 0.5


@dataclass(frozen=True)
class Subject:
    model: Model
    bench: Bench
    workers: set[int]  # the ids of its threads
    outlasting: ExitStack  # what is closed only after the model
    inputs: Mapping[str, np.ndarray]
    sizes: dict[str, int]
    outputs: list[Output]
    inputs_file: Path | None
    output_file: Path | None

    @staticmethod
    def open(
        path: Path,
        inputs: InputsArgument | None,
        output: Path | None,
        threads: int | None,
        verify: bool,
        resources: ExitStack,
        function: str | None = None,
    ) -> "Subject":
        """Loads an artifact until `resources` is closed. The first call's outputs are written to `output`."""
        outlasting, others = resources.enter_context(ExitStack()), worker_threads()
        model = resources.enter_context(load(path, threads, verify=verify))
        model = model if function is None else model[function]
        workers, ports = worker_threads() - others, model.manifest.outputs
        arrays = load_inputs(model.artifact, inputs)
        results = model.run(copies(arrays))
        if output:
            write_tensors(output, results, {port.name: port.dtype for port in ports})
        outputs = [Output(port.name, port.dtype, results[port.name].shape) for port in ports]
        sizes = _dynamic_sizes(model.manifest, arrays, results)
        bench = resources.enter_context(model.bench(arrays))
        return Subject(model, bench, workers, outlasting, arrays, sizes, outputs, inputs_file(inputs), output)

    def timing(self, samples: Samples) -> Timing:
        manifest = self.model.manifest
        return Timing(
            artifact=str(self.model.artifact.path),
            build_id=manifest.build_id,
            device=manifest.device,
            threads=self.model.threads if manifest.device == "cpu" else None,
            sizes=self.sizes,
            inputs_file=str(self.inputs_file) if self.inputs_file else None,
            output_file=str(self.output_file) if self.output_file else None,
            outputs=self.outputs,
            runs=len(samples.latencies_us),
            latency_ms=_latency_ms(samples.latencies_us),
            function=self.model.artifact.function.name if len(manifest.functions) > 1 else None,
        )

    def sample_statements(self) -> SampleCounts:
        """Samples runs of their own, so that no time in the profile includes the sampler's.

        Returns nothing, with a warning, if the system allows no sampling: a profile is worth having without it.
        """
        if self.model.manifest.has_collectives:  # the ranks would not run equally often
            return {}
        try:
            if can_sample_gpu(self.model):
                return sample_gpu(self.model, self.inputs, _SAMPLING_SECONDS, self.bench.time())
            if not can_sample(self.model):
                return {}
            return Sampler(self.model, self.bench, self.workers, self.outlasting).run(_SAMPLING_SECONDS)
        except ToolchainError as error:
            warnings.warn(f"the kernels were not sampled, so their splits are estimates: {error}", stacklevel=2)
            return {}


def _dynamic_sizes(
    manifest: Manifest, inputs: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]
) -> dict[str, int]:
    dimensions: list[tuple[int | str, int]] = []
    for ports, arrays in ((manifest.inputs, inputs), (manifest.outputs, outputs)):
        for port in ports:
            if port.name in arrays:
                dimensions += zip(port.shape, arrays[port.name].shape)
    return solve(dimensions, {symbol.name: symbol.example for symbol in manifest.symbols})


def _latency_ms(times_us: Sequence[float]) -> Latency:
    return Latency(
        median=statistics.median(times_us) / 1e3,
        p99=float(np.percentile(times_us, 99)) / 1e3,
        min=min(times_us) / 1e3,
        mean=statistics.fmean(times_us) / 1e3,
    )

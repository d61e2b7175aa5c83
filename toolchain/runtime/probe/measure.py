"""The ceilings of the device that a loaded model runs on."""

from collections.abc import Collection

from toolchain.artifact import members
from toolchain.errors import ArtifactError
from toolchain.runtime.model import Model
from toolchain.runtime.probe.cpu import measure_cpu
from toolchain.runtime.probe.cuda import measure_cuda
from toolchain.trace.profile.roofline import Ceilings


def measure_ceilings(model: Model, arithmetic: Collection[str], footprint: int, device_index: int = 0) -> Ceilings:
    """`footprint` is the largest working set whose bandwidth is of interest."""
    artifact = model.artifact
    if members.BUFFERS not in artifact.members:
        raise ArtifactError(f"{artifact.path} was built by an earlier tc: build it again")
    if model.manifest.device == "cuda":
        return measure_cuda(device_index, arithmetic, footprint)
    return measure_cpu(artifact.read(members.PROBE), model.threads, arithmetic, footprint)

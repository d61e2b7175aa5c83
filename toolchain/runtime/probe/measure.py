"""The ceilings of the device that a loaded model runs on."""

import os
from collections.abc import Collection

from toolchain.artifact import members
from toolchain.errors import ArtifactError
from toolchain.runtime.model import Model
from toolchain.runtime.probe.cpu import measure_cpu, processor_name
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


def describe_machine(device: str, ceilings: Ceilings | None) -> str:
    """Returns what two machines must have in common for their times to be compared. A host's name is no part of it."""
    memory = round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30)
    host = f"{processor_name()}, {os.cpu_count()} processors, {memory} GiB"
    return f"{ceilings.processor} beside {host}" if device == "cuda" and ceilings else host

"""`toolchain.list_weights` and `toolchain.replace_weights`. Neither needs PyTorch or a compiler."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec

from toolchain.artifact import members
from toolchain.artifact.elements import ITEM_BYTES
from toolchain.artifact.reader import Artifact
from toolchain.artifact.weight_table import WeightTable
from toolchain.errors import ArtifactError, OptionError
from toolchain.tools.arguments import PathArgument, as_path, reporting_os_errors
from toolchain.tools.destinations import check_artifact_destination
from toolchain.trace.record.json_io import Count, Key

if TYPE_CHECKING:
    from toolchain.runtime.named_tensors import TensorSource


class Weight(msgspec.Struct, frozen=True):
    name: str  # in the module's `state_dict`
    tied: list[str]  # its other names
    dtype: str
    shape: tuple[Count, ...]
    bytes: Count  # as the module has it
    keys: list[Key]  # the launches that read it, or what is made from it
    needs: list[str]  # the weights that it is folded with, and that a replacement must bring too


class WeightList(msgspec.Struct, frozen=True):
    artifact: str
    replaceable: bool
    weights: list[Weight]


class Replacement(msgspec.Struct, frozen=True):
    artifact: str  # the new one
    given: list[str]
    changed: list[str]  # those whose values differ from the old artifact's


@reporting_os_errors()
def list_weights(path: PathArgument) -> WeightList:
    """Returns the tensors of the module's `state_dict`, with the launches that read each. No code is loaded."""
    with Artifact(as_path("path", path)) as artifact:
        table = artifact.weight_table()
        if table is None:
            advice = "build it again" if artifact.manifest.provenance else "build it at provenance level 1 or 2"
            raise ArtifactError(f"{artifact.path} does not list its weights: {advice}, or with --replaceable")
        return WeightList(str(artifact.path), artifact.manifest.replaceable, list(_weights(artifact, table)))


def _weights(artifact: Artifact, table: WeightTable) -> Iterator[Weight]:
    readers = _readers(artifact)
    handles: dict[int, set[int]] = defaultdict(set)
    partners: dict[int, set[int]] = defaultdict(set)
    for block in table.blocks:
        for position in block.weights:
            handles[position] |= readers[block.offset]
            partners[position].update(() if block.is_separable else block.weights)
    for position, weight in enumerate(table.weights):
        yield Weight(
            weight.names[0],
            list(weight.names[1:]),
            weight.dtype,
            weight.shape,
            math.prod(weight.shape) * ITEM_BYTES[weight.dtype],
            [artifact.manifest.launches[handle - 1].key for handle in sorted(handles[position])],
            [table.weights[other].names[0] for other in sorted(partners[position] - {position})],
        )


def _readers(artifact: Artifact) -> dict[int, set[int]]:
    """Returns the handles that use each block, by its offset in weights.bin, which ends with the initial state."""
    readers: dict[int, set[int]] = defaultdict(set)
    starts = {"weight": 0, "state": artifact.members[members.WEIGHTS].bytes - artifact.manifest.state_bytes}
    table = artifact.buffer_table()
    for handle, launch in enumerate(table.launches if table else (), 1):
        for buffer in (table.buffers[position] for position in launch.operands if table):
            if buffer.space in starts and isinstance(buffer.place, int):
                offset = starts[buffer.space] + buffer.place
                if buffer.space == "weight" or offset >= artifact.manifest.weight_bytes:  # blank state is not stored
                    readers[offset].add(handle)
    return readers


@reporting_os_errors()
def replace_weights(path: PathArgument, weights: "TensorSource", output: PathArgument) -> Replacement:
    """Writes a copy of a replaceable artifact with new weights, and its trace folder. This runs the artifact's code.

    weights: some or all, by their `state_dict` names: tensors or arrays, a .safetensors file, or a folder of those.
    output: the new artifact. It may be `path` itself.
    """
    from toolchain.tools.weight_replacement import write_replaced  # it imports the runtime and NumPy

    new = as_path("output", output)
    check_artifact_destination(new, [weights] if isinstance(weights, str | os.PathLike) else [], OptionError)
    with Artifact(as_path("path", path)) as artifact:
        given, changed = write_replaced(artifact, weights, new)
    return Replacement(str(new), given, changed)

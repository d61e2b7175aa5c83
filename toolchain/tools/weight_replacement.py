"""Copies an artifact, and makes anew the blocks of weights.bin that depend on the given weights."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from zlib_ng.zlib_ng import crc32

from toolchain.artifact import members
from toolchain.artifact.reader import Artifact
from toolchain.artifact.tensor_files.formats import StoredTensor
from toolchain.artifact.weight_table import WeightTable, with_checksum
from toolchain.artifact.writer import ArtifactWriter
from toolchain.errors import ArtifactError
from toolchain.runtime.named_tensors import TensorSource
from toolchain.runtime.weights import BlockPreparer, checked_weights, replaceable_table
from toolchain.trace.record.folder import trace_folder
from toolchain.trace.record.json_io import encode


def write_replaced(artifact: Artifact, source: TensorSource, output: Path) -> tuple[list[str], list[str]]:
    """Returns the names of the weights that were given, and of those among them that differ from the old."""
    table = replaceable_table(artifact)
    given = checked_weights(table, source)
    if artifact.manifest.machine != os.uname().machine:
        raise ArtifactError(
            f"{artifact.path} prepares weights with its own code, which needs {artifact.manifest.machine}"
        )
    artifact.verify(members.WEIGHTS)  # the copy gets a new checksum, which would hide any damage
    weights = list(table.weights)
    for position, tensor in given.items():
        raw = np.ascontiguousarray(tensor.array).reshape(-1).view(np.uint8)
        weights[position] = replace(weights[position], crc32=crc32(raw))

    library, summary = artifact.read(members.LIBRARY), artifact.manifest.quantization
    with BlockPreparer(library) as preparer, ArtifactWriter(output) as writer:
        checksum = writer.add_aligned(members.WEIGHTS, _weight_chunks(artifact, table, given, preparer))
        for name in artifact.members:
            if name == members.LIBRARY:
                writer.add(name, with_checksum(library, table.checksum_places, checksum), executable=True)
            elif name == members.WEIGHT_TABLE:
                writer.add(name, encode(replace(table, weights=tuple(weights))))
            elif name == members.MANIFEST and summary and summary.error is not None:  # that of the old weights
                unmeasured = replace(summary, error=None, error_is_measured=False)
                writer.add(name, encode(replace(artifact.manifest, quantization=unmeasured)))
            elif name not in (members.WEIGHTS, members.CHECKSUMS):
                writer.add(name, artifact.read(name))
        for name, data in _trace_files(artifact).items():
            writer.add_beside(trace_folder(output) / name, data)
    names = {position: weights[position].names[0] for position in sorted(given)}
    return list(names.values()), [name for k, name in names.items() if weights[k] != table.weights[k]]


def _weight_chunks(
    artifact: Artifact, table: WeightTable, given: Mapping[int, StoredTensor], preparer: BlockPreparer
) -> Iterator[bytes | memoryview]:
    copied = 0
    for number, block in enumerate(table.blocks):
        if tensors := {table.weights[k].names[0]: given[k] for k in block.weights if k in given}:
            yield from artifact.read_part(members.WEIGHTS, copied, block.offset)
            copied = block.offset + block.bytes
            data = np.empty(block.bytes, np.uint8)
            if len(tensors) < len(block.weights):
                data.data[:] = b"".join(artifact.read_part(members.WEIGHTS, block.offset, copied))
            preparer.prepare(number, tensors, data)
            yield data.data
    yield from artifact.read_part(members.WEIGHTS, copied, artifact.members[members.WEIGHTS].bytes)


def _trace_files(artifact: Artifact) -> dict[str, bytes]:
    """The trace does not depend on the weights. A build of level 0 may have come without it."""
    trace = artifact.trace()
    return trace.files(artifact.manifest.build_id) if trace else {}

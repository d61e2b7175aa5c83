"""Checks new weights against a replaceable artifact, and has its library prepare them."""

import ctypes
from collections.abc import Mapping

import numpy as np

from toolchain.artifact.reader import Artifact
from toolchain.artifact.tensor_files.formats import StoredTensor
from toolchain.artifact.weight_table import WeightTable
from toolchain.errors import ArtifactError, RunError
from toolchain.runtime import abi
from toolchain.runtime.named_tensors import NamedTensors, TensorSource, fitting_tensors, refuse


def replaceable_table(artifact: Artifact) -> WeightTable:
    if not artifact.manifest.replaceable or (table := artifact.weight_table()) is None:
        raise ArtifactError(
            f"the weights of {artifact.path} are fixed, since its code may depend on their values: "
            "build it with --replaceable, or replaceable=True"
        )
    return table


def checked_weights(table: WeightTable, source: TensorSource) -> dict[int, StoredTensor]:
    """Returns the new weights by their positions in the table, or raises an InputError that lists all that is wrong."""
    positions = {name: position for position, weight in enumerate(table.weights) for name in weight.names}
    tensors, problems = fitting_tensors(source, {name: table.weights[k] for name, k in positions.items()}, "weight")
    given: dict[int, str] = {}
    for name, tensor in tensors.items():
        first = given.setdefault(positions[name], name)
        if first != name and not _are_equal(tensors[first].array, tensor.array):
            problems.append(
                f"{first!r} and {name!r} are one tensor in this build, but differ: build it with them untied"
            )
    needed: dict[int, int] = {}
    for block in table.blocks:
        if not block.is_separable and (present := [k for k in block.weights if k in given]):
            needed |= {k: present[0] for k in block.weights if k not in given}
    for position, other in needed.items():
        problems.append(f"{table.weights[position].names[0]!r} is needed too, since it is folded with {given[other]!r}")
    refuse(problems, "the weights do not fit the model")
    return {position: tensors[name] for position, name in given.items()}


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    if first.__array_interface__ == second.__array_interface__:
        return True
    ours, theirs = (np.ascontiguousarray(array).reshape(-1).view(np.uint8) for array in (first, second))
    return np.array_equal(ours, theirs)


class BlockPreparer:
    """A context manager that holds a model's library, with no instance of it."""

    def __init__(self, library: bytes) -> None:
        self._library = abi.open_library(library)

    def __enter__(self) -> "BlockPreparer":
        return self

    def __exit__(self, *error: object) -> None:
        abi.close_library(self._library)

    def prepare(self, block: int, weights: Mapping[str, StoredTensor], data: np.ndarray) -> None:
        """Makes a block in `data`. That must hold its old bytes, unless all the block's weights are given."""
        tensors, error = NamedTensors(weights), abi.Error()
        if self._library.tc_model_prepare_block(block, *tensors.arguments, data.ctypes.data, ctypes.byref(error)):
            raise RunError(error.message.decode(errors="replace"))

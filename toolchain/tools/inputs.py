"""The inputs on which `profile` and `verify` run an artifact."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from toolchain.artifact.elements import NARROW_FLOATS
from toolchain.artifact.reader import Artifact
from toolchain.errors import ArtifactError
from toolchain.runtime.input_files import read_inputs
from toolchain.tools.arguments import PathArgument, as_path

InputsArgument = PathArgument | Mapping[str, object]  # a file, or arrays and tensors by input name


def inputs_file(inputs: InputsArgument | None) -> Path | None:
    return None if inputs is None or isinstance(inputs, Mapping) else as_path("inputs", inputs)


def load_inputs(artifact: Artifact, inputs: InputsArgument | None) -> dict[str, np.ndarray]:
    """Returns the given inputs by name, or else the example that the artifact stores."""
    if isinstance(inputs, Mapping):
        return {name: _as_numpy(value) for name, value in inputs.items()}
    if inputs is not None:
        return read_inputs(as_path("inputs", inputs), artifact.manifest)
    example = artifact.example_inputs()
    if example is None:
        raise ArtifactError(f"{artifact.path} holds no example inputs: give some with --inputs")
    return example


def copies(inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns copies, for a call that must leave the inputs alone although the model may write to them."""
    return {name: np.array(array) for name, array in inputs.items()}


def _as_numpy(value: object) -> np.ndarray:
    if not hasattr(value, "detach"):
        return np.asarray(value)
    tensor = value.detach().cpu().resolve_conj().resolve_neg()
    # NumPy has no bfloat16 or float8. Such an input takes float32, which holds its values exactly.
    return (tensor.float() if str(tensor.dtype).removeprefix("torch.") in NARROW_FLOATS else tensor).numpy()

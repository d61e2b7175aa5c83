"""The option `calibrate` of `torch.compile`. It holds the model's inputs, which a graph's are not always."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from toolchain.artifact.tensor_files.values import read_value
from toolchain.compiler.ir.data import tensor_bytes
from toolchain.compiler.pytorch.internals import private
from toolchain.errors import BuildError


def check_whole(module: fx.GraphModule) -> None:
    if (reason := private(module, "compile_subgraph_reason")).graph_break:
        cause = reason.reason.strip().partition("\n")[0]
        raise BuildError(
            f"calibrate needs the model as one graph, and Dynamo breaks it ({cause}): remove the break, "
            "which fullgraph=True shows, or leave calibrate out"
        )


def check_named(data: object, exported: ExportedProgram) -> None:
    """A graph takes its inputs in the order in which it reads them, so positions could mix them up."""
    names = [str(name) for name in exported.graph_signature.user_inputs]
    if data is None or len(names) < 2:
        return
    value = read_value(data) if isinstance(data, Path) else data
    calls = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(call, Mapping) and "arr_0" not in call for call in calls):
        raise BuildError(f"with torch.compile, calibrate takes each call as a dict with the keys {', '.join(names)}")


def data_digest(data: object) -> bytes:
    """Hashes a file, or tensors in containers."""
    if isinstance(data, Path):
        return hashlib.sha256(data.read_bytes() if data.is_file() else b"").digest()
    leaves, structure = pytree.tree_flatten(data)
    digest = hashlib.sha256(str(structure).encode())
    for leaf in leaves:
        if isinstance(leaf, Mapping):  # of a class that PyTorch does not know, such as a tokenizer's result
            digest.update(data_digest(dict(leaf)))
        elif isinstance(leaf, torch.Tensor | np.ndarray):
            digest.update(repr((leaf.dtype, leaf.shape)).encode())
            digest.update(leaf.tobytes() if isinstance(leaf, np.ndarray) else tensor_bytes(leaf))
        else:
            digest.update(repr(leaf).encode())
    return digest.digest()

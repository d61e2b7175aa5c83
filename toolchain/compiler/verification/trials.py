"""Compares a loaded artifact with the eager model, on its example and on new inputs."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from toolchain.artifact.manifest import Manifest, Port, Tree
from toolchain.compiler.verification.closeness import Comparison, compare
from toolchain.compiler.verification.eager import Eager, exact_inference
from toolchain.errors import InputError, RunError
from toolchain.runtime.model import Model

MUTATED = " (mutated)"  # after the name of an input that is compared

_HALF_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "complex32": 1e-2}


@dataclass(frozen=True)
class Trial:
    name: str
    sizes: Mapping[str, int]
    inputs: Sequence[torch.Tensor]
    status: str  # "passed", "failed" or "skipped"
    outputs: Sequence[Comparison] = ()
    note: str = ""
    raised: bool = False  # the artifact did, and eager did not


def verify(
    model: Model,
    eager: Eager,
    example: Mapping[str, np.ndarray],
    trials: int,
    seed: int,
    tolerance: float,
) -> Iterator[Trial]:
    """The example's trial, then `trials` more. Both models keep their state from one to the next."""
    manifest = model.manifest
    model.run({name: np.array(array) for name, array in example.items()})  # refuses an example that does not fit
    model.reset()
    first = [_tensor(example[port.name], port) for port in manifest.inputs]
    generator = torch.Generator().manual_seed(seed)
    for number in range(trials + 1):
        sizes = _sizes(manifest, first, number, random.Random(f"{seed} {number}"))
        inputs = first
        if number:
            inputs = [_like(tensor, _shape(port, sizes), generator) for tensor, port in zip(first, manifest.inputs)]
        if number > 1:
            inputs = [_padded(x, generator) if "mask" in port.name else x for x, port in zip(inputs, manifest.inputs)]
        outcome = _trial(model, eager, inputs, tolerance, optional=number > 0)
        yield Trial(f"new inputs {number}" if number else "example", sizes, inputs, *outcome)


def _tensor(array: np.ndarray, port: Port) -> torch.Tensor:
    plain = array.astype(np.float32) if port.dtype == "bfloat16" else array.astype(array.dtype.newbyteorder("="))
    return torch.from_numpy(plain).to(getattr(torch, port.dtype))


def _sizes(manifest: Manifest, first: Sequence[torch.Tensor], number: int, chooser: random.Random) -> dict[str, int]:
    """The example's sizes, then the smallest, then random ones of up to twice the example's."""
    given = {dim: n for port, tensor in zip(manifest.inputs, first) for dim, n in zip(port.shape, tensor.shape)}
    sizes = {}
    for symbol in manifest.symbols:
        if not symbol.from_data:
            example = given.get(symbol.name, symbol.example)
            low = max(symbol.min or 1, 1)
            high = max(low, 2 * example + 1 if symbol.max is None else min(symbol.max, 2 * example + 1))
            sizes[symbol.name] = (example, low)[number] if number < 2 else chooser.randint(low, high)
    return sizes


def _shape(port: Port, sizes: Mapping[str, int]) -> list[int]:
    # The formulas come from an artifact whose native code is already running in this process.
    return [size if isinstance(size, int) else eval(size, {}, dict(sizes)) for size in port.shape]


def _like(example: torch.Tensor, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    """New values that the model is likely to accept: ids stay in range, masks stay masks, and signs are kept."""
    count, values = math.prod(shape), example.flatten()
    if not values.numel():
        return torch.zeros(shape, dtype=example.dtype)
    order = torch.randperm(max(count, values.numel()), generator=generator)[:count] % values.numel()
    drawn = (values if values.dtype.is_signed else values.long())[order].to(example.dtype).reshape(shape)
    if not (example.is_floating_point() or example.is_complex()):
        return drawn
    if not values.any():
        return torch.randn(shape, generator=generator).to(example.dtype)
    return (drawn * (1 - torch.rand(shape, generator=generator) / 2)).to(example.dtype)


def _padded(mask: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """A mask of ones, as most examples have, masks nothing and so tests nothing. This one ends each row early."""
    if mask.dim() != 2 or mask.shape[1] < 2 or not bool((mask == 1).all()):
        return mask
    lengths = torch.randint(1, mask.shape[1], (mask.shape[0], 1), generator=generator)
    return (torch.arange(mask.shape[1]) < lengths).to(mask.dtype)


def _trial(
    model: Model,
    eager: Eager,
    inputs: Sequence[torch.Tensor],
    tolerance: float,
    optional: bool,
) -> tuple[str, list[Comparison], str, bool]:
    manifest = model.manifest
    ours, theirs = [tensor.clone() for tensor in inputs], eager.copies(inputs)
    failure = None
    try:
        outputs = model.run({port.name: tensor for port, tensor in zip(manifest.inputs, ours)})
    except RunError as error:
        if isinstance(error, InputError) and optional:
            return "skipped", [], f"the sizes are outside what was exported: {error}", False
        failure = error
    try:
        args, kwargs = eager.arguments(manifest, theirs)
        with exact_inference():
            result = eager.module(*args, **kwargs)
    except Exception as error:
        reason = f"eager rejects these inputs: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        return "skipped" if optional else "failed", [], reason, False
    if failure:
        return "failed", [], f"the artifact fails where eager does not: {failure}", True
    try:
        expected = dict(_leaves(manifest.result, result))
    except (LookupError, AttributeError, TypeError, ValueError):
        return "failed", [], "eager's result has another structure than the artifact's", False

    pairs = [(port.name, outputs[port.name], expected[k]) for k, port in enumerate(manifest.outputs) if k in expected]
    pairs += [(port.name + MUTATED, a, b) for port, a, b in zip(manifest.inputs, ours, theirs) if port.mutated]
    comparisons = [compare(name, torch.as_tensor(got), want, tolerance) for name, got, want in pairs]
    return "passed" if all(one.passed for one in comparisons) else "failed", comparisons, "", False


def default_tolerance(manifest: Manifest, eager: Eager) -> float:
    """That of the model's narrowest type, since its rounding reaches every output."""
    usual = 1e-2 if manifest.tf32 else 1e-3 if manifest.device == "cuda" else 1e-4
    usual = max(usual, 1e-3 * (manifest.math == "fast"), 0.1 * bool(manifest.quantize))
    dtypes = eager.dtypes.union(port.dtype for port in manifest.inputs + manifest.outputs)
    return max([usual, *(_HALF_TOLERANCES.get(dtype, 0) for dtype in dtypes)])


def _leaves(tree: Tree, value: Any) -> Iterator[tuple[int, Any]]:
    """Eager's result, by the position of the artifact's output that each part should equal."""
    if tree["kind"] in ("tensor", "scalar"):
        yield tree["index"], value
    elif tree["kind"] != "constant":
        if isinstance(value, tuple | list):
            parts = list(value)
        else:
            parts = [value[key] if isinstance(value, Mapping) else getattr(value, key) for key in tree["keys"]]
        for item, part in zip(tree["items"], parts, strict=True):
            yield from _leaves(item, part)

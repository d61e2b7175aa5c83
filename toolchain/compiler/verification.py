"""Compares a loaded artifact with the eager model, on its example and on new inputs."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from toolchain.artifact.manifest import Manifest, Port, Tree
from toolchain.compiler.frontend.sources import load_model
from toolchain.errors import BuildError, InputError, RunError
from toolchain.runtime.model import Model
from toolchain.runtime.structure import result_builder

_HALF_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "complex32": 1e-2}


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float | None  # relative L2, or the fraction of unequal elements; None if the two cannot be compared
    tolerance: float
    passed: bool
    note: str = ""


@dataclass(frozen=True)
class Trial:
    name: str
    sizes: Mapping[str, int]
    status: str  # "passed", "failed" or "skipped"
    outputs: Sequence[Comparison] = ()
    note: str = ""


@dataclass(frozen=True)
class Eager:
    module: torch.nn.Module
    device: torch.device
    dtypes: frozenset[str]  # of its weights and its own example inputs


def load_eager(source: str, manifest: Manifest, example: Mapping[str, np.ndarray], dtype: str | None) -> Eager:
    """The source as the artifact was built from it. What `--input` and `--dtype` said shows in the signature."""
    ports = (port for port in manifest.inputs if port.name in example)
    signature = [f"{port.name}={'x'.join(map(str, example[port.name].shape))}:{port.dtype}" for port in ports]
    inputs = signature if source.startswith("hf:") else []  # such a model is given only the arguments that are named
    try:
        eager = _load(source, inputs, dtype)
    except BuildError as error:
        if inputs:
            raise
        inputs = signature
        try:
            eager = _load(source, inputs, dtype)
        except BuildError:
            raise error from error.__cause__
    floats = {port.dtype for port in manifest.inputs + manifest.outputs if "float" in port.dtype}
    if dtype is None and len(floats) == 1 and not floats & eager.dtypes:
        with suppress(BuildError):  # an exported program cannot be converted, so it was not
            return _load(source, inputs, floats.pop())
    return eager


def _load(source: str, inputs: Sequence[str], dtype: str | None) -> Eager:
    found = load_model(source, inputs, dtype)
    exported = isinstance(found, torch.export.ExportedProgram)
    module, call = (found.module(), found.example_inputs) if exported else (found[0], found[1:])
    own = [] if inputs else pytree.tree_leaves(call)  # inputs made from the artifact say nothing about the source
    tensors = [leaf for leaf in own if isinstance(leaf, torch.Tensor)] + list(module.parameters())
    device = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), torch.device("cpu"))
    return Eager(module, device, frozenset(str(tensor.dtype).removeprefix("torch.") for tensor in tensors))


def verify(
    model: Model,
    eager: Eager,
    example: Mapping[str, np.ndarray],
    trials: int,
    seed: int,
    tolerance: float | None,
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
        status, outputs, note = _trial(model, eager, inputs, tolerance, optional=number > 0)
        yield Trial(f"new inputs {number}" if number else "example", sizes, status, outputs, note)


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
    tolerance: float | None,
    optional: bool,
) -> tuple[str, list[Comparison], str]:
    manifest = model.manifest
    ours, theirs = [tensor.clone() for tensor in inputs], [tensor.to(eager.device, copy=True) for tensor in inputs]
    failure = None
    try:
        outputs = model.run({port.name: tensor for port, tensor in zip(manifest.inputs, ours)})
    except RunError as error:
        if isinstance(error, InputError) and optional:
            return "skipped", [], f"the sizes are outside what was exported: {error}"
        failure = error
    try:
        args = [result_builder(tree, True)(theirs) for _, tree in manifest.positional]
        kwargs = {name: result_builder(tree, True)(theirs) for name, tree in manifest.keywords}
        with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            result = eager.module(*args, **kwargs)
    except Exception as error:
        reason = f"eager rejects these inputs: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        return "skipped" if optional else "failed", [], reason
    if failure:
        return "failed", [], f"the artifact fails where eager does not: {failure}"
    try:
        expected = dict(_leaves(manifest.result, result))
    except (LookupError, AttributeError, TypeError, ValueError):
        return "failed", [], "eager's result has another structure than the artifact's"

    pairs = [(port.name, outputs[port.name], expected[k]) for k, port in enumerate(manifest.outputs) if k in expected]
    pairs += [(f"{port.name} (mutated)", a, b) for port, a, b in zip(manifest.inputs, ours, theirs) if port.mutated]
    limit = _default_tolerance(manifest, eager) if tolerance is None else tolerance
    comparisons = [_compare(name, torch.as_tensor(got), want, limit) for name, got, want in pairs]
    return "passed" if all(one.passed for one in comparisons) else "failed", comparisons, ""


def _default_tolerance(manifest: Manifest, eager: Eager) -> float:
    """That of the model's narrowest type, since its rounding reaches every output."""
    usual = 1e-2 if manifest.tf32 else 1e-3 if manifest.device == "cuda" else 1e-4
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


def _compare(name: str, got: torch.Tensor, want: Any, tolerance: float) -> Comparison:
    if isinstance(want, bool | int | float):
        want = torch.tensor(want, dtype=got.dtype)
    if not isinstance(want, torch.Tensor):
        return Comparison(name, None, tolerance, False, f"eager gives a {type(want).__name__}")
    got, want = got.cpu(), want.cpu()
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        ours, theirs = (f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in (got, want))
        return Comparison(name, None, tolerance, False, f"it is {ours}, and eager's is {theirs}")
    if not (want.is_floating_point() or want.is_complex()):
        unequal = int((got != want).sum())
        note = f"{unequal} of {want.numel()} elements differ" if unequal else ""
        return Comparison(name, unequal / max(want.numel(), 1), 0.0, not unequal, note)

    got, want = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in (got, want))
    got, want = got.double(), want.double()
    finite = got.isfinite() & want.isfinite()
    if misplaced := int((~finite & (got != want) & ~(got.isnan() & want.isnan())).sum()):
        return Comparison(name, None, tolerance, False, f"NaN or infinity differs from eager's in {misplaced} elements")
    got, want = got[finite], want[finite]
    scale = float(want.abs().max()) if want.numel() else 0.0  # keeps the squares of huge values finite
    error = float(((got - want) / scale).norm() / (want / scale).norm()) if scale else float(got.norm())
    return Comparison(name, error, tolerance, error <= tolerance)

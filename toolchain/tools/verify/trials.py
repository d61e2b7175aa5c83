"""Compares a loaded artifact with the eager model, on its example and on new inputs."""

import math
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from toolchain.artifact.manifest import Launch, Manifest, Tree
from toolchain.compiler.accuracy.calls import port_tensor
from toolchain.compiler.closeness import Comparison, compare
from toolchain.errors import InputError, RunError
from toolchain.runtime.call_structure import dict_key
from toolchain.runtime.model import Model
from toolchain.tools.verify.distributions import SEEDS, Samples
from toolchain.tools.verify.eager import Eager, exact_inference
from toolchain.tools.verify.result import Trial, TrialStatus
from toolchain.trace.record.formulas import evaluate

MUTATED = " (mutated)"  # after the name of an input that is compared

_HALF_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "complex32": 1e-2, "float8_e4m3fn": 5e-2, "float8_e5m2": 1e-1}
# One layer's rounding gives an error near 0.5% in int8, 1% in w8a8, 4% in fp8 and 8% in int4, and a model has many.
_QUANTIZED_TOLERANCES = {"int8": 0.1, "w8a8": 0.2, "fp8": 0.3, "int4": 0.4}
# Where the model itself quantises a value, a difference in its last bit can move its code by a whole step.
_ROUNDED_ACTIVATIONS = 5e-2


@dataclass(frozen=True)
class TrialRun:
    """A trial, with what is needed to run it again."""

    trial: Trial
    function: str
    inputs: Sequence[torch.Tensor]
    raised: bool  # the artifact raised an error, and eager did not


class _Outcome(NamedTuple):
    status: TrialStatus
    note: str = ""
    outputs: Sequence[Comparison] = ()
    raised: bool = False


def run_trials(
    model: Model, eager: Eager, examples: Sequence[Mapping[str, np.ndarray]], trials: int, seed: int, tolerance: float
) -> Iterator[TrialRun]:
    """Yields each example's trial, then `trials` more like the last. Both models keep their state throughout."""
    manifest = model.manifest
    generator = torch.Generator().manual_seed(seed)
    numbered = [(k, 0) for k in range(len(examples))] + [(len(examples) - 1, k + 1) for k in range(trials)]
    for position, number in numbered:
        first = [port_tensor(examples[position][port.name], port) for port in manifest.inputs]
        sizes = _sizes(manifest, first, number, random.Random(f"{seed} {number}"))
        inputs = first
        if number > 0:
            shapes = ([evaluate(size, sizes) for size in port.shape] for port in manifest.inputs)
            inputs = [_similar(tensor, shape, generator) for tensor, shape in zip(first, shapes)]
        if number > 1:
            inputs = [_padded(x, generator) if "mask" in port.name else x for x, port in zip(inputs, manifest.inputs)]
        compare_call = _compare_draws if manifest.draws_random_numbers else _compare_call
        outcome = compare_call(model, eager, inputs, tolerance, may_skip=number > 0)
        name = f"new inputs {number}" if number else f"example {position + 1}" if examples[1:] else "example"
        function = model.artifact.function.name
        shown = function if len(model.functions) > 1 else None
        trial = Trial(name, sizes, outcome.status, outcome.note, list(outcome.outputs), shown)
        yield TrialRun(trial, function, inputs, outcome.raised)


def _sizes(manifest: Manifest, first: Sequence[torch.Tensor], number: int, chooser: random.Random) -> dict[str, int]:
    """Returns the example's sizes for trial 0, the smallest for trial 1, and then random ones up to twice as large."""
    given = {dim: n for port, tensor in zip(manifest.inputs, first) for dim, n in zip(port.shape, tensor.shape)}
    sizes = {}
    for symbol in manifest.symbols:
        if symbol.from_data:
            continue
        example = given.get(symbol.name, symbol.example)
        low = max(symbol.min or 1, 1)
        high = 2 * example + 1 if symbol.max is None else min(symbol.max, 2 * example + 1)
        if number == 0:
            sizes[symbol.name] = example
        elif number == 1:
            sizes[symbol.name] = low
        else:
            sizes[symbol.name] = chooser.randint(low, max(low, high))
    return sizes


def _similar(example: torch.Tensor, shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    """Draws new values that the model is likely to accept: ids stay in range, masks stay masks, and signs are kept."""
    if example.is_floating_point() and example.element_size() == 1:  # PyTorch has no arithmetic on float8
        return _similar(example.float(), shape, generator).to(example.dtype)
    count, values = math.prod(shape), example.flatten()
    if not values.numel():
        return torch.zeros(shape, dtype=example.dtype)
    order = torch.randperm(max(count, values.numel()), generator=generator)[:count] % values.numel()
    indexable = values if values.dtype.is_signed else values.long()  # PyTorch cannot index every unsigned dtype
    drawn = indexable[order].to(example.dtype).reshape(shape)
    if not (example.is_floating_point() or example.is_complex()):
        ascends = example.dim() == 1 and bool((indexable[1:] >= indexable[:-1]).all())  # as offsets and groups' ends do
        return indexable[order].sort().values.to(example.dtype) if ascends else drawn
    if not values.any():
        return torch.randn(shape, generator=generator).to(example.dtype)
    return (drawn * (1 - torch.rand(shape, generator=generator) / 2)).to(example.dtype)


def _padded(mask: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Ends each row of a mask of ones early. Most examples have such a mask, which hides nothing and tests nothing."""
    if mask.dim() != 2 or mask.shape[1] < 2 or not bool((mask == 1).all()):
        return mask
    lengths = torch.randint(1, mask.shape[1], (mask.shape[0], 1), generator=generator)
    return (torch.arange(mask.shape[1]) < lengths).to(mask.dtype)


def _compare_call(
    model: Model, eager: Eager, inputs: Sequence[torch.Tensor], tolerance: float, may_skip: bool
) -> _Outcome:
    pairs = _call_both(model, eager, inputs, may_skip)
    if isinstance(pairs, _Outcome):
        return pairs
    comparisons = [compare(ours, theirs, tolerance, name) for name, (ours, theirs) in pairs.items()]
    return _outcome([_with_allowed_misses(one, model.manifest, tolerance) for one in comparisons])


def _with_allowed_misses(comparison: Comparison, manifest: Manifest, tolerance: float) -> Comparison:
    """Integers must be equal, unless the build quantised: a fraction of them, such as labels, may then differ."""
    summary = manifest.quantization
    if comparison.tolerance or comparison.error is None or not (summary and summary.quantized_layers):
        return comparison
    allowed = min(summary.max_error or tolerance, tolerance)
    return replace(comparison, tolerance=allowed, passed=comparison.error <= allowed)


def _compare_draws(
    model: Model, eager: Eager, inputs: Sequence[torch.Tensor], tolerance: float, may_skip: bool
) -> _Outcome:
    """Calls both models with many seeds, each time from the initial state."""
    samples: dict[str, Samples] = defaultdict(Samples)
    for seed in range(SEEDS):
        model.reset()
        model.seed(seed)
        with eager.state_kept(), torch.random.fork_rng([eager.device] if eager.device.type == "cuda" else []):
            torch.manual_seed(seed)
            pairs = _call_both(model, eager, inputs, may_skip)
        if isinstance(pairs, _Outcome):
            return pairs
        for name, pair in pairs.items():
            samples[name].add(*pair)
    return _outcome([one.compare(tolerance, name) for name, one in samples.items()])


def _outcome(comparisons: Sequence[Comparison]) -> _Outcome:
    return _Outcome("passed" if all(one.passed for one in comparisons) else "failed", outputs=comparisons)


def _call_both(
    model: Model, eager: Eager, inputs: Sequence[torch.Tensor], may_skip: bool
) -> _Outcome | dict[str, tuple[torch.Tensor, object]]:
    """Returns the artifact's and eager's value of each output. With `may_skip`, either may reject the inputs."""
    manifest = model.manifest
    our_inputs, eager_inputs = [tensor.clone() for tensor in inputs], eager.copies(inputs)
    failure = None
    try:
        outputs = model.run({port.name: tensor for port, tensor in zip(manifest.inputs, our_inputs)})
    except RunError as error:
        if isinstance(error, InputError) and may_skip:
            return _Outcome("skipped", f"the sizes are outside what was exported: {error}")
        failure = error
    try:
        args, kwargs = eager.arguments(manifest, eager_inputs)
        with exact_inference(manifest.needs_grad_mode and eager.program is None):
            result = eager.module(*args, **kwargs)
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        reason = f"eager rejects these inputs: {type(error).__name__}: {first_line}"
        return _Outcome("skipped" if may_skip else "failed", reason)
    if failure:
        return _Outcome("failed", f"the artifact fails where eager does not: {failure}", raised=True)
    try:
        expected = dict(_leaves(manifest.result, result))
    except (LookupError, AttributeError, TypeError, ValueError):
        return _Outcome("failed", "eager's result has another structure than the artifact's")

    pairs = {
        port.name: (torch.as_tensor(outputs[port.name]), expected[position])
        for position, port in enumerate(manifest.outputs)
        if position in expected
    }
    written = zip(manifest.inputs, our_inputs, eager_inputs)
    return pairs | {port.name + MUTATED: (ours, theirs) for port, ours, theirs in written if port.mutated}


def _rounds_activations(launch: Launch) -> bool:
    """Whether a launch multiplies 8-bit inputs, or is named after a quantiser's operator."""
    return bool(re.match(r"(u?int8|float8\w+) x ", launch.precision or "") or re.search(r"_quantize_", launch.name))


def default_tolerance(manifest: Manifest, eager_dtypes: Iterable[str]) -> float:
    """Returns the tolerance of the build's least accurate dtype or option, since its error reaches every output."""
    tolerances = [1e-3 if manifest.device == "cuda" else 1e-4]
    if manifest.math == "fast":
        tolerances.append(1e-3)
    if manifest.tf32:
        tolerances.append(1e-2)
    if any(map(_rounds_activations, manifest.launches)):
        tolerances.append(_ROUNDED_ACTIVATIONS)
    summary = manifest.quantization
    if manifest.quantize and (summary is None or summary.quantized_layers):
        tolerances += [_QUANTIZED_TOLERANCES.get(manifest.quantize, 0.1), (summary and summary.max_error) or 0.0]
    dtypes = {*eager_dtypes, *(port.dtype for port in manifest.inputs + manifest.outputs)}
    return max(tolerances + [_HALF_TOLERANCES[dtype] for dtype in dtypes if dtype in _HALF_TOLERANCES])


def _leaves(tree: Tree, value: object) -> Iterator[tuple[int, object]]:
    """Yields each part of eager's result, with the position of the artifact's output that should equal it."""
    if tree["kind"] in ("tensor", "scalar"):
        yield tree["index"], value
    elif tree["kind"] != "constant":
        if isinstance(value, tuple | list):
            parts = list(value)
        elif isinstance(value, Mapping):
            parts = [value[dict_key(key)] for key in tree["keys"]]
        else:
            parts = [getattr(value, str(key)) for key in tree["keys"]]
        for item, part in zip(tree["items"], parts, strict=True):
            yield from _leaves(item, part)

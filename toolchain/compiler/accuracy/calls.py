"""Finds the calls of a function in data that holds one or many: stacked, joined along the batch, or in a list."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from toolchain.artifact.manifest import Function, Port
from toolchain.errors import InputError
from toolchain.runtime.input_files import InputFinder
from toolchain.trace import units
from toolchain.trace.record.formulas import evaluate, solve

Arrays = Mapping[str, np.ndarray]  # by input name


@dataclass(frozen=True)
class Call:
    function: str
    inputs: Mapping[str, torch.Tensor]  # in the order of the function's inputs, and with their dtypes


# Calls that follow one another, from the model's initial state.
Episode = Sequence[Call]


def make_call(function: Function, arrays: Mapping[str, object]) -> Call:
    return Call(
        function.name, {port.name: port_tensor(np.asarray(arrays[port.name]), port) for port in function.inputs}
    )


def port_tensor(array: np.ndarray, port: Port) -> torch.Tensor:
    """Returns a copy of the array, as a tensor of the input's dtype."""
    is_foreign = array.dtype.kind == "V"  # one of ml_dtypes
    plain = array.astype(np.float32 if is_foreign else array.dtype.newbyteorder("="))
    return torch.from_numpy(plain).to(getattr(torch, port.dtype))


def calls_in(value: object, function: Function) -> list[Call]:
    """`value` is as `read_value` gives it. Raises an InputError if any of it does not fit the function."""
    try:
        return _calls_of(value, function)
    except InputError as error:
        items = _listed_calls(value)
        if not items:
            raise
        as_one_call = error
    if (joined := _joined_samples(items, function)) is not None:
        return _calls_of(joined, function)
    calls = []
    for number, item in enumerate(items, 1):
        try:
            calls += _calls_of(item, function)
        except InputError as error:
            if number == 1 and len(items) == len(function.inputs) and isinstance(item, np.ndarray):
                raise as_one_call from None
            raise InputError(f"in call {number} of {len(items)}: {error}") from None
    return calls


def _joined_samples(items: Sequence[object], function: Function) -> Arrays | None:
    """Returns single samples of one shape as rows, so that they share batches. Any other list gives None."""
    ranks, finder = {port.name: len(port.shape) for port in function.inputs}, InputFinder(function)
    try:
        samples = [finder.given(item) for item in items]
    except InputError:
        return None
    first = samples[0]
    is_alike = len({tuple(sorted((name, x.shape) for name, x in one.items())) for one in samples}) == 1
    if not (first and is_alike) or _fits(first, function):
        return None
    if all(x.ndim == ranks[name] - 1 for name, x in first.items()):
        return {name: np.stack([one[name] for one in samples]) for name in first}
    if all(x.ndim == ranks[name] and x.shape[:1] == (1,) for name, x in first.items()):
        return {name: np.concatenate([one[name] for one in samples]) for name in first}
    return None


def _listed_calls(value: object) -> Sequence[object]:
    if isinstance(value, dict) and list(value) == [f"arr_{k}" for k in range(len(value))]:  # from numpy.savez
        return list(value.values())
    return value if isinstance(value, list | tuple) else ()


def _calls_of(value: object, function: Function) -> list[Call]:
    finder = InputFinder(function)
    given = finder.given(value)
    parts = [given] if _fits(given, function) else list(_split(given, function))
    if not parts or not all(_fits(part, function) for part in parts):
        raise InputError(_misfit(given, function))
    return [make_call(function, finder.with_defaults(part)) for part in parts]


def check_finite(call: Call, which: str) -> None:
    """An additive mask, of 0 and -inf, passes. If it makes a layer's input NaN, that is reported there."""
    for name, x in call.inputs.items():
        values = x.float() if x.is_floating_point() and x.element_size() == 1 else x
        is_mask = (
            values.is_floating_point() and values.dim() > 1 and bool(((values == 0) | (values == -math.inf)).all())
        )
        if (values.is_floating_point() or values.is_complex()) and not is_mask and not values.isfinite().all():
            place = (~values.isfinite()).nonzero()[0].tolist()
            raise InputError(f"input {name!r}{which} has {values[tuple(place)].item()} at {place}: give finite data")


def _fits(arrays: Arrays, function: Function) -> bool:
    ports = [port for port in function.inputs if port.name in arrays]
    if any(arrays[port.name].ndim != len(port.shape) for port in ports):
        return False
    dimensions = [pair for port in ports for pair in zip(port.shape, arrays[port.name].shape)]
    sizes = solve(dimensions, {symbol.name: symbol.example for symbol in function.symbols})
    is_in_range = all(
        (symbol.min or 0) <= sizes[symbol.name] <= (math.inf if symbol.max is None else symbol.max)
        for symbol in function.symbols
        if not symbol.from_data
    )
    return is_in_range and all(evaluate(size, sizes) == actual for size, actual in dimensions)


def _split(given: Arrays, function: Function) -> Iterator[Arrays]:
    """Yields the calls in arrays that are not one call. An input that fits as it is serves every call."""
    ports = {port.name: port for port in function.inputs}
    stacked = {name: array for name, array in given.items() if array.ndim == len(ports[name].shape) + 1}
    if not stacked:
        yield from _batches(given, function)
    elif len(counts := {len(array) for array in stacked.values()}) == 1:
        for k in range(counts.pop()):
            one = {**given, **{name: array[k, ...] for name, array in stacked.items()}}
            yield from [one] if _fits(one, function) else list(_batches(one, function)) or [one]


def _batches(given: Arrays, function: Function) -> Iterator[Arrays]:
    """Cuts rows into batches of the example's size. The last batch is filled up with the first rows."""
    ports = {port.name: port for port in function.inputs if port.name in given and port.shape}
    rows = {
        name: given[name][None] if given[name].ndim < len(port.shape) else given[name] for name, port in ports.items()
    }
    sizes = {symbol.name: symbol.example for symbol in function.symbols}
    misfits = [name for name in rows if not _fits({name: given[name]}, function)]
    if not misfits:
        return
    count, batch = len(rows[misfits[0]]), ports[misfits[0]].shape[0]
    batched = {name: array for name, array in rows.items() if len(array) == count and ports[name].shape[0] == batch}
    size = max(evaluate(batch, sizes), 1)
    for start in range(0, count, size):
        chosen = np.arange(start, start + size) % count
        yield {**given, **{name: array[chosen] for name, array in batched.items()}}


def _misfit(given: Arrays, function: Function) -> str:
    ports = [port for port in function.inputs if port.name in given]
    found = ", ".join(f"{port.name}{list(given[port.name].shape)}" for port in ports)
    wanted = ", ".join(f"{port.name}[{', '.join(map(str, port.shape))}]" for port in ports)
    symbols = (symbol for symbol in function.symbols if not symbol.from_data)
    ranges = "".join(f", with {one.name} {units.size_range(one.min, one.max)}" for one in symbols)
    return (
        f"the shapes are {found}, but the model takes {wanted}{ranges}. "
        "Several calls may be joined along the first dimension, or stacked along a new one"
    )

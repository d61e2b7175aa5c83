"""Checks that a parsed manifest is what its types say and agrees with itself, so that no later code need doubt it."""

from collections.abc import Iterator, Sequence
from typing import Any

from toolchain.artifact import limits
from toolchain.artifact.elements import ITEM_BYTES
from toolchain.artifact.manifest import Manifest, Port
from toolchain.artifact.zip_index import is_plain_name
from toolchain.errors import ArtifactError
from toolchain.trace.record.typecheck import misfit

_PLAIN = (int, float, str, bool, type(None))
_KEYED = ("dict", "namedtuple", "object")


def validate(manifest: Manifest) -> None:
    if place := misfit(manifest):
        raise _malformed(f"{place} has the wrong type")
    for port in (*manifest.inputs, *manifest.outputs):
        _require(port.dtype in ITEM_BYTES, f"{port.name!r} has the unknown dtype {port.dtype!r}")
        _require(len(port.shape) == len(port.strides), f"{port.name!r} has not one stride for each dimension")
    for port in manifest.inputs:
        _require(not port.optional or _is_default(port), f"{port.name!r} has a default that does not fit its dtype")
    for name in ("format_version", "arena_bytes", "weight_bytes", "state_bytes"):
        _require(getattr(manifest, name) >= 0, f"{name} is negative")
    for handle, launch in enumerate(manifest.launches, 1):
        _require(launch.handle == handle and launch.key == f"{launch.name}:{handle}", f"launch {handle} is misnumbered")
        _require(all(1 <= h <= len(manifest.launches) for h in launch.after), f"launch {handle} waits for no launch")
    for kernel in manifest.kernels:
        _require(is_plain_name(kernel.name), f"the kernel name {kernel.name!r} could escape a folder")
    arguments = (*manifest.positional, *manifest.keywords)
    used = [index for _, tree in arguments for index in _leaves(tree, manifest.inputs)]
    _require(sorted(used) == list(range(len(manifest.inputs))), "the arguments do not hold each input once")
    list(_leaves(manifest.result, manifest.outputs))


def _is_default(port: Port) -> bool:
    """Only a signed integer input can be optional."""
    limit = 2 ** (8 * ITEM_BYTES[port.dtype] - 1)
    return port.dtype.startswith("int") and -limit <= port.default < limit


def _malformed(problem: str) -> ArtifactError:
    return ArtifactError(f"its manifest is malformed: {problem}")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise _malformed(problem)


def _leaves(tree: Any, ports: Sequence[Port], depth: int = 0) -> Iterator[int]:
    """Checks the structure of an argument or a result, and gives the index of each tensor in it."""
    if depth > limits.NESTING:
        raise ArtifactError(f"its arguments or results are nested deeper than the limit of {limits.NESTING} levels")
    _require(isinstance(tree, dict) and isinstance(tree.get("kind"), str), "a structure has no kind")
    kind = tree["kind"]
    items = tree.get("items", [])
    _require(isinstance(items, list), f"the items of a {kind!r} are not a list")
    if kind in ("tensor", "scalar"):
        index = tree.get("index")
        _require(type(index) is int and 0 <= index < len(ports), f"a {kind} names no input or output")
        _require(kind == "tensor" or not ports[index].shape, "a scalar has dimensions")
        yield index
    elif kind == "constant":
        fits = tree["float"] in ("inf", "-inf", "nan") if "float" in tree else isinstance(tree.get("value", ()), _PLAIN)
        _require(fits, "a constant has no plain value")
    elif kind in ("tuple", "list", *_KEYED):
        _require("items" in tree, f"a {kind} has no items")
        if kind in _KEYED:
            keys = tree.get("keys")
            _require(isinstance(keys, list) and len(keys) == len(items), f"a {kind} has not one key for each item")
            _require(all(_is_key(key, depth) for key in keys), f"a {kind} has a key that is not a plain value")
        if kind in ("namedtuple", "object"):
            _require(isinstance(tree.get("type"), str), f"a {kind} has no type")
    else:
        raise ArtifactError(f"its arguments or results hold a {kind!r}, which this tc does not know: upgrade tc")
    for item in items:
        yield from _leaves(item, ports, depth + 1)


def _is_key(key: Any, depth: int) -> bool:
    if isinstance(key, list):
        return depth <= limits.NESTING and all(_is_key(part, depth + 1) for part in key)
    return isinstance(key, _PLAIN)

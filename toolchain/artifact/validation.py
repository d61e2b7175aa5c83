"""Checks that the fields of a decoded manifest agree with one another, so that later code can rely on them."""

from collections.abc import Sequence

from toolchain.artifact import limits
from toolchain.artifact.elements import ITEM_BYTES
from toolchain.artifact.manifest import TREE_KINDS, Function, Manifest, PlainValue, Port, Tree
from toolchain.artifact.zip_index import is_plain_name
from toolchain.errors import ArtifactError


def validate(manifest: Manifest) -> None:
    _validate_signature(manifest)
    for function in manifest.functions:
        _validate_signature(function)
    for handle, launch in enumerate(manifest.launches, 1):
        _require(launch.handle == handle and launch.key == f"{launch.name}:{handle}", f"launch {handle} is misnumbered")
        _require(max(launch.after, default=0) <= len(manifest.launches), f"launch {handle} waits for no launch")
    for kernel in manifest.kernels:
        _require(is_plain_name(kernel.name), f"the kernel name {kernel.name!r} could escape a folder")
    starts = [function.first_handle for function in manifest.functions]
    ends = [function.first_handle + function.launch_count for function in manifest.functions]
    _require([*starts, len(manifest.launches) + 1] == [1, *ends], "its functions do not hold each launch once")
    _require(len({function.name for function in manifest.functions}) == len(starts), "two functions have one name")
    for buffer in manifest.state:
        _require(buffer.dtype in ITEM_BYTES, f"{buffer.name!r} has the unknown dtype {buffer.dtype!r}")
    if manifest.generation:
        needed = {"prefill", "decode", "greedy", "sample", *(["encode"] if manifest.generation.start_tokens else [])}
        _require(needed <= {function.name for function in manifest.functions}, "it lacks a function of generation")


def _validate_signature(signature: Manifest | Function) -> None:
    for port in (*signature.inputs, *signature.outputs):
        _require(port.dtype in ITEM_BYTES, f"{port.name!r} has the unknown dtype {port.dtype!r}")
        _require(len(port.shape) == len(port.strides), f"{port.name!r} has not one stride for each dimension")
    for port in signature.inputs:
        _require(not port.optional or _default_fits(port), f"{port.name!r} has a default that does not fit its dtype")
    arguments = (*signature.positional, *signature.keywords)
    used = [index for _, tree in arguments for index in _port_indices(tree, signature.inputs)]
    _require(sorted(used) == list(range(len(signature.inputs))), "the arguments do not hold each input once")
    _port_indices(signature.result, signature.outputs)


def _default_fits(port: Port) -> bool:
    """Returns whether the default is a value of the input's dtype, which must be a signed integer type."""
    limit = 2 ** (8 * ITEM_BYTES[port.dtype] - 1)
    return port.dtype.startswith("int") and -limit <= port.default < limit


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ArtifactError(f"its manifest is malformed: {problem}")


def _port_indices(tree: Tree, ports: Sequence[Port], depth: int = 0) -> list[int]:
    """Checks the structure of an argument or a result, and returns which of `ports` it holds."""
    if depth > limits.NESTING:
        raise ArtifactError(f"its arguments or results are nested deeper than the limit of {limits.NESTING} levels")
    kind = tree["kind"]
    if kind not in TREE_KINDS:
        raise ArtifactError(f"its arguments or results hold a {kind!r}, which this tc does not know: upgrade tc")
    if kind in ("tensor", "scalar", "constant"):
        _require(not tree.get("items"), f"a {kind} has items")
    if kind in ("tensor", "scalar"):
        _require("index" in tree and tree["index"] < len(ports), f"a {kind} names no input or output")
        _require(kind == "tensor" or not ports[tree["index"]].shape, "a scalar has dimensions")
        return [tree["index"]]
    if kind == "constant":
        _require("value" in tree or "float" in tree, "a constant has no plain value")
        return []
    _require("items" in tree, f"a {kind} has no items")
    if kind in ("dict", "namedtuple", "object"):
        _require("keys" in tree and len(tree["keys"]) == len(tree["items"]), f"a {kind} has not one key for each item")
        _require(all(_is_key(key, depth) for key in tree["keys"]), f"a {kind} has a key that is not a plain value")
    if kind in ("namedtuple", "object"):
        _require("type" in tree, f"a {kind} has no type")
    return [index for item in tree["items"] for index in _port_indices(item, ports, depth + 1)]


def _is_key(key: object, depth: int) -> bool:
    if isinstance(key, list):
        return depth <= limits.NESTING and all(_is_key(part, depth + 1) for part in key)
    return isinstance(key, PlainValue)

"""What a buffer should hold after a launch, in terms of pre-grad nodes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from toolchain.compiler.verification.closeness import Comparison, compare
from toolchain.compiler.verification.references import References
from toolchain.trace.record.buffers import BufferTable
from toolchain.trace.record.origins import Fate
from toolchain.trace.record.record import PostGradNode, Provenance


@dataclass(frozen=True)
class Meaning:
    nodes: tuple[str, ...]  # the pre-grad nodes whose value the buffer may be
    finished: tuple[str, ...]  # those with no arithmetic left to do. Only these can prove it wrong
    in_order: bool  # no view follows within them, so that the elements are in PyTorch's order
    siblings: tuple[str, ...]  # calls that were merged into one wide product


def meanings(record: Provenance, table: BufferTable) -> dict[tuple[int, int], Meaning]:
    """By handle and buffer, for the launch that completes a value. Earlier ones write parts, or a scatter's base."""
    order = {name: position for position, name in enumerate(record.post_grad)}
    owners: dict[tuple[int, int], PostGradNode] = {}
    last: dict[str, int] = {}
    for launch, work in zip(record.launches, table.launches):
        for position in (work.operands[k] for k in work.written):
            name = table.buffers[position].node
            if name not in record.post_grad and len(work.written) == 1:  # an output, a state or a branch's result
                name = max(launch.nodes, key=order.__getitem__)
            if name in record.post_grad:
                owners[launch.handle, position], last[name] = record.post_grad[name], launch.handle

    def meaning(node: PostGradNode, handle: int) -> Meaning:
        def later(origin: str) -> list[str]:
            return [record.post_grad[name].op for name in record.pre_to_post[origin] if order[name] > order[node.name]]

        finished = tuple(origin for origin in node.origins if set(later(origin)) <= {"view"})
        operators = {record.pre_grad[origin].op for origin in finished}
        launched = record.origins(record.launch(handle))
        siblings = [one.name for one in launched if one.op in operators and record.fates[one.name] is Fate.COMPUTED]
        return Meaning(node.origins, finished, node.op != "view" and not any(map(later, finished)), tuple(siblings))

    return {key: meaning(node, key[0]) for key, node in owners.items() if last[node.name] == key[0]}


def judge(got: torch.Tensor, meaning: Meaning, known: References, time: int, tolerance: float) -> Comparison | None:
    """Against the nearest of the values that the buffer may be, at its launch's `time`-th call. None if unknown."""
    values = {
        name: known.values[name][time]
        for name in dict.fromkeys((*meaning.nodes, *meaning.siblings))
        if time < len(known.values.get(name, ()))
    }
    found = []
    for name, want, proves in _candidates(values, meaning):
        if want.numel() == got.numel() and _is_inexact(want) == _is_inexact(got):
            closest = _closest(name, got, want, meaning.in_order, tolerance)
            found += [closest] if closest.passed or (proves and known.missing.isdisjoint(meaning.finished)) else []
    return min(found, key=_distance, default=None)


def _candidates(values: dict[str, list[torch.Tensor]], meaning: Meaning) -> Iterator[tuple[str, torch.Tensor, bool]]:
    for name in meaning.nodes:
        yield from ((name, tensor, name in meaning.finished) for tensor in values.get(name, ()))
    beside: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for name in meaning.siblings:
        if len(values.get(name, ())) == 1 and values[name][0].dim():
            beside[tuple(values[name][0].shape[:-1])].append(name)
    for names in beside.values():
        if len(names) > 1:
            yield ", ".join(names), torch.cat([values[name][0] for name in names], -1), True


def _closest(name: str, got: torch.Tensor, want: torch.Tensor, in_order: bool, tolerance: float) -> Comparison:
    """A buffer may be wider than PyTorch's value, which has been rounded since."""
    if got.is_complex() or want.is_complex():
        wide = torch.complex128
    else:
        wide = torch.float64 if want.is_floating_point() else torch.int64
    got, want = got.to(wide), want.to(wide)
    plain = compare(name, got.reshape(want.shape), want, tolerance)
    if plain.passed or wide.is_complex or (in_order and _extents(got) == _extents(want)):
        return plain
    shuffled = compare(name, got.flatten().sort().values, want.flatten().sort().values, tolerance)
    return shuffled if shuffled.passed else replace(plain, error=plain.error and shuffled.error)


def _extents(tensor: torch.Tensor) -> Sequence[int]:
    return [extent for extent in tensor.shape if extent != 1]


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _distance(comparison: Comparison) -> float:
    return float("inf") if comparison.error is None else comparison.error

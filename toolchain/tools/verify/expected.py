"""What a buffer should hold after a launch, in terms of pre-grad nodes."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from msgspec.structs import replace

from toolchain.compiler.closeness import Comparison, compare
from toolchain.tools.verify.node_values import NodeValues
from toolchain.trace.record.buffers import BufferTable
from toolchain.trace.record.origins import Fate
from toolchain.trace.record.record import PostGradNode, Provenance


@dataclass(frozen=True)
class ExpectedValue:
    """The pre-grad nodes whose value a buffer may hold."""

    nodes: tuple[str, ...]
    finished: tuple[str, ...]  # those with no arithmetic left to do. Only these can prove the buffer wrong
    in_order: bool  # no view follows within those nodes, so the elements are in PyTorch's order
    siblings: tuple[str, ...]  # calls that may have been merged into one wide product


class _Candidate(NamedTuple):
    name: str
    value: torch.Tensor
    is_conclusive: bool  # whether a difference from it shows a fault


def expected_values(record: Provenance, table: BufferTable) -> dict[tuple[int, int], ExpectedValue]:
    """Returns them by handle and buffer position, for the launch that completes each value.

    Earlier launches that write the same buffer write only parts of it, or the base of a scatter.
    """
    order = {name: position for position, name in enumerate(record.post_grad)}
    written: dict[tuple[int, int], PostGradNode] = {}
    last_writer: dict[str, int] = {}
    for launch, work in zip(record.launches, table.launches):
        for position in (work.operands[k] for k in work.written):
            name = table.buffers[position].node
            if name not in record.post_grad and len(work.written) == 1:  # an output, a state or a branch's result
                name = max(launch.nodes, key=order.__getitem__)
            if name in record.post_grad:
                written[launch.handle, position] = record.post_grad[name]
                last_writer[name] = launch.handle

    def expect(node: PostGradNode, handle: int) -> ExpectedValue:
        def later_ops(origin: str) -> list[str]:
            return [record.post_grad[name].op for name in record.pre_to_post[origin] if order[name] > order[node.name]]

        free = {"view", "result"} if node.op == "opaque" else {"view"}
        finished = tuple(origin for origin in node.origins if set(later_ops(origin)) <= free)
        in_order = node.op != "view" and not any(map(later_ops, finished))
        operators = {record.pre_grad[origin].op for origin in finished}
        launched = record.origins(record.launch(handle))
        siblings = [one.name for one in launched if one.op in operators and record.fates[one.name] is Fate.COMPUTED]
        return ExpectedValue(node.origins, finished, in_order, tuple(siblings))

    return {
        (handle, position): expect(node, handle)
        for (handle, position), node in written.items()
        if last_writer[node.name] == handle
    }


def compare_buffer(
    got: torch.Tensor, expected: ExpectedValue, eager_values: NodeValues, call: int, tolerance: float
) -> Comparison | None:
    """Compares a buffer with the nearest of the values that it may hold. Returns None if that proves nothing.

    `call` counts the earlier calls of its launch in this run, as in a loop.
    """
    values = {
        name: eager_values.values[name][call]
        for name in dict.fromkeys((*expected.nodes, *expected.siblings))
        if call < len(eager_values.values.get(name, ()))
    }
    source_has_them = eager_values.missing.isdisjoint(expected.finished)
    found = []
    for name, want, is_conclusive in _candidates(values, expected):
        if want.numel() == got.numel() and _is_inexact(want) == _is_inexact(got):
            comparison = _compare_any_layout(name, got, want, expected.in_order, tolerance)
            if comparison.passed or (is_conclusive and source_has_them):
                found.append(comparison)
    return min(found, key=_distance, default=None)


def _candidates(values: dict[str, list[torch.Tensor]], expected: ExpectedValue) -> Iterator[_Candidate]:
    """Yields each node's tensors, and then those of merged products side by side."""
    for name in expected.nodes:
        for tensor in values.get(name, ()):
            yield _Candidate(name, tensor, name in expected.finished)
    by_leading_shape: dict[tuple[int, ...], list[str]] = defaultdict(list)
    for name in expected.siblings:
        if len(values.get(name, ())) == 1 and values[name][0].dim():
            by_leading_shape[tuple(values[name][0].shape[:-1])].append(name)
    for names in by_leading_shape.values():
        if len(names) > 1:
            yield _Candidate(", ".join(names), torch.cat([values[name][0] for name in names], -1), True)


def _compare_any_layout(
    name: str, got: torch.Tensor, want: torch.Tensor, in_order: bool, tolerance: float
) -> Comparison:
    """Where the buffer's elements may be in another order than PyTorch's, the sorted elements are compared too."""
    # The buffer's dtype may be wider than that of PyTorch's value, which has been rounded since.
    if got.is_complex() or want.is_complex():
        wide = torch.complex128
    else:
        wide = torch.float64 if want.is_floating_point() else torch.int64
    got, want = got.to(wide), want.to(wide)
    direct = compare(got.reshape(want.shape), want, tolerance, name)
    if direct.passed or wide.is_complex or (in_order and _extents(got) == _extents(want)):
        return direct
    when_sorted = compare(got.flatten().sort().values, want.flatten().sort().values, tolerance, name)
    if when_sorted.passed:
        return when_sorted
    return direct if direct.error is None else replace(direct, error=when_sorted.error)


def _extents(tensor: torch.Tensor) -> Sequence[int]:
    return [extent for extent in tensor.shape if extent != 1]


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _distance(comparison: Comparison) -> float:
    return float("inf") if comparison.error is None else comparison.error

"""Says in the model's terms why a line made a build slower."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from toolchain.trace import units
from toolchain.trace.query.edits import Edits, result_kind
from toolchain.trace.query.new_work import Work
from toolchain.trace.record import operators
from toolchain.trace.record.origins import Frame
from toolchain.trace.record.record import Provenance

_DTYPES = {"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16", "i64": "int64", "i32": "int32"}


@dataclass
class Blame:
    """All that goes back to one source line."""

    line: Frame | None
    microseconds: float = 0.0
    roots: dict[str, None] = field(default_factory=dict)  # its pre-grad nodes
    work: list[Work] = field(default_factory=list)
    keys: dict[str, None] = field(default_factory=dict)
    added_launches: int = 0
    breaks_fusion: bool = False
    waits: bool = False
    precisions: dict[tuple[str, str], list[str]] = field(default_factory=dict)  # its products, by old and new precision

    def add(self, microseconds: float, work: list[Work], added_launches: int, breaks_fusion: bool) -> None:
        self.microseconds += microseconds
        self.work += work
        self.keys.update(dict.fromkeys(one.key for one in work))
        self.added_launches += added_launches
        self.breaks_fusion |= breaks_fusion

    def time_of(self, node: str) -> float:
        return self._times[node]

    @cached_property
    def _times(self) -> dict[str, float]:
        times: dict[str, float] = defaultdict(float)
        for work in self.work:
            times[work.node] += work.microseconds
        return times


def reason_for(blame: Blame, record: Provenance, edits: Edits) -> str:
    if blame.precisions and not any(map(edits.is_edit, blame.roots)):
        changes = (f"{_operators(record, names)} from {old} to {new}" for (old, new), names in blame.precisions.items())
        return f"this line is as it was, but the precision changed: {'; '.join(changes)}"
    clauses = [*_changes_of_tensors(blame, record, edits), *_changes_of_layout(blame, record)]
    clauses = clauses or list(_changes_of_shape(blame, record, edits))
    if not clauses and (added := [name for name in blame.roots if not edits.counterpart(name)]):
        clauses.append(f"adds {_operators(record, sorted(added, key=lambda name: -blame.time_of(name)))}")
    elif not clauses and (edited := [name for name in blame.roots if edits.is_edit(name)]):
        clauses.append(f"calls {_operators(record, edited)} with other arguments")
    if any(work.statement.op == "fallback" for work in blame.work):
        clauses.append("calls back into PyTorch")
    if blame.waits:
        clauses.append("makes the host wait for the GPU")
    if blame.breaks_fusion:
        clauses.append("breaks a fusion")
    if blame.added_launches > 0:
        clauses.append("adds a launch" if blame.added_launches == 1 else f"adds {blame.added_launches} launches")
    if clauses:
        return f"this line {'; it '.join(clauses)}"
    own = _operators(record, blame.roots)
    if any(work.statement.op == "store" for work in blame.work) and len(blame.work) == len(blame.keys):
        return f"the result of {own} is now stored, since something else reads or returns it"
    if blame.work:
        return f"this line is as it was, but {own} now does more work: its operands, or the build's options, changed"
    return f"this line is as it was, but {own} is slower: its data, or the code generated for it, changed"


def _changes_of_tensors(blame: Blame, record: Provenance, edits: Edits) -> Iterator[str]:
    nodes = dict.fromkeys([*blame.roots, *(work.node for work in blame.work if work.node)])
    retyped: dict[str, list[str]] = {}
    grown: dict[str, float] = {}
    for name in nodes:
        after, before = result_kind(record.pre_grad[name]), edits.counterpart(name)
        if after.dtype != (result_kind(before).dtype if before else after.dtype.replace("f64", "")):
            retyped.setdefault(_DTYPES.get(after.dtype, after.dtype), []).append(name)
        elif before and after.elements > (elements := result_kind(before).elements) > 0:
            grown[name] = after.elements / elements
    for dtype, names in retyped.items():
        yield f"makes {_operators(record, [name for name in names if name not in blame.roots] or names)} {dtype}"
    if grown:
        largest = max(grown, key=grown.__getitem__)
        before = edits.counterpart(largest)
        assert before is not None
        change = f"{before.result} -> {record.pre_grad[largest].result}"
        yield f"makes {_operators(record, grown)} {round(grown[largest], 1):g} times as large ({change})"


def _changes_of_shape(blame: Blame, record: Provenance, edits: Edits) -> Iterator[str]:
    """Speaks of the node with the most new work, if the line has only given its operand another shape."""
    node = max((work.node for work in blame.work), key=blame.time_of, default="")
    if node not in blame.roots and edits.reshaper(node) in blame.roots and (operand := edits.reshaped_operand(node)):
        change = f"{operand[0].result} -> {operand[1].result}"
        yield f"changes the shape on which {_operators(record, [node])} works ({change})"


def _changes_of_layout(blame: Blame, record: Provenance) -> Iterator[str]:
    total = sum(work.microseconds for work in blame.work)
    apart = [work for work in blame.work if work.statement.access in ("strided", "gathered") and work.node]
    if apart and sum(work.microseconds for work in apart) > total / 5:
        worst = max(apart, key=lambda work: work.microseconds)
        op, verb = record.pre_grad[worst.node].op, worst.statement.op
        if operators.reorders(op):
            is_copy = all(work.statement.op in ("load", "store", "launch") for work in blame.work)
            yield f"forces a transposed {'copy' if is_copy and blame.added_launches > 0 else verb}"
        elif operators.skips(op) or (operators.gathers(op) and verb == "load"):
            yield f"forces a {worst.statement.access} {verb}"


def _operators(record: Provenance, names: Iterable[str]) -> str:
    return units.listed(f"`{operators.operator_name(record.pre_grad[name].op)}`" for name in names)

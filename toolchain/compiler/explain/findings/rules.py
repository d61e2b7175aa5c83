"""Applies every rule, and makes one finding of those that ask for the same edit."""

from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from toolchain.compiler.explain.findings import arithmetic, host, memory, repeats
from toolchain.compiler.explain.findings.evidence import Evidence
from toolchain.trace.record.record import user_frame
from toolchain.trace.record.statements import RecordedFinding

_RULES = (
    arithmetic.accidental_float64,
    arithmetic.slow_operators,
    arithmetic.integer_division,
    memory.layout_copies,
    memory.strided_accesses,
    memory.broken_fusions,
    repeats.work_on_copies,
    repeats.loop_invariants,
    host.host_waits,
    host.fallbacks,
    host.unbounded_dimensions,
)


def find(evidence: Evidence) -> tuple[RecordedFinding, ...]:
    """Returns every finding, however small. Which are worth reporting is decided once their times are known."""
    by_edit: dict[object, list[RecordedFinding]] = defaultdict(list)
    for rule in _RULES:
        for finding in rule(evidence):
            line = user_frame(evidence.record.pre_grad[finding.node].stack)
            by_edit[finding.kind, line or finding.node, finding.advice].append(finding)
    return tuple(map(_merged, by_edit.values()))


def _merged(findings: Sequence[RecordedFinding]) -> RecordedFinding:
    positions: dict[int, set[int]] = defaultdict(set)
    for finding in findings:
        for handle, own in finding.statements.items():
            positions[handle].update(own)
    statements = {handle: tuple(sorted(positions[handle])) for handle in sorted(positions)}
    return replace(findings[0], statements=statements, host_nanoseconds=sum(one.host_nanoseconds for one in findings))

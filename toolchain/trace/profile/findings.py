"""The findings of a build, with their cost: measured if there is a profile, and otherwise estimated."""

from collections.abc import Mapping

import msgspec

from toolchain.trace.record.json_io import Key, Quantity
from toolchain.trace.record.origins import Frame
from toolchain.trace.record.record import Provenance, user_frame
from toolchain.trace.record.statements import RecordedFinding


class Finding(msgspec.Struct, frozen=True, omit_defaults=True):
    """A cost that an edit of the model would remove."""

    kind: str  # such as "float64", "strided_access" or "host_wait"
    line: Frame | None  # where the edit belongs
    keys: list[Key]  # the launches that bear the cost
    message: str
    advice: str
    share: Quantity  # of the model's time: measured with a profile, and otherwise estimated
    time_us: Quantity | None = None  # with a profile


def findings_of(
    record: Provenance | None, times: Mapping[str, float] | None = None, between_launches_us: float = 0.0
) -> list[Finding]:
    """Returns the findings that cost enough to matter, costliest first.

    `between_launches_us` is the part of the latency that no launch took. The waits for the host share it.
    """
    if record is None or not record.findings:
        return []
    costs = times or {launch.key: launch.estimate_us for launch in record.launches}
    waits_us = sum(finding.host_nanoseconds for finding in record.findings) / 1e3
    outside_us = between_launches_us if times and waits_us else waits_us
    total_us = sum(costs.values()) + outside_us
    found = []
    for finding in record.findings:
        time_us = _time_in_launches(record, finding, costs)
        time_us += outside_us * finding.host_nanoseconds / 1e3 / waits_us if waits_us else 0.0
        share = time_us / total_us if total_us else 0.0
        if share >= finding.least_share:
            line = user_frame(record.pre_grad[finding.node].stack)
            keys = [record.launch(handle).key for handle in sorted(finding.statements)]
            message, advice = finding.message, finding.advice
            found.append(Finding(finding.kind, line, keys, message, advice, share, time_us if times else None))
    return sorted(found, key=lambda finding: -finding.share)


def _time_in_launches(record: Provenance, finding: RecordedFinding, costs: Mapping[str, float]) -> float:
    total = 0.0
    for handle, positions in finding.statements.items():
        launch = record.launch(handle)
        shares = record.statement_shares(launch)
        total += costs.get(launch.key, 0.0) * (sum(shares[k] for k in positions) if positions else 1.0)
    return total * finding.part

"""Names the first launch that goes wrong in a trial.

A buffer may differ from PyTorch's value and do no harm, as where a mask hides it later. So the search starts at the
outputs that are wrong, and follows the data back only through buffers that are wrong too, or cannot be compared.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from msgspec.structs import replace

from toolchain.compiler.closeness import compare
from toolchain.errors import ArtifactError
from toolchain.runtime.model import Model
from toolchain.tools.verify.eager import Eager
from toolchain.tools.verify.expected import expected_values
from toolchain.tools.verify.node_values import NodeValues, compute_node_values
from toolchain.tools.verify.replay import Replay, Write
from toolchain.tools.verify.result import FaultKind
from toolchain.tools.verify.trials import MUTATED, TrialRun
from toolchain.trace.record.record import Provenance

# The search also follows an error of this fraction of the tolerance, since a later launch may magnify it.
_SUSPECT_FRACTION = 0.1


@dataclass(frozen=True)
class Blame:
    handle: int
    kind: FaultKind
    detail: str
    node: str | None = None  # the pre-grad node that it was compared with
    error: float | None = None
    input_error: float | None = None  # the largest among the results that it read
    unchecked: list[int] = field(default_factory=list)  # launches that feed it, and could not be compared
    notes: list[str] = field(default_factory=list)


def blame(
    model: Model, eagers: Mapping[str, Eager], record: Provenance | None, runs: Sequence[TrialRun], tolerance: float
) -> Blame | None:
    """Searches the last of `runs`, which failed or gave NaN.

    For a model with state the earlier runs are replayed too, so `eagers` must be in their initial state.
    """
    manifest, table, run = model[runs[-1].function].manifest, model.artifact.buffer_table(), runs[-1]
    if table is None:
        raise ArtifactError(f"{model.artifact.path} was built by an earlier tc: build it again")
    has_failed = run.trial.status == "failed"
    expected = expected_values(record, table) if record and has_failed else {}
    wanted = {name for value in expected.values() for name in (*value.nodes, *value.siblings)}
    replay, eager_values = Replay(model, table, expected, tolerance), NodeValues()
    model.reset()
    calls = [one for one in runs if one.trial.status != "skipped"] if manifest.state_bytes else [run]
    for call in calls:
        if record and expected:
            artifact = model[call.function].artifact
            eager_values = compute_node_values(eagers[call.function], artifact, record, wanted, call.inputs)
        replay.call(call.function, call.inputs, eager_values)

    ports = {port.name: ("output", k) for k, port in enumerate(manifest.outputs)}
    ports |= {port.name + MUTATED: ("input", k) for k, port in enumerate(manifest.inputs)}
    if has_failed:
        bad = [output for output in run.trial.outputs if not output.passed]
    else:
        bad = [output for output in run.trial.outputs if output.nans]
    ends = {write: output for output in bad if (write := replay.last_write(*ports[output.name]))}
    if not has_failed or (not expected and any(output.nans for output in bad)):
        return _first_nan(ends, run)
    if not expected:
        raise ArtifactError("that needs the build's provenance, which is in its trace folder")
    for write, output in ends.items():
        if write.comparison is None or write.comparison.passed:  # the trial has shown that it is wrong
            write.comparison = replace(output, name="")
    found = _first_wrong(replay.writes[-1:] if run.raised else ends, tolerance, record)

    def matches_export(output: torch.Tensor) -> bool:
        return any(compare(output, exported, tolerance).passed for exported in eager_values.outputs)

    outputs = [torch.as_tensor(replay.outputs[output.name]) for output in bad if output.name in replay.outputs]
    if found and outputs and all(map(matches_export, outputs)):
        found.notes.append(
            "The artifact agrees with the exported program. So the model does something that torch.export does not "
            "record, such as keeping state in a Python attribute."
        )
    return found


def _upstream(ends: Iterable[Write], follow: Callable[[Write], bool]) -> list[Write]:
    """Returns `ends` and the writes that feed them through writes that `follow` accepts, in run order."""
    seen, waiting = set(ends), list(ends)
    while waiting:
        fresh = {source for source in waiting.pop().sources if source not in seen and follow(source)}
        seen |= fresh
        waiting += fresh
    return sorted(seen, key=lambda write: write.order)


def _first_nan(ends: Iterable[Write], run: TrialRun) -> Blame | None:
    first = next((write for write in _upstream(ends, lambda write: write.nans > 0) if write.nans), None)
    if first is None:
        return None
    notes = ["The inputs hold NaN already."] if any(x.isnan().any() for x in run.inputs) else []
    return Blame(first.handle, "nan", f"it writes {first.nans} NaN, and reads none from a launch", notes=notes)


def _first_wrong(ends: Iterable[Write], tolerance: float, record: Provenance | None) -> Blame | None:
    def is_suspect(write: Write) -> bool:
        one = write.comparison
        return one is None or not one.passed or (one.error or 0) > _SUSPECT_FRACTION * tolerance

    def is_wrong(write: Write) -> bool:
        return write.comparison is not None and not write.comparison.passed

    wrong = next(filter(is_wrong, _upstream(ends, is_suspect)), None)
    if wrong is None or wrong.comparison is None or record is None:
        return None
    comparison = wrong.comparison
    uncompared = _upstream([wrong], lambda write: write.comparison is None)
    errors = [source.comparison.error or 0.0 for write in uncompared for source in write.sources if source.comparison]
    is_nan = comparison.error is None and wrong.nans > 0
    # Where the source has no such operator, or NaN is there to see, no comparison is needed.
    first = next((write for write in uncompared if write.missing or (is_nan and write.nans)), wrong)
    if first.missing:
        node = record.pre_grad[first.missing[0]]
        return Blame(
            first.handle, "mismatch", f"it computes {node.op}, which the source does not have there", node.name
        )
    if is_nan:
        if first is not wrong:
            return Blame(first.handle, "nan", f"it writes {first.nans} NaN")
        detail = f"it writes {first.nans} NaN, where eager has others or none"
        return Blame(first.handle, "nan", detail, comparison.name or None)
    detail = comparison.note if comparison.error is None or not comparison.tolerance else ""
    return Blame(
        wrong.handle,
        "mismatch",
        detail or f"its result is off by {comparison.error:.1e}, and the limit is {comparison.tolerance:.0e}",
        comparison.name or None,
        comparison.error,
        max(errors, default=None),
        list(dict.fromkeys(write.handle for write in uncompared if write.handle != wrong.handle)),
    )

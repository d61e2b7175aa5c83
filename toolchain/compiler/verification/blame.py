"""Names the first launch that goes wrong in a trial.

A buffer may differ from PyTorch's value and do no harm, as where a mask hides it later. So the search starts at the
outputs that are wrong, and follows the data back only through buffers that are wrong too, or cannot be compared.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch

from toolchain.compiler.verification.closeness import compare
from toolchain.compiler.verification.eager import Eager
from toolchain.compiler.verification.meanings import meanings
from toolchain.compiler.verification.references import References, references
from toolchain.compiler.verification.replay import Replay, Write
from toolchain.compiler.verification.trials import MUTATED, Trial
from toolchain.errors import ArtifactError
from toolchain.runtime.model import Model
from toolchain.trace.record.record import Provenance

_DILUTED = 0.1  # of the tolerance: an error this small still leads the search on, since a later launch may magnify it


@dataclass(frozen=True)
class Blame:
    handle: int
    kind: str  # "mismatch" or "nan"
    detail: str
    node: str | None = None  # the pre-grad node that it was compared with
    error: float | None = None
    input_error: float | None = None  # the largest among the results that it read
    unchecked: list[int] = field(default_factory=list)  # launches that feed it, and could not be compared
    notes: list[str] = field(default_factory=list)


def blame(
    model: Model, eager: Eager, record: Provenance | None, trials: Sequence[Trial], tolerance: float
) -> Blame | None:
    """For the last of `trials`, which failed or gave NaN. A model with state needs the others, and a fresh `eager`."""
    manifest, table, trial = model.manifest, model.artifact.buffer_table(), trials[-1]
    if table is None:
        raise ArtifactError(f"{model.artifact.path} was built by an earlier tc: build it again")
    expected = meanings(record, table) if record and trial.status == "failed" else {}
    wanted = {name for meaning in expected.values() for name in (*meaning.nodes, *meaning.siblings)}
    replay, known = Replay(model, table, expected, tolerance), References()
    model.reset()
    for call in [one for one in trials if one.status != "skipped"] if manifest.state_bytes else [trial]:
        if record and expected:
            known = references(eager, manifest, record, wanted, call.inputs)
        replay.call(call.inputs, known)

    ports = {port.name: ("output", k) for k, port in enumerate(manifest.outputs)}
    ports |= {port.name + MUTATED: ("input", k) for k, port in enumerate(manifest.inputs)}
    bad = [output for output in trial.outputs if (not output.passed if trial.status == "failed" else output.nans)]
    ends = {write: output for output in bad if (write := replay.last_write(*ports[output.name]))}
    if trial.status != "failed" or (not expected and any(output.nans for output in bad)):
        return _first_nan(ends, trial)
    if not expected:
        raise ArtifactError("that needs the build's provenance, which is in its trace folder")
    for write, output in ends.items():
        if write.comparison is None or write.comparison.passed:
            write.comparison = replace(output, name="")
    found = _first_wrong(replay.writes[-1:] if trial.raised else ends, tolerance, record)
    outputs = [torch.as_tensor(replay.outputs[output.name]) for output in bad if output.name in replay.outputs]
    if found and outputs and all(any(compare("", x, y, tolerance).passed for y in known.outputs) for x in outputs):
        found.notes.append(
            "The artifact agrees with the exported program. So the model does something that torch.export does not "
            "record, such as keeping state in a Python attribute."
        )
    return found


def _upstream(ends: Iterable[Write], leads_on: Callable[[Write], bool]) -> list[Write]:
    """In the order in which they ran."""
    seen, waiting = set(ends), list(ends)
    while waiting:
        fresh = {source for source in waiting.pop().sources if source not in seen and leads_on(source)}
        seen |= fresh
        waiting += fresh
    return sorted(seen, key=lambda write: write.order)


def _first_nan(ends: Iterable[Write], trial: Trial) -> Blame | None:
    first = next((write for write in _upstream(ends, lambda write: write.nans > 0) if write.nans), None)
    if first is None:
        return None
    notes = ["The inputs hold NaN already."] if any(x.isnan().any() for x in trial.inputs) else []
    return Blame(first.handle, "nan", f"it writes {first.nans} NaN, and reads none from a launch", notes=notes)


def _first_wrong(ends: Iterable[Write], tolerance: float, record: Provenance | None) -> Blame | None:
    def is_suspect(write: Write) -> bool:
        one = write.comparison
        return one is None or not one.passed or (one.error or 0) > _DILUTED * tolerance

    def is_wrong(write: Write) -> bool:
        return write.comparison is not None and not write.comparison.passed

    wrong = next(filter(is_wrong, _upstream(ends, is_suspect)), None)
    if wrong is None or wrong.comparison is None or record is None:
        return None
    comparison = wrong.comparison
    unknown = _upstream([wrong], lambda write: write.comparison is None)
    errors = [source.comparison.error or 0.0 for write in unknown for source in write.sources if source.comparison]
    is_nan = comparison.error is None and wrong.nans > 0
    # Where the source has no such operator, or NaN is there to see, no comparison is needed.
    first = next((write for write in unknown if write.missing or (is_nan and write.nans)), wrong)
    if first.missing:
        node = record.pre_grad[first.missing[0]]
        return Blame(
            first.handle, "mismatch", f"it computes {node.op}, which the source does not have there", node.name
        )
    if is_nan:
        detail = f"it writes {first.nans} NaN" + ", where eager has others or none" * (first is wrong)
        return Blame(first.handle, "nan", detail, comparison.name or None if first is wrong else None)
    detail = comparison.note if comparison.error is None or not comparison.tolerance else ""
    return Blame(
        wrong.handle,
        "mismatch",
        detail or f"its result is off by {comparison.error:.1e}, and the limit is {comparison.tolerance:.0e}",
        comparison.name or None,
        comparison.error,
        max(errors, default=None),
        list(dict.fromkeys(write.handle for write in unknown if write.handle != wrong.handle)),
    )

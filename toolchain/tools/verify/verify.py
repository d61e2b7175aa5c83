"""`toolchain.verify`: does the artifact compute what the eager model does?"""

from __future__ import annotations

import numbers
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple, get_args

from toolchain.compiler.options import Progress, no_progress
from toolchain.errors import OptionError, ToolchainError
from toolchain.runtime.model import Model, load
from toolchain.tools.arguments import PathArgument, as_path, reporting_os_errors, thread_count, whole_number
from toolchain.tools.build import Source, needing_torch
from toolchain.tools.builds import optional_record, summarize_launches
from toolchain.tools.inputs import InputsArgument, copies, load_inputs
from toolchain.tools.verify.result import Culprit, Grouping, Ranking, Trial, VerifyResult
from toolchain.trace.record.origins import Frame
from toolchain.trace.record.record import Provenance, user_frame

if TYPE_CHECKING:
    import numpy as np
    import torch

    from toolchain.tools.verify.eager import Eager
    from toolchain.tools.verify.trials import TrialRun


class _Settings(NamedTuple):
    trials: int
    seed: int
    tolerance: float | None
    dtype: str | None
    by: Grouping | None
    progress: Progress


@reporting_os_errors()
def verify(
    source: Source,
    path: PathArgument,
    *,
    function: str | None = None,
    inputs: InputsArgument | None = None,
    trials: int = 3,
    seed: int = 0,
    tolerance: float | None = None,
    dtype: str | torch.dtype | None = None,
    threads: int | None = None,
    by: Grouping | None = None,
    progress: Progress = no_progress,
) -> VerifyResult:
    """Runs an artifact and the eager model on the example, and then on new inputs with similar values.

    A mismatch is reported in the result, with the first launch that goes wrong, and raises nothing.
    An artifact that generates is compared by its logits, at each step of some generations.

    source: what the artifact was built from, in any form that `toolchain.build` takes.
    function: which one to compare; by default all in turn, or with `inputs` the first.
    inputs: a file of inputs, or arrays and tensors by input name, to start from; by default the stored example.
        For a quantised artifact, anything that `calibrate` takes in a build.
    trials, seed: how many sets of new inputs, and their seed.
    tolerance: the relative L2 error allowed; by default it depends on the dtype and on the build's options.
    dtype: as it was given to the build; by default it is worked out from the artifact.
    threads: on the CPU; by default every processor that the process may use.
    by: "module" or "line" also ranks the layers that the build quantised, by the output error that each alone causes.
    progress: is called with `(stage, done, total)` while the layers are ranked.
    """
    trials, seed = whole_number("trials", trials, 0), whole_number("seed", seed, 0, 2**63 - 1)
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
        raise OptionError(f"tolerance is a number from 0, not {tolerance!r}")
    dtype_name = None if dtype is None else str(dtype).removeprefix("torch.")
    with load(as_path("path", path), thread_count(threads)) as model:
        if by is not None:
            _check_rankable(model, by)
        settings = _Settings(trials, seed, tolerance, dtype_name, by, progress)
        if not model.manifest.generation:
            return _verify_functions(source, model, function, inputs, settings)
        if function is not None or (inputs is not None and by is None):
            raise OptionError("an artifact that generates is verified as a whole: leave out the function and inputs")
        return _verify_generation(source, model, inputs, settings)


def _verify_generation(
    source: Source, model: Model, inputs: InputsArgument | None, settings: _Settings
) -> VerifyResult:
    with needing_torch("verifying"):
        from toolchain.tools.verify.generation import built_dtype, generation_trials
        from toolchain.tools.verify.ranking import rank_generation

    dtype, by = settings.dtype or built_dtype(source, model.manifest), settings.by
    found = list(generation_trials(source, model, settings.trials, settings.seed, settings.tolerance, dtype))
    ranking = None if by is None else rank_generation(source, model.artifact, inputs, dtype, by, settings.progress)
    return _result(model, source, source, found, None, ranking)


def _verify_functions(
    source: Source, model: Model, function: str | None, inputs: InputsArgument | None, settings: _Settings
) -> VerifyResult:
    names = model.functions if function is None and inputs is None else [function or model.functions[0]]
    with needing_torch("verifying"):
        from toolchain.compiler.accuracy.calls import make_call
        from toolchain.tools.verify.eager import Call, loaded_eager
        from toolchain.tools.verify.ranking import rank_functions
        from toolchain.tools.verify.trials import default_tolerance, run_trials

    examples = {name: _examples(source, model[name], inputs) for name in names}
    calls = {name: Call(model[name].manifest, own[0]) for name, own in examples.items()}
    with ExitStack() as loaded:
        eagers = loaded.enter_context(loaded_eager(source, calls, settings.dtype))
        for name, call in calls.items():
            model[name].run(copies(call.example))  # refuses an example that does not fit
        model.reset()
        runs: list[TrialRun] = []
        limits, culprit, ranking = {}, None, None
        if settings.by is not None:  # before the trials, which advance the eager model's state
            given = [make_call(model[name].artifact.function, one) for name in names for one in examples[name]]
            ranking = rank_functions(model.artifact, eagers, given, settings.by, settings.progress)
        for name, eager in eagers.items():
            by_default = default_tolerance(calls[name].manifest, eager.dtypes)
            limits[name] = by_default if settings.tolerance is None else float(settings.tolerance)
            runs += run_trials(model[name], eager, examples[name], settings.trials, settings.seed, limits[name])
        is_due_to_rounding = ranking is not None and (ranking.error or 0) > min(limits.values())
        can_blame = not (model.manifest.draws_random_numbers or is_due_to_rounding)
        if can_blame and (suspect_runs := _up_to_first_fault(runs)):
            if model.manifest.state_bytes:  # the search replays the calls from the initial state
                loaded.close()
                eagers = loaded.enter_context(loaded_eager(source, calls, settings.dtype))
            culprit = _find_culprit(model, eagers, suspect_runs, limits[suspect_runs[-1].function])
    compared = eager.module if eager.program is None else eager.program
    return _result(model, source, compared, [run.trial for run in runs], culprit, ranking)


def _examples(source: Source, function: Model, inputs: InputsArgument | None) -> list[dict[str, np.ndarray]]:
    """Returns the calls to start from. A quantised artifact may be given many, in any form that calibrates."""
    from toolchain.tools.verify.ranking import given_calls

    artifact = function.artifact
    if inputs is None or not artifact.manifest.quantize:
        return [load_inputs(artifact, inputs)]
    return [load_inputs(artifact, call.inputs) for call in given_calls(source, artifact, inputs)]


def _result(
    model: Model,
    source: Source,
    compared: object,
    trials: list[Trial],
    culprit: Culprit | None,
    ranking: Ranking | None,
) -> VerifyResult:
    return VerifyResult(
        artifact=str(model.artifact.path),
        source=os.fspath(source) if isinstance(source, str | os.PathLike) else type(compared).__name__,
        passed=all(trial.status != "failed" for trial in trials),
        trials=trials,
        culprit=culprit,
        quantize=model.manifest.quantize,
        quantization=model.manifest.quantization,
        ranking=ranking,
    )


def _check_rankable(model: Model, by: object) -> None:
    if by not in get_args(Grouping):
        raise OptionError(f"by is 'module' or 'line', not {by!r}")
    path, manifest, summary = model.artifact.path, model.manifest, model.manifest.quantization
    if not manifest.quantize:
        raise OptionError(
            f"--by ranks the layers that --quantize rounded, and {path} was built without it. Layers that were "
            "quantised before the build have no float weights to compare with"
        )
    if summary and not summary.quantized_layers:
        raise OptionError(f"--quantize rounded no layer of {path}, so there is nothing to rank")
    if summary and not manifest.provenance and (summary.calibration_calls or summary.quantized_layers < summary.layers):
        raise OptionError(
            f"{path} has provenance level 0, so it does not name its layers or hold their calibration: "
            "rank a build of level 1 or 2"
        )


def _up_to_first_fault(runs: Sequence[TrialRun]) -> Sequence[TrialRun]:
    """Returns the runs up to the first that failed, or else gave NaN. It is empty if no launch could be to blame."""
    failed = [k for k, run in enumerate(runs) if run.trial.status == "failed"]
    with_nan = [k for k, run in enumerate(runs) if any(output.nans for output in run.trial.outputs)]
    if not failed and not with_nan:
        return []
    first = failed[0] if failed else with_nan[0]
    has_evidence = runs[first].trial.outputs or runs[first].raised
    return runs[: first + 1] if has_evidence else []


def _find_culprit(
    model: Model, eagers: Mapping[str, Eager], runs: Sequence[TrialRun], tolerance: float
) -> Culprit | None:
    """Returns the first wrong launch. If the search fails it only warns, since the verdict stands without it."""
    from toolchain.tools.verify.blame import blame

    record = optional_record(model.artifact)
    try:
        found = blame(model, eagers, record, runs, tolerance)
    except ToolchainError as error:
        warnings.warn(f"the first wrong launch was not found: {error}", stacklevel=2)
        return None
    if found is None:
        return None
    launches = summarize_launches(model.manifest, record)
    launch = launches[found.handle - 1]
    return Culprit(
        trial=runs[-1].trial.name,
        key=launch.key,
        handle=launch.handle,
        module=launch.module,
        line=launch.line,
        lines=_lines(record, found.handle) if record else [],
        kind=found.kind,
        detail=found.detail,
        node=found.node,
        error=found.error,
        input_error=found.input_error,
        unchecked=[launches[handle - 1].key for handle in found.unchecked],
        notes=found.notes,
    )


def _lines(record: Provenance, handle: int) -> list[Frame]:
    frames = (user_frame(node.stack) for node, _ in record.shares(record.launch(handle)))
    return list(dict.fromkeys(filter(None, frames)))

"""What a comparison with eager PyTorch finds."""

from typing import Literal

import msgspec

from toolchain.artifact.manifest import QuantizationSummary
from toolchain.compiler.closeness import Comparison
from toolchain.trace.record.json_io import Count, Handle, Key, Quantity
from toolchain.trace.record.origins import Frame

TrialStatus = Literal["passed", "failed", "skipped"]
FaultKind = Literal["mismatch", "nan"]
Grouping = Literal["module", "line"]


class Trial(msgspec.Struct, frozen=True):
    """One call of the artifact and of the eager model, on the same inputs."""

    name: str
    sizes: dict[str, int]  # the dynamic sizes
    status: TrialStatus
    note: str
    outputs: list[Comparison]  # mutated inputs too
    function: str | None = None  # if the artifact has several


class Culprit(msgspec.Struct, frozen=True):
    """The first launch whose result is wrong, or the first that writes NaN."""

    trial: str
    key: Key
    handle: Handle
    module: str | None
    line: Frame | None
    lines: list[Frame]  # of all its nodes, costliest first
    kind: FaultKind
    detail: str
    node: str | None  # the pre-grad node that it was compared with
    error: float | None
    input_error: float | None  # the largest among the results that it read
    unchecked: list[Key]  # launches that feed it, and could not be compared
    notes: list[str]


class LayerError(msgspec.Struct, frozen=True):
    """The quantised layers of one module, or of one source line."""

    module: str | None  # null if they lie in several
    line: Frame | None  # likewise
    error: Quantity | None  # the largest of any output, if these alone are quantised; null if that gives NaN
    share: Quantity  # of the sum of all the squared errors
    weights: list[str]
    keep_float: list[str]  # what to give `--keep-float` to spare them


class Ranking(msgspec.Struct, frozen=True):
    """Where a quantised artifact's error comes from. Its errors are simulated, against the model in float."""

    by: Grouping
    calls: Count  # that it rests on
    error: Quantity | None  # with all of `layers` quantised
    layers: list[LayerError]  # the largest error first
    keep_float: list[str]  # the few that cause most of the error
    error_if_kept: Quantity | None  # with those in float


class VerifyResult(msgspec.Struct, frozen=True):
    artifact: str
    source: str
    passed: bool
    trials: list[Trial]
    culprit: Culprit | None
    quantize: str | None = None  # the mode of the build
    quantization: QuantizationSummary | None = None  # as in its manifest
    ranking: Ranking | None = None  # with `by`

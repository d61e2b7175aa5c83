"""What a comparison with eager PyTorch finds."""

from typing import Literal

import msgspec

from toolchain.compiler.closeness import Comparison
from toolchain.trace.record.json_io import Handle, Key
from toolchain.trace.record.origins import Frame

TrialStatus = Literal["passed", "failed", "skipped"]
FaultKind = Literal["mismatch", "nan"]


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


class VerifyResult(msgspec.Struct, frozen=True):
    artifact: str
    source: str
    passed: bool
    trials: list[Trial]
    culprit: Culprit | None

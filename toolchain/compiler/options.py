"""The few choices that a build takes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# Called as a build advances: (stage, units done, units in all). Stages with no units report (stage, 0, 0).
Progress = Callable[[str, int, int], None]


def no_progress(stage: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


@dataclass(frozen=True)
class Options:
    device: str | None = None  # "cpu" or "cuda"; None follows the inputs
    arch: str | None = None  # None is this machine's processor or GPU
    tf32: bool = False
    allow_fallback: bool = False
    provenance: int = 1  # 0 keeps stacks, module paths and generated sources out of the artifact
    dump: Path | None = None  # a folder that gets the IR after every pass

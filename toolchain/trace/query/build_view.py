"""A build as the queries see it, whichever compiler made it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from toolchain.trace.record.launch import LaunchSummary
from toolchain.trace.record.record import Provenance, Splits

BuildFormat = Literal["tc", "trace_folder", "aotinductor", "torch_trace"]


@dataclass(frozen=True)
class Build:
    format: BuildFormat
    launches: Mapping[str, LaunchSummary]  # by key, in run order
    record: Provenance | None
    checksums: Mapping[str, int]  # of its parts, by name
    kernel_source: Callable[[str], str | None]  # takes a kernel's name
    # Of an Inductor build, what it takes to find its runs in a trace.
    device: str | None = None
    compile_id: str | None = None
    regions: Mapping[str, str] = field(default_factory=dict)  # by key, the branch or loop that a launch is in

    @property
    def is_inductor(self) -> bool:
        """Inductor's records have no module paths and no costs."""
        return self.format in ("aotinductor", "torch_trace")

    def with_splits(self, splits: Splits) -> "Build":
        """Returns the build with a profile's measured splits in its record."""
        return replace(self, record=self.record.with_splits(splits)) if self.record else self

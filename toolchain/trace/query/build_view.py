"""A build as the reading commands see it, whichever compiler made it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from toolchain.trace.record.record import Provenance

Document = dict[str, Any]


@dataclass(frozen=True)
class Build:
    document: Document  # what `tc inspect --json` prints. A figure that the build does not state is None
    record: Provenance | None
    totals: Mapping[str, int]  # those that it states
    checksums: Mapping[str, int]  # of its parts, by name
    code: Callable[[str], str | None]  # the source of the kernel of that name

    @property
    def is_foreign(self) -> bool:
        """Inductor's records have no module paths and no costs."""
        return self.document["format"] in ("aotinductor", "torch_trace")

    @cached_property
    def launches(self) -> dict[str, Document]:
        """By key, in the order of their handles."""
        return {launch["key"]: launch for launch in self.document["launches"]}

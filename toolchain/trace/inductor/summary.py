"""What `tc inspect` can tell about a build that is no tc artifact."""

from typing import Literal

import msgspec

from toolchain.trace.record.json_io import Count
from toolchain.trace.record.launch import LaunchSummary


class ForeignPort(msgspec.Struct, frozen=True):
    name: str
    dtype: str
    shape: tuple[int | str, ...]  # a string stands for a dynamic size
    mutated: bool = False


class ForeignKernel(msgspec.Struct, frozen=True):
    name: str
    language: Literal["cpp", "triton"]


class ForeignInspection(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """An AOTInductor package, a TORCH_TRACE log or a trace folder. What it does not state is null or empty."""

    artifact: str
    format: Literal["trace_folder", "aotinductor", "torch_trace"]
    file_bytes: Count | None
    producer: dict[str, str]  # versions, by package
    format_version: None
    device: str | None
    arch: str | None
    arena_bytes: None
    weight_bytes: Count | None
    symbols: tuple[()]
    inputs: tuple[ForeignPort, ...]
    outputs: tuple[ForeignPort, ...]
    launches: tuple[LaunchSummary, ...]  # in run order
    kernels: tuple[ForeignKernel, ...]  # the generated ones
    lacks: list[str]  # what the build cannot tell, in words
    build_id: str | None = None  # of a trace folder
    graph: Count | None = None  # which of `graphs` this is, from 1
    graphs: list[str] | None = None  # those of a log or a package

"""A launch, as the manifest lists it and as the tools' results show it."""

import msgspec

from toolchain.trace.record.json_io import Count, Handle, Key
from toolchain.trace.record.origins import Frame

# The kinds of launch whose code tc did not generate, so that it knows neither their statements nor their FLOPs.
EXTERNAL_KINDS = ("fallback", "native", "triton", "collective")


class _LaterFields(msgspec.Struct, frozen=True, kw_only=True):
    """What older builds lack. These come last in every subclass."""

    # The types that its product multiplies, such as "float32 x int8", or else the type in which it computes.
    # It is null for a fallback, and if the build does not say.
    precision: str | None = None
    backward: bool = False  # its costliest node is part of a gradient


class Launch(_LaterFields, frozen=True):
    """One launch site. Counts are those of one call, at the example sizes."""

    key: Key
    name: str
    handle: Handle
    kind: str  # the kernel's kind, or "fallback", "native", "triton" or "collective"
    modules: tuple[str, ...]  # costliest first; the root is "". Empty at provenance level 0
    flops: Count
    bytes: Count  # read and written
    grid: tuple[Count, ...]  # empty on the CPU
    after: tuple[Handle, ...]  # the launches that it waits for
    refusals: tuple[str, ...]  # why it was not fused into an earlier launch


class LaunchSummary(Launch, frozen=True, omit_defaults=True):
    """A launch with its place in the model. Another compiler's build states no FLOPs or bytes."""

    flops: Count | None  # type: ignore[assignment]
    bytes: Count | None  # type: ignore[assignment]
    module: str | None  # that of its costliest node
    line: Frame | None  # that of its costliest node
    details: dict[str, int | str]  # on CUDA: block, registers, shared memory and so on

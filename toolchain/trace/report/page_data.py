"""The data that the report's page draws. Nodes, stacks and frames refer to each other by position."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec

from toolchain.trace import units
from toolchain.trace.profile.document import Attribution, ProfileCeilings, ProfiledLaunch
from toolchain.trace.profile.findings import Finding
from toolchain.trace.profile.memory import LiveBuffer, Memory
from toolchain.trace.profile.times import ModuleTime, by_origin, module_tree
from toolchain.trace.query.annotated_source import annotate_sources
from toolchain.trace.record.launch import LaunchSummary
from toolchain.trace.record.origins import FATE_MEANINGS, Fate, Frame
from toolchain.trace.record.pass_history import DECOMPOSE
from toolchain.trace.record.record import Provenance, node_lines, user_frame

_MEASURED_FIELDS = ("calls", "median_us", "spread_us", "floor_us", "bound")


class _PreGradNode(msgspec.Struct):
    name: str
    row: int | None  # in the printed graph
    fate: Fate
    module: str
    stack: int
    line: int | None  # the frame that its cost goes to
    passes: list[str]


class _PostGradNode(msgspec.Struct):
    name: str
    row: int | None
    origins: list[int]


class _Launch(LaunchSummary, frozen=True, omit_defaults=False):
    cost: float
    resources: str
    nodes: list[int]  # post-grad nodes, costliest first
    shares: list[tuple[int, float]]  # the pre-grad nodes that its cost goes to, costliest first
    is_measured: bool  # whether those shares are
    stacks: list[tuple[list[int], float]]  # of another compiler's launch: the frames of each, and its share
    calls: int = 1
    median_us: float | None = None
    spread_us: float | None = None
    floor_us: float | None = None
    bound: str | None = None
    # A profile's own fields of these names are of `median_us`. These are of `cost`, which is what the page shows.
    ceiling_share: float | None = None
    gain_us: float | None = None


class _Source(msgspec.Struct):
    file: str
    lines: list[tuple[int, str]]  # numbers and texts


class Overview(msgspec.Struct):
    """What the page shows that does not come from the provenance record."""

    timed: bool
    findings: list[Finding]
    about: str
    figures: list[tuple[str, str]]  # labels and values
    ceilings: ProfileCeilings | None
    memory: Memory | None
    buffers: list[LiveBuffer]
    kernels: dict[str, str]  # the source of each, by name
    wrapper: str


class PageData(Overview, rename={"pre_text": "preText", "post_text": "postText", "line_costs": "lineCosts"}):
    cost: Literal["time", "estimate", "work"]  # microseconds, those of a nominal device, or FLOPs
    attribution: Attribution
    pre_text: str
    post_text: str
    pre: list[_PreGradNode]
    post: list[_PostGradNode]
    stacks: list[list[int]]
    frames: list[Frame]
    line_costs: list[tuple[int, float]]  # frames, and what each line itself costs
    launches: list[_Launch]
    modules: ModuleTime
    sources: list[_Source]
    fates: dict[Fate, str]


def page_data(
    overview: Overview,
    record: Provenance,
    launches: Sequence[LaunchSummary],
    times: Mapping[str, float] | None,
    roots: Sequence[Path],
) -> PageData:
    """Returns all that the page needs.

    Without `times`, the build's estimates stand in, or else FLOPs in a build that has none. Sources are looked for
    under `roots`.
    """
    costs = times or {launch.key: launch.estimate_us for launch in record.launches}
    has_times = times is not None or any(costs.values())
    if not has_times:
        costs = {launch.key: launch.flops or 0 for launch in launches}
    pre_positions = {name: position for position, name in enumerate(record.pre_grad)}
    post_positions = {name: position for position, name in enumerate(record.post_grad)}
    frame_positions = {frame: position for position, frame in enumerate(record.frames)}
    stack_positions: dict[tuple[Frame, ...], int] = {}
    pre_rows, history = node_lines(record.pre_grad_text), record.history or {}

    pre = []
    for name, node in record.pre_grad.items():
        stack = stack_positions.setdefault(node.stack, len(stack_positions))
        passes = [rewrite.name for rewrite in history.get(name, ()) if rewrite.name != DECOMPOSE]
        line = frame_positions[frame] if (frame := user_frame(node.stack)) else None
        pre.append(_PreGradNode(name, pre_rows.get(name), record.fates[name], node.module, stack, line, passes))

    def describe(launch: LaunchSummary) -> _Launch:
        recorded = record.launch(launch.handle)
        fields = {name: getattr(launch, name) for name in LaunchSummary.__struct_fields__}
        if times:
            fields |= _measurements(launch, times[launch.key])
        return _Launch(
            **fields,
            cost=costs[launch.key],
            resources=units.resources(launch),
            nodes=[post_positions[name] for name, _ in sorted(recorded.costs, key=lambda pair: -pair[1])],
            shares=[(pre_positions[node.name], share) for node, share in record.charges(recorded)],
            is_measured=launch.key in record.splits,
            stacks=[
                ([frame_positions[frame] for frame in stack], share)
                for stack, share in zip(recorded.stacks, recorded.stack_shares)
            ],
        )

    lines = [(group.line, group.time_us) for group in by_origin(record, costs, "line") if group.line]
    return PageData(
        **msgspec.structs.asdict(overview),
        cost="time" if overview.timed else "estimate" if has_times else "work",
        attribution="measured" if record.splits else "estimated",
        pre_text=record.pre_grad_text,
        post_text=record.post_grad_text,
        pre=pre,
        post=[
            _PostGradNode(name, record.post_grad_lines.get(name), [pre_positions[origin] for origin in node.origins])
            for name, node in record.post_grad.items()
        ],
        stacks=[[frame_positions[frame] for frame in stack] for stack in stack_positions],
        frames=record.frames,
        line_costs=[(frame_positions[frame], cost) for frame, cost in lines],
        launches=[describe(launch) for launch in launches],
        modules=module_tree(record, costs),
        sources=_sources(record, [finding.line for finding in overview.findings if finding.line], roots),
        fates={**FATE_MEANINGS, Fate.COMPUTED: "computed"},
    )


def _measurements(launch: LaunchSummary, time_us: float) -> dict[str, Any]:
    if not isinstance(launch, ProfiledLaunch):  # the profile holds only times
        return {"calls": int(time_us > 0)}
    fields = {name: getattr(launch, name) for name in _MEASURED_FIELDS}
    if launch.floor_us is None or not time_us:
        return fields | {"floor_us": None, "bound": None}
    return fields | {"ceiling_share": launch.floor_us / time_us, "gain_us": max(time_us - launch.floor_us, 0.0)}


def _sources(record: Provenance, also: Iterable[Frame], roots: Sequence[Path]) -> list[_Source]:
    """Returns the lines that lead to launches, and `also` those lines."""
    files = {
        listing.file: {one.line: one.text for one in listing.lines}
        for listing in annotate_sources(record, record.launches, None, roots)
    }
    for frame in also:
        files.setdefault(frame.file, {}).setdefault(frame.line, frame.text)
    return [
        _Source(file, [(number, texts[number].expandtabs(4)) for number in sorted(texts)])
        for file, texts in files.items()
    ]

"""The data that the report's page draws. Nodes, stacks and frames refer to each other by position."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from toolchain.trace import units
from toolchain.trace.profile.document import ProfileCeilings, ProfiledLaunch
from toolchain.trace.profile.memory import Memory
from toolchain.trace.profile.times import ModuleTime, module_tree
from toolchain.trace.query.annotated_source import SourceListing, annotate_sources
from toolchain.trace.record.launch import LaunchSummary
from toolchain.trace.record.origins import FATE_MEANINGS, Fate, Frame
from toolchain.trace.record.pass_history import DECOMPOSE
from toolchain.trace.record.record import Provenance, node_lines

_MEASURED_FIELDS = ("calls", "median_us", "spread_us", "floor_us", "bound", "ceiling_share", "gain_us")


class _PreGradNode(msgspec.Struct):
    name: str
    row: int | None  # in the printed graph
    fate: Fate
    module: str
    stack: int
    passes: list[str]


class _PostGradNode(msgspec.Struct):
    name: str
    row: int | None
    origins: list[int]


class _Location(msgspec.Struct):
    file: str
    line: int


class _Launch(LaunchSummary, frozen=True, omit_defaults=False):
    cost: float
    resources: str
    nodes: list[int]  # post-grad nodes, costliest first
    costliest: int | None  # the costliest pre-grad node
    calls: int = 1
    median_us: float | None = None
    spread_us: float | None = None
    floor_us: float | None = None
    bound: str | None = None
    ceiling_share: float | None = None
    gain_us: float | None = None


class _Line(msgspec.Struct):
    line: int
    text: str
    launches: int
    cost: float


class _Source(msgspec.Struct):
    file: str
    lines: list[_Line]


class Overview(msgspec.Struct):
    """What the page shows that does not come from the provenance record."""

    timed: bool  # whether costs are times, and not FLOPs
    about: str
    figures: list[tuple[str, str]]  # labels and values
    ceilings: ProfileCeilings | None
    memory: Memory | None
    kernels: dict[str, str]  # the source of each, by name
    wrapper: str


class PageData(Overview, rename={"pre_text": "preText", "post_text": "postText"}):
    pre_text: str
    post_text: str
    pre: list[_PreGradNode]
    post: list[_PostGradNode]
    stacks: list[list[int]]
    frames: list[_Location]
    launches: list[_Launch]
    modules: ModuleTime
    sources: list[_Source]
    fates: dict[Fate, str]


def page_data(
    overview: Overview,
    record: Provenance,
    launches: Sequence[LaunchSummary],
    costs: Mapping[str, float],
    roots: Sequence[Path],
) -> PageData:
    """Returns all that the page needs.

    `costs` has each launch's time or, without a profile, its FLOPs. Sources are looked for under `roots`.
    """
    pre_positions = {name: position for position, name in enumerate(record.pre_grad)}
    post_positions = {name: position for position, name in enumerate(record.post_grad)}
    frame_positions = {frame: position for position, frame in enumerate(record.frames)}
    stack_positions: dict[tuple[Frame, ...], int] = {}
    pre_rows, history = node_lines(record.pre_grad_text), record.history or {}

    pre = []
    for name, node in record.pre_grad.items():
        stack = stack_positions.setdefault(node.stack, len(stack_positions))
        passes = [rewrite.name for rewrite in history.get(name, ()) if rewrite.name != DECOMPOSE]
        pre.append(_PreGradNode(name, pre_rows.get(name), record.fates[name], node.module, stack, passes))

    def describe(launch: LaunchSummary) -> _Launch:
        recorded = record.launch(launch.handle)
        costliest = record.costliest_node(recorded)
        fields = LaunchSummary.__struct_fields__ + (_MEASURED_FIELDS if isinstance(launch, ProfiledLaunch) else ())
        return _Launch(
            **{name: getattr(launch, name) for name in fields},
            cost=costs[launch.key],
            resources=units.resources(launch),
            nodes=[post_positions[name] for name, _ in sorted(recorded.costs, key=lambda pair: -pair[1])],
            costliest=pre_positions[costliest.name] if costliest else None,
        )

    return PageData(
        **msgspec.structs.asdict(overview),
        pre_text=record.pre_grad_text,
        post_text=record.post_grad_text,
        pre=pre,
        post=[
            _PostGradNode(name, record.post_grad_lines.get(name), [pre_positions[origin] for origin in node.origins])
            for name, node in record.post_grad.items()
        ],
        stacks=[[frame_positions[frame] for frame in stack] for stack in stack_positions],
        frames=[_Location(frame.file, frame.line) for frame in frame_positions],
        launches=[describe(launch) for launch in launches],
        modules=module_tree(record, costs),
        sources=[_source(listing) for listing in annotate_sources(record, record.launches, costs, roots)],
        fates={**FATE_MEANINGS, Fate.COMPUTED: "computed"},
    )


def _source(listing: SourceListing) -> _Source:
    lines = [_Line(one.line, one.text.expandtabs(4), len(one.launches), one.time_us or 0.0) for one in listing.lines]
    return _Source(listing.file, lines)

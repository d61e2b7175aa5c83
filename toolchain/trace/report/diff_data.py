"""The data that the page for a diff draws: the diff's result, with each launch's operators and code in both builds."""

import difflib
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from toolchain.trace import units
from toolchain.trace.query.build_view import Build
from toolchain.trace.query.causes import Cause
from toolchain.trace.query.diff import LaunchChange
from toolchain.trace.record.origins import Frame, PreGradNode
from toolchain.trace.record.record import user_frame


class _Launch(msgspec.Struct):
    """What the page adds to a launch's change."""

    change: LaunchChange
    lines: list[Frame]  # in either build
    modules: list[str]
    operators: int  # this and the next are positions in `listings`
    code: int


class DiffData(msgspec.Struct):
    result: msgspec.Struct  # that of `toolchain.diff`, but for its launches
    launches: list[_Launch]
    listings: list[list[str]]  # each line starts with "+", "-" or " "


def diff_data(
    result: msgspec.Struct, changes: Sequence[LaunchChange], causes: Iterable[Cause], old: Build, new: Build
) -> DiffData:
    before, after = _Side(old), _Side(new)
    positions: dict[tuple[str, str], int] = {}  # equal layers change equally, and share their listings

    def listing(old_text: str, new_text: str) -> int:
        return positions.setdefault((old_text, new_text), len(positions))

    launches = []
    for change in [*changes, *_unchanged(changes, causes, new)]:
        old_nodes, new_nodes = before.nodes(change.old), after.nodes(change.new)
        old_code, new_code = before.code(change.old), after.code(change.new)
        if change.change == "changed" and not change.differences:
            old_nodes, old_code = new_nodes, new_code
        elif change.old and change.new:  # a kernel's name shifts with every kernel before it
            old_name, new_name = old.launches[change.old].name, new.launches[change.new].name
            old_code = old_code.replace(old_name, new_name) if "code" in change.differences else new_code
        frames = [change.line, *(user_frame(node.stack) for node in new_nodes + old_nodes)]
        launches.append(
            _Launch(
                change,
                lines=[frame for frame in dict.fromkeys(frames) if frame],
                modules=list(dict.fromkeys(node.module for node in new_nodes + old_nodes)),
                operators=listing(_operators(old_nodes), _operators(new_nodes)),
                code=listing(old_code, new_code),
            )
        )
    return DiffData(result, launches, [list(_marked_lines(*texts)) for texts in positions])


def _unchanged(changes: Iterable[LaunchChange], causes: Iterable[Cause], new: Build) -> Iterator[LaunchChange]:
    """Yields a change with no differences for each other launch that a cause names, such as one before a new wait."""
    named = {key for cause in causes for key in cause.keys} - {change.new for change in changes}
    for key, launch in new.launches.items():
        if key in named:
            yield LaunchChange("changed", None, key, launch.module, launch.line, [], [], [], [])


class _Side:
    """One of the two builds. A key is None where the build lacks the launch."""

    def __init__(self, build: Build) -> None:
        self._build = build
        self._recorded = {launch.key: launch for launch in build.record.launches} if build.record else {}
        self._sources: dict[str, str] = {}

    def nodes(self, key: str | None) -> list[PreGradNode]:
        """Returns the nodes that a launch computes, in program order, and then the others that it is charged to."""
        record = self._build.record
        if record is None or key is None:
            return []
        launch = self._recorded[key]
        nodes = [*record.origins(launch), *(node for node, _ in record.charges(launch))]
        return list({node.name: node for node in nodes}.values())

    def code(self, key: str | None) -> str:
        if key is None:
            return ""
        name = self._build.launches[key].name
        if name not in self._sources:
            self._sources[name] = self._build.kernel_source(name) or ""
        return self._sources[name]


def _operators(nodes: Sequence[PreGradNode]) -> str:
    """Lists the nodes without their names and line numbers, which shift with every edit."""
    lines = ((node, user_frame(node.stack)) for node in nodes)
    return "\n".join(
        f"{node.op} -> {node.result}" + (f"  # {line.text or units.location(line)}" if line else "")
        for node, line in lines
    )


def _marked_lines(old_text: str, new_text: str) -> Iterator[str]:
    old, new = old_text.splitlines(), new_text.splitlines()
    for tag, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal":
            yield from (f"-{line}" for line in old[old_start:old_end])
        yield from (f"{' ' if tag == 'equal' else '+'}{line}" for line in new[new_start:new_end])

"""The model's source, with the launches and the time of each line."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from toolchain.trace.record.origins import Frame
from toolchain.trace.record.record import LaunchRecord, Provenance, headline_frame, is_pytorch_file
from toolchain.trace.record.source_paths import read_source

_CONTEXT = 2
_FARTHEST_DEFINITION = 400
_DEFINITION = re.compile(r"(\s*)(async def|def|class)\s")


@dataclass
class Margin:
    """What a line leads to, through any depth of calls."""

    launches: list[str] = field(default_factory=list)
    time_us: float = 0.0
    own_time_us: float = 0.0  # that of the nodes whose own line it is
    is_own: bool = False  # whether any node's own line is this one


@dataclass(frozen=True)
class Listing:
    file: str
    found: bool  # whether the file is here and unchanged. If not, only the lines that the record quotes are known
    lines: Mapping[int, str]  # ascending
    margins: Mapping[int, Margin]


def listings(
    record: Provenance,
    launches: Sequence[LaunchRecord],
    times: Mapping[str, float],
    roots: Sequence[Path],
    only: Collection[str] = (),
    whole: bool = False,
) -> list[Listing]:
    """A listing for each of the files `only`, or for each file of the model's own that the launches come from."""
    margins: dict[str, dict[int, Margin]] = defaultdict(lambda: defaultdict(Margin))
    for launch in launches:
        for stack, share in _stack_shares(record, launch):
            time, own = times.get(launch.key, 0.0) * share, headline_frame(stack)
            for file, line in dict.fromkeys((frame.file, frame.line) for frame in stack):
                is_own = own is not None and (own.file, own.line) == (file, line)
                if file in only if only else is_own or not is_pytorch_file(file):
                    margin = margins[file][line]
                    if margin.launches[-1:] != [launch.key]:
                        margin.launches.append(launch.key)
                    margin.time_us += time
                    margin.own_time_us += time * is_own
                    margin.is_own |= is_own
    return [_listing(record, file, dict(margins[file]), roots, whole) for file in sorted(only) or list(margins)]


def _stack_shares(record: Provenance, launch: LaunchRecord) -> list[tuple[tuple[Frame, ...], float]]:
    if launch.stacks:
        return [(stack, 1 / len(launch.stacks)) for stack in launch.stacks]
    shares = {node.name: share for node, share in record.shares(launch)}
    return [(node.stack, shares.get(node.name, 0.0)) for node in record.origins(launch)]


def _listing(record: Provenance, file: str, margins: dict[int, Margin], roots: Sequence[Path], whole: bool) -> Listing:
    source = read_source(record, file, roots)
    if source is None:
        quoted = {frame.line: frame.text for frame in record.frames if frame.file == file}
        return Listing(file, False, dict(sorted(quoted.items())), margins)
    shown = set(range(1, len(source) + 1)) if whole else set()
    for line in margins:
        heads = _definitions(source, line)
        shown.update(heads, range(max([line - _CONTEXT, *heads]), line + _CONTEXT + 1))
    return Listing(file, True, {n: source[n - 1] for n in sorted(shown) if 0 < n <= len(source)}, margins)


def _definitions(source: Sequence[str], line: int) -> list[int]:
    """The lines that start the functions and classes around a line."""
    if not 0 < line <= len(source):
        return []
    heads, depth = [], len(source[line - 1]) - len(source[line - 1].lstrip())
    for number in range(line - 1, max(line - _FARTHEST_DEFINITION, 0), -1):
        if (found := _DEFINITION.match(source[number - 1])) and len(found[1]) < depth:
            heads.append(number)
            depth = len(found[1])
    return heads

"""The model's source, with the launches and the time of each line."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from toolchain.trace.record.json_io import Key, Quantity
from toolchain.trace.record.origins import Frame
from toolchain.trace.record.record import LaunchRecord, Provenance, is_user_file, user_frame
from toolchain.trace.record.source_paths import read_source

_CONTEXT_LINES = 2
_FARTHEST_DEFINITION = 400  # lines above a statement in which its function and class are looked for
_DEFINITION = re.compile(r"(\s*)(async def|def|class)\s")


class SourceLine(msgspec.Struct, frozen=True, omit_defaults=True):
    line: int
    text: str
    launches: list[Key]  # those that it leads to, through any depth of calls
    own: bool  # false if it only calls other lines of the model
    time_us: Quantity | None = None  # with a profile
    own_time_us: Quantity | None = None  # the part of `time_us` that is not spent in other lines of the model


class SourceListing(msgspec.Struct, frozen=True):
    file: str
    found: bool  # false if the file is missing or has changed. Only the lines that the build quotes are then known
    lines: list[SourceLine]  # ascending


@dataclass
class _LineTotals:
    launches: list[str] = field(default_factory=list)
    time_us: float = 0.0
    own_time_us: float = 0.0
    is_own: bool = False


def annotate_sources(
    record: Provenance,
    launches: Sequence[LaunchRecord],
    times: Mapping[str, float] | None,
    roots: Sequence[Path],
    files: Collection[str] = (),
    whole_files: bool = False,
) -> list[SourceListing]:
    """Returns a listing of each of `files`, or else of each of the model's own files that the launches come from."""
    totals: dict[str, dict[int, _LineTotals]] = defaultdict(lambda: defaultdict(_LineTotals))
    for launch in launches:
        launch_us = times.get(launch.key, 0.0) if times else 0.0
        for stack, share in _stack_shares(record, launch):
            own = user_frame(stack)
            for file, number in dict.fromkeys((frame.file, frame.line) for frame in stack):
                is_own = own is not None and (own.file, own.line) == (file, number)
                is_shown = file in files if files else is_own or is_user_file(file)
                if not is_shown:
                    continue
                line = totals[file][number]
                if line.launches[-1:] != [launch.key]:
                    line.launches.append(launch.key)
                line.time_us += launch_us * share
                if is_own:
                    line.own_time_us += launch_us * share
                    line.is_own = True

    listings = []
    for file in sorted(files) or list(totals):
        source = read_source(record, file, roots)
        if source is None:
            texts = {frame.line: frame.text for frame in record.frames if frame.file == file}
        elif whole_files:
            texts = dict(enumerate(source, 1))
        else:
            texts = _excerpts(source, totals[file])
        lines = [_line(number, texts[number], totals[file][number], times is not None) for number in sorted(texts)]
        listings.append(SourceListing(file, source is not None, lines))
    return listings


def _line(number: int, text: str, totals: _LineTotals, is_timed: bool) -> SourceLine:
    if is_timed:
        return SourceLine(number, text, totals.launches, totals.is_own, totals.time_us, totals.own_time_us)
    return SourceLine(number, text, totals.launches, totals.is_own)


def _stack_shares(record: Provenance, launch: LaunchRecord) -> list[tuple[tuple[Frame, ...], float]]:
    """Returns each stack of a launch with its share of the launch's work."""
    if launch.stacks:
        return list(zip(launch.stacks, launch.stack_shares))
    shares = dict.fromkeys((node.name for node in record.origins(launch)), 0.0)
    shares |= {node.name: share for node, share in record.charges(launch)}
    return [(record.pre_grad[name].stack, share) for name, share in shares.items()]


def _excerpts(source: Sequence[str], numbers: Collection[int]) -> dict[int, str]:
    """Returns those lines by number, with a little context and the heads of the definitions around them."""
    shown = set()
    for number in numbers:
        heads = _enclosing_definitions(source, number)
        shown.update(heads)
        shown.update(range(max([number - _CONTEXT_LINES, *heads]), number + _CONTEXT_LINES + 1))
    return {number: source[number - 1] for number in shown if 0 < number <= len(source)}


def _enclosing_definitions(source: Sequence[str], line: int) -> list[int]:
    """Returns the lines that start the functions and classes around a line."""
    if not 0 < line <= len(source):
        return []
    heads = []
    indent = len(source[line - 1]) - len(source[line - 1].lstrip())
    for number in range(line - 1, max(line - _FARTHEST_DEFINITION, 0), -1):
        if (found := _DEFINITION.match(source[number - 1])) and len(found[1]) < indent:
            heads.append(number)
            indent = len(found[1])
    return heads

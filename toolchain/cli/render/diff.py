"""The text and the Markdown that `tc diff` prints."""

from collections import Counter
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeVar

import click

from toolchain.cli.render import markdown
from toolchain.cli.render.causes import causes_markdown, print_causes
from toolchain.cli.render.output import Column, Printer
from toolchain.tools.diff import DiffResult
from toolchain.trace import units
from toolchain.trace.query.diff import (
    FIGURE_LABELS,
    FusionChange,
    LaunchChange,
    LineChange,
    ModuleChange,
    Pair,
    movement,
)

_MOST_WEIGHTS = 12
_MOST_ROWS = 20
_MOST_HANDLES = 12
_MARKS = MappingProxyType({"removed": ("-", "red"), "added": ("+", "green"), "changed": ("~", "yellow")})

_Item = TypeVar("_Item")
_Change = TypeVar("_Change", LaunchChange, FusionChange)


class _Entry(NamedTuple):
    """One change in words. It stands for the same change in other layers too."""

    change: str
    keys: str
    where: str
    notes: list[str]


def print_diff(result: DiffResult, by: str, everything: bool) -> None:
    out = Printer()
    if result.identical and not result.time:
        out.line(f"{result.old} and {result.new} are identical.")
        return
    out.fields([("old", result.old), ("new", result.new)])
    out.line()
    out.table([Column(""), *(Column(title, right=True) for title in ("old", "new", "change"))], _total_rows(result))
    if result.time and result.time.function:
        out.paragraph(_timed_function(result.time.function))
    if result.weights_differ or result.changed_weights:
        out.paragraph(_changed_weights(result, everything, str))
    print_causes(out, result.causes)
    if result.settings:
        out.heading("Signature and options")
        out.fields([(name, f"{old} -> {new}") for name, old, new in _setting_rows(result)], "  ")

    def print_notes(entry: _Entry) -> None:
        for note in filter(None, [entry.where, *entry.notes]):
            out.paragraph(note, "    ", hanging="  ")

    def print_remainder(text: str) -> None:
        if text:
            out.line((text, "dim"))

    fusions, remainder = _shortened(_fusion_entries(result), everything)
    if fusions:
        out.heading(_fusions_title(result))
    for entry in fusions:
        out.paragraph(f"{entry.change}: {entry.keys}", style="yellow", hanging="      ")
        print_notes(entry)
    print_remainder(remainder)

    out.heading(_launches_title(result))
    launches, remainder = _shortened(_launch_entries(result), everything)
    for entry in launches:
        mark, style = _MARKS[entry.change]
        out.line((f"{mark} {entry.keys}", style))
        print_notes(entry)
    print_remainder(remainder)

    groups, remainder = _shortened(_groups(result, by), everything)
    if groups:
        out.heading(f"By {by}")
        titles, rows = _group_table(groups)
        out.table([*(Column(title, right=True) for title in titles), Column(by, wraps=True)], rows)
    print_remainder(remainder)
    for path, lacks in _lacks(result):
        out.line()
        out.paragraph(f"{path} lacks: {lacks}.", style="dim")


def print_diff_markdown(result: DiffResult, by: str, everything: bool) -> None:
    click.echo("\n".join(_markdown_lines(result, by, everything)))


def _markdown_lines(result: DiffResult, by: str, everything: bool) -> list[str]:
    text, code = markdown.text, markdown.code
    lines = [f"### tc diff: {code(result.old, in_table=False)} to {code(result.new, in_table=False)}", ""]
    if result.identical and not result.time:
        return [*lines, "The builds are identical.", ""]
    lines += markdown.table(["", "old", "new", "change"], _total_rows(result), right=(1, 2, 3))
    if result.time and result.time.function:
        lines += [_timed_function(code(result.time.function, in_table=False)), ""]
    if result.weights_differ or result.changed_weights:
        lines += [_changed_weights(result, everything, code), ""]
    lines += causes_markdown(result.causes)
    lines += markdown.table(["setting", "old", "new"], ([*map(code, row)] for row in _setting_rows(result)))

    def section(title: str, table: list[str], remainder: str) -> list[str]:
        return [f"**{title}**", "", *table, *([remainder, ""] if remainder else [])]

    def entry_section(title: str, entries: Sequence[_Entry]) -> list[str]:
        shown, remainder = _shortened(entries, everything)
        rows = (
            [one.change, code(one.keys), code(one.where), text("; ".join(filter(None, one.notes)))] for one in shown
        )
        return section(title, markdown.table(["", "launch", "where", "notes"], rows), remainder)

    if result.fusions:
        lines += entry_section(_fusions_title(result), _fusion_entries(result))
    lines += entry_section(_launches_title(result), _launch_entries(result))
    groups, remainder = _shortened(_groups(result, by), everything)
    if groups:
        titles, rows = _group_table(groups)
        cells = ([*map(text, figures), code(name)] for *figures, name in rows)
        lines += section(f"By {by}", markdown.table([*titles, by], cells, right=range(len(titles))), remainder)
    return lines + [f"{code(path, in_table=False)} lacks: {lacks}.\n" for path, lacks in _lacks(result)]


def _total_rows(result: DiffResult) -> list[list[str]]:
    rows = [
        [units.label(name), units.figure(name, pair.old), units.figure(name, pair.new), _growth(pair)]
        for name, pair in result.totals.items()
        if pair.old or pair.new
    ]
    if result.time:
        for label, pair in (("latency", result.time.latency_us), ("time in launches", result.time.launches_us)):
            rows.append([label, units.duration(pair.old), units.duration(pair.new), _growth(pair)])
    return rows


def _timed_function(name: str) -> str:
    return (
        f"The times are those of the function {name}. The others were not run, so their causes are estimates: "
        "--measure --function NAME times another."
    )


def _growth(pair: Pair) -> str:
    if pair.old == pair.new:
        return ""
    return f"{pair.new / pair.old - 1:+.1%}" if pair.old else "new"


def _setting_rows(result: DiffResult) -> list[list[str]]:
    return [
        [setting.name, *("none" if value is None else str(value) for value in (setting.old, setting.new))]
        for setting in result.settings
    ]


def _fusions_title(result: DiffResult) -> str:
    return f"Fusions: {', '.join(_counts(result.fusions))}"


def _launches_title(result: DiffResult) -> str:
    return "Launches: " + ", ".join([*_counts(result.launches), f"{result.unchanged_launches} unchanged"])


def _counts(changes: Sequence[_Change]) -> list[str]:
    return [f"{count} {kind}" for kind, count in Counter(change.change for change in changes).items()]


def _fusion_entries(result: DiffResult) -> list[_Entry]:
    entries = []
    for first, *others in _alike(result.fusions):
        keys = f"{' + '.join(first.old)} -> {' + '.join(first.new)}"
        entries.append(_Entry(first.change, keys, _where(first), [*first.reasons, _likewise(others)]))
    return entries


def _launch_entries(result: DiffResult) -> list[_Entry]:
    return [
        _Entry(first.change, _keys(first)[0], _where(first), [*_launch_notes(first), _likewise(others)])
        for first, *others in _alike(result.launches)
    ]


def _launch_notes(change: LaunchChange) -> list[str]:
    if change.change == "changed":
        return change.notes if change.old == change.new else [f"was {change.old}", *change.notes]
    words = [*change.gained, *change.lost]
    if change.precision:
        words.append(change.precision.new or change.precision.old or "")
    for name, pair in (("flops", change.flops), ("time_us", change.time_us)):
        if pair:
            values = [value for value in (pair.old, pair.new) if value is not None]
            words += [units.figure(name, value) if value or name != "time_us" else "not run" for value in values]
    return [", ".join(words)]


def _keys(change: LaunchChange | FusionChange) -> list[str]:
    """Returns the launches that a change is listed under: the new ones, or the old one if it was removed."""
    if isinstance(change, FusionChange):
        return change.new
    return [change.new or change.old or ""]


def _alike(changes: Sequence[_Change]) -> list[list[_Change]]:
    """Groups the same change to the same line, as in every layer of a model."""
    groups: dict[object, list[_Change]] = {}
    for change in changes:
        kernels = tuple(key.rpartition(":")[0] for key in _keys(change))
        notes = tuple(change.notes) if isinstance(change, LaunchChange) else ()
        groups.setdefault((change.change, kernels, units.location(change.line), notes), []).append(change)
    return list(groups.values())


def _likewise(others: Sequence[_Change]) -> str:
    return f"likewise {units.handles([_keys(other)[0] for other in others], _MOST_HANDLES)}" if others else ""


def _where(change: LaunchChange | FusionChange) -> str:
    return f"{units.module(change.module)}  {units.location(change.line)}".strip()


def _groups(result: DiffResult, by: str) -> Sequence[ModuleChange | LineChange]:
    return result.modules if by == "module" else result.lines


def _group_table(groups: Sequence[ModuleChange | LineChange]) -> tuple[list[str], list[list[str]]]:
    """Returns the titles of the figures that changed in any group, and rows of those with the group's name last."""
    figures = []
    for name in FIGURE_LABELS:
        pairs: list[Pair | None] = [getattr(group, name) for group in groups]
        if any(pair and pair.old != pair.new for pair in pairs):
            figures.append(name)
    rows = []
    for group in groups:
        cells = [_cell(name, getattr(group, name)) for name in figures]
        label = units.module(group.module) if isinstance(group, ModuleChange) else units.quoted_line(group.line)
        rows.append([*cells, label or "(copies)"])
    return [FIGURE_LABELS[name] for name in figures], rows


def _cell(figure: str, pair: Pair) -> str:
    return "" if figure == "time_us" and not (pair.old or pair.new) else movement(figure, pair.old, pair.new)


def _shortened(items: Sequence[_Item], everything: bool) -> tuple[Sequence[_Item], str]:
    """Returns the items to show, and a line about those that are left out, if any."""
    if everything or len(items) <= _MOST_ROWS:
        return items, ""
    return items[:_MOST_ROWS], f"and {len(items) - _MOST_ROWS} more, which --all lists"


def _lacks(result: DiffResult) -> list[tuple[str, str]]:
    """Returns what each build lacks, unless that is only the pass history, which a comparison does not use."""
    lacking = {result.old: result.lacks.old, result.new: result.lacks.new}
    return [(path, "; ".join(lacks)) for path, lacks in lacking.items() if set(lacks) - {"pass history"}]


def _changed_weights(result: DiffResult, everything: bool, quoted: Callable[[str], str]) -> str:
    texts = []
    for one in result.changed_weights[: None if everything else _MOST_WEIGHTS]:
        note = "added" if one.old is None else "removed" if one.new is None else f"{one.old} -> {one.new}"
        texts.append(quoted(one.name) + ("" if one.old == one.new else f" ({note})"))
    if rest := len(result.changed_weights) - len(texts):
        texts.append(f"and {rest} more, which --all lists")
    return f"The weights differ{': ' if texts else ''}{', '.join(texts)}."

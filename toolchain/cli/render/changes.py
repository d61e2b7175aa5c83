"""Puts the document of `tc diff` into words, for a terminal or as Markdown."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from toolchain.cli.render import markdown, units
from toolchain.cli.render.output import Column, Printer
from toolchain.trace.query.build_view import Document

_LISTED = 20
_MARKS = MappingProxyType({"removed": ("-", "red"), "added": ("+", "green"), "changed": ("~", "yellow")})
_FIGURES: Mapping[str, tuple[str, Callable[[Any], str]]] = MappingProxyType(
    {
        "launches": ("launches", str),
        "flops": ("work", units.flops),
        "bytes": ("moved", units.size),
        "time_us": ("time", units.duration),
    }
)


def notes(change: Document) -> list[str]:
    """How a launch that both builds have differs."""
    differences = change["differences"]
    if not differences:
        return []
    said = [f"now computes {op}" for op in change["gained"]] + [f"no longer computes {op}" for op in change["lost"]]
    said += [f"{_FIGURES[name][0]} {_movement(name, change[name])}" for name in differences if name in _FIGURES]
    return ["its code changed"] * (set(differences) - {"time_us"} == {"code"}) + said


def print_changes(document: Document, by: str, everything: bool) -> None:
    out = Printer()
    if document["identical"] and not document["time"]:
        out.line(f"{document['old']} and {document['new']} are identical.")
        return
    out.fields([("old", document["old"]), ("new", document["new"])])
    out.line()
    out.table([Column(""), *(Column(title, right=True) for title in ("old", "new", "change"))], _totals(document))
    if document["weights_differ"]:
        out.line("The weights differ.")
    if document["settings"]:
        out.heading("Signature and options")
        out.fields([(name, f"{old} -> {new}") for name, old, new in _settings(document)], "  ")

    def finish(rest: str) -> None:
        if rest:
            out.line((rest, "dim"))

    fusions, rest = _first(_alike(document["fusions"]), everything)
    if fusions:
        out.heading(f"Fusions: {_tally(document['fusions'])}")
    for first, *others in fusions:
        out.paragraph(f"{first['change']}: {_regrouping(first)}", style="yellow", hanging="      ")
        for note in filter(None, [_where(first), *first["reasons"], _likewise(others)]):
            out.paragraph(note, "    ", hanging="  ")
    finish(rest)

    out.heading(f"Launches: {_tally(document['launches'], document['unchanged_launches'])}")
    launches, rest = _first(_alike(document["launches"]), everything)
    for first, *others in launches:
        mark, style = _MARKS[first["change"]]
        out.line((f"{mark} {first['new'] or first['old']}", style))
        for note in filter(None, [_where(first), *_details(first), _likewise(others)]):
            out.paragraph(note, "    ", hanging="  ")
    finish(rest)

    rows, rest = _first(document[f"{by}s"], everything)
    if rows:
        out.heading(f"By {by}, with fused launches split by estimated cost")
        titles, cells = _sums(rows, by)
        out.table([*(Column(title, right=True) for title in titles[:-1]), Column(by, spills=True)], cells)
    finish(rest)
    for path, lacks in _lacks(document):
        out.line()
        out.paragraph(f"{path} lacks: {lacks}.", style="dim")


def markdown_changes(document: Document, by: str, everything: bool) -> list[str]:
    text, code = markdown.text, markdown.code
    lines = [f"### tc diff: {code(document['old'], False)} to {code(document['new'], False)}", ""]
    if document["identical"] and not document["time"]:
        return [*lines, "The builds are identical.", ""]
    lines += markdown.table(["", "old", "new", "change"], _totals(document), right=(1, 2, 3))
    lines += ["The weights differ.", ""] * document["weights_differ"]
    lines += markdown.table(["setting", "old", "new"], ([*map(code, row)] for row in _settings(document)))

    def section(title: str, table: list[str], rest: str) -> list[str]:
        return [f"**{title}**", "", *table, *[rest, ""] * bool(rest)]

    def entry(first: Document, keys: str, said: Sequence[str], others: Sequence[Document]) -> list[str]:
        words = "; ".join(filter(None, [*said, _likewise(others)]))
        return [first["change"], code(keys), code(_where(first)), text(words)]

    titles = ["", "launch", "where", "notes"]
    fusions, rest = _first(_alike(document["fusions"]), everything)
    if fusions:
        table = markdown.table(titles, (entry(one, _regrouping(one), one["reasons"], more) for one, *more in fusions))
        lines += section(f"Fusions: {_tally(document['fusions'])}", table, rest)
    launches, rest = _first(_alike(document["launches"]), everything)
    table = markdown.table(
        titles, (entry(one, one["new"] or one["old"], _details(one), more) for one, *more in launches)
    )
    lines += section(f"Launches: {_tally(document['launches'], document['unchanged_launches'])}", table, rest)
    rows, rest = _first(document[f"{by}s"], everything)
    if rows:
        titles, cells = _sums(rows, by)
        table = markdown.table(titles, ([*map(text, row[:-1]), code(row[-1])] for row in cells), range(len(titles) - 1))
        lines += section(f"By {by}", table, rest)
    return lines + [f"{code(path, False)} lacks: {lacks}.\n" for path, lacks in _lacks(document)]


def _totals(document: Document) -> list[list[str]]:
    rows = [
        [units.label(name), units.total(name, pair["old"]), units.total(name, pair["new"]), _growth(**pair)]
        for name, pair in document["totals"].items()
        if pair["old"] or pair["new"]
    ]
    for name, label in (("latency_us", "latency"), ("launches_us", "time in launches")) if document["time"] else ():
        pair = document["time"][name]
        rows.append([label, units.duration(pair["old"]), units.duration(pair["new"]), _growth(**pair)])
    return rows


def _growth(old: float, new: float) -> str:
    return "" if old == new else f"{new / old - 1:+.1%}" if old else "new"


def _movement(name: str, pair: Mapping[str, float]) -> str:
    old, new = (_FIGURES[name][1](pair[side]) for side in ("old", "new"))
    return new if pair["old"] == pair["new"] else f"{old} -> {new}"


def _settings(document: Document) -> list[list[str]]:
    return [
        [one["name"], *("none" if one[side] is None else str(one[side]) for side in ("old", "new"))]
        for one in document["settings"]
    ]


def _sums(rows: Sequence[Document], by: str) -> tuple[list[str], list[list[str]]]:
    """The figures that changed anywhere, and the place last."""

    def place(row: Document) -> str:
        if row[by] is None:
            return "(copies)"
        return units.module(row[by]) if by == "module" else f"{units.place(row[by])}  {row[by]['text']}"

    names = [name for name in _FIGURES if name in rows[0] and any(r[name]["old"] != r[name]["new"] for r in rows)]
    cells = [[*(_movement(name, row[name]) for name in names), place(row)] for row in rows]
    return [*(_FIGURES[name][0] for name in names), by], cells


def _alike(changes: Sequence[Document]) -> list[list[Document]]:
    """Groups the same change to the same line, as in every layer of a model."""
    groups: dict[object, list[Document]] = {}
    for change in changes:
        keys = change["new"] or change["old"]
        kernels = tuple(key.rpartition(":")[0] for key in ([keys] if isinstance(keys, str) else keys))
        mark = change["change"], kernels, units.place(change["line"]), tuple(change.get("notes", ()))
        groups.setdefault(mark, []).append(change)
    return list(groups.values())


def _first(items: Sequence[Any], everything: bool) -> tuple[Sequence[Any], str]:
    if everything or len(items) <= _LISTED:
        return items, ""
    return items[:_LISTED], f"and {len(items) - _LISTED} more, which --all lists"


def _tally(changes: Sequence[Document], unchanged: int | None = None) -> str:
    counts = [f"{count} {kind}" for kind, count in Counter(change["change"] for change in changes).items()]
    return ", ".join(counts + [f"{unchanged} unchanged"] * (unchanged is not None))


def _regrouping(fusion: Document) -> str:
    return f"{' + '.join(fusion['old'])} -> {' + '.join(fusion['new'])}"


def _where(change: Document) -> str:
    return f"{units.module(change['module'])}  {units.place(change['line'])}".strip()


def _details(change: Document) -> list[str]:
    if change["change"] == "changed":
        return [f"was {change['old']}"] * (change["old"] != change["new"]) + change["notes"]
    side = "new" if change["new"] else "old"
    figures = [_FIGURES[name][1](change[name][side]) for name in ("flops", "time_us") if name in change]
    return [", ".join([*change["gained"], *change["lost"], *figures])]


def _likewise(others: Sequence[Document]) -> str:
    keys = [one["new"] or one["old"] for one in others]
    return f"likewise {units.handles([key if isinstance(key, str) else key[0] for key in keys], 12)}" if keys else ""


def _lacks(document: Document) -> list[tuple[str, str]]:
    """Pass history plays no part in a comparison."""
    lacking = {document[side]: lacks for side, lacks in document["lacks"].items()}
    return [(path, "; ".join(lacks)) for path, lacks in lacking.items() if set(lacks) - {"pass history"}]

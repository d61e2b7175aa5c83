"""How commands print. Everything is plain text, never markup, and a key is never cut or wrapped."""

import os
import re
import sys
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import click
import orjson
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

_NARROWEST_CLIP = 16
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """Text that cannot steer a terminal or reorder what stands around it. Newlines and tabs stay."""
    return _CONTROL.sub("?", text)


def print_json(document: object) -> None:
    click.echo(orjson.dumps(document, option=orjson.OPT_INDENT_2))


@dataclass(frozen=True)
class Column:
    title: str
    right: bool = False
    style: str = ""
    spills: bool = False  # in a narrow terminal it moves to a line of its own under the row
    clips: bool = False  # in a narrow terminal its end is cut off


class Printer:
    def __init__(self) -> None:
        self.console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        # A pipe has no width, and grep wants each row on one line.
        self.is_piped = not self.console.is_terminal and "COLUMNS" not in os.environ
        self.table_width = sys.maxsize if self.is_piped else self.console.width

    def line(self, *parts: str | tuple[str, str]) -> None:
        """Each part is text, or text and its style."""
        styled = [(part, "") if isinstance(part, str) else part for part in parts]
        text = Text.assemble(*((harmless(content), style) for content, style in styled))
        text.rstrip()
        self.console.print(text)

    def heading(self, title: str) -> None:
        self.line()
        self.line((title, "bold"))

    def paragraph(self, text: str, indent: str = "", style: str = "", hanging: str = "") -> None:
        for line in self._wrap(text, indent, indent + hanging):
            self.line((line, style))

    def fields(self, pairs: Iterable[tuple[str, str]], indent: str = "") -> None:
        shown = [(label, value) for label, value in pairs if value]
        margin = max((len(label) for label, _ in shown), default=0) + 2
        for label, value in shown:
            start = indent + label.ljust(margin)
            first, *rest = self._wrap(value, " " * len(start), " " * len(start))
            self.line((start, "dim"), first[len(start) :])
            for line in rest:
                self.line(line)

    def table(self, columns: Sequence[Column], rows: Sequence[Sequence[str]], indent: str = "") -> None:
        """Columns with nothing in them are left out."""
        rows = [[re.sub(r"[\n\t]", " ", harmless(text)) for text in row] for row in rows]
        used = [k for k in range(len(columns)) if any(row[k] for row in rows)]
        widths = {k: max(len(columns[k].title), *(cell_len(row[k]) for row in rows)) for k in used}

        def excess() -> int:
            return len(indent) + sum(width + 2 for width in widths.values()) - 2 - self.table_width

        for k in used:  # clipping is tried first, since it keeps a row on one line
            if columns[k].clips and excess() > 0:
                widths[k] = max(widths[k] - excess(), min(widths[k], _NARROWEST_CLIP))
        spilled: list[int] = []
        for k in reversed(used):  # columns of text leave together, and numbers only as far as they must
            if columns[k].spills and (excess() > 0 or (spilled and not columns[k].right)):
                spilled.insert(0, k)
                del widths[k]

        def cell(k: int, text: str, style: str) -> tuple[str, str]:
            if cell_len(text) > widths[k]:
                text = set_cell_size(text, widths[k] - 3) + "..."
            padding = " " * (widths[k] - cell_len(text))
            return (padding + text if columns[k].right else text + padding) + "  ", style

        margin = len(indent) + 2
        for k in widths:  # spilled cells start under the first column of text
            if not columns[k].right:
                break
            margin += widths[k] + 2
        if any(column.title for column in columns) and rows:
            self.line(indent, *(cell(k, columns[k].title, "bold") for k in widths))
            self._spill([(columns[k].title, "bold") for k in spilled], margin)
        for row in rows:
            self.line(indent, *(cell(k, row[k], columns[k].style) for k in widths))
            self._spill([(row[k], columns[k].style) for k in spilled], margin)

    def code(self, source: str, language: str) -> None:
        if not self.console.is_terminal:
            self.line(source)
            return
        from rich.syntax import Syntax

        lexer = "python" if language == "triton" else language
        syntax = Syntax("", lexer, theme="ansi_dark", background_color="default")
        self.console.print(syntax.highlight(harmless(source.rstrip())), end="")

    def _spill(self, cells: Sequence[tuple[str, str]], margin: int) -> None:
        lines: list[list[tuple[str, str]]] = []
        for text, style in cells:
            if not text:
                continue
            if not lines or margin + sum(cell_len(t) for t, _ in lines[-1]) + cell_len(text) > self.table_width:
                lines.append([])
            lines[-1].append((text + "  ", style))
        for parts in lines:
            if len(parts) == 1 and margin + cell_len(parts[0][0]) - 2 > self.table_width:
                self.paragraph(parts[0][0], " " * min(margin, 8), parts[0][1], hanging="  ")
            else:
                self.line(" " * margin, *parts)

    def _wrap(self, text: str, first: str, rest: str) -> list[str]:
        return textwrap.wrap(
            text,
            self.console.width,
            initial_indent=first,
            subsequent_indent=rest,
            break_long_words=False,
            break_on_hyphens=False,
        ) or [first]

"""How commands print. Everything is plain text, never markup, and a key is never cut or wrapped."""

import os
import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import click

from toolchain.trace.record.json_io import encode_indented

Styled = tuple[str, str]  # text and its style, such as "bold cyan", "dim" or ""

_GAP = 2  # between columns
_NARROWEST_CLIP = 16
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def without_controls(text: str) -> str:
    """Replaces the characters that could steer a terminal or reorder the text around them. Newlines and tabs stay."""
    return _CONTROL.sub("?", text)


def print_json(document: object) -> None:
    click.echo(encode_indented(document))


class Column(NamedTuple):
    title: str
    right: bool = False
    style: str = ""
    wraps: bool = False  # in a narrow terminal it moves to a line of its own under the row
    clips: bool = False  # in a narrow terminal its end is cut off


class Printer:
    def __init__(self) -> None:
        is_terminal = sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR"))
        self._is_styled = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self._text_width = shutil.get_terminal_size().columns
        # A pipe has no width, and grep wants each row on one line.
        self.is_piped = not is_terminal and "COLUMNS" not in os.environ
        self._table_width = sys.maxsize if self.is_piped else self._text_width

    def line(self, *parts: str | Styled) -> None:
        styled = [(part, "") if isinstance(part, str) else part for part in parts]
        while styled and not styled[-1][0].strip():
            styled.pop()
        if styled:
            styled[-1] = (styled[-1][0].rstrip(), styled[-1][1])
        text = "".join(self._styled(without_controls(content), style) for content, style in styled)
        click.echo(text, color=True)

    def heading(self, title: str) -> None:
        self.line()
        self.line((title, "bold"))

    def paragraph(self, text: str, indent: str = "", style: str = "", hanging: str = "") -> None:
        """Prints wrapped text. `hanging` is added to the indent of every line but the first."""
        for line in self._wrap(text, indent, indent + hanging):
            self.line((line, style))

    def fields(self, pairs: Iterable[tuple[str, str]], indent: str = "") -> None:
        """Prints labels with their values. Those with an empty value are left out."""
        shown = [(label, value) for label, value in pairs if value]
        label_width = max((len(label) for label, _ in shown), default=0) + _GAP
        for label, value in shown:
            start = indent + label.ljust(label_width)
            first, *rest = self._wrap(value, " " * len(start), " " * len(start))
            self.line((start, "dim"), first[len(start) :])
            for line in rest:
                self.line(line)

    def table(self, columns: Sequence[Column], rows: Sequence[Sequence[str]], indent: str = "") -> None:
        """Prints a table that fits the terminal. Columns with nothing in them are left out."""
        rows = [[without_controls(text).replace("\n", " ").replace("\t", " ") for text in row] for row in rows]
        widths, wrapped = _fit_columns(columns, rows, self._table_width - len(indent))
        margin = len(indent) + _GAP
        for k, width in widths.items():  # wrapped cells start under the first column of text
            if not columns[k].right:
                break
            margin += width + _GAP

        def print_row(texts: Sequence[str], styles: Sequence[str]) -> None:
            self.line(indent, *((_cell(texts[k], width, columns[k].right), styles[k]) for k, width in widths.items()))
            self._print_wrapped([(texts[k], styles[k]) for k in wrapped if texts[k]], margin)

        if rows and any(column.title for column in columns):
            print_row([column.title for column in columns], ["bold"] * len(columns))
        styles = [column.style for column in columns]
        for row in rows:
            print_row(row, styles)

    def code(self, source: str, language: str) -> None:
        if not self._is_styled:
            self.line(source)
            return
        from rich.console import Console  # slow to import
        from rich.syntax import Syntax

        lexer = "python" if language == "triton" else language
        syntax = Syntax("", lexer, theme="ansi_dark", background_color="default")
        Console(soft_wrap=True).print(syntax.highlight(without_controls(source.rstrip())), end="")

    def _styled(self, text: str, style: str) -> str:
        if not (style and self._is_styled):
            return text
        words = style.split()
        colour = next((word for word in words if word not in ("bold", "dim")), None)
        return click.style(text, fg=colour, bold="bold" in words or None, dim="dim" in words or None)

    def _print_wrapped(self, cells: Sequence[Styled], margin: int) -> None:
        """Prints the cells that did not fit on their row, as many to a line as fit."""
        room = self._table_width - margin
        lines: list[list[Styled]] = []
        for text, style in cells:
            if not lines or sum(_width(other) + _GAP for other, _ in lines[-1]) + _width(text) > room:
                lines.append([])
            lines[-1].append((text, style))
        for parts in lines:
            first, style = parts[0]
            if _width(first) > room:
                self.paragraph(first, " " * min(margin, 8), style, hanging="  ")
            else:
                self.line(" " * margin, *((text + " " * _GAP, style) for text, style in parts))

    def _wrap(self, text: str, first_indent: str, later_indent: str) -> list[str]:
        return textwrap.wrap(
            text,
            self._text_width,
            initial_indent=first_indent,
            subsequent_indent=later_indent,
            break_long_words=False,
            break_on_hyphens=False,
        ) or [first_indent]


def _fit_columns(
    columns: Sequence[Column], rows: Sequence[Sequence[str]], room: int
) -> tuple[dict[int, int], list[int]]:
    """Returns the width of each column that stays on a row's line, and the positions of those that wrap."""
    used = [k for k in range(len(columns)) if any(row[k] for row in rows)]
    widths = {k: max(len(columns[k].title), *(_width(row[k]) for row in rows)) for k in used}

    def excess() -> int:
        return sum(widths.values()) + _GAP * (len(widths) - 1) - room

    for k in used:  # clipping is tried first, since it keeps a row on one line
        if columns[k].clips and excess() > 0:
            widths[k] = max(widths[k] - excess(), min(widths[k], _NARROWEST_CLIP))
    wrapped: list[int] = []
    for k in reversed(used):  # columns of text wrap together, and columns of numbers only as far as they must
        if columns[k].wraps and (excess() > 0 or (wrapped and not columns[k].right)):
            wrapped.insert(0, k)
            del widths[k]
    return widths, wrapped


def _cell(text: str, width: int, right: bool) -> str:
    """Clips or pads a cell's text to its column's width, and adds the gap that follows it."""
    if _width(text) > width:
        from rich.cells import set_cell_size

        text = set_cell_size(text, width - 3) + "..."
    padding = " " * (width - _width(text))
    return (padding + text if right else text + padding) + " " * _GAP


def _width(text: str) -> int:
    """Returns the number of terminal cells that the text takes."""
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)

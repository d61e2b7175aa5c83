"""Markdown for a pull request. Whatever comes from a model goes through `text` or `code`, and so stays text."""

import re
from collections.abc import Iterable, Sequence

_PUNCTUATION = re.compile(r"[\\`*_\[\]<>|~&#!$@]|(?<=\w):(?=[\w/+-]+[:/])|(?<=www)\.")


def _visible(content: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in content)


def text(content: str) -> str:
    return _PUNCTUATION.sub(r"\\\g<0>", _visible(content))


def code(content: str, in_table: bool = True) -> str:
    """Returns a code span, in which GitHub sees no links or mentions. In a table, a bar must still be escaped."""
    if not content.strip():
        return ""
    content = _visible(content).replace("|", "\\|" if in_table else "|")
    fence = "`" * (1 + max(map(len, re.findall("`+", content)), default=0))
    return f"{fence} {content} {fence}" if "`" in content else f"`{content}`"


def table(titles: Sequence[str], rows: Iterable[Sequence[str]], right: Iterable[int] = ()) -> list[str]:
    """Returns the lines of a table whose cells are Markdown already. A table with no rows is left out."""
    numbers = set(right)
    rule = ["--:" if k in numbers else "---" for k in range(len(titles))]
    lines = [f"| {' | '.join(row)} |" for row in (titles, rule, *rows)]
    return [*lines, ""] if len(lines) > 2 else []

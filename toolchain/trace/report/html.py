"""The HTML pages: data as JSON, in a page that draws it. Names and source text never become markup."""

import base64
import hashlib
import html
from collections.abc import Iterable, Sequence
from importlib import resources

from toolchain.trace.record.json_io import encode
from toolchain.trace.report.diff_data import DiffData
from toolchain.trace.report.page_data import PageData

_COMMON_SCRIPTS = ("parts", "units", "rows", "pane", "table", "notes", "address", "selector")
_ARTIFACT_SCRIPTS = ("model", "scopes", "launches", "details", "texts", "modules", "plot", "roofline", "memory")


def render_report(title: str, data: PageData) -> str:
    return _render(title, data, "artifact/report", [f"artifact/{name}" for name in _ARTIFACT_SCRIPTS])


def render_diff(title: str, data: DiffData) -> str:
    return _render(title, data, "diff/diff", ["diff/tables"])


def _render(title: str, data: object, page: str, scripts: Sequence[str]) -> str:
    """Returns a page. Its security policy lets it run its own script and style alone, and fetch nothing."""
    style = _joined(["common/common", page], "css")
    body = _joined(["common/frame", page], "html")
    body = body.replace("<!-- common/launches -->", _joined(["common/launches"], "html"))
    script = '"use strict";\n' + _joined([*(f"common/{name}" for name in _COMMON_SCRIPTS), *scripts, page], "js")
    embedded = encode(data).decode().replace("<", "\\u003c")
    policy = f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}"
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"<title>{html.escape(title)}</title>\n<style>{style}</style>\n</head>\n<body>\n{body}"
        f'<script id="data" type="application/json">{embedded}</script>\n'
        f"<script>{script}</script>\n</body>\n</html>\n"
    )


def _joined(names: Iterable[str], suffix: str) -> str:
    folder = resources.files("toolchain.trace.report") / "page"
    return "\n".join(folder.joinpath(f"{name}.{suffix}").read_text("utf-8") for name in names)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

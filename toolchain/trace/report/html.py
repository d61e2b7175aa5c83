"""The HTML report: the record as JSON, in a page that draws it. Names and source text never become markup."""

import base64
import hashlib
import html
from importlib import resources

from toolchain.trace.record.json_io import encode
from toolchain.trace.report.page_data import PageData

_SCRIPTS = ("parts.js", "pane.js", "charts.js", "table.js", "report.js")


def render_report(title: str, data: PageData) -> str:
    """Returns the page. Its security policy lets it run its own script and style alone, and fetch nothing."""
    folder = resources.files("toolchain.trace.report") / "page"
    style, body, *scripts = ((folder / name).read_text("utf-8") for name in ("report.css", "report.html", *_SCRIPTS))
    script = "\n".join(['"use strict";', *scripts])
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


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

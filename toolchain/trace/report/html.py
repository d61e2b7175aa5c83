"""The HTML report: the record as JSON, in a page that draws it. Names and source text never become markup."""

import base64
import hashlib
import html
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import orjson

from toolchain.trace.profile.times import module_tree
from toolchain.trace.query.annotated_source import Listing, Margin, listings
from toolchain.trace.query.build_view import Document
from toolchain.trace.query.queries import FATE_MEANINGS
from toolchain.trace.record.origins import Fate, Frame
from toolchain.trace.record.pass_history import DECOMPOSE
from toolchain.trace.record.record import Provenance, node_lines

_SCRIPTS = ("parts.js", "pane.js", "charts.js", "table.js", "report.js")


def linked_data(record: Provenance, launches: Sequence[Document], roots: Sequence[Path]) -> Document:
    """What the page links, with nodes and frames given by position, and a launch's costliest node first.

    Each of `launches` has a `weight`: its time, or its work.
    """
    weights = {launch["key"]: launch["weight"] for launch in launches}
    pre, post = ({name: k for k, name in enumerate(nodes)} for nodes in (record.pre_grad, record.post_grad))
    frames = {frame: k for k, frame in enumerate(record.frames)}
    stacks: dict[tuple[Frame, ...], int] = {}
    pre_lines, history = node_lines(record.pre_grad_text), record.history or {}
    shown = listings(record, record.launches, weights, roots)
    return {
        "preText": record.pre_grad_text,
        "postText": record.post_grad_text,
        "pre": [
            {
                "name": name,
                "row": pre_lines.get(name),
                "fate": record.fates[name],
                "module": node.module,
                "stack": stacks.setdefault(node.stack, len(stacks)),
                "passes": [step.name for step in history.get(name, ()) if step.name != DECOMPOSE],
            }
            for name, node in record.pre_grad.items()
        ],
        "post": [
            {"name": name, "row": record.post_grad_lines.get(name), "origins": [pre[origin] for origin in node.origins]}
            for name, node in record.post_grad.items()
        ],
        "stacks": [[frames[frame] for frame in stack] for stack in stacks],
        "frames": [{"file": frame.file, "line": frame.line} for frame in frames],
        "launches": [
            launch
            | {"nodes": [post[name] for name, _ in sorted(traced.costs, key=lambda pair: -pair[1])]}
            | {"headline": pre[node.name] if (node := record.headline(traced)) else None}
            for launch, traced in zip(launches, record.launches)
        ],
        "modules": module_tree(record, weights),
        "sources": [_source(listing) for listing in shown],
        "fates": {fate.value: meaning for fate, meaning in FATE_MEANINGS.items()} | {Fate.COMPUTED.value: "computed"},
    }


def _source(listing: Listing) -> Document:
    margins = ((line, text, listing.margins.get(line, Margin())) for line, text in listing.lines.items())
    lines = [
        {"line": line, "text": text.expandtabs(4), "launches": len(margin.launches), "weight": margin.time_us}
        for line, text, margin in margins
    ]
    return {"file": listing.file, "lines": lines}


def render_report(title: str, data: Mapping[str, Any]) -> str:
    """The page's policy lets it run its own script and style alone, and fetch nothing."""
    folder = resources.files("toolchain.trace.report") / "page"
    style, body, *scripts = ((folder / name).read_text("utf-8") for name in ("report.css", "report.html", *_SCRIPTS))
    script = "\n".join(['"use strict";', *scripts])
    embedded = orjson.dumps(data).decode().replace("<", "\\u003c")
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

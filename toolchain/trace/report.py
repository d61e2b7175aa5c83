"""The HTML report: the record as JSON, in a page that draws it. Names and source text never become markup."""

import html
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import orjson

from toolchain.trace.profile import by_origin
from toolchain.trace.record import Provenance, node_lines


def render_report(
    title: str,
    summary: Sequence[tuple[str, str]],
    record: Provenance,
    launches: Sequence[Mapping[str, Any]],
    sources: Mapping[str, str],
    times: Mapping[str, float] | None,
) -> str:
    """`launches` are as `tc inspect --json` gives them. With no `times`, launches are weighed by their FLOPs."""
    frames = {frame: k for k, frame in enumerate(sorted(record.frames, key=lambda frame: (frame.file, frame.line)))}
    weights = times or {launch["key"]: launch["flops"] for launch in launches}
    pre_lines = node_lines(record.pre_grad_text)
    data = {
        "summary": summary,
        "timed": times is not None,
        "frames": list(frames),
        "preText": record.pre_grad_text,
        "postText": record.post_grad_text,
        "pre": [
            {
                "name": name,
                "row": pre_lines.get(name),
                "fate": record.fates[name],
                "module": node.module,
                "frames": [frames[frame] for frame in node.stack],
            }
            for name, node in record.pre_grad.items()
        ],
        "post": [
            {"name": name, "row": record.post_grad_lines.get(name), "origins": node.origins}
            for name, node in record.post_grad.items()
        ],
        "launches": [
            {**launch, "nodes": record.launch(launch["handle"]).nodes, "weight": weights[launch["key"]]}
            for launch in launches
        ],
        "modules": [
            {"name": group.label, "weight": group.time_us, "keys": group.keys}
            for group in by_origin(record, weights, "module")
        ],
        "sources": sources,
    }
    folder = resources.files("toolchain.trace") / "page"
    style, body, script = ((folder / f"report.{kind}").read_text(encoding="utf-8") for kind in ("css", "html", "js"))
    embedded = orjson.dumps(data).decode().replace("<", "\\u003c")
    return (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{html.escape(title)}</title>\n<style>\n{style}</style>\n</head>\n<body>\n{body}"
        f'<script id="data" type="application/json">{embedded}</script>\n'
        f"<script>\n{script}</script>\n</body>\n</html>\n"
    )

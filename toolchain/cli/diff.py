"""`tc diff`: what changed between two builds.

Handles, kernel numbers and line numbers all shift after the smallest edit, so launches are lined up by the module and
the source text of their costliest node.
"""

import re
from collections import Counter
from pathlib import Path

import click

from toolchain.artifact import members
from toolchain.artifact.reader import Artifact
from toolchain.cli import units
from toolchain.cli.arguments import FILE, json_option, optional_record
from toolchain.cli.documents import Document, describe_artifact, totals
from toolchain.cli.output import Column, Printer, print_json
from toolchain.trace.origins import Fate

_SETTINGS = ("device", "arch", "tf32", "provenance", "needs_pytorch")
_MARKS = {"removed": ("-", "red"), "added": ("+", "green"), "changed": ("~", "yellow")}


@click.command("diff")
@click.argument("old_path", metavar="OLD", type=FILE)
@click.argument("new_path", metavar="NEW", type=FILE)
@json_option
def command(old_path: Path, new_path: Path, as_json: bool) -> None:
    """Compare two builds: signature, memory, launches and fusions."""
    with Artifact(old_path) as old, Artifact(new_path) as new:
        document = _compare(old, new)
    if as_json:
        print_json(document)
    else:
        _print(document)


def _compare(old: Artifact, new: Artifact) -> Document:
    traced = bool(old.manifest.provenance and new.manifest.provenance)
    before, after = _snapshot(old, traced), _snapshot(new, traced)
    launches = _compare_launches(before["launches"], after["launches"], traced)
    settings = [
        {"name": name, "old": before["settings"].get(name), "new": after["settings"].get(name)}
        for name in before["settings"] | after["settings"]
        if before["settings"].get(name) != after["settings"].get(name)
    ]
    changed = [
        name
        for name in dict.fromkeys([*old.members, *new.members])
        if name not in old.members or name not in new.members or old.members[name].crc32 != new.members[name].crc32
    ]
    return {
        "old": str(old.path),
        "new": str(new.path),
        "identical": not changed,
        "changed_members": changed,
        "settings": settings,
        "totals": {name: {"old": value, "new": after["totals"][name]} for name, value in before["totals"].items()},
        "launches": launches,
        "unchanged_launches": len(after["launches"]) - sum(change["new"] is not None for change in launches),
    }


def _snapshot(artifact: Artifact, traced: bool) -> Document:
    record = optional_record(artifact) if traced else None
    document = describe_artifact(artifact, record)
    sources = {
        kernel.name: (artifact.kernel_source(kernel.name) or "").replace(kernel.name, "") if traced else ""
        for kernel in artifact.manifest.kernels
    }
    for launch in document["launches"]:
        nodes = record.origins(record.launch(launch["handle"])) if record else []
        launch["ops"] = [node.op for node in nodes if record and record.fates[node.name] is not Fate.VIEW]
        launch["code"] = sources.get(launch["name"], "")
    settings = {name: document[name] for name in _SETTINGS}
    for role in ("input", "output"):
        settings |= {f"{role} {port['name']}": units.tensor(port) for port in document[f"{role}s"]}
    settings |= {f"size {symbol['name']}": units.span(symbol) for symbol in document["symbols"]}
    return {"settings": settings, "totals": totals(artifact), "launches": document["launches"]}


def _identities(launch: Document, traced: bool) -> list[object]:
    """Ways to recognise a launch in the other build, the surest first."""
    if not traced:
        stem = re.sub(r"_\d+$", "", launch["name"])
        return [(stem, launch["flops"], launch["bytes"]), stem]
    module, ops, text = launch["module"], tuple(launch["ops"]), (launch["line"] or {}).get("text")
    modules = frozenset(launch["modules"])  # an edit may make another of its nodes the costliest
    return [(modules, text, ops), (module, text), (modules, launch["kind"]), (module, launch["kind"])]


def _compare_launches(old: list[Document], new: list[Document], traced: bool) -> list[Document]:
    partners: dict[str, Document] = {}
    unmatched = old
    for rank in range(len(_identities(old[0], traced)) if old else 0):
        waiting: dict[object, list[Document]] = {}
        for launch in unmatched:
            waiting.setdefault(_identities(launch, traced)[rank], []).append(launch)
        for launch in new:
            if launch["key"] not in partners and (found := waiting.get(_identities(launch, traced)[rank])):
                partners[launch["key"]] = found.pop(0)
        unmatched = sorted((launch for rest in waiting.values() for launch in rest), key=lambda one: one["handle"])

    def entry(change: str, before: Document | None, after: Document | None, notes: list[str]) -> Document:
        launch = after or before or {}
        keys = {"old": before and before["key"], "new": after and after["key"]}
        return {"change": change, **keys, "module": launch["module"], "line": launch["line"], "notes": notes}

    changes = [entry("removed", launch, None, []) for launch in unmatched]
    for launch in new:
        partner = partners.get(launch["key"])
        if partner is None:
            changes.append(entry("added", None, launch, []))
        elif notes := _differences(partner, launch):
            changes.append(entry("changed", partner, launch, notes))
    return changes


def _differences(old: Document, new: Document) -> list[str]:
    before, after = Counter[str](old["ops"]), Counter[str](new["ops"])
    notes = [f"now computes {op}" for op in after - before] + [f"no longer computes {op}" for op in before - after]
    for field, label, show in (("flops", "work", units.flops), ("bytes", "moved", units.size)):
        if old[field] != new[field]:
            notes.append(f"{label} {show(old[field])} -> {show(new[field])}")
    return notes or ["its code changed"] * (old["code"] != new["code"])


def _print(document: Document) -> None:
    out = Printer()
    if document["identical"]:
        out.line(f"{document['old']} and {document['new']} are identical.")
        return
    out.fields([("old", document["old"]), ("new", document["new"])])
    out.line()
    rows = [
        [units.label(name), units.total(name, pair["old"]), units.total(name, pair["new"]), _growth(**pair)]
        for name, pair in document["totals"].items()
        if pair["old"] or pair["new"]
    ]
    out.table([Column(""), *(Column(title, right=True) for title in ("old", "new", "change"))], rows)
    if members.WEIGHTS in document["changed_members"]:
        out.line("The weights differ.")
    if document["settings"]:
        out.heading("Signature and options")
        shown = [
            (one["name"], *("none" if one[k] is None else one[k] for k in ("old", "new")))
            for one in document["settings"]
        ]
        out.fields([(name, f"{old} -> {new}") for name, old, new in shown], "  ")
    counts = Counter(change["change"] for change in document["launches"])
    tally = [f"{counts[kind]} {kind}" for kind in _MARKS if counts[kind]]
    out.heading(f"Launches: {', '.join([*tally, str(document['unchanged_launches']) + ' unchanged'])}")
    for change in document["launches"]:
        mark, style = _MARKS[change["change"]]
        out.line((f"{mark} {change['new'] or change['old']}", style))
        renamed = [f"was {change['old']}"] if change["notes"] and change["old"] != change["new"] else []
        for note in [f"{units.module(change['module'])}  {units.place(change['line'])}", *renamed, *change["notes"]]:
            if note.strip():
                out.paragraph(note, "    ", hanging="  ")


def _growth(old: int, new: int) -> str:
    return "" if old == new else f"{new / old - 1:+.1%}" if old else "new"

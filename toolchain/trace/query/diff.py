"""What changed between two builds, as the document that `tc diff --json` prints, less its words."""

import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass

from toolchain.trace.profile.saved import Profile
from toolchain.trace.query.build_view import Build, Document
from toolchain.trace.query.match_builds import Side, align, operator_word
from toolchain.trace.record.origins import PreGradNode
from toolchain.trace.record.record import headline_frame

_NEGLIGIBLE = 0.001  # of a model's time


@dataclass(frozen=True)
class Timings:
    old: Profile
    new: Profile
    threshold: float  # the fraction by which a time must move to count as changed

    def differ(self, old: float, new: float) -> bool:
        floor = _NEGLIGIBLE * min(self.totals)
        return abs(new - old) > max(self.threshold * old, floor)

    @property
    def totals(self) -> tuple[float, float]:
        return sum(self.old.times.values()), sum(self.new.times.values())


def compare(old: Build, new: Build, timings: Timings | None = None) -> Document:
    comparison = _Comparison(Side(old, new), Side(new, old), timings)
    launches = list(comparison.launches())
    parts = dict.fromkeys([*old.checksums, *new.checksums])
    changed = [name for name in parts if old.checksums.get(name) != new.checksums.get(name)]
    return {
        "old": old.document["artifact"],
        "new": new.document["artifact"],
        "identical": not changed,
        "changed_members": changed if old.document["format"] == new.document["format"] else [],
        "totals": {name: _pair(value, new.totals[name]) for name, value in old.totals.items() if name in new.totals},
        "time": timings
        and {
            "latency_us": _pair(timings.old.latency_us, timings.new.latency_us),
            "launches_us": _pair(*timings.totals),
        },
        "launches": launches,
        "unchanged_launches": len(new.launches) - sum(change["new"] is not None for change in launches),
        "fusions": list(comparison.fusions()),
        "modules": comparison.rows("module") if comparison.new.has_modules else [],
        "lines": comparison.rows("line") if comparison.new.record else [],
        "lacks": _pair(old.document["lacks"], new.document["lacks"]),
    }


def _pair(old: object, new: object) -> Document:
    return {"old": old, "new": new}


class _Comparison:
    def __init__(self, old: Side, new: Side, timings: Timings | None) -> None:
        self.old, self.new, self.timings = old, new, timings
        self.alignment = align(old, new)
        self.figures = [name for name in ("flops", "bytes") if all("flops" in s.build.totals for s in (old, new))]
        self.figures += ["time_us"] if timings else []
        self._code_changes: dict[tuple[str, str], bool] = {}

    def launches(self) -> Iterator[Document]:
        partners = self.alignment.launches
        kept = set(partners.values())
        yield from (self._launch("removed", key, None) for key in self.old.build.launches if key not in kept)
        for key in self.new.build.launches:
            entry = self._launch("changed" if key in partners else "added", partners.get(key), key)
            if key not in partners or entry["differences"]:
                yield entry

    def fusions(self) -> Iterator[Document]:
        for old, new in self.alignment.regrouped:
            launches = [self.new.build.launches[key] for key in new]
            yield {
                "change": "fused" if len(new) == 1 else "split" if len(old) == 1 else "regrouped",
                **_pair(old, new),
                "module": launches[0]["module"],
                "line": launches[0]["line"],
                "reasons": [reason for launch in launches[1:] for reason in launch["refusals"]],
            }

    def rows(self, by: str) -> list[Document]:
        """The modules or lines whose figures changed, the greatest change first."""
        labels: dict[Hashable, object] = {}
        old, new = (self._sums(side, by, labels) for side in (self.old, self.new))
        rows = []
        for place, label in labels.items():
            figures = {
                name: _pair(
                    *(sums[place][name] if name == "time_us" else round(sums[place][name]) for sums in (old, new))
                )
                for name in ("launches", *self.figures)
            }
            if any(self._differs(name, pair) for name, pair in figures.items()):
                rows.append({by: label, **figures})
        ranking = [name for name in ("time_us", "flops", "bytes", "launches") if name in (*self.figures, "launches")]
        return sorted(rows, key=lambda row: [-abs(row[name]["new"] - row[name]["old"]) for name in ranking])

    def _launch(self, change: str, old: str | None, new: str | None) -> Document:
        launch = self.new.build.launches[new] if new else self.old.build.launches[old or ""]
        before, after = self._operators(self.old, old), self._operators(self.new, new)
        figures = {n: _pair(self._figure(self.old, old, n), self._figure(self.new, new, n)) for n in self.figures}
        differences = []
        if old and new:
            differences = ["operators"] * (before != after) + [n for n in figures if self._differs(n, figures[n])]
            differences += ["code"] * self._code_changed(self.old.build.launches[old]["name"], launch["name"])
        return {
            "change": change,
            **_pair(old, new),
            "module": launch["module"],
            "line": launch["line"],
            "differences": differences,
            "gained": list(after - before),
            "lost": list(before - after),
            **figures,
        }

    def _operators(self, side: Side, key: str | None) -> Counter[str]:
        is_exact = not (self.old.build.is_foreign or self.new.build.is_foreign)
        return Counter(node.op if is_exact else operator_word(node.op) for node in side.nodes.get(key or "", ()))

    def _figure(self, side: Side, key: str | None, name: str) -> float | None:
        if key is None:
            return None
        if self.timings and name == "time_us":
            return (self.timings.old if side is self.old else self.timings.new).times[key]
        return side.build.launches[key][name]

    def _differs(self, name: str, pair: Mapping[str, float]) -> bool:
        if self.timings and name == "time_us":
            return self.timings.differ(pair["old"], pair["new"])
        return pair["old"] != pair["new"]

    def _code_changed(self, old: str, new: str) -> bool:
        """Only code in the same dialect can be compared."""
        if (old, new) not in self._code_changes:
            before, after = self.old.build.code(old), self.new.build.code(new)
            kinds = [side.build.document["format"] if side.build.is_foreign else "tc" for side in (self.old, self.new)]
            comparable = before is not None and after is not None and kinds[0] == kinds[1]
            self._code_changes[old, new] = comparable and (before or "").replace(old, new) != after
        return self._code_changes[old, new]

    def _sums(self, side: Side, by: str, labels: dict[Hashable, object]) -> dict[Hashable, dict[str, float]]:
        """A launch counts where its costliest node is. Its other figures are split by estimated cost."""

        def place(node: PreGradNode | None, launch: Document) -> Hashable:
            if by == "module":
                labels.setdefault(node and node.module, node and node.module)
                return node and node.module
            frame = node and headline_frame(node.stack)
            line = dict(vars(frame)) if frame else launch["line"]
            mark = (os.path.basename(line["file"]), line["text"] or line["line"]) if line else None
            labels[mark] = line  # the new build's line number, where it has the line
            return mark

        assert side.record
        sums: dict[Hashable, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for launch in side.record.launches:
            shares: list[tuple[PreGradNode | None, float]] = [*side.record.shares(launch)] or [(None, 1.0)]
            for position, (node, share) in enumerate(shares):
                row = sums[place(node, side.build.launches[launch.key])]
                row["launches"] += position == 0
                for name in self.figures:
                    row[name] += (self._figure(side, launch.key, name) or 0) * share
        return sums

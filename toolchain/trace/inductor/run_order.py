"""The orders in which a wrapper can make its launches, and the search for one of them in a list of calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_START = -1


@dataclass(frozen=True)
class Site:
    key: str
    name: str  # that of its events
    region: str  # the branch or the part of a loop that it is in, or ""


class RunOrder:
    """Launches follow one another, but a run may skip a region or go back to the start of a loop."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites = sites
        self._following = {position: list(self._successors(position)) for position in range(_START, len(sites))}

    def _is_boundary(self, position: int) -> bool:
        """Whether a region starts or ends just before that position."""
        sites = self._sites
        return position in (0, len(sites)) or sites[position - 1].region != sites[position].region

    def _successors(self, position: int) -> Iterator[int]:
        """Yields what may come next, the nearest first. The number of sites stands for the end of the run."""
        sites, after = self._sites, position + 1
        yield after
        if not self._is_boundary(after):
            return
        while after < len(sites) and sites[after].region:
            after += 1
            if self._is_boundary(after):
                yield after
        while position >= 0 and "while_loop" in sites[position].region:
            if self._is_boundary(position):
                yield position
            position -= 1

    def match(self, names: Sequence[str], start: int) -> list[Site]:
        """Returns the site of each call in the longest whole run that begins at `names[start]`, or nothing."""
        end = len(self._sites)
        steps: list[dict[int, int]] = [{_START: _START}]  # for each call, where it may be, and where the last one was
        whole: tuple[int, int] | None = None
        for index in range(start, len(names)):
            step: dict[int, int] = {}
            for earlier in steps[-1]:
                for position in self._following[earlier]:
                    if position < end and self._sites[position].name == names[index]:
                        step.setdefault(position, earlier)
            if not step:
                break
            steps.append(step)
            whole = next(((len(steps) - 1, last) for last in step if end in self._following[last]), whole)
        if whole is None:
            return []
        count, position = whole
        path = []
        for step in steps[count:0:-1]:
            path.append(self._sites[position])
            position = step[position]
        return path[::-1]

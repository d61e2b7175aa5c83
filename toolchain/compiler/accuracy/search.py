"""Finds few layers to keep in float, so that the error of the rest stays within a limit."""

from bisect import bisect_left
from collections.abc import Callable, Sequence


def fewest_to_spare(ranked: Sequence[str], is_enough: Callable[[frozenset[str]], bool], retries: int) -> list[str]:
    """`ranked` has the most harmful layer first, and sparing them all is taken to be enough.

    The errors of layers add up nearly as independent noise does, so the worst few are the ones to spare. Each output
    has its own worst, though. So up to `retries` of the chosen are then tried in quantised form again.
    """
    reach = 1
    while reach < len(ranked) and not is_enough(frozenset(ranked[:reach])):
        reach *= 2
    counts = range(reach // 2 + 1, min(reach, len(ranked)))
    count = counts.start + bisect_left(counts, True, key=lambda n: is_enough(frozenset(ranked[:n])))
    spared = list(ranked[:count])
    for name in spared[-2::-1][:retries]:  # the last is known to be needed
        if is_enough(frozenset(spared) - {name}):
            spared.remove(name)
    return spared

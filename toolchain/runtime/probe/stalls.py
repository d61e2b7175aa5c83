"""Turns samples of a GPU's warps into samples in each statement of each launch.

A warp is sampled at the instruction that it cannot issue yet. So the wait for a load shows at the first one that uses
the value, however cheap that is. The stall's reason and the instruction's scoreboards lead back to the load.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence

from toolchain.artifact.addresses import SHARED
from toolchain.artifact.instructions import CubinTable, InstructionTable
from toolchain.runtime.probe import sass
from toolchain.runtime.probe.cupti import Stall


def statement_counts(
    table: InstructionTable,
    library: bytes,
    crc: Callable[[bytes], int],
    stalls: Mapping[Stall, int],
    library_samples: int,
) -> dict[int, dict[int, int]]:
    """Returns each handle's samples by statement. Launches that run one cubin get equal parts of its samples."""
    by_cubin: dict[int, dict[Stall, int]] = defaultdict(dict)
    for stall, count in stalls.items():
        if _counts(stall.reason):
            by_cubin[stall.cubin][stall] = count
    crcs = {cubin.image: crc(library[slice(*cubin.image)]) for kernel in table.kernels for cubin in kernel.cubins}
    users = Counter(crcs[cubin.image] for kernel in table.kernels for cubin in kernel.cubins for _ in kernel.handles)
    counts: dict[int, dict[int, int]] = {}
    replaced: list[int] = []
    for kernel in table.kernels:
        own: dict[int, float] = defaultdict(float)
        for cubin in kernel.cubins:
            code = library[slice(*cubin.image)][slice(*cubin.code)]
            for stall, count in by_cubin.get(crcs[cubin.image], {}).items():
                causes = _causes(cubin, code, stall)
                for position in causes:
                    own[position] += count / len(causes) / users[stall.cubin]
        if own:
            counts |= {handle: {position: round(n) for position, n in own.items()} for handle in kernel.handles}
        elif any(cubin.uses_library for cubin in kernel.cubins):
            replaced += kernel.handles
    elsewhere = library_samples + sum(sum(found.values()) for cubin, found in by_cubin.items() if cubin not in users)
    return counts | {handle: {SHARED: elsewhere // len(replaced)} for handle in replaced}


def _counts(reason: str) -> bool:
    """A warp that is ready but not selected waits for other warps' work. CUPTI repeats some samples as "not issued"."""
    return reason != "not_selected" and not reason.endswith("_not_issued")


def _causes(cubin: CubinTable, code: bytes, stall: Stall) -> Sequence[int]:
    """Returns the statements that a stall is charged to, in equal parts."""
    owner, accesses = cubin.owner(stall.offset), {*cubin.loads, *cubin.stores}
    if stall.reason in ("long_scoreboard", "short_scoreboard"):
        awaited = [cubin.owner(offset) for offset in sass.awaited(code, stall.offset)]
        if stall.reason == "short_scoreboard":  # for shared memory or a special function, and never for a load
            return [position for position in awaited if position not in cubin.loads] or [owner]
        unknown = [owner] if owner in accesses or owner == SHARED else cubin.loads
        return [position for position in awaited if position in accesses] or awaited or unknown or [owner]
    if stall.reason == "drain" or (stall.reason == "lg_throttle" and owner != SHARED and owner not in accesses):
        return cubin.stores or [owner]
    return [owner]

"""The CRC-32 of a large member, with a stretch of it on each core."""

import os
import zlib
from collections.abc import Callable

_SLICE_BYTES, _LEAST_STRETCH = 1 << 18, 1 << 24
_POLYNOMIAL = 0xEDB88320  # like every value here, with x^0 in the highest bit


def _times(a: int, b: int) -> int:
    product = 0
    for bit in reversed(range(32)):
        product ^= b * (a >> bit & 1)
        b = b >> 1 ^ _POLYNOMIAL * (b & 1)
    return product


def _joined(first: int, second: int, second_bytes: int) -> int:
    """The checksum of two stretches from those of each: the first is multiplied by x^8 for every byte that follows."""
    power = 1 << 23
    while second_bytes:
        if second_bytes & 1:
            first = _times(first, power)
        power, second_bytes = _times(power, power), second_bytes >> 1
    return first ^ second


def checksum_at(read_at: Callable[[int, int], bytes], offset: int, count: int) -> int:
    """Of `count` bytes from `offset`. Several threads call `read_at(offset, count)` at once."""

    def of_stretch(starts: range) -> int:
        checksum = 0
        for start in starts:
            checksum = zlib.crc32(read_at(start, min(_SLICE_BYTES, starts.stop - start)), checksum)
        return checksum

    end, size = offset + count, max(-(-count // len(os.sched_getaffinity(0))), _LEAST_STRETCH)
    stretches = [range(start, min(start + size, end), _SLICE_BYTES) for start in range(offset, end, size)]
    if len(stretches) < 2:
        return of_stretch(range(offset, end, _SLICE_BYTES))
    from concurrent.futures import ThreadPoolExecutor  # slow to import, and most members are small

    whole = 0
    with ThreadPoolExecutor(len(stretches)) as pool:
        for stretch, checksum in zip(stretches, pool.map(of_stretch, stretches)):
            whole = _joined(whole, checksum, stretch.stop - stretch.start)
    return whole

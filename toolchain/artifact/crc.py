"""Reads a large member in slices, and takes its CRC-32 with a stretch of it on each core."""

import os
import zlib
from collections.abc import Callable, Iterator

_SLICE_BYTES, _LEAST_STRETCH = 1 << 18, 1 << 24
_POLYNOMIAL = 0xEDB88320  # like every value here, with x^0 in the highest bit

ReadAt = Callable[[int, int], bytes]  # from an offset and a count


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


def slices(read_at: ReadAt, offset: int, count: int) -> Iterator[bytes]:
    for start in range(0, count, _SLICE_BYTES):
        yield read_at(offset + start, min(_SLICE_BYTES, count - start))


def checksum_at(read_at: ReadAt, offset: int, count: int) -> int:
    """Of `count` bytes from `offset`. Several threads call `read_at` at once."""

    def of_stretch(stretch: range) -> int:
        checksum = 0
        for data in slices(read_at, stretch.start, len(stretch)):
            checksum = zlib.crc32(data, checksum)
        return checksum

    everything = range(offset, offset + count)
    size = max(-(-count // len(os.sched_getaffinity(0))), _LEAST_STRETCH)
    if count <= size:
        return of_stretch(everything)
    from concurrent.futures import ThreadPoolExecutor  # slow to import, and most members are small

    whole, stretches = 0, [everything[start : start + size] for start in range(0, count, size)]
    with ThreadPoolExecutor(len(stretches)) as pool:
        for stretch, checksum in zip(stretches, pool.map(of_stretch, stretches)):
            whole = _joined(whole, checksum, len(stretch))
    return whole

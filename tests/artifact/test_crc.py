"""The checksum that is taken on several cores is zlib's."""

import os
import random
import zlib

import pytest

from toolchain.artifact.crc import checksum_at


@pytest.mark.parametrize("cores", [1, 2, 3, 64])
def test_it_is_the_same_however_the_bytes_are_shared_out(cores, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    data = random.Random(0).randbytes(1_000_003) * 55
    for count in (0, 1, 1 << 24, (1 << 24) + 1, len(data) - 9):
        assert checksum_at(lambda start, n: data[start : start + n], 7, count) == zlib.crc32(data[7 : 7 + count])

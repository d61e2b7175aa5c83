"""Shows the build cache, or clears it."""

import math
import time
from collections.abc import Callable, Sequence

import msgspec

from toolchain.compiler.codegen.build import cache
from toolchain.trace.record.json_io import Count

_DAY_SECONDS = 24 * 60 * 60


class Amount(msgspec.Struct, frozen=True):
    entries: Count
    bytes: Count


class CacheKind(Amount, frozen=True):
    name: str


class CacheContents(Amount, frozen=True):
    folder: str
    kinds: list[CacheKind]
    removed: Amount


def cache_contents(removed: Sequence[cache.Entry] = ()) -> CacheContents:
    kept = cache.entries()
    names = sorted({entry.kind for entry in kept})
    kinds = [CacheKind(*_amount([entry for entry in kept if entry.kind == name]), name) for name in names]
    return CacheContents(*_amount(kept), str(cache.cache_folder()), kinds, Amount(*_amount(removed)))


def clear_cache(older_than_days: int | None, on_wait: Callable[[], None]) -> CacheContents:
    """Removes all entries, or those unused for so many days. `on_wait` is called if running builds must end first."""
    last_use = math.inf if older_than_days is None else time.time() - older_than_days * _DAY_SECONDS
    return cache_contents(cache.clear(last_use, on_wait))


def _amount(entries: Sequence[cache.Entry]) -> tuple[int, int]:
    return len(entries), sum(entry.bytes for entry in entries)

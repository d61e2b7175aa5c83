"""Keeps Python's garbage collector from walking all of PyTorch during a build."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 1 << 30


@contextmanager
def young_collections_only() -> Iterator[None]:
    """A full collection takes a few tenths of a second once PyTorch is loaded, and a build's IR sets off several."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # else another build is running, and will put it back
            gc.set_threshold(young, middle, old)

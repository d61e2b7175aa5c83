"""Parses the Python stacks that export records."""

import linecache
import re
from functools import lru_cache

from toolchain.trace.record.origins import Frame

_FRAME = re.compile(r'File "(?P<file>[^\n]*)", line (?P<line>\d+), in (?P<function>[^\n]*)(?:\n {4}(?P<text>[^\n]*))?')


@lru_cache(maxsize=4096)
def parse_stack(text: str) -> tuple[Frame, ...]:
    """Returns the frames of a formatted traceback, without those of the code that FX generates."""
    return tuple(
        Frame(
            m["file"],
            int(m["line"]),
            m["function"],
            (m["text"] or linecache.getline(m["file"], int(m["line"]))).strip(),
        )
        for m in _FRAME.finditer(text)
        if "<eval_with_key>" not in m["file"]
    )

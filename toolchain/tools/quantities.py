"""Parses sizes, counts and percentages, which a flag, a Python argument or pyproject.toml may give as text."""

import math
import numbers
import re
import reprlib

from toolchain.errors import OptionError


def parse_size(value: object) -> int:
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*(?:([kmgt])(i)?)?b?", _text(value).lower())
    if not found:
        raise OptionError(f"{reprlib.repr(value)} is not a size. Write it like 4096, 500kB or 1.5GiB.")
    number, prefix, binary = found.groups()
    power = 1 + "kmgt".index(prefix) if prefix else 0
    return math.floor(round(float(number) * (1024 if binary else 1000) ** power, 3))


def parse_count(value: object) -> int:
    if not re.fullmatch("[0-9]{1,18}", _text(value)):
        raise OptionError(f"{reprlib.repr(value)} is not a count. Write it like 0 or 60.")
    return int(_text(value))


def parse_percent(value: object) -> float:
    if isinstance(value, float) and 0 <= value < 1e9:  # a small one would be written with an exponent
        return value
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]*)?|\.[0-9]+)\s*%?", _text(value))
    if not found:
        raise OptionError(f"{reprlib.repr(value)} is not a percentage. Write it like 5 or 2.5%.")
    return float(found[1])


def _text(value: object) -> str:
    return str(value).strip() if isinstance(value, str | numbers.Real) else ""

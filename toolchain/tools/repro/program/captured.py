"""Reads launch.json and data/, and compares a kernel's results with the captured ones."""

import argparse
import array
import json
import math
import statistics
import struct
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

UNWRITTEN = 0xFF  # every byte of an output before the launch; as a float it is NaN
ALIGNMENT = 256  # a block's address keeps its remainder by this

# An element may differ by this share of its own magnitude plus the tensor's median one. Integers must be equal.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
TOLERANCES |= {"float8_e4m3fn": 2**-3, "float8_e5m2": 2**-2}  # one step
FORMATS = {"bool": "B", "uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q", "int8": "b", "int16": "h"}
FORMATS |= {"int32": "i", "int64": "q", "float16": "e", "float32": "f", "float64": "d"}

Json = dict[str, Any]


def give_up(message: str) -> NoReturn:
    """Exits with 2, which tells trouble from a mismatch."""
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


def option_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--runs", type=int, metavar="N", help="timed runs; 0 only checks (default: half a second's)")
    parser.add_argument("--tolerance", type=float, metavar="E", help="relative error of an element (default: by dtype)")
    return parser


def read_launch(folder: Path) -> Json:
    try:
        return json.loads((folder / "launch.json").read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        give_up(f"cannot read launch.json: {error}")


def read_block(folder: Path, block: Json, moment: str) -> bytes:
    """Returns a block of memory as it was "before" or "after" the captured launch."""
    if block[moment] is None:
        return bytes([UNWRITTEN]) * block["bytes"]
    try:
        data = (folder / block[moment]).read_bytes()
    except OSError as error:
        give_up(f"cannot read {block[moment]}: {error.strerror}")
    if len(data) != block["bytes"]:
        give_up(f"{block[moment]} has {len(data)} bytes, and launch.json says {block['bytes']}")
    return data


def elements(data: bytes, dtype: str) -> Sequence[float]:
    if dtype.startswith("complex"):
        return elements(data, f"float{int(dtype.removeprefix('complex')) // 2}")
    if dtype == "bfloat16":  # the upper half of a float32
        wide = bytearray(2 * len(data))
        wide[2::4], wide[3::4] = data[0::2], data[1::2]
        return array.array("f", wide)
    if dtype == "float8_e5m2":  # the upper half of a float16
        return elements(struct.pack(f"{len(data)}H", *(code << 8 for code in data)), "float16")
    if dtype == "float8_e4m3fn":  # the fields of a float16 that is 256 times as small
        halves = (0x7E00 if code & 0x7F == 0x7F else (code & 0x80) << 8 | (code & 0x7F) << 7 for code in data)
        return [256 * value for value in elements(struct.pack(f"{len(data)}H", *halves), "float16")]
    return struct.unpack(f"{len(data) // 2}e", data) if dtype == "float16" else array.array(FORMATS[dtype], data)


def compare(got_bytes: bytes, wanted_bytes: bytes, dtype: str, tolerance: float | None) -> tuple[bool, str]:
    """Returns whether a tensor matches, and how it compares in words."""
    if got_bytes == wanted_bytes:
        return True, "identical"
    got, wanted = elements(got_bytes, dtype), elements(wanted_bytes, dtype)
    is_float = isinstance(wanted[0], float)
    allowed = 0.0 if not is_float else TOLERANCES.get(dtype, 1e-4) if tolerance is None else tolerance
    sample = [abs(value) for value in wanted[:: 1 + len(wanted) // 100_000] if value and math.isfinite(value)]
    typical = statistics.median(sample) if sample else sys.float_info.min
    wrong, worst, worst_error = 0, 0, 0.0
    for position, (ours, theirs) in enumerate(zip(got, wanted)):
        if ours != theirs and (ours == ours or theirs == theirs):  # one NaN is as good as another
            error = abs(ours - theirs) / (abs(theirs) + typical)
            error = error if error == error else math.inf
            wrong += error > allowed
            if error > worst_error:
                worst, worst_error = position, error
    if not wrong:
        return True, f"close, with a largest relative error of {worst_error:.2g}"
    example = f"at offset {worst} it is {got[worst]:.9g}, and should be {wanted[worst]:.9g}"
    return False, f"MISMATCH in {wrong} of {len(wanted)} elements; {example}"


def check(
    folder: Path, launch: Json, memory: Callable[[int], bytes], failure: tuple[int, int] | None, tolerance: float | None
) -> bool:
    """Prints how the results compare with the captured ones, and returns whether they match.

    `memory` reads a block by its number. `failure` is the check that the kernel failed, and the value that failed it.
    """
    if failure:
        messages = dict(enumerate(launch["checks"]))
        message = messages.get(failure[0], "out of memory, or an unknown check").replace("{value}", str(failure[1]))
        verdict = "MISMATCH, since the captured call passed" if launch["failed"] is False else "as in the captured run"
        print(f"  a check failed, {verdict}: {message}")
        return launch["failed"] is not False
    if launch["failed"]:
        print("  MISMATCH: no check failed, and in the captured call one did")
        return False
    matches = True
    for operand in launch["operands"]:
        if operand["written"]:
            place = slice(operand["offset"], operand["offset"] + operand["bytes"])
            wanted = read_block(folder, launch["blocks"][operand["block"]], "after")
            is_same, verdict = compare(memory(operand["block"])[place], wanted[place], operand["dtype"], tolerance)
            print(f"  {operand['name']} {operand['dtype']}{operand['shape']}: {verdict}")
            matches &= is_same
    return matches


def report_time(microseconds: Callable[[], float], runs: int | None, where: str) -> None:
    """Prints the median of so many timed runs, or of half a second's."""
    if runs is not None and runs <= 0:
        return
    microseconds()
    times: list[float] = []
    end = time.monotonic() + 0.5
    while len(times) < (runs or 5) or (runs is None and time.monotonic() < end):
        times.append(microseconds())
    print(f"  time: median {statistics.median(times):.2f} us, least {min(times):.2f} us, in {len(times)} runs {where}")


def finish(matches: bool) -> NoReturn:
    print("PASSED" if matches else "FAILED")
    sys.exit(0 if matches else 1)

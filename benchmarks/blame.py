"""Whether `tc diff` blames the planted line, and `tc check` fails, for each model of `planted.py`.

Each pair is compared three ways: from the builds alone, from profiles that were saved one after the other, and timed in
turns. A model must also pass against a second profile of itself. It exits with 1 if a real slowdown is missed.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import toolchain
from benchmarks.planted import PLANTED

_LIMIT = 10  # percent
_SURELY_SLOWER = 0.2
_GPU_SCALE = 16


def build(name: str, slow: bool, device: str, folder: Path) -> Path:
    model, (x,) = PLANTED[name](slow, _GPU_SCALE if device == "cuda" and name != "masked_mean" else 1)
    path = folder / f"{name}-{'slow' if slow else 'quick'}.tc"
    toolchain.build((model, (x,)), path, device=device)
    return path


def verdict(causes: list) -> str:
    if not causes:
        return "none"
    if "CAUSE" not in causes[0].line.text:
        return f"WRONG: {causes[0].line.text}"
    return "first" + "".join(f"; also {cause.line.text}" for cause in causes[1:])


def compare(name: str, old: Path, new: Path, runs: int | None, in_turns: bool) -> bool:
    """Prints a row, and returns whether all is as it should be."""

    def passes(path: Path, **times: object) -> bool:
        return toolchain.check(path, baseline=old, max_growth=1e8, max_slowdown=_LIMIT, no_config=True, **times).passed

    before, again, after = (toolchain.profile(path, runs=runs) for path in (old, old, new))
    profiled = toolchain.diff(old, new, profiles=(before, after))
    timed = toolchain.diff(old, new, measure=True) if in_turns else profiled
    slowdown = timed.time.latency_us.new / timed.time.latency_us.old - 1
    verdicts = [verdict(result.causes) for result in (toolchain.diff(old, new), profiled, timed)]
    fails, passes_itself = not passes(new, profiles=(before, after)), passes(old, profiles=(before, again))
    cells = [
        name,
        f"{slowdown:+.0%}",
        *verdicts,
        "fails" if fails else "passes",
        "passes" if passes_itself else "FAILS",
    ]
    print("|", " | ".join([*cells, *(cause.reason for cause in timed.causes[:1])]), "|", flush=True)
    return passes_itself and (slowdown < _SURELY_SLOWER or (fails and all(v.startswith("first") for v in verdicts)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.blame", description=__doc__)
    parser.add_argument("names", nargs="*", help="the models; by default all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", type=int, default=1, help="builds at a time")
    parser.add_argument("--runs", type=int, help="of each saved profile")
    parser.add_argument("--saved-only", action="store_true", help="do not time in turns")
    parser.add_argument("--keep", type=Path, help="a folder for the artifacts")
    options = parser.parse_args()
    names = options.names or list(PLANTED)
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
            builds = {n: [pool.submit(build, n, slow, options.device, folder) for slow in (False, True)] for n in names}
        print("| Model | Slowdown | From builds | From profiles | In turns | Gate | Against itself | Reason |")
        print("|---|---:|---|---|---|---|---|---|")
        good = [
            compare(name, *(build.result() for build in builds[name]), options.runs, not options.saved_only)
            for name in names
        ]
    sys.exit(0 if all(good) else 1)


if __name__ == "__main__":
    main()

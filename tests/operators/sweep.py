"""Compiles PyTorch's own operator samples and compares them with eager: `python -m tests.operators.sweep --help`."""

import argparse
import fnmatch
import json
import multiprocessing
import os
import signal
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

FAULTS = ("wrong", "strides", "error", "crashed")
STATUSES = ("passed", "refused", *FAULTS)
DEFAULT_DTYPES = ("float32", "bfloat16", "int64", "int8", "uint8", "bool")
SECONDS_PER_OPERATOR = 600


def _start_worker():
    from tests.operators import trial

    trial.prepare_process()
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # export prints the graphs that it gives up on


def _in_worker(function, *args):
    from tests.operators import timing, trial

    signal.alarm(SECONDS_PER_OPERATOR)
    try:
        return getattr(timing if function == "time_operator" else trial, function)(*args)
    finally:
        signal.alarm(0)


class Workers:
    """One process for each thread. It serves operator after operator, and is replaced if one of them kills it."""

    def __init__(self):
        self.pools = {}

    def call(self, function, *args):
        key = threading.get_ident()
        if key not in self.pools:
            self.pools[key] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker)
        try:
            return self.pools[key].submit(_in_worker, function, *args).result()
        except BrokenProcessPool:
            del self.pools[key]
            raise

    def close(self):
        for pool in self.pools.values():
            pool.shutdown()


def summary(records):
    lines = [
        f"| dtype | exportable | {' | '.join(STATUSES)} | pass rate | samples right |",
        "|---" * (len(STATUSES) + 4) + "|",
    ]
    for dtype in dict.fromkeys(record["dtype"] for record in records):
        own = [record for record in records if record["dtype"] == dtype]
        counts = Counter(record["status"] for record in own)
        exportable = sum(counts[status] for status in STATUSES)
        rate = f"{counts['passed'] / max(exportable, 1):.1%}"
        cells = [dtype, exportable, *(counts[status] for status in STATUSES), rate, sum(r["samples"] for r in own)]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def ranking(records):
    """The timed operators, with the one that is furthest behind eager first."""
    timed = sorted((r for r in records if "tc_ms" in r), key=lambda r: r["eager_ms"] / r["tc_ms"])
    ratios = [r["eager_ms"] / r["tc_ms"] for r in timed]
    lines = ["| Operator | dtype | Eager, ms | tc, ms | Eager / tc | Sample |", "|---|---|---:|---:|---:|---|"]
    for r, ratio in zip(timed, ratios):
        lines.append(
            f"| {r['name']} | {r['dtype']} | {r['eager_ms']:.3g} | {r['tc_ms']:.3g} | {ratio:.2f} | {r['detail']} |"
        )
    mean, slow = statistics.geometric_mean(ratios or [1]), sum(ratio < 1 / 1.1 for ratio in ratios)
    return "\n".join(
        [*lines, f"\n{len(timed)} timed, geometric mean {mean:.2f}, {slow} more than 10% slower than eager."]
    )


def parse_arguments(argv):
    parser = argparse.ArgumentParser(prog="python -m tests.operators.sweep", description=__doc__.split(":")[0])
    add = parser.add_argument
    add("operators", nargs="*", default=["*"], help="names or patterns, such as 'nn.functional.conv*' (default: all)")
    add("--dtype", nargs="+", default=DEFAULT_DTYPES, help="any of PyTorch's names (default: %(default)s)")
    add("--device", default="cpu", choices=("cpu", "cuda"))
    add("--samples", type=int, default=6, help="how many for each operator and dtype (default: %(default)s)")
    add("--seed", type=int, default=0, help="picks the samples")
    add("--dynamic", action="store_true", help="export every dimension as dynamic")
    add("--gradients", action="store_true", help="compile the gradients of each sample's inputs")
    add("--reference", action="store_true", help="evaluate the imported graph in PyTorch, with no back end")
    add("--time", action="store_true", help="rank the operators by their speed against eager, on one thread")
    add("--results", type=Path, help="a JSON-lines file to write; operators that it already has are not tried again")
    add("--retry", nargs="+", default=(), choices=STATUSES, help="do try those again that have these outcomes")
    add("--jobs", type=int, default=1, help="how many operators to try at once")
    return parser.parse_args(argv)


def main(argv=None):
    options = parse_arguments(argv)
    earlier = options.results.read_text().splitlines() if options.results and options.results.exists() else []
    known = {(record["name"], record["dtype"]): record for record in map(json.loads, earlier)}
    settings = (options.device, options.samples, options.seed, options.reference, options.dynamic, options.gradients)
    workers = Workers()

    def attempt(key):
        if key in known and known[key]["status"] not in options.retry:
            return known[key]
        start = time.monotonic()
        try:
            if options.time:
                outcome = workers.call("time_operator", *key, options.device)
            else:
                outcome = workers.call("try_operator", *key, *settings)
        except BrokenProcessPool:
            outcome = {"status": "crashed", "samples": 0, "detail": "the process died or ran out of time"}
        record = {"name": key[0], "dtype": key[1], **outcome, "seconds": round(time.monotonic() - start, 1)}
        if options.results:
            with options.results.open("a") as file:
                file.write(json.dumps(record) + "\n")
        if record["status"] != "passed":
            print(f"{record['status']:12} {key[0]} {key[1]} {record['detail']}", flush=True)
        return record

    with ThreadPoolExecutor(options.jobs) as threads:
        keys = [
            (name, dtype)
            for dtype in options.dtype
            for name in threads.submit(workers.call, "list_operators", dtype, options.device).result()
            if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.operators)
        ]
        records = list(threads.map(attempt, keys))
    workers.close()
    report = ranking if options.time else summary
    print(report(records) if records else "No operator has such a name and dtype.")
    return int(not records or any(record["status"] in FAULTS for record in records))


if __name__ == "__main__":
    sys.exit(main())

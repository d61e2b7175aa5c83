"""Runs every check that needs a GPU, side by side, and then the benchmark alone: `python -m tests.cuda.acceptance`.

Each check leaves a log in the output folder. The exit status is 0 only if all of them pass.
"""

import argparse
import json
import math
import os
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKS = ("float32", "bfloat16", "cases", "tests", "maps", "programs", "layers", "memcheck", "benchmark")
PYTHON = shlex.quote(sys.executable)
MODELS = f"{PYTHON} -m benchmarks.run --device cuda --random-weights"
RANDOM_SEEDS = {"maps": 5000, "programs": 500, "layers": 240}
LEAST_SPEEDUP = 2  # over plain AOTInductor at batch 1, in geometric mean


def memcheck(sample, dtype, scratch):
    artifact = f"{scratch}/{sample}-{dtype}.tc"
    build = f"{PYTHON} -m toolchain build samples/{sample}.py --device cuda --dtype {dtype} -o {artifact}"
    run = f"import toolchain; m = toolchain.load({artifact!r}); m.run(m.artifact.example_inputs())"
    return f"{build} && compute-sanitizer --tool memcheck --error-exitcode 1 {PYTHON} -c {shlex.quote(run)}"


def commands(options, scratch):
    """(those that may share the machine, the benchmark's), by name."""
    batches, jobs = " ".join(map(str, options.batch)), os.cpu_count()
    together, alone = {}, {}
    if "benchmark" in options.checks:
        timed = f"{MODELS} --dtype bfloat16 --batch {batches} --jobs {jobs} --contenders eager aoti aoti-graph tc"
        alone["benchmark"] = f"{timed} --rounds 5 --output {shlex.quote(str(options.output))}"
    for dtype in {"float32", "bfloat16"}.intersection(options.checks):
        for batch in (1, 32):
            if dtype == "float32" or not (alone and batch in options.batch):  # the benchmark checks its own errors
                choice = f"--dtype {dtype} --batch {batch} --output {scratch}/{dtype}-{batch}"
                together[f"{dtype}-batch{batch}"] = f"{MODELS} {choice} --contenders tc --rounds 1 --jobs 3"
    if "cases" in options.checks:
        for file in ("core", "reported", "found"):  # the tests run the others, which are written for eager on the CPU
            together[f"cases-{file}"] = f"{PYTHON} tests/cases/casekit.py --device cuda tests/cases/{file}.py"
    if "tests" in options.checks:
        together["tests"] = f"{PYTHON} -m pytest -q -m gpu -n {max(1, jobs // 3)} --tb=short --show-capture=no"
    for kind in RANDOM_SEEDS.keys() & options.checks:
        seeds = f"0 {RANDOM_SEEDS[kind]}"
        together[kind] = f"{PYTHON} -m tests.compiler.fuzz {seeds} cuda --kind {kind} --jobs {max(1, jobs // 2)}"
    if "memcheck" in options.checks:
        for dtype in ("float32", "bfloat16"):
            runs = (memcheck(sample, dtype, scratch) for sample in ("mlp", "cnn", "transformer"))
            together[f"memcheck-{dtype}"] = " && ".join(runs)
    return together, alone


def run_check(name, command, output):
    start = time.monotonic()
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "2", "PYTHONUNBUFFERED": "1"}
    with open(output / f"{name}.log", "w") as log:
        status = subprocess.run(command, shell=True, stdout=log, stderr=log, env=environment).returncode
    last = (output / f"{name}.log").read_text(errors="replace").strip().splitlines()[-12 if status else -1 :]
    print(f"{'FAILED' if status else 'ok':7}{name}, {time.monotonic() - start:.0f} s", flush=True)
    print("".join(f"       {line[:160]}\n" for line in last), end="", flush=True)
    return status == 0


def fast_enough(results):
    """Whether tc reaches its goal against plain AOTInductor."""
    single = [case["contenders"] for case in results["cases"] if case["batch"] == 1]
    if not all("median_ms" in entry[name] for entry in single for name in ("aoti", "tc")):
        return False
    speedup = math.prod(
        (entry["aoti"]["median_ms"] / entry["tc"]["median_ms"]) ** (1 / len(single)) for entry in single
    )
    return not single or speedup >= LEAST_SPEEDUP


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.cuda.acceptance", description=__doc__)
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 32], help="the benchmark's batch sizes")
    parser.add_argument("--output", type=Path, default=Path("build/gpu"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="tc-gpu-") as scratch:
        together, alone = commands(options, scratch)
        with ThreadPoolExecutor(len(together) or 1) as pool:
            passed = list(pool.map(lambda job: run_check(*job, options.output), together.items()))
        passed += [run_check(*job, options.output) for job in alone.items()]
    if alone and passed[-1]:
        print((options.output / "results.md").read_text())
        passed.append(fast_enough(json.loads((options.output / "results.json").read_text())))
    print("All checks passed." if all(passed) else "Some checks FAILED.")
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())

"""Compiles Triton modules to cubins: `python worker.py FOLDER PROCESSES JOB...`.

As a program of its own it can fork, loads no PyTorch, and takes no build down with it if Triton aborts.
For each JOB it reads JOB.py and JOB.json in FOLDER, writes JOB.cubin and JOB.out, and prints JOB.
"""

import importlib.util
import json
import multiprocessing
import re
import subprocess
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any


def _compile(job: Path) -> dict[str, Any]:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    request = json.loads(job.with_suffix(".json").read_text())
    spec = importlib.util.spec_from_file_location("kernel", job.with_suffix(".py"))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    signature = dict(request["signature"])
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind[0] == "*"}
    source = ASTSource(getattr(module, request["entry"]), signature, attrs=aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", request["capability"], 32), options=request["options"])
    if any(getattr(kernel.metadata, f"{kind}_scratch_size", 0) for kind in ("global", "profile")):
        raise RuntimeError("the kernel wants scratch memory, which the runtime does not pass")
    cubin = job.with_suffix(".cubin")
    cubin.write_bytes(kernel.asm["cubin"])
    usage = subprocess.run([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], capture_output=True, text=True)
    used = dict(re.findall(r"(REG|STACK):(\d+)", usage.stdout))
    entry = kernel.asm["ptx"].split(".entry", 1)[1].split(")", 1)[0]
    if entry.count(".param") != len(signature) + 2:
        raise RuntimeError(f"Triton {triton.__version__} passes arguments in a way that the runtime does not know")
    return {
        "threads": 32 * kernel.metadata.num_warps,
        "shared_bytes": kernel.metadata.shared,
        "registers": int(used["REG"]),
        "spilled_bytes": int(used["STACK"]),
    }


def _serve(job: Path) -> str:
    try:
        result = _compile(job)
    except Exception as error:
        causes = [str(cause) for cause in (error, error.__cause__) if cause]
        result = {"error": "\n".join(causes) or traceback.format_exc()}
    job.with_suffix(".out").write_text(json.dumps(result))
    return job.name


def main(folder: str, processes: str, *jobs: str) -> None:
    from triton.runtime import cache

    getattr(cache, "triton_key", str)()  # hashes all of Triton: once, before the fork
    with ProcessPoolExecutor(int(processes), multiprocessing.get_context("fork")) as pool:
        for future in as_completed([pool.submit(_serve, Path(folder, job)) for job in jobs]):
            print(future.result(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

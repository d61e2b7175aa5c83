"""Compiles Triton modules to cubins: `python worker.py FOLDER PROCESSES JOB...`.

As a program of its own it can fork and loads no PyTorch. Each job has a process, so an abort in Triton ends no other.
For each JOB it reads JOB.py and JOB.json in FOLDER, writes JOB.cubin and JOB.out, and prints JOB.
"""

import importlib.util
import json
import os
import re
import runpy
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any

_PACKED_SUM = re.compile(
    r"(?P<guard>@!?%\w+\s+)?(?P<op>add|sub)\.(?P<sign>[su])16x2\s+(?P<to>%\w+),\s*(?P<a>[%\w-]+),\s*(?P<b>[%\w-]+);"
)
_SUM_BY_HALVES = (
    "{{ .reg .b32 word; .reg .b16 a0, a1, b0, b1; "
    "mov.b32 word, {a}; mov.b32 {{a0, a1}}, word; mov.b32 word, {b}; mov.b32 {{b0, b1}}, word; "
    "{op}.{sign}16 a0, a0, b0; {op}.{sign}16 a1, a1, b1; {guard}mov.b32 {to}, {{a0, a1}}; }}"
)


def without_packed_sums(ptx: str) -> str:
    """The PTX with each sum of two pairs of 16-bit integers written as two sums.

    If one operand of `add.s16x2` is a constant and only half of the result is used, ptxas 12.8 and 12.9 add zero in
    place of the constant. LLVM makes such sums out of index arithmetic on small tensors. The rewrite costs one
    instruction, so it is made for every ptxas.
    """
    rewritten = _PACKED_SUM.sub(lambda found: _SUM_BY_HALVES.format(**found.groupdict("")), ptx)
    if left := re.search(r".*\b(add|sub)[.\w]*\.[su]16x2.*", rewritten):
        raise RuntimeError(f"ptxas may miscompile this instruction, whose form tc does not know: {left[0].strip()}")
    return rewritten


def mended_cubin(kernel: Any, target: Any, options: dict[str, int | bool]) -> bytes:
    """The cubin of a kernel that Triton has compiled, assembled again if it has packed sums."""
    import triton

    ptx = without_packed_sums(kernel.asm["ptx"])
    if ptx == kernel.asm["ptx"]:
        return kernel.asm["cubin"]
    backend = triton.compiler.make_backend(target)
    return backend.make_cubin(ptx, {}, backend.parse_options(options), target.arch)


def source_of(function: Any, signature: dict[str, str]) -> Any:
    """What Triton compiles for a kernel in either of its languages. Every pointer is aligned to 16 bytes."""
    from triton.compiler import ASTSource
    from triton.experimental.gluon._runtime import GluonASTSource

    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind[0] == "*"}
    return (GluonASTSource if function.is_gluon() else ASTSource)(function, signature, attrs=aligned)


def _compile(job: Path) -> dict[str, int | str]:
    """Compiles one job, writes its cubin, and returns the fields of `cubins.Cubin` other than the path."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import get_ptxas

    request = json.loads(job.with_suffix(".json").read_text())
    spec = importlib.util.spec_from_file_location("kernel", job.with_suffix(".py"))
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    signature = dict(request["signature"])
    source = source_of(getattr(module, request["entry"]), signature)
    _keep_kernel_lines(job.with_suffix(".py").read_text())
    target = GPUTarget("cuda", request["capability"], 32)
    kernel = triton.compile(source, target=target, options=request["options"])
    if getattr(kernel.metadata, "profile_scratch_size", 0):
        raise RuntimeError("the kernel wants memory for a profiler, which the runtime does not pass")
    cubin = job.with_suffix(".cubin")
    cubin.write_bytes(mended_cubin(kernel, target, request["options"]))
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
        "scratch_bytes": kernel.metadata.global_scratch_size,
        "ptxas": get_ptxas(target.arch).version,
    }


def _serve(job: Path) -> None:
    try:
        result = _compile(job)
    except Exception as error:
        causes = [str(cause) for cause in (error, error.__cause__) if cause]
        result = {"error": "\n".join(causes) or traceback.format_exc()}
    job.with_suffix(".out").write_text(json.dumps(result))


def _warm_up() -> None:
    """Does the imports and the hashing that every job needs, once, before the forks."""
    import triton.language.extra.libdevice
    from triton.backends.compiler import GPUTarget
    from triton.runtime import cache

    importlib.import_module("triton.compiler.code_generator")
    importlib.import_module("triton.experimental.gluon._runtime")
    getattr(cache, "triton_key", str)()  # hashes all of Triton
    triton.compiler.make_backend(GPUTarget("cuda", 90, 32)).hash()  # asks ptxas for its version


def _keep_kernel_lines(module: str) -> None:
    from triton.backends.nvidia.compiler import CUDABackend

    wrap = runpy.run_path(str(Path(__file__).with_name("ptx_lines.py")))["with_kernel_lines"]
    CUDABackend.make_ptx = wrap(CUDABackend.make_ptx, module)


def main(folder: str, processes: str, *jobs: str) -> None:
    _warm_up()
    waiting = [Path(folder, job) for job in reversed(jobs)]
    running: dict[int, Path] = {}
    while waiting or running:
        if waiting and len(running) < int(processes):
            job = waiting.pop()
            if not (child := os.fork()):
                try:
                    _serve(job)
                    os._exit(0)
                finally:
                    traceback.print_exc()
                    os._exit(1)
            running[child] = job
            continue
        child, status = os.wait()
        job = running.pop(child)
        if os.waitstatus_to_exitcode(status) > 0:  # it could not even write its result
            sys.exit(1)
        if status:
            job.with_suffix(".out").write_text(json.dumps({"error": f"Triton died of signal {os.WTERMSIG(status)}"}))
        print(job.name, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

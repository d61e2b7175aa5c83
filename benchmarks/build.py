"""Builds one package in a fresh process with empty caches, and times the build from an `ExportedProgram`."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks.cases import Case, Inputs
from benchmarks.peers import AVX2_ENVIRONMENT, import_openvino

_PATIENCE = 3600
_SUFFIXES = {"tc": ".tc", "aoti": ".pt2", "onnxruntime": ".onnx", "openvino": ".xml"}
_TC_OPTIONS: dict[str, dict[str, Any]] = {
    "tc-inline": {"inline_kernels": True},
    "tc-fast": {"math": "fast"},
    "tc-int8": {"quantize": "int8"},
    "tc-tuned": {"tune": True},
}


Cores = list[int] | None  # that a build is held to


def build_package(
    case: Case, compiler: str, folder: Path, alone: bool, reuse: bool, cores: Cores, patience: int
) -> dict[str, Any]:
    """The package's `path`, build `seconds` and `cpu_seconds` and whether it was built `alone`, or why it `failed`.

    With `reuse`, a peer's package that `folder` already holds is kept, with the times recorded for it. tc's is always
    built anew.
    """
    family = compiler.split("-")[0]
    held = f"-{case.arch}" if case.arch != "native" and family in ("tc", "aoti") else ""  # others compile on loading
    stem = f"{case.label}{held}-{compiler}" + ("" if family == "tc" else f"-torch{torch.__version__}")
    package, note = folder / (stem + _SUFFIXES[family]), folder / f"{stem}.json"
    if reuse and family != "tc" and package.exists() and note.exists():
        return {**json.loads(note.read_text()), "path": str(package), "reused": True}

    note.unlink(missing_ok=True)
    job = {"case": dataclasses.asdict(case), "compiler": compiler, "package": str(package), "note": str(note)}
    with tempfile.TemporaryDirectory(prefix="tc-caches-", ignore_cleanup_errors=True) as caches:
        environment = {
            **os.environ,
            "TC_CACHE_DIR": f"{caches}/tc",
            "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor",
            "TRITON_CACHE_DIR": f"{caches}/triton",
            "TMPDIR": caches,  # Inductor keeps its precompiled headers here, outside its cache folder
            "TORCHINDUCTOR_FREEZING": "1",
            "ORT_DISABLE_TELEMETRY": "1",
            **(AVX2_ENVIRONMENT if case.arch == "avx2" else {}),
        }
        command = [sys.executable, "-m", "benchmarks.build", json.dumps({**job, "alone": alone, "cores": cores})]
        try:
            done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=patience)
        except subprocess.TimeoutExpired:
            return {"failed": f"not built in {patience} s"}
    if done.returncode:
        return {"failed": done.stderr.strip()[-2000:] or f"the build ended with status {done.returncode}"}
    return {**json.loads(note.read_text()), "path": str(package), "reused": False}


def built(case: Case, compiler: str, folder: Path, alone: bool = True) -> dict[str, Any]:
    """As `build_package`, for a command that cannot go on without the package."""
    result = build_package(case, compiler, folder, alone, True, None, _PATIENCE)
    if "failed" in result:
        raise RuntimeError(f"{compiler} did not build {case.label}: {result['failed']}")
    return result


def _export_dynamic(module: torch.nn.Module, args: Inputs) -> torch.export.ExportedProgram:
    """A text model over every batch size and length. Export specialises a size of 1, so the example has two rows."""
    args = tuple(arg[:1].repeat(2, 1) for arg in args)
    dims = {0: torch.export.Dim("batch", min=1, max=64), 1: torch.export.Dim("length", min=2, max=512)}
    shapes = torch.export.ShapesCollection()
    for arg in args:
        shapes[arg] = dims
    return torch.export.export(module, args, dynamic_shapes=shapes)


def _compile(case: Case, compiler: str, program: torch.export.ExportedProgram, package: str) -> None:
    """Each compiler's imports are part of its build time."""
    if compiler.startswith("aoti"):
        from torch._inductor import aoti_compile_and_package

        settings = {"freezing": True, "max_autotune": compiler == "aoti-autotune"}
        aoti_compile_and_package(program, package_path=package, inductor_configs=settings)
    elif compiler == "openvino":
        openvino = import_openvino()
        model = openvino.convert_model(program)
        model.reshape({k: list(arg.shape) for k, arg in enumerate(program.example_inputs[0])})
        openvino.save_model(model, package, compress_to_fp16=False)
    elif compiler == "onnxruntime":
        torch.onnx.export(program, (), package, dynamo=True, verbose=False)
    else:
        import toolchain

        options = _TC_OPTIONS.get(compiler, {}) | ({} if case.arch == "native" else {"arch": case.arch})
        if options.get("tune"):
            options["tuning"] = Path(tempfile.gettempdir(), "tuning.json")
        toolchain.build(program, output=package, **options)


def _cpu_seconds() -> float:
    """Of this process and the compilers that it has run."""
    return sum(os.times()[:4])


def _main(job: dict[str, Any]) -> None:
    if job["cores"]:
        os.sched_setaffinity(0, job["cores"])
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    case = Case(**job["case"])
    module, args = case.convert(*case.load())
    program = _export_dynamic(module, args) if job["compiler"] == "tc-dynamic" else torch.export.export(module, args)
    start, cpu_start = time.perf_counter(), _cpu_seconds()
    _compile(case, job["compiler"], program, job["package"])
    times = {"seconds": time.perf_counter() - start, "cpu_seconds": _cpu_seconds() - cpu_start}
    Path(job["note"]).write_text(json.dumps({**times, "alone": job["alone"], "cores": len(os.sched_getaffinity(0))}))


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))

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

_SUFFIXES = {"tc": ".tc", "tc-dynamic": ".tc", "aoti": ".pt2", "onnxruntime": ".onnx"}


def build_package(case: Case, compiler: str, folder: Path, alone: bool) -> dict[str, Any]:
    """The package's `path`, build `seconds` and whether it was built `alone`, or `failed` with the reason.

    A peer's package that `folder` already holds is reused, with the time recorded for it. tc's is always built anew.
    """
    ours = compiler.startswith("tc")
    stem = f"{case.label}-{compiler}" + ("" if ours else f"-torch{torch.__version__}")
    package, note = folder / (stem + _SUFFIXES[compiler]), folder / f"{stem}.json"
    if not ours and package.exists() and note.exists():
        return {**json.loads(note.read_text()), "path": str(package), "reused": True}

    job = {"case": dataclasses.asdict(case), "compiler": compiler, "package": str(package), "note": str(note)}
    with tempfile.TemporaryDirectory(prefix="tc-caches-") as caches:
        environment = {
            **os.environ,
            "TC_CACHE_DIR": f"{caches}/tc",
            "TORCHINDUCTOR_CACHE_DIR": f"{caches}/inductor",
            "TRITON_CACHE_DIR": f"{caches}/triton",
            "TMPDIR": caches,  # Inductor keeps its precompiled headers here, outside its cache folder
            "TORCHINDUCTOR_FREEZING": "1",
        }
        command = [sys.executable, "-m", "benchmarks.build", json.dumps({**job, "alone": alone})]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        return {"failed": done.stderr.strip()[-2000:] or f"the build ended with status {done.returncode}"}
    return {**json.loads(note.read_text()), "path": str(package), "reused": False}


def _export_dynamic(module: torch.nn.Module, args: Inputs) -> torch.export.ExportedProgram:
    """A text model over every batch size and length. Export specialises a size of 1, so the example has two rows."""
    args = tuple(arg[:1].repeat(2, 1) for arg in args)
    dims = {0: torch.export.Dim("batch", min=1, max=64), 1: torch.export.Dim("length", min=2, max=512)}
    shapes = torch.export.ShapesCollection()
    for arg in args:
        shapes[arg] = dims
    return torch.export.export(module, args, dynamic_shapes=shapes)


def _compile(compiler: str, program: torch.export.ExportedProgram, package: str) -> None:
    """Each compiler's imports are part of its build time."""
    if compiler == "aoti":
        from torch._inductor import aoti_compile_and_package

        aoti_compile_and_package(program, package_path=package, inductor_configs={"freezing": True})
    elif compiler == "onnxruntime":
        torch.onnx.export(program, (), package, dynamo=True, verbose=False)
    else:
        import toolchain

        toolchain.build(program, output=package)


def _main(job: dict[str, Any]) -> None:
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    case = Case(**job["case"])
    module, args = case.convert(*case.load())
    program = _export_dynamic(module, args) if job["compiler"] == "tc-dynamic" else torch.export.export(module, args)
    start = time.perf_counter()
    _compile(job["compiler"], program, job["package"])
    Path(job["note"]).write_text(json.dumps({"seconds": time.perf_counter() - start, "alone": job["alone"]}))


if __name__ == "__main__":
    _main(json.loads(sys.argv[1]))

"""`tc repro` of a CUDA artifact. With no GPU, the folder's kernel and arguments are run in Triton's interpreter."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import torch

import toolchain
from tests import repro_models
from tests.cuda.interpreter import Interpreter
from toolchain.tools.repro.program import captured


def interpreted(folder):
    """Does what run.py does on a GPU, from the folder alone, and returns whether the results match."""
    launch = captured.read_launch(folder)
    memory = {k: captured.read_block(folder, block, "before") for k, block in enumerate(launch["blocks"])}
    memory |= {one["name"]: bytes(one["zeros"]) for one in launch["arguments"] if "zeros" in one}
    memory = {name: ctypes.create_string_buffer(data, len(data)) for name, data in memory.items()}
    addresses = {name: ctypes.addressof(data) for name, data in memory.items()}
    addresses |= {one["name"]: addresses[one["block"]] + one["offset"] for one in launch["operands"]}
    Interpreter().run(
        (folder / "kernel.py").read_text(),
        launch["name"],
        [(one["name"], one["type"]) for one in launch["arguments"]],
        launch["grid"][0],
        [addresses.get(one["name"], one.get("value")) for one in launch["arguments"]],
        [(ctypes.addressof(data), len(data)) for data in memory.values()],
        launch["options"]["num_warps"],
    )
    handle, *failure = memoryview(memory["error"].raw).cast("q") if "error" in memory else [0]
    return captured.check(folder, launch, lambda k: memory[k].raw, failure if handle else None, None)


def passes(folder, gpu):
    return repro_models.run(folder, "--runs", "1").returncode == 0 if "device" in gpu else interpreted(Path(folder))


def test_a_scatter_into_state_and_its_failed_check(gpu, tmp_path):
    artifact = repro_models.build("cache", tmp_path, **gpu)
    scatter = toolchain.provenance(artifact, "mul").launches[0]
    folder = Path(toolchain.repro(artifact, scatter.key, tmp_path / "scatter").folder)
    assert passes(folder, gpu)
    kernel = folder / "kernel.py"
    kernel.write_text(kernel.read_text().replace("3.0", "3.5"))
    assert not passes(folder, gpu)

    inputs = {"x": torch.ones(2, 8), "at": torch.tensor([0, 77])}
    result = toolchain.repro(artifact, 1, tmp_path / "check", inputs=inputs)
    assert "77" in result.failure and passes(result.folder, gpu)


def test_the_schedule_is_the_one_that_the_sizes_select(gpu, tmp_path):
    artifact = repro_models.build("linear", tmp_path, **gpu)
    kernels = set()
    for rows in (1, 70):
        folder = tmp_path / str(rows)
        toolchain.repro(artifact, 1, folder, inputs={"input": torch.randn(rows, 64)})
        launch = json.loads((folder / "launch.json").read_text())
        assert {"name": "n0", "type": "i32", "value": rows} in launch["arguments"] and launch["options"]["num_warps"]
        assert passes(folder, gpu)
        kernels.add((folder / "kernel.py").read_text())
    assert len(kernels) == 2


WITHOUT_GPU = """
import types, triton, run
from triton.backends.compiler import GPUTarget
triton.runtime.driver.set_active(types.SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32)))
print(run.compile_kernel(run.captured.read_launch(run.FOLDER)).kernel[:4])
run.main()
"""


def test_the_program_compiles_its_kernel_and_says_that_it_needs_a_gpu(driver, tmp_path):
    toolchain.repro(repro_models.build("mutating", tmp_path, arch="sm_90"), 1, tmp_path / "out")
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    command = [sys.executable, "-c", WITHOUT_GPU]
    done = subprocess.run(command, cwd=tmp_path / "out", env=env, capture_output=True, text=True)
    assert "ELF" in done.stdout and done.returncode == 2 and "needs an NVIDIA GPU" in done.stderr

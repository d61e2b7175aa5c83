"""Makes the fixtures of profiled/: `python tests/trace/foreign/make_profiles.py NAME...`. Each takes about a minute.

Each is a build of profiled/net.py, and a `torch.profiler` trace of three runs with one operator of PyTorch's after
each. The words of a name say how: `jit` is torch.compile, `aot` AOTInductor and `tc` tc itself; `cuda` needs a GPU;
`flow` has a branch and a loop; and `plain` leaves `cpp.enable_kernel_profile` off. Of those and of tc's, only the trace
is kept.
"""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from make import HERE, copy_log, copy_package, neutral

FOLDER = HERE / "profiled"
NAMES = ("jit", "jit_plain", "aot", "aot_plain", "jit_flow", "aot_flow", "jit_cuda", "tc_cuda")
PROGRAM = """
import sys, torch, net
from torch.profiler import profile

name = sys.argv[1]
device = "cuda" if "cuda" in name else "cpu"
torch.set_grad_enabled(False)
module, (image,) = net.flow() if "flow" in name else net.model()
module, image = module.to(device), image.to(device)
if "tc" in name:
    import toolchain
    run = toolchain.load(toolchain.build((module, (image,)), f"{name}.tc"))
else:
    import torch._inductor.config
    torch._inductor.config.cpp.enable_kernel_profile = device == "cpu" and "plain" not in name
    if "aot" in name:
        program = torch.export.export(module, (image,))
        package = torch._inductor.aoti_compile_and_package(program, package_path=f"{name}.pt2")
        run = torch._inductor.aoti_load_package(package)
    else:
        run = torch.compile(module)
run(image).cumsum(0)
with profile() as profiler:
    for _ in range(3):
        run(image).cumsum(0)
profiler.export_chrome_trace(f"{name}.json")
"""


def make(name, folder):
    shutil.copy(FOLDER / "net.py", folder)
    settings = {"TORCH_TRACE": folder / name, "TORCHINDUCTOR_CACHE_DIR": folder / "cache", "INDUCTOR_PROVENANCE": "1"}
    subprocess.run([sys.executable, "-c", PROGRAM, name], cwd=folder, env={**os.environ, **settings}, check=True)
    if "tc" not in name and "plain" not in name:
        (copy_package if "aot" in name else copy_log)(folder, name, FOLDER)
    trace = json.loads(neutral((folder / f"{name}.json").read_text(), folder))
    kept = {key: trace[key] for key in ("schemaVersion", "traceEvents")}
    (FOLDER / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(kept).encode(), mtime=0))


if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        with tempfile.TemporaryDirectory() as scratch:
            make(name, Path(scratch).resolve())

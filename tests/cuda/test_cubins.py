"""Real cubins, built with no GPU."""

import subprocess
import sys
import zipfile

import pytest
import torch
import torch.nn.functional as F
import triton

import toolchain
from tests.cuda.graphs import random
from tests.support import export, planned
from toolchain.artifact.reader import Artifact
from toolchain.compiler.codegen.triton import backend
from toolchain.compiler.codegen.triton.compile import cubins, variants, worker
from toolchain.compiler.codegen.triton.compile.versions import ptxas_version, triton_version
from toolchain.compiler.codegen.triton.scheduling.gpu import find_gpu
from toolchain.compiler.codegen.triton.scheduling.heuristics import Choice
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule
from toolchain.compiler.ir.loops import Kind
from toolchain.compiler.options import Options, no_progress
from toolchain.errors import InternalError


def every_kind(x, w, ids):
    y = F.layer_norm(F.gelu(x[ids] @ w), (64,))
    heads = y.view(1, 1, -1, 64)
    attended = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    wide = y.float()
    sorts = y[0].argsort(), torch.cat([wide, -wide]).flatten().argsort()
    others = F.embedding_bag(ids, x, ids[:3]), torch.fft.rfft(wide).real, torch.linalg.det(wide[:4, :4])
    return attended.cumsum(2), x.index_reduce(0, ids, y, "amax"), *sorts, *others


def build(path, arch):
    inputs = random(32, 64, dtype=torch.bfloat16), random(64, 64, dtype=torch.bfloat16), torch.arange(64) % 32
    return toolchain.build(export(every_kind, inputs), path, arch=arch)


def disassemble(path):
    return subprocess.run([triton.knobs.nvidia.cuobjdump.path, "-sass", path], capture_output=True, text=True).stdout


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_every_kind_of_kernel_builds_with_no_gpu(arch, tmp_path):
    path = build(tmp_path / "m.tc", arch)
    with Artifact(path) as artifact:
        manifest = artifact.manifest
        assert (manifest.device, manifest.arch) == ("cuda", arch)
        ptxas = ptxas_version(int(arch.removeprefix("sm_")))
        assert (manifest.producer["triton"], manifest.producer["ptxas"]) == (triton_version(), ptxas)
        assert manifest.cuda_driver == {"12": "12.3", "13": "13.0"}[ptxas[:2]]
        assert {launch.kind for launch in manifest.launches} == set(Kind)
        assert all(launch.grid[0] > 0 and launch.name.startswith("triton_") for launch in manifest.launches)
        for kernel in manifest.kernels:
            assert f"def {kernel.name}(" in artifact.kernel_source(kernel.name)
            assert kernel.details["registers"] > 0 and kernel.details["block"] % 32 == 0
            assert ("wait_for_inputs" in artifact.kernel_source(kernel.name)) == (arch == "sm_90")
    library = zipfile.ZipFile(path).extract("model.so", tmp_path)
    needed = subprocess.run(["ldd", library], capture_output=True, text=True, check=True).stdout
    assert not any(name in needed for name in ("cuda", "torch", "python", "stdc++"))
    command = [sys.executable, "-m", "toolchain", "provenance", manifest.launches[-1].key, path]
    assert "@triton.jit" in subprocess.run(command, capture_output=True, text=True, check=True).stdout


def compile_product(monkeypatch, arch, schedule=None):
    """The cubins made for one bfloat16 product."""
    made = []
    real = cubins.compile_cubins
    monkeypatch.setattr(variants, "compile_cubins", lambda *args: made.extend(real(*args)) or made[-1:])
    if schedule:
        monkeypatch.setattr(backend, "choose", lambda *_: [Choice(schedule)])
    compiler = backend.TritonBackend(Options(arch=arch))
    x = torch.empty(2048, 1024, dtype=torch.bfloat16)
    compiler.compile(planned(F.linear, x, x.clone(), target=compiler.target).plan, no_progress)
    return made


@pytest.mark.parametrize(
    ("schedule", "load"), [(None, "UTMALDG"), (Schedule(128, 128, 64, stages=3), "LDGSTS.E.BYPASS.128")]
)
def test_products_use_the_matrix_units_and_wide_pipelined_loads(monkeypatch, schedule, load):
    (cubin,) = compile_product(monkeypatch, "sm_90", schedule)
    code = disassemble(cubin.path)
    assert "HGMMA" in code and load in code and "STG.E.128" in code
    assert cubin.spilled_bytes == 0


def test_a_schedule_that_does_not_fit_is_shrunk(monkeypatch):
    first, *_, last = compile_product(monkeypatch, "sm_86", Schedule(64, 64, 128, stages=5))
    assert last.shared_bytes <= find_gpu("sm_86").shared_bytes < first.shared_bytes


def test_no_packed_16_bit_sum_reaches_ptxas(monkeypatch):
    """LLVM packs this kernel's index arithmetic, and ptxas 12.8 then drops a constant."""
    made = []
    monkeypatch.setattr(variants, "compile_cubins", lambda *args: made.extend(cubins.compile_cubins(*args)) or made)
    compiler = backend.TritonBackend(Options(arch="sm_90"))
    rolled = planned(lambda x: x.repeat_interleave(3, 1).roll(1, 1), torch.empty(4, 8), target=compiler.target)
    compiler.compile(rolled.plan, no_progress)
    code = disassemble(made[0].path)
    assert "STG" in code and "VIADD.16x2" not in code


def test_packed_sums_are_split_or_refused():
    split = worker.without_packed_sums("\t@!%p1 add.s16x2 \t%r15, %r13, -7;\n\tmax.s16x2 %r1, %r2, %r3;")
    assert "add.s16 a1, a1, b1; @!%p1 mov.b32 %r15, {a0, a1};" in split and "word, -7;" in split
    assert split.count("16x2") == 1
    with pytest.raises(RuntimeError, match=r"add\.sat\.s16x2"):
        worker.without_packed_sums("add.sat.s16x2 %r1, %r2, %r3;")


def request(body):
    module = f"import triton\nimport triton.language as tl\n@triton.jit\ndef k(p):\n    {body}\n"
    return cubins.Request(module, "k", (("p", "*fp32"),), 1, 1, 80)


def test_a_cubin_is_compiled_once(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # a user's switch, which must not reach the compiler
    first = cubins.compile_cubins([request("tl.store(p, 1.0)")], no_progress)
    monkeypatch.setattr(subprocess, "Popen", None)
    assert cubins.compile_cubins([request("tl.store(p, 1.0)")], no_progress) == first


def test_source_that_does_not_compile_is_kept():
    with pytest.raises(InternalError, match=r"(?s)kept in \S+\.py.*missing_name"):
        cubins.compile_cubins([request("tl.store(p, missing_name)")], no_progress)


def test_the_compilers_switches_do_not_reach_the_cache(tmp_path, monkeypatch):
    module = "import triton, triton.language as tl\n@triton.jit\ndef twice(x):\n  tl.store(x, tl.load(x) * 2)\n"
    request = cubins.Request(module, "twice", (("x", "*fp32"),), 1, 1, 90)
    images = []
    for switches in ({}, {"DISABLE_PTXAS_OPT": "1", "PTXAS_OPTIONS": "-O0", "DISABLE_LLVM_OPT": "1"}):
        for name, value in (switches | {"TC_CACHE_DIR": str(tmp_path / str(len(images)))}).items():
            monkeypatch.setenv(name, value)
        images.append(cubins.compile_cubins([request], no_progress)[0].path.read_bytes())
    assert images[0] == images[1]

"""A compiled model in a C program, with nothing of tc's but the unzipped artifact."""

import os
import re
import shutil
import subprocess
import zipfile

import numpy as np
import pytest
import torch

import toolchain
from samples.mlp import model
from tests.support import ROOT, export
from toolchain.errors import ArtifactError

X86 = os.uname().machine == "x86_64"


def embedded(folder, module, args, cc="cc", **options):
    with zipfile.ZipFile(toolchain.build(export(module, args), folder / "m.tc", **options)) as archive:
        archive.extractall(folder / "m")
    shutil.copy(ROOT / "samples" / "c_client.c", folder)
    subprocess.run([*cc.split(), "c_client.c", "-I", "m", "m/model.so", "-o", "client"], cwd=folder, check=True)

    def client(*emulator):
        return subprocess.run(
            [*emulator, "./client", "m/weights.bin"], cwd=folder, env={}, capture_output=True, text=True
        )

    return client


def test_the_sample_builds_with_cc_and_agrees_with_eager(tmp_path):
    module, (x,) = model()
    client = embedded(tmp_path, module, (x,))
    with torch.no_grad():
        expected = module((torch.arange(x.numel()) % 16 / 8).view_as(x))
    np.testing.assert_allclose(np.array(client().stdout.split("]")[1].split(), float), expected[0, :8], atol=1e-5)

    assert (tmp_path / "m.tc").stat().st_size - (tmp_path / "m" / "weights.bin").stat().st_size < 5e6
    needed = re.findall(r"^\s*(lib\w+)\.so", subprocess.check_output(["ldd", tmp_path / "m/model.so"], text=True), re.M)
    assert {"libc"} <= set(needed) <= {"libc", "libm", "libdl", "libpthread"}

    with (tmp_path / "m" / "weights.bin").open("r+b") as weights:
        flipped = weights.read(1)[0] ^ 1
        weights.seek(0)
        weights.write(bytes([flipped]))
    refused = client()
    assert refused.returncode == 1 and "does not match its checksum" in refused.stderr


@pytest.mark.skipif(not (X86 and shutil.which("qemu-x86_64")), reason="needs qemu-user on x86-64")
@pytest.mark.parametrize("inline_kernels", [False, True])
def test_an_older_processor_gets_a_message_and_no_illegal_instruction(tmp_path, inline_kernels):
    module = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU())
    client = embedded(tmp_path, module, (torch.ones(4, 32),), arch="avx512", inline_kernels=inline_kernels)
    for processor, lack, advice in (("qemu64", "AVX2", "generic"), ("Haswell", "AVX-512", "avx2")):
        done = client(shutil.which("qemu-x86_64"), "-cpu", processor)
        assert done.returncode == 1
        assert f"this processor lacks {lack}: build it with --arch {advice}" in done.stderr


class Mixed(torch.nn.Module):
    """One kernel of each family: direct and Winograd convolution, products, attention, rows, a sort and a scan."""

    def __init__(self):
        super().__init__()
        self.stem, self.conv = torch.nn.Conv2d(3, 64, 3), torch.nn.Conv2d(64, 64, 3, padding=1)
        self.layer = torch.nn.TransformerEncoderLayer(64, 2, 96, activation="gelu", batch_first=True)

    def forward(self, x):
        tokens = self.layer(self.conv(self.stem(x).tanh()).flatten(2).transpose(1, 2))
        return tokens.mean(1).softmax(1).sort().values.cumsum(1).log()[:, 3::8].contiguous()


def run_mixed(folder, *emulator, **options):
    torch.manual_seed(0)
    module, x = Mixed().eval(), (torch.arange(3 * 13 * 14) % 16 / 8).view(1, 3, 13, 14)
    done = embedded(folder, module, (x,), **options)(*emulator)
    assert done.returncode == 0, done.stderr
    with torch.no_grad():
        np.testing.assert_allclose(np.array(done.stdout.split("]")[1].split(), float), module(x)[0], atol=1e-4)


def test_generated_code_is_clean_under_the_address_sanitizer(tmp_path, monkeypatch):
    monkeypatch.setenv("TC_CXXFLAGS", "-fsanitize=address")
    run_mixed(tmp_path, "/usr/bin/env", "ASAN_OPTIONS=detect_leaks=0", cc="cc -fsanitize=address")
    assert b"__asan_report_load" in (tmp_path / "m" / "model.so").read_bytes()


@pytest.mark.skipif(
    not (X86 and shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-g++")),
    reason="needs qemu-user and a cross compiler on x86-64",
)
def test_a_build_for_aarch64_runs_under_emulation(tmp_path):
    emulator = (shutil.which("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu")
    run_mixed(tmp_path, *emulator, cc="aarch64-linux-gnu-gcc", arch="neon")
    with pytest.raises(ArtifactError, match="built for aarch64, but this machine is x86_64"):
        toolchain.load(tmp_path / "m.tc")

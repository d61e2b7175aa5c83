"""The CPU's quantised kernels against exact results, on the largest codes that there are."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.compiler.test_cpp_kernels import ARCHES
from tests.quantization.kernel_cases import Program, float_cases, integer_cases
from toolchain.compiler.codegen.build import native
from toolchain.compiler.codegen.cpp.backend import CppBackend
from toolchain.compiler.codegen.cpp.machines import MACHINES
from toolchain.compiler.codegen.cpp.source import library_job
from toolchain.compiler.options import Options

EMULATION = Path(__file__).with_name("emulated_instructions.h")
on_x86 = pytest.mark.skipif(MACHINES["avx2"].foreign is not None, reason="needs x86-64")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def target(arch):
    return CppBackend(Options(arch=arch)).target


@pytest.mark.parametrize("cases", [integer_cases, float_cases])
@pytest.mark.parametrize("arch", ARCHES)
def test_products_are_exact_on_this_processor(arch, cases, tmp_path):
    Program(cases(target(arch)), MACHINES[arch], tmp_path).check()


@on_x86
@pytest.mark.parametrize(("arch", "vnni"), [("avx2", True), ("avx512", False), ("avx512", True)])
def test_products_are_exact_with_emulated_instructions(arch, vnni, tmp_path, monkeypatch):
    monkeypatch.setenv("TC_CXXFLAGS", f"-include {EMULATION} -DEMULATED_DOT={int(vnni)} -O1")
    Program(integer_cases(target(arch)), replace(MACHINES[arch], features=()), tmp_path).check()


@on_x86
@pytest.mark.parametrize(("file", "define"), [("byte_panel", "TC_SHORT_SUMS=1"), ("nibble_panel", "TC_BITS=4")])
def test_the_real_avx512_instructions_assemble(file, define):
    (compiled,) = native.compile_objects([library_job(file, define, MACHINES["avx512"])])
    listing = subprocess.check_output(["objdump", "-d", compiled], text=True)
    for instruction in ("vpdpbusd", "vpmaddubsw"):
        assert any(instruction in line and "zmm" in line for line in listing.splitlines())


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-g++")),
    reason="needs qemu and a cross compiler",
)
def test_products_are_exact_on_arm_with_and_without_dot_products(tmp_path):
    program = Program(integer_cases(target("neon")), MACHINES["neon"], tmp_path)
    for processor in ("neoverse-n1", "cortex-a72"):
        log = tmp_path / processor
        program.check("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-cpu", processor, "-d", "op", "-D", log)
        assert ("sdot" in log.read_text()) == (processor == "neoverse-n1")

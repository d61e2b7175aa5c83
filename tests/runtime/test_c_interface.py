"""Real C programs against an unzipped artifact."""

import ctypes
import re
import subprocess
import zipfile
from pathlib import Path

import pytest

from tests.runtime.handmade import accumulator
from toolchain.compiler.codegen.build import native
from toolchain.runtime import abi

HERE = Path(__file__).parent


def unzipped(folder):
    with zipfile.ZipFile(accumulator(folder / "m.tc")) as archive:
        archive.extractall(folder)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return unzipped(tmp_path_factory.mktemp("unzipped"))


def output_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def compile_c(source, folder, *flags):
    program = folder / source.stem
    strict = ["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", *flags]
    output_of(
        *native.find_compiler(), *strict, "-I", folder, "-xc", source, "-xnone", folder / "model.so", "-o", program
    )
    return program


def test_the_sample_client(folder):
    client = compile_c(HERE.parents[1] / "samples" / "c_client.c", folder)
    assert output_of(client, folder / "weights.bin", 4) == "total [3] 11 22.125 33.25\ndouble [4] 0 0.25 0.5 0.75\n"
    refused = subprocess.run([client, folder / "weights.bin", "101"], capture_output=True, text=True)
    assert refused.returncode == 1 and "from 1 to 100" in refused.stderr


def test_right_and_wrong_use_is_clean_under_the_sanitizers(tmp_path, monkeypatch):
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    monkeypatch.setenv("TC_CXXFLAGS", " ".join(flags))
    program = compile_c(HERE / "abi_check.c", unzipped(tmp_path), *flags)
    assert output_of(program, tmp_path / "weights.bin") == ""


@pytest.mark.parametrize("frozen", sorted(HERE.glob("frozen/v*.h")), ids=lambda path: path.name)
def test_a_program_built_on_a_frozen_header_works_with_todays_library(folder, frozen):
    assert output_of(compile_c(HERE / "abi_check.c", folder, "-include", frozen), folder / "weights.bin") == ""


def test_the_library_exports_the_header_and_cannot_abort_or_throw(folder):
    declared = set(re.findall(r"^TC_API .*?(\w+)\(", (folder / "tc_model.h").read_text(), re.MULTILINE))
    assert set(output_of("nm", "-D", "--defined-only", folder / "model.so").split()[2::3]) == declared
    needed = output_of("nm", "-D", "--undefined-only", folder / "model.so")
    assert "malloc" in needed or "calloc" in needed
    assert not re.search(r"\b(abort|_?exit|__assert_fail|__cxa_throw|_Unwind_\w+|_Z\w+)\b", needed)


def test_the_ctypes_mirror_matches_the_header(folder):
    structures = {
        "tc_error": abi.Error,
        "tc_tensor": abi.Tensor,
        "tc_model_info": abi.ModelInfo,
        "tc_launch": abi.Launch,
        "tc_fallback_call": abi.FallbackCall,
        "tc_create_options": abi.CreateOptions,
        "tc_run_options": abi.RunOptions,
    }
    facts = {f"sizeof({name})": ctypes.sizeof(mirror) for name, mirror in structures.items()}
    for name, mirror in structures.items():
        facts |= {f"offsetof({name}, {field})": getattr(mirror, field).offset for field, _ in mirror._fields_}
    facts |= {f"TC_{name.upper()}": code for name, code in abi.DTYPE_CODES.items()}
    facts |= {f"TC_ERROR_{status.name}": status.value for status in abi.Status if status}
    facts |= {f"TC_{name}": value for name, value in vars(abi).items() if name.isupper() and isinstance(value, int)}
    assertions = "".join(f"static_assert({fact} == {value});\n" for fact, value in facts.items())
    assert native.compile_object('#include "tc_model.h"\n' + assertions).exists()

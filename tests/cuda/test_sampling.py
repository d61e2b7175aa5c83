"""Measured attribution on CUDA: real cubins on a mock CUPTI, and samples that an H100 gave."""

import base64
import gzip
import json
import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import msgspec
import pytest
import torch
from msgspec.structs import replace

import toolchain
from tests.cuda.test_lines import build, disassemble, only_cubin
from tests.support import export
from toolchain.artifact.addresses import SHARED
from toolchain.artifact.instructions import CubinTable, InstructionTable, KernelTable
from toolchain.compiler.codegen.build import native
from toolchain.runtime.probe.cupti import Cupti, Stall
from toolchain.runtime.probe.stalls import statement_counts
from toolchain.tools.subject import Subject

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    path = tmp_path_factory.mktemp("cupti") / "libmock.so"
    calls = re.findall(r"X\(\w+, (cu\w+)", (native.RUNTIME_FOLDER / "cuda/driver.h").read_text())
    rest = "".join(f'extern "C" __attribute__((weak)) int {name}() {{ return 0; }}\n' for name in calls)
    command = [*native.find_compiler(), "-shared", "-fPIC", HERE / "mock_cupti.cpp", "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=rest, text=True, check=True)
    return path


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("sampled"))


@pytest.fixture
def subject(mock, built, tmp_path, monkeypatch):
    for name, value in (("TC_CUDA_DRIVER", mock), ("TC_CUPTI", mock), ("MOCK_SAMPLES", tmp_path / "samples")):
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("toolchain.tools.subject._SAMPLING_SECONDS", 0.01)
    (tmp_path / "samples").touch()
    with ExitStack() as resources:
        yield Subject.open(Path(shutil.copy(built, tmp_path)), None, None, None, True, resources)


def test_samples_reach_their_statements(subject, built, tmp_path):
    code, (table, image) = disassemble(built), only_cubin(built)
    ops = [statement.op for statement in subject.model.artifact.provenance().launches[0].statements]
    first_use = next(one for one in code if table.owner(one.offset) == ops.index("exp") and "FMUL" in one.text)
    fused = next(one for one in code if "DFMA" in one.text)
    crc = Cupti(13).crc(image)
    samples = [
        (crc, first_use.offset, "selected", 5),
        (crc, fused.offset, "wait", 70),
        (crc, fused.offset, "wait_not_issued", 60),
        (crc, fused.offset, "not_selected", 50),
        (crc, fused.offset, "drain", 9),
        (crc, fused.offset, "lg_throttle", 2),
        (crc + 1, fused.offset, "wait", 1000),  # another cubin, whose kernel may have the same name
    ]
    (tmp_path / "samples").write_text("".join(" ".join(map(str, row)) + "\n" for row in samples))
    counts = subject.sample_statements()
    assert {ops[k]: count for k, count in counts[1].items()} == {"exp": 5, "lgamma": 70, "store": 11}
    assert subject.sample_statements() == counts


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("MOCK_FAULT", "35", "only administrators"),
        ("MOCK_FAULT", "27", "cuptiPCSamplingEnable failed: CUPTI_ERROR_MOCK"),
        ("MOCK_FAULT", "crash", "ended with status 139"),
        ("TC_CUPTI", "libm.so.6", "which is no libcupti"),
        ("MOCK_SAMPLES", "/dev/null", "found no samples"),
    ],
)
def test_without_samples_one_warning_says_why(subject, monkeypatch, capfd, variable, value, reason):
    monkeypatch.setenv(variable, value)
    with pytest.warns(UserWarning, match=f"splits are estimates: .*{reason}") as warned:
        assert subject.sample_statements() == {}
    assert len(warned) == 1 and capfd.readouterr() == ("", "")


def test_an_artifact_that_was_replaced_is_not_sampled(subject):
    toolchain.build(export(torch.neg, (torch.ones(256, 512),)), subject.model.artifact.path, arch="sm_90")
    with pytest.warns(UserWarning, match="has been replaced"):
        assert subject.sample_statements() == {}


@pytest.fixture(scope="module")
def recorded():
    """`x.sin().softmax(-1)` of 65,536 rows of 256 on an H100: the table, the machine code and the stalls."""
    saved = json.loads(gzip.decompress((HERE / "h100_samples.json.gz").read_bytes()))
    stalls = {Stall(1, offset, reason): count for offset, reason, count in saved["stalls"]}
    return msgspec.convert(saved["table"], CubinTable), base64.b64decode(saved["code"]), stalls, saved["ops"]


def counted(kernels, code, stalls, library_samples=0):
    return statement_counts(InstructionTable(kernels), code, lambda _: 1, stalls, library_samples)


def test_waits_for_memory_go_to_the_accesses(recorded):
    table, code, stalls, ops = recorded
    waits = {stall: count for stall, count in stalls.items() if stall.reason == "long_scoreboard"}
    total = sum(waits.values())
    assert sum(count for stall, count in waits.items() if table.owner(stall.offset) == ops.index("sin")) > 0.99 * total
    assert counted([KernelTable([1], [table])], code, waits)[1][ops.index("load")] > 0.99 * total
    counts = counted([KernelTable([1], [table])], code, stalls)[1]
    assert max(counts, key=counts.get) == ops.index("load") and counts[ops.index("sin")] < 0.15 * sum(counts.values())


def test_a_wait_goes_to_the_load_that_it_is_for(recorded):
    table, code, stalls, ops = recorded
    waits = {stall: count for stall, count in stalls.items() if stall.reason == "long_scoreboard"}
    other = len(ops)
    assert other not in counted([KernelTable([1], [replace(table, loads=[*table.loads, other])])], code, waits)[1]


def test_launches_of_one_cubin_share_its_samples(recorded):
    table, code, _, _ = recorded
    kernels = [KernelTable([1, 4], [table]), KernelTable([2], [table])]
    assert counted(kernels, code, {Stall(1, 0, "wait"): 90}) == {handle: {SHARED: 30} for handle in (1, 2, 4)}


def test_a_launch_that_cublaslt_serves_goes_to_the_product(recorded):
    table, code, _, _ = recorded
    kernels = [KernelTable([1, 2], [replace(table, uses_library=True)]), KernelTable([3], [table])]
    assert counted(kernels, code, {Stall(7, 0, "wait"): 40}, 60) == {1: {SHARED: 50}, 2: {SHARED: 50}}


@pytest.mark.gpu
def test_a_profile_is_measured_and_leaves_the_process_usable(tmp_path):
    path = build(tmp_path, arch=None, device="cuda")
    for _ in range(2):
        profile = toolchain.profile(path, by="line", runs=10)
        assert profile.attribution == "measured" and "lgamma" in profile.groups[0].line.text
        with torch.profiler.profile() as traced:
            torch.ones(8, device="cuda").neg().cpu()
        assert any(event.device_type == torch.autograd.DeviceType.CUDA for event in traced.events())

"""From machine code to statements, nodes and lines: for the sampler, and for other tools."""

import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile

import pytest
import torch
from torch import nn

import toolchain
from toolchain.artifact.reader import Artifact
from toolchain.compiler.codegen.build.elf import Elf
from toolchain.trace.profile.splits import measured_splits

X = torch.randn(512, 16)


def library(path):
    with zipfile.ZipFile(path) as archive:
        return archive.read("model.so")


def gamma(x, layer):
    y = layer(x).abs()
    y = y.lgamma()  # slow
    return y + 1


def line_of(function, mark):
    with open(__file__) as file:
        lines = list(enumerate(file, 1))[function.__code__.co_firstlineno :]
    return next(number for number, text in lines if text.rstrip().endswith(mark))


@pytest.fixture
def slow(build):
    with pytest.warns(toolchain.errors.SlowOperatorWarning):
        return build(gamma, X, nn.Linear(16, 512))


def test_samples_in_the_c_library_go_to_the_line_that_calls_it(slow):
    handler = signal.getsignal(signal.SIGURG)
    profile = toolchain.profile(slow, by="line", runs=3)
    assert profile.attribution == "measured" and profile.groups[0].line.text.endswith("# slow")
    assert sum(group.time_us for group in profile.groups) == pytest.approx(profile.total_us)
    assert (profile.launches[0].mostly_in or profile.launches[0].line) == profile.groups[0].line and signal.getsignal(
        signal.SIGURG
    ) == handler
    (launch,) = toolchain.provenance(slow, 1, profile=profile).launches
    assert launch.attribution == "measured" and max(launch.operations, key=lambda one: one.share).op == "lgamma"


def test_an_artifact_with_no_address_table_is_estimated(build):
    path = build(lambda x, layer: layer(x).relu(), X, nn.Linear(16, 8), inline_kernels=True)
    assert toolchain.profile(path, by="line", runs=2).attribution == "estimated"


def test_equal_layers_share_a_kernel_and_keep_their_own_lines(build):
    def twice(x, first, second):
        y = first(x).tanh()  # first
        return second(y).tanh()  # second

    path = build(twice, X, nn.Linear(16, 16), nn.Linear(16, 16))
    with Artifact(path) as artifact:
        record = artifact.provenance()
    assert len({launch.name for launch in record.launches}) == 1
    tanh = [statement.op for statement in record.launch(1).statements].index("tanh")
    splits = measured_splits(record, {1: {tanh: 300, -1: 100}, 2: {tanh: 3}})
    record = record.with_splits({key: split.shares for key, split in splits.items()})
    for launch, mark in zip(record.launches, ("# first", "# second")):
        (node, share), (product, _) = record.charges(launch)
        assert (node.stack[-1].text.endswith(mark), product.op) == (True, "aten.linear.default")
        assert share == pytest.approx(0.75, abs=0.01)  # the second has too few samples of its own


def test_operations_have_their_strides_and_a_layout_is_the_transposes(build):
    def transposed(x, layer):
        y = layer(x)
        return y.t().contiguous()  # here

    (launch,) = toolchain.provenance(build(transposed, X, nn.Linear(16, 256)), 1).launches
    store = launch.operations[-1]
    assert (store.op, store.dtype, store.shape, store.strides) == ("store", "f32", (512, 256), (1, 512))
    assert store.access == "strided" and store.line.text.endswith("# here") and launch.attribution == "estimated"
    assert sum(one.share for one in launch.operations) == pytest.approx(1)


def test_addr2line_gives_the_kernels_name_and_the_models_lines(slow, tmp_path):
    shutil.unpack_archive(slow, tmp_path, "zip")
    name = toolchain.inspect(slow).launches[0].name
    (finish,) = (function for function in Elf(library(slow)).functions() if function.name == f"{name}.finish")
    addresses = [hex(finish.address + offset) for offset in range(finish.size)]
    answer = subprocess.check_output(["addr2line", "-f", "-e", tmp_path / "model.so", *addresses], text=True).split(
        "\n"
    )
    assert set(answer[:-1:2]) == {finish.name} and f"{__file__}:{line_of(gamma, '# slow')}" in answer


@pytest.mark.skipif(not shutil.which("gdb"), reason="needs gdb")
def test_gdb_finds_a_line_of_the_model(slow, tmp_path):
    shutil.unpack_archive(slow, tmp_path, "zip")
    query = f"info line test_lines.py:{line_of(gamma, '# slow')}"
    answer = subprocess.run(
        ["gdb", "-batch", "-nx", "-ex", query, tmp_path / "model.so"], capture_output=True, text=True
    )
    assert re.search(r"starts at address \w+ <cpp_fused_\w+\.finish", answer.stdout), answer.stderr


def test_under_perf_the_library_outlives_the_process(slow, tmp_path):
    script = f"import toolchain; toolchain.load({str(slow)!r})"
    subprocess.run([sys.executable, "-c", script], env={**os.environ, "PERF_BUILDID_DIR": str(tmp_path)}, check=True)
    assert [path.read_bytes() for path in tmp_path.glob("tc/*/model.so")] == [library(slow)]


def test_level_0_has_the_same_code_and_no_paths_and_is_sampled_too(build):
    layer = nn.Linear(16, 512)
    full, bare = (build(lambda x, layer: layer(x).sin(), X, layer, provenance=level) for level in (2, 0))
    assert library(full) == library(bare) and b"test_lines" not in bare.read_bytes()
    assert os.fsencode(os.path.dirname(toolchain.__file__)) not in bare.read_bytes()
    assert toolchain.profile(bare, by="line", runs=2).attribution == "measured"


def test_a_rare_call_of_the_c_library_lies_inside_its_statement(build):
    def huge_angles(x, layer):
        y = layer(x) * 2.0**30
        return y.cos() + y.double().sin().float() + y.fmod(0.37)

    path = build(huge_angles, X, nn.Linear(16, 64))
    names = [function.name for function in Elf(library(path)).functions()]
    assert not [name for name in names if "series" in name or re.fullmatch(r"_ZL\d+finish.*cold", name)]


def test_a_layout_that_the_compiler_chose_counts_for_the_line_that_stores(build):
    def separable(x, pointwise, depthwise):
        y = pointwise(x).relu()
        return depthwise(y)  # here

    layers = nn.Conv2d(32, 64, 1), nn.Conv2d(64, 64, 3, padding=1, groups=64)
    path = build(separable, torch.randn(1, 32, 16, 16), *layers)
    (launch,) = toolchain.provenance(path, len(toolchain.inspect(path).launches)).launches
    assert launch.operations[-1].access == "strided"
    assert all(one.line.text.endswith("# here") for one in launch.operations)
    with Artifact(path) as artifact:  # neighbouring points are stored together
        assert "TC_UNROLLED(copy, 8)" in artifact.kernel_source(artifact.manifest.launches[-1].name)
    x = torch.randn(1, 32, 16, 16)
    torch.testing.assert_close(toolchain.load(path)(x), separable(x, *layers))

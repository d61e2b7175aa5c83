"""`tc repro` on the CPU. `python -m tests.repro_models` runs every launch of every kind."""

import array
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import toolchain
from tests import repro_models
from tests.support import ROOT
from toolchain.tools.repro.program import captured


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Builds a program of `repro_models` once. The generic target has the shortest compile times."""
    folder = tmp_path_factory.mktemp("built")
    return lambda name: next(folder.glob(f"{name}.tc"), None) or repro_models.build(name, folder, arch="generic")


def run(folder, status=0, **options):
    done = repro_models.run(folder, "--runs", "2", **options)
    assert done.returncode == status and "Traceback" not in done.stdout, done.stdout
    return done.stdout


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def key_of(artifact, node):
    return toolchain.provenance(artifact, node).launches[0].key


def floats(folder, name):
    return torch.from_numpy(np.fromfile(Path(folder, "data", name), np.float32))


def test_the_folder_stands_alone_and_shows_what_an_edit_does(tc, built, tmp_path):
    artifact = shutil.copy(built("cache"), tmp_path)
    x, at = torch.randn(5, 8), torch.tensor([0, 5, 5, 2, 0])
    np.savez(tmp_path / "in.npz", x=x, at=at)
    out = tmp_path / "it's here"
    result = tc.json("repro", key_of(artifact, "mul"), artifact, "-o", out, "--inputs", tmp_path / "in.npz")
    assert result["command"] == f"python '{tmp_path}/it'\"'\"'s here/run.py'"
    assert [(one["shape"], one["space"]) for one in result["operands"]][1:] == [([5, 8], "input"), ([6, 8], "state")]
    rows = repro_models.programs()["cache"][0].rows
    assert torch.equal(floats(out, "p2.bin"), rows.flatten())
    torch.testing.assert_close(floats(out, "p2.expected.bin"), rows.index_add(0, at, x * 3).flatten())
    assert "index_add_(0, at, x * 3)" in (out / "README.md").read_text()

    Path(artifact).unlink()
    folder = out.rename(tmp_path / "moved")
    assert "p2 float32[6, 8]: identical\n  time: median" in run(folder, cwd="/")
    edit(folder / "kernel.cpp", "3.0f", "3.5f")
    assert "MISMATCH in 24 of 48 elements" in run(folder, 1)
    edit(folder / "kernel.cpp", "3.5f", "three")
    assert "three" in run(folder, 2)
    assert "no C++ compiler" in run(folder, 2, env={"CXX": "no-such-compiler"})


def test_a_failed_check_is_reproduced_and_stops_what_follows(built, tmp_path):
    inputs = {"x": torch.ones(2, 8), "at": torch.tensor([0, 77])}
    result = toolchain.repro(built("cache"), 1, tmp_path / "check", inputs=inputs)
    assert "as in the captured run: index 77 is out of range" in run(result.folder) and "77" in result.failure
    (tmp_path / "check/data/p0.bin").write_bytes(bytes(16))
    assert "no check failed" in run(result.folder, 1)
    with pytest.raises(toolchain.ToolchainError, match="failed before it: index 77"):
        toolchain.repro(built("cache"), 2, tmp_path / "later", inputs=inputs)
    with pytest.raises(toolchain.InputError):
        toolchain.repro(built("cache"), 2, tmp_path / "later", inputs={"x": torch.ones(2, 9), "at": inputs["at"]})
    assert not (tmp_path / "later").exists()


def test_the_drivers_come_along(built, tmp_path):
    (product,) = (one for one in toolchain.inspect(built("winograd")).launches if one.kind == "contraction")
    result = toolchain.repro(built("winograd"), product.key, tmp_path)
    assert {"library/winograd.cpp", "library/product.cpp"} <= set(result.files)
    assert "identical" in run(tmp_path)


def test_each_call_in_a_loop_has_its_own_inputs(tc, built, tmp_path):
    artifact, x = built("looped"), repro_models.programs()["looped"][1][0]
    key = key_of(artifact, "*.mul")
    assert "3 of 3" in tc("repro", key, artifact, "-o", tmp_path, "--call", 3).stdout
    (expected,) = (file.name for file in tmp_path.glob("data/*.expected.bin") if file.stat().st_size == 32)
    torch.testing.assert_close(floats(tmp_path, expected), repro_models.looped(x))
    assert "it ran 3 times" in tc("repro", key, artifact, "-o", tmp_path, "--call", 4, status=1).stderr


def test_a_branch_must_be_taken_and_its_result_starts_unwritten(tc, built, tmp_path):
    artifact = built("branched")
    key = key_of(artifact, "*.sin")
    assert "branch that was not taken" in tc("repro", key, artifact, "-o", tmp_path, status=1).stderr
    result = toolchain.repro(artifact, key, tmp_path, inputs={"args_0": -torch.ones(8)})
    assert sorted(file for file in result.files if "data" in file) == ["data/p0.bin", "data/p1.expected.bin"]
    assert torch.allclose(floats(tmp_path, "p1.expected.bin"), -torch.ones(16).sin())
    source = (tmp_path / "kernel.cpp").read_text().partition('extern "C"')[0]
    entry = (
        f'extern "C" void {key.partition(":")[0]}(tc_cpu*, void* const* p, const int64_t*) {{ ((int*)p[1])[16] = 0; }}'
    )
    (tmp_path / "kernel.cpp").write_text(source + entry)
    printed = run(tmp_path, 1)
    assert "MISMATCH in 16 of 16" in printed and "p1: MISMATCH, since the kernel wrote outside it" in printed


def test_launches_of_a_shared_kernel_get_their_own_size_parameters(tc, built, tmp_path):
    artifact = built("unrolled")
    *_, one, other = toolchain.provenance(artifact, "pre:mul*").launches[:4]
    assert one.name == other.name
    assert f"Name one:\n  {one.name}:" in tc("repro", one.name, artifact, "-o", tmp_path, status=1).stderr
    sizes = []
    for launch in (one, other):
        toolchain.repro(artifact, launch.handle, tmp_path)
        sizes.append(json.loads((tmp_path / "launch.json").read_text())["sizes"])
        assert "identical" in run(tmp_path)
    assert sizes[0] != sizes[1]


def test_nothing_of_the_users_is_lost(tc, built, tmp_path):
    def refused(folder):
        return tc("repro", 1, built("cache"), "-o", folder, status=2).stderr

    (tmp_path / "run.py").write_text("mine")
    assert "holds run.py, which tc did not write" in refused(tmp_path)
    assert "not a folder" in refused(tmp_path / "run.py")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("run.py", "mine")]

    out = tmp_path / "out"
    toolchain.repro(built("cache"), 2, out)
    files = toolchain.repro(built("cache"), 1, out).files
    assert {str(file.relative_to(out)) for file in out.rglob("[!.]*") if file.is_file()} == set(files)
    (out / "data/notes.txt").write_text("mine")
    assert "holds data/notes.txt" in refused(out)
    (out / "data/notes.txt").unlink()
    edit(out / "kernel.cpp", "extern", "/* mine */ extern")
    assert "kernel.cpp has been edited" in refused(out) and "mine" in (out / "kernel.cpp").read_text()


def test_what_has_no_kernel_to_write_is_refused(tc, source, built, tmp_path):
    def refused(key, artifact, status=1):
        return tc("repro", key, artifact, "-o", tmp_path / "out", status=status).stderr

    released = ROOT / "tests" / "artifact" / "released"
    assert "--provenance-level 1" in refused(1, released / "private.tc")
    assert "built before tc had `tc repro`" in refused(1, released / "net.tc")
    assert "Did you mean:\n  cpp_fused_sum_2:3" in refused("stale:3", built("cache"))
    assert "the key comes first" in refused(built("cache"), 1, status=2)
    tc("build", f"{source}:opaque", "--allow-fallback", "-o", tmp_path / "opaque.tc")
    assert "is a fallback" in refused("mystery", tmp_path / "opaque.tc")
    assert not (tmp_path / "out").exists()
    toolchain.repro(tmp_path / "opaque.tc", "add", tmp_path / "out")
    assert torch.equal(floats(tmp_path / "out", "p0.bin"), 3 * torch.eye(3).flatten())


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_rounding_passes_and_one_wrong_element_does_not(dtype):
    def matches(got):
        as_bytes = [x.view(torch.uint8).numpy().tobytes() for x in (got, wanted)]
        return captured.compare(*as_bytes, dtype, None)[0]

    wanted = torch.linspace(-2, 2, 1001, dtype=getattr(torch, dtype))
    wanted[:3] = torch.tensor([float("nan"), -float("inf"), -6e4])
    assert matches(wanted * (1 + torch.finfo(wanted.dtype).eps))
    for position, value in [(0, 1.0), (1, float("inf")), (700, 0.0), (700, float("nan"))]:
        assert not matches(wanted.index_fill(0, torch.tensor(position), value))


def test_integers_must_be_equal():
    one, other = (array.array("q", [2**60 + k]).tobytes() for k in (0, 1))
    assert not captured.compare(one, other, "int64", 0.5)[0]

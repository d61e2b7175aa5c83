"""The CUDA runtime behind the real wrapper: graphs, failures, profiles, and what it says when it cannot run."""

import ctypes
import gc
import re
import subprocess

import pytest
import torch
from torch import nn
from torch.export import Dim

import toolchain
from tests.cuda import fake_driver
from tests.cuda.graphs import random
from tests.support import assert_same, check, compiled, export
from toolchain.artifact.reader import Artifact
from toolchain.compiler.codegen.build import native
from toolchain.compiler.codegen.triton.backend import TritonBackend
from toolchain.compiler.codegen.triton.compile import variants
from toolchain.compiler.codegen.triton.compile.cubins import Cubin
from toolchain.compiler.codegen.triton.scheduling.gpu import find_gpu
from toolchain.compiler.options import Options
from toolchain.errors import ArtifactError, BuildError, IndexRangeError, RunError
from toolchain.runtime import abi


def three_launches(x, y):
    return ((x.softmax(1) @ x.t()).cumsum(0) @ y).relu()


@pytest.fixture
def artifact(driver, tmp_path):
    return toolchain.build(export(three_launches, (random(4, 8), random(4, 5))), tmp_path / "m.tc", arch="sm_90")


class Raw:
    """Calls a loaded model through the C interface, on addresses of the test's choosing."""

    def __init__(self, model, *inputs):
        self.instance = model._instance
        self.tensors = (abi.Tensor * 3)()
        for tensor, x in zip(self.tensors, inputs):
            tensor.dtype, tensor.rank = abi.DTYPE_CODES["float32"], 2
            tensor.shape[:2], tensor.strides[:2] = x.shape, x.stride()

    def put(self, name, x):
        address = self.instance.block(name, x.nbytes)
        self.instance.call("tc_model_upload", address, x.data_ptr(), x.nbytes)
        return address

    def run(self, *addresses, stream=None, flags=abi.RUN_WAIT):
        for tensor, address in zip(self.tensors, addresses):
            tensor.data, tensor.bytes = address, 1 << 10
        options = abi.RunOptions(size=ctypes.sizeof(abi.RunOptions), stream=stream, flags=flags)
        self.instance.call("tc_model_run", self.tensors, 2, ctypes.byref(self.tensors[2]), 1, ctypes.byref(options))

    def get(self, address, *shape):
        result = torch.empty(shape)
        self.instance.call("tc_model_download", result.data_ptr(), address, result.nbytes)
        return result


def test_a_replay_follows_tensors_that_move(gpu):
    def f(x, y):
        return (x.softmax(1) @ x).cumsum(0) - y

    a, b = random(4, 4), random(4, 4) * 2 + 1
    with compiled(f, a, b, **gpu) as model:
        raw = Raw(model, a, b)
        at = {
            name: raw.put(name, x) for name, x in {"a": a, "b": b, "c": torch.zeros(256), "d": torch.zeros(256)}.items()
        }
        for first, second, out in ("aac", "abc", "bad", "bad", "abc"):  # recorded with both inputs in one place
            raw.run(at[first], at[second], at[out])
            assert_same(raw.get(at[out], 4, 4), f(*({"a": a, "b": b}[name] for name in (first, second))))


def test_a_replay_patches_only_the_nodes_whose_tensors_moved(driver, artifact):
    x, y = random(4, 8), random(4, 5)
    with toolchain.load(artifact) as model:
        raw = Raw(model, x, y)
        addresses = raw.put("x", x), raw.put("y", y), raw.put("out", torch.zeros(256))
        other = raw.put("other", y)
        raw.run(*addresses)
        for given, patches in ((addresses, 0), ((addresses[0], other, addresses[2]), 1)):
            driver.calls.clear()
            raw.run(*given)
            work = [call for call in driver.calls if "context" not in call and call != "is_capturing"]
            assert work == [*["patch_kernel"] * patches, "launch_graph", "synchronize"]


def test_a_run_on_another_stream_comes_after_the_last(driver, artifact):
    x, y = random(4, 8), random(4, 5)
    with toolchain.load(artifact) as model:
        raw = Raw(model, x, y)
        addresses = raw.put("x", x), raw.put("y", y), raw.put("out", torch.zeros(256))
        for stream in (1, 1, 2):
            raw.run(*addresses, stream=stream, flags=0)
        assert driver.calls.count("wait_for_event") == 1


@pytest.mark.parametrize("why", ["asked", "capturing"])
def test_launches_are_direct_without_graphs(driver, artifact, why):
    x, y = random(4, 8), random(4, 5)
    driver.capturing = why == "capturing"
    with toolchain.load(artifact, cuda_graphs=why != "asked") as model:
        assert_same(model(x, y), three_launches(x, y))
        assert driver.calls.count("launch") == len(model.manifest.launches)
        assert "create_graph" not in driver.calls


def test_a_model_that_reads_back_refuses_to_be_captured(driver):
    x = random(5)
    with compiled(lambda x: x[x > 0] * 2, x, arch="sm_90") as model:
        driver.capturing = True
        with pytest.raises(RunError, match="being captured"):
            model(x)


def test_graphs_are_cached_by_shape_within_a_bound(driver):
    gc.collect()  # earlier tests' models
    driver.calls.clear()
    with compiled(lambda x: x + 1, random(4), dynamic=[{0: Dim("n", max=64)}], arch="sm_90") as model:
        for length in (*range(1, 41), 40, 20, 1):
            assert_same(model(random(length)), random(length) + 1)
        assert driver.calls.count("instantiate") == 41
        assert driver.calls.count("destroy_executable") == 41 - 32


def test_dynamic_rows_choose_a_schedule_and_grow_the_arena(gpu):
    layers = nn.Sequential(nn.Linear(256, 16), nn.Tanh(), nn.Linear(16, 8))
    more = [(random(rows, 256),) for rows in (1, 256, 257, 2100, 3)]
    with check(layers, random(3, 256), more=more, dynamic=[{0: Dim("rows", min=1, max=4096)}], **gpu) as model:
        assert max(kernel.details["schedules"] for kernel in model.manifest.kernels) > 1


def test_a_bad_index_names_its_launch_and_line_and_the_model_lives(gpu):
    def look_up(table, ids):
        return table[ids].sum(1)

    table, ids = random(10, 6), torch.tensor([1, 9, 4])
    with compiled(look_up, table, ids, **gpu) as model:
        for bad in (10**9, -77):
            with pytest.raises(IndexRangeError, match=rf"(?s){bad}.*in launch triton_\w+:\d+.*table\[ids\]"):
                model(table, torch.tensor([1, bad, 4]))
            assert_same(model(table, ids), look_up(table, ids))


@pytest.mark.parametrize(
    ("capability", "method"),
    [
        (80, f"CUDA events, less {fake_driver.EVENT_MICROSECONDS} us"),
        (90, f"the GPU's clock, less {fake_driver.EMPTY_MICROSECONDS} us"),
    ],
)
def test_a_profile_takes_off_its_overhead_and_says_so(driver, capability, method):
    driver.capability = capability
    with compiled(three_launches, random(4, 8), random(4, 5), arch=f"sm_{capability}") as model:
        inputs = dict(zip((port.name for port in model.manifest.inputs), (random(4, 8), random(4, 5))))
        with model.bench(inputs) as bench:
            times = bench.profile()
            assert method in bench.timing_method
        assert list(times) == [launch.key for launch in model.manifest.launches]
        assert [t.microseconds for t in times.values()] == pytest.approx([fake_driver.KERNEL_MICROSECONDS] * len(times))


def test_closing_gives_everything_back(driver, artifact):
    gc.collect()  # earlier tests' models
    driver.calls.clear()
    before = set(driver.objects), set(driver.memory)
    with toolchain.load(artifact) as model:
        model(random(4, 8), random(4, 5))
    assert (set(driver.objects), set(driver.memory)) == before
    assert driver.calls.count("retain_context") == driver.calls.count("release_context") == 1


def test_a_model_of_fixed_sizes_takes_one_allocation(driver):
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Softmax(0))
    with compiled(layers, random(4, 8), arch="sm_90") as model:
        assert model.manifest.weight_bytes and model.manifest.arena_bytes
        assert driver.calls.count("allocate") == 1


def test_loading_says_what_is_needed(driver, artifact, monkeypatch, tmp_path):
    with pytest.raises(ArtifactError, match="no GPU number 3: the driver sees 1"):
        toolchain.load(artifact, device_index=3)
    driver.refusing = {"allocate": fake_driver.OUT_OF_MEMORY}
    with pytest.raises(ArtifactError, match="cannot allocate GPU memory"):
        toolchain.load(artifact)
    driver.capability = 86
    with pytest.raises(ArtifactError, match=r"built for sm_90, but GPU 0 \(Simulated\) is sm_86.*--arch sm_86"):
        toolchain.load(artifact)
    monkeypatch.setenv("TC_CUDA_DRIVER", "libm.so.6")
    with pytest.raises(ArtifactError, match="too old"):
        toolchain.load(artifact)
    monkeypatch.setenv("TC_CUDA_DRIVER", str(tmp_path / "absent.so"))
    with pytest.raises(ArtifactError, match=r"needs an sm_90 GPU and an NVIDIA driver.*--device cpu"):
        toolchain.load(artifact)


def test_the_needed_driver_follows_from_ptxas(driver, artifact):
    with toolchain.load(artifact) as model:
        assert (model.manifest.producer["ptxas"], model.manifest.cuda_driver) == ("13.4", "13.0")
    driver.version = 12080
    with pytest.raises(
        ArtifactError, match=r"CUDA 13.0 or newer \(release 580 or later\), but this one is for CUDA 12.8"
    ):
        toolchain.load(artifact)


def test_the_loader_advises_only_architectures_that_tc_builds_for(driver, artifact):
    for capability in set(range(70, 131)) - {90}:
        driver.capability = capability
        with pytest.raises(ArtifactError) as refusal:
            toolchain.load(artifact)
        advised = re.findall(r"--arch (\w+)", str(refusal.value))
        try:
            assert advised == [find_gpu(f"sm_{capability}").arch]
        except BuildError:
            assert advised == ([] if capability // 10 != 8 else ["sm_86" if capability > 86 else "sm_80"])


def test_tegra_shares_no_binaries_with_other_gpus(driver):
    driver.capability = 87
    with (
        pytest.raises(ArtifactError, match=r"built for sm_80.*--arch sm_87"),
        compiled(torch.neg, random(3), arch="sm_80"),
    ):
        pass
    assert TritonBackend(Options(arch="sm_87")).target.machine == "aarch64"


@pytest.mark.parametrize("arch", ["sm_70", "avx2", "sm90x"])
def test_an_unknown_architecture_is_refused(arch):
    with pytest.raises(BuildError, match="sm_80, sm_86"):
        compiled(lambda x: x + 1, random(3), device="cuda", arch=arch)


NVTX_TOOL = r"""
#include <stdio.h>
struct Callbacks { size_t size; int (*table)(int module, void**** slots, unsigned* count); };
static int push(const char* text) { return printf("push %s\n", text); }
static int pop() { return puts("pop"); }
extern "C" int InitializeInjectionNvtx2(const Callbacks* (*exports)(unsigned)) {
  void*** slots;
  unsigned count;
  if (!exports(1)->table(1, &slots, &count) || count <= 11) return 0;
  *slots[9] = (void*)push;
  *slots[11] = (void*)pop;
  return 1;
}
"""


def test_nvtx_ranges_carry_the_keys(driver, artifact, monkeypatch, tmp_path, capfd):
    tool = tmp_path / "tool.so"
    command = [*native.find_compiler(), "-shared", "-fPIC", "-x", "c++", "-", "-o", tool]
    subprocess.run(command, input=NVTX_TOOL, text=True, check=True)
    monkeypatch.setenv("NVTX_INJECTION64_PATH", str(tool))
    with toolchain.load(artifact) as model:
        model(random(4, 8), random(4, 5))
        ctypes.CDLL(None).fflush(None)
        assert capfd.readouterr().out == "".join(f"push {launch.key}\npop\n" for launch in model.manifest.launches)


def test_a_cubin_that_changes_under_its_path_is_embedded_anew(driver, tmp_path, monkeypatch):
    image = tmp_path / "kernel.cubin"
    cubin = Cubin(image, 32, 0, 32, 0, 0, "12.8")
    monkeypatch.setattr(variants, "compile_cubins", lambda requests, *_: [cubin] * len(requests))
    for data in (b"the first cubin", b"the second cubin"):
        image.write_bytes(data)
        with Artifact(toolchain.build(export(torch.neg, (random(3),)), tmp_path / "m.tc", arch="sm_90")) as artifact:
            assert data in artifact.read("model.so") and artifact.manifest.cuda_driver == "12.3"

"""Opaque launches on CUDA: users' Triton kernels, and host code in C."""

import json

import pytest
import torch
from torch._higher_order_ops import while_loop
from torch.export import Dim
from torch.library import wrap_triton

import toolchain
from tests.cuda import user_kernels as user
from tests.support import assert_same, compiled, export
from toolchain import BuildError, NativeOperator, UnsupportedError
from toolchain.artifact.reader import Artifact
from toolchain.compiler.frontend.opaque.triton_source import written_parameters


def between_others(x, keep):
    y = user.scale(x.sin(), 3.0, keep)
    return y.cumsum(1)


def test_a_triton_op_runs_at_every_size(gpu):
    dynamic = [{0: Dim("rows")}] * 2
    model = compiled(between_others, torch.ones(4, 7), torch.ones(4, 7) > 0, dynamic=dynamic, **gpu)
    for rows in (4, 1, 33, 4):
        x, keep = torch.randn(rows, 7), torch.rand(rows, 7) < 0.7
        assert_same(model(x, keep), user.scale_in_torch(x.sin(), 3.0, keep).cumsum(1))
    _, launch, _ = model.manifest.launches
    assert (launch.key, launch.kind, launch.grid) == ("triton_scale_kernel_1:2", "triton", (2, 1, 1))
    assert not model.manifest.needs_pytorch and not any(port.mutated for port in model.manifest.inputs)


def test_it_replays_in_the_graph(driver):
    model = compiled(lambda x: user.scale(x, 2.0) * 2, torch.ones(40, dtype=torch.bfloat16), arch="sm_90")
    for _ in range(2):
        x = torch.randn(40).bfloat16()
        assert_same(model(x), user.scale_in_torch(x, 2.0) * 2)
    assert [driver.calls.count(name) for name in ("instantiate", "launch_graph", "launch")] == [1, 2, 0]


def test_a_kernel_writes_a_strided_view_in_place_on_a_dynamic_grid(gpu):
    def function(x, add=user.add_coordinates_):
        y = x.permute(2, 0, 1) * 2
        add(y[1:, :, ::2])
        add(x)
        return y

    model = compiled(function, torch.ones(3, 5, 4), dynamic=[{0: Dim("a"), 2: Dim("c", min=3)}], **gpu)
    for shape in ((3, 5, 4), (2, 5, 3)):
        x = torch.randn(shape)
        expected = x.clone()
        assert_same(model(x), function(expected, user.add_coordinates_in_torch))
        assert_same(x, expected)


def test_bare_and_wrapped_launches_in_the_model(gpu):
    def function(x):
        y = x + 1
        wrap_triton(user.add_coordinates)[(y.shape[0], 1, 5)](y, 5, 0, 1, 1 / y.shape[0], num_warps=1)
        total = torch.zeros(5)
        user.add_rows[(y.shape[0],)](y, total, 5)
        return total

    model = compiled(function, torch.ones(3, 5), dynamic=[{0: Dim("rows")}], **gpu)
    for rows in (3, 6):
        x = torch.randn(rows, 5)
        y = x + 1
        user.add_coordinates_in_torch(y[:, None], 1 / rows)
        assert_same(model(x), y.sum(0))
    record = model.artifact.provenance()
    lines = [record.line(launch).text for launch in record.launches if launch.name.startswith("triton_add_")]
    assert lines[0].startswith("wrap_triton(") and lines[1].startswith("user.add_rows[")


def test_a_bare_launch_in_a_branch(gpu):
    def summed(x):
        total = torch.zeros(5)
        user.add_rows[(2,)](x, total, 5, maxnreg=64)
        return total

    model = compiled(lambda x: torch.cond(x.sum() > 0, summed, lambda x: x[0] * 3, (x,)), torch.ones(2, 5), **gpu)
    assert [model(torch.full((2, 5), value))[0].item() for value in (1.0, -1.0)] == [2, -3]

    def looped(x):
        return while_loop(lambda y: y.sum() < 50, lambda y: (summed(y).expand(2, 5).clone(),), (x,))[0]

    assert compiled(looped, torch.ones(2, 5), **gpu)(torch.ones(2, 5))[0, 0].item() == 8


def test_a_parameter_does_not_hide_a_constant_of_another_file(gpu):
    def function(x):
        y = x * 2
        user.add_both_biases[(1,)](y, 10.0, 100.0)
        return y

    assert compiled(function, torch.ones(1), **gpu)(torch.ones(1)).item() == 2 + 10 + 100 - 2


def test_a_state_is_updated_where_it_lies(gpu):
    class Total(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(5))

        def forward(self, x):
            user.add_rows[(2,)](x, self.total, 5)
            return self.total.cumsum(0)

    model = compiled(Total(), torch.ones(2, 5), **gpu)
    assert [model(torch.ones(2, 5))[-1].item() for _ in range(3)] == [10, 20, 30]
    assert len(model.manifest.launches) == 2


def test_only_the_addresses_of_stores_count_as_written():
    assert "out" in (written := written_parameters(user.scale_kernel.fn)) and written.isdisjoint({"x", "keep"})
    assert "total" in (written := written_parameters(user.add_rows.fn)) and "x" not in written


def filled(x):
    out = torch.zeros(16)
    user.fill[(1,)](out)
    return out + x


def test_real_cubins_build_with_no_gpu_and_provenance_shows_the_kernel(tmp_path):
    def function(x, keep):
        return between_others(x, keep), filled(x[0])

    program = export(function, (torch.ones(4, 16), torch.ones(4, 16) > 0))
    path = toolchain.build(program, tmp_path / "m.tc", arch="sm_90")
    (launch,) = toolchain.provenance(path, "triton_scale_kernel_1").launches
    assert launch.line.text == "y = user.scale(x.sin(), 3.0, keep)"
    with Artifact(path) as artifact:
        source = artifact.kernel_source(launch.name)
        assert "def scale_kernel(x, out, count" in source and "BLOCK=16" in source
        assert artifact.manifest.kernel(launch.name).details["block"] == 64
        name = next(kernel.name for kernel in artifact.manifest.kernels if "_fill_" in kernel.name)
        assert "BLOCK=16" in artifact.kernel_source(name)  # the first config does not compile


def test_a_kernel_that_does_not_compile_is_the_users_error(tmp_path):
    def function(x):
        user.fill.fn[(1,)](x, BLOCK=12)
        return x + 1

    with pytest.raises(BuildError, match=r"(?s)Triton kernel fill does not compile.*power of 2"):
        toolchain.build(export(function, (torch.ones(16),)), tmp_path / "m.tc", arch="sm_90")


def test_on_the_cpu_it_needs_a_definition():
    with pytest.raises(UnsupportedError, match=r"scale_kernel at .*user.scale\(x, 2.0\).*written for cuda"):
        compiled(lambda x: user.scale(x, 2.0), torch.ones(3))
    model = compiled(lambda x: user.scale(x, 2.0), torch.ones(3), operators={user.scale: user.scale_in_torch})
    assert model(torch.ones(3)).tolist() == [0.5] * 3


def test_a_tuning_file_picks_the_config(driver, tmp_path, monkeypatch):
    from toolchain.compiler.codegen.triton import backend
    from toolchain.compiler.codegen.triton.user_kernels import tune

    monkeypatch.setattr(backend, "check_gpu", lambda gpu: None)
    monkeypatch.setattr(backend, "tune_plan", lambda *_: ())
    monkeypatch.setattr(tune, "_times", lambda launch, variants, sizes: {0: 2.0, 1: 1.0})
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Simulated")
    for tunes in (True, False):
        options = {"arch": "sm_90", "tune": tunes, "tuning": tmp_path / "t.json"}
        model = compiled(lambda x: user.scale(x, 2.0), torch.ones(100), **options)
        assert model.manifest.launches[0].grid == (2, 1, 1)
        assert model(torch.ones(100)).tolist() == [0.5] * 100


@pytest.mark.gpu
def test_tuning_measures_the_configs_and_results_equal_eager(tmp_path):
    x = torch.randn(1 << 22, device="cuda")
    model = compiled(lambda x: user.scale(x, 2.0), x, tune=True, tuning=tmp_path / "t.json")
    assert_same(model(x), user.scale(x, 2.0))
    winners = json.loads((tmp_path / "t.json").read_text())["winners"].values()
    assert [one["schedule"] for one in winners if "scale_kernel" in one["kernel"]] == [{"config": 1}]


@torch.library.custom_op("user::reversed_halves", mutates_args=())
def reversed_halves(x: torch.Tensor) -> torch.Tensor:
    return x.roll(len(x) // 2)


reversed_halves.register_fake(torch.empty_like)

HOST_CODE = """
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
typedef int Copy(void* to, const void* from, size_t bytes, void* stream);

int32_t reversed_halves(const tc_operator_call* call) {
  const char* simulated = getenv("TC_CUDA_DRIVER");
  void* driver = dlopen(simulated ? simulated : "libcuda.so.1", RTLD_NOW);
  Copy* copy = (Copy*)dlsym(driver, simulated ? "cuMemcpyHtoDAsync_v2" : "cuMemcpyDtoDAsync_v2");
  char *from = tc_tensor_argument(call, 0)->data, *to = call->results[0].data;
  const size_t half = call->results[0].bytes / 2;
  const int status = copy(to, from + half, half, call->stream) || copy(to + half, from, half, call->stream);
  dlclose(driver);
  return status ? tc_fail(call, "the copy failed") : 0;
}
"""


@pytest.mark.parametrize("capturable", [False, True])
def test_host_code_gets_device_pointers_and_the_stream(gpu, tmp_path, capturable):
    def function(x):
        return reversed_halves(reversed_halves(x).cumsum(0) * 2)

    (tmp_path / "host.c").write_text(HOST_CODE)
    operators = {reversed_halves: NativeOperator(tmp_path / "host.c", device="cuda", capturable=capturable)}
    model = compiled(function, torch.ones(8), operators=operators, **gpu)
    inputs = [torch.randn(8, device=gpu.get("device", "cpu")) for _ in range(3)]  # all alive, so each has its address
    for x in inputs:
        assert_same(model(x), function(x))

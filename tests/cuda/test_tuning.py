"""The tuning file, prefetching between launches, and on a real GPU the tuner and cuBLASLt."""

import json
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import toolchain
from tests.cuda.graphs import random
from tests.support import assert_same, compiled, planned
from toolchain.compiler.codegen.triton import backend
from toolchain.compiler.codegen.triton.emit.dependent_launch import first_weight, weights_ahead
from toolchain.compiler.codegen.triton.scheduling.cublaslt import library_product
from toolchain.compiler.codegen.triton.scheduling.gpu import find_gpu
from toolchain.compiler.codegen.triton.scheduling.heuristics import Choice, choose
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule
from toolchain.compiler.codegen.triton.tune import launcher, tuner, tuning_run
from toolchain.compiler.codegen.triton.tune.candidates import candidates, is_valid
from toolchain.compiler.codegen.tuning.staging import staged_memory
from toolchain.compiler.codegen.tuning.tuning_file import Winner, add_winners
from toolchain.compiler.ir.data import elements
from toolchain.compiler.options import Options
from toolchain.errors import BuildError
from toolchain.runtime.cuda_driver import Driver

BF16 = torch.bfloat16


def stack(dtype=BF16):
    torch.manual_seed(0)
    layers = nn.Linear(64, 96), nn.Linear(96, 128), nn.ReLU(), nn.Linear(128, 32, bias=False)
    return nn.Sequential(*layers).to(dtype).requires_grad_(False)


def plan_of(module, x, arch="sm_90"):
    return planned(module, x, target=backend.TritonBackend(Options(arch=arch)).target).plan


def tuning_file(path, module, x, **changes):
    """One in which the first kernel's winner has the changes. The architecture is the one that a build would pick."""
    gpu = backend.find_gpu(None if x.is_cuda else "sm_90")
    kernel = plan_of(module, x, gpu.arch).steps[0].kernel
    (choice,) = choose(kernel, gpu, False)
    winner = Winner(asdict(choice.schedule) | changes, 1.0, 2.0, "first", "a GPU")
    add_winners(path, {tuner.Winners({}, gpu, False).key(kernel, choice): winner})
    return path


def test_each_product_fetches_the_weights_of_the_next():
    plan = plan_of(stack(), random(8, 64, dtype=BF16))
    first, second, third = plan.steps
    ahead = weights_ahead(plan)
    (weights,) = (buffer for buffer in second.buffers if buffer.data is not None and elements(buffer.data) == 96 * 128)
    start = plan.offsets[first.buffers[first_weight(first.kernel)]]
    assert ahead[first.handle] == (plan.offsets[weights] - start, 96 * 128 * 2)
    assert ahead[third.handle] == (0, 0)


def test_the_library_takes_only_products_with_at_most_a_bias():
    steps = plan_of(stack(), random(8, 64, dtype=BF16)).steps
    products = [library_product(step.kernel) for step in steps]
    assert [product and product[1:4] for product in products] == [(8, 96, 64), None, (8, 32, 128)]
    assert not any(library_product(step.kernel) for step in plan_of(stack(torch.float32), random(8, 64)).steps)


@pytest.mark.parametrize("rows", [1, 40, 70000])
def test_the_heuristics_choice_keeps_the_rules_and_has_alternatives(rows):
    gpu = find_gpu("sm_90")
    for step in plan_of(stack(), torch.empty(rows, 64, dtype=BF16)).steps:
        (choice,) = choose(step.kernel, gpu, False)
        assert is_valid(step.kernel, choice, choice.schedule, gpu)
        assert len(candidates(step.kernel, choice, rows, gpu)) >= 2


def test_a_tuning_file_sets_the_schedule(driver, tmp_path):
    module, x = stack(torch.float32), random(8, 64)
    with compiled(module, x, arch="sm_90", tuning=tuning_file(tmp_path / "t.json", module, x, warps=16)) as model:
        assert model.artifact.manifest.kernels[0].details["block"] == 512
        assert_same(model(x), module(x))


@pytest.mark.parametrize("changes", [{"rows": 24}, {"split": 7}, {"precision": "tf32"}, {"unknown": 1}], ids=str)
def test_a_schedule_that_would_give_wrong_results_is_refused(driver, tmp_path, changes):
    module, x = stack(), random(8, 64, dtype=BF16)
    with pytest.raises(BuildError, match="schedule for first does not suit"):
        compiled(module, x, arch="sm_90", tuning=tuning_file(tmp_path / "t.json", module, x, **changes))


def test_without_the_library_the_cubin_does_the_work(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("TC_CUBLASLT", str(tmp_path / "missing.so"))
    module, x = stack(), random(8, 64, dtype=BF16)
    with compiled(module, x, arch="sm_90", tuning=tuning_file(tmp_path / "t.json", module, x, library=0)) as model:
        assert model.artifact.manifest.kernels[0].details["library"] == "cuBLASLt"
        assert_same(model(x), module(x))


@pytest.mark.parametrize("options", [{"math": "fast"}, {"inline_kernels": True}], ids=str)
def test_options_for_the_cpu_are_refused(options):
    with pytest.raises(BuildError, match="CPU builds only"):
        compiled(stack(), random(8, 64, dtype=BF16), arch="sm_90", **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_tuning_needs_the_gpu(tmp_path):
    with pytest.raises(BuildError, match="pass its file to this build with --tuning"):
        compiled(stack(), random(8, 64, dtype=BF16), arch="sm_90", tune=True, tuning=tmp_path / "t.json")


@pytest.mark.gpu
@pytest.mark.parametrize("graphs", [True, False])
def test_a_library_call_follows_inputs_that_move(tmp_path, graphs):
    module, inputs = stack().cuda(), [torch.randn(256, 64, device="cuda").to(BF16) for _ in range(3)]
    tuning = tuning_file(tmp_path / "t.json", module, inputs[0], library=0)
    toolchain.build((module, (inputs[0],)), tmp_path / "m.tc", tuning=tuning)
    with toolchain.load(tmp_path / "m.tc", cuda_graphs=graphs) as model:
        for x in inputs:
            assert_same(model(x), module(x))
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            model(inputs[0])
    kernels = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert any("gemm" in name or "nvjet" in name for name in kernels), kernels


def test_the_fastest_candidate_that_agrees_wins():
    """The times are made up. A candidate that is faster still, but gives other results, must lose."""
    times = {"default": 100.0, "slow": 130.0, "fast": 70.0, "close": 71.0, "wrong": 10.0}
    clock = SimpleNamespace(record=lambda work: work, microseconds=lambda graph, replays: times[graph[0]()])
    run = SimpleNamespace(
        launcher=clock,
        launches=[None],
        queue=lambda launch, variant: lambda: variant.name,
        results=lambda launch, queue: [torch.tensor([queue() == "wrong"])],
    )
    default, *others = (SimpleNamespace(name=name, choice=Choice(Schedule(16))) for name in times)
    winner, time, default_time = tuner.Comparison(run, [default]).decide(default, others)
    assert (winner.name, time, default_time) == ("fast", 70, 100)


@pytest.fixture
def simulated_tuner(driver, monkeypatch):
    """Lets the tuner launch on the fake driver. Its tensors lie on the host, and every candidate takes equally long."""

    def on_device(tensor):
        storage = tensor.untyped_storage()
        monkeypatch.setitem(driver.memory, storage.data_ptr(), (storage, -(-storage.nbytes() // 4) * 4))
        return tensor

    def memory(plan, sizes, device, weights):
        return {buffer: on_device(x) for buffer, x in staged_memory(plan, sizes, "cpu", weights).items()}

    cuda = SimpleNamespace(
        Stream=object,
        current_device=lambda: 0,
        current_stream=lambda: SimpleNamespace(cuda_stream=0),
        synchronize=lambda: None,
    )
    fake_torch = SimpleNamespace(
        zeros=lambda size, dtype, device: on_device(torch.zeros(size, dtype=dtype)), uint8=torch.uint8, cuda=cuda
    )
    monkeypatch.setattr(launcher, "torch", fake_torch)
    monkeypatch.setattr(tuning_run, "torch", fake_torch)
    monkeypatch.setattr(tuning_run, "staged_memory", memory)
    monkeypatch.setattr(launcher.Launcher, "record", lambda self, work: work)
    monkeypatch.setattr(launcher.Launcher, "microseconds", lambda self, graph, replays: 10.0)
    monkeypatch.setattr(backend, "check_gpu", lambda gpu: None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Simulated")
    with Driver().primary_context(0):
        yield


def test_the_tuner_launches_as_the_runtime_does_through_the_same_driver(driver, simulated_tuner, tmp_path, monkeypatch):
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x).cumsum(0).softmax(1)

    real_agreeing, agreed = tuner.Comparison.agreeing, []

    def agreeing(self, current, others):
        found = real_agreeing(self, current, others)
        agreed.append(found == list(others))
        return found

    monkeypatch.setattr(tuner.Comparison, "agreeing", agreeing)
    module, x, path = Model(32, 32).requires_grad_(False), random(32, 32), tmp_path / "t.json"
    objects_before = set(driver.objects)
    toolchain.build((module, (x,)), tmp_path / "m.tc", arch="sm_90", tune=True, tuning=path)
    assert agreed and all(agreed) and set(driver.objects) == objects_before
    assert {winner["hardware"] for winner in json.loads(path.read_text())["winners"].values()} == {"Simulated"}

    tuned_attributes, tuned_launches = driver.function_attributes, driver.launch_settings
    driver.function_attributes, driver.launch_settings = [], []
    with toolchain.load(tmp_path / "m.tc", cuda_graphs=False) as model:
        assert_same(model(x), module(x))
    assert (1 << 16, 0, [(6, 1)]) in driver.launch_settings  # the product starts early, on half of the shared memory
    assert tuned_attributes[: len(driver.function_attributes)] == driver.function_attributes
    assert tuned_launches[: len(driver.launch_settings)] == driver.launch_settings


@pytest.mark.gpu
def test_tuning_stores_winners_that_the_next_build_takes_untimed(tmp_path, monkeypatch):
    module, x, path = stack().cuda(), torch.randn(512, 64, device="cuda").to(BF16), tmp_path / "t.json"
    with compiled(module, x, tune=True, tuning=path) as model:
        assert_same(model(x), module(x))
    winners = json.loads(path.read_text())["winners"].values()
    assert len(winners) == 3 and all(winner["time_us"] > 0 for winner in winners)
    monkeypatch.setattr(tuner.Comparison, "decide", None)
    with compiled(module, x, tune=True, tuning=path) as model:
        assert_same(model(x), module(x))


@pytest.mark.gpu
def test_persistent_products_that_overlap_keep_their_own_descriptors():
    torch.manual_seed(0)
    module = nn.Sequential(*(nn.Linear(n, m) for n, m in ((256, 384), (384, 512), (512, 256)) * 3)).to("cuda", BF16)
    x = torch.randn(40000, 256, device="cuda").to(BF16)
    with torch.no_grad(), compiled(module, x) as model:
        first = model(x)
        assert_same(first, module(x))
        assert all(torch.equal(model(x.clone()), first) for _ in range(20))

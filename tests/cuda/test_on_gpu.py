"""What only a real GPU can show: CUDA tensors, streams, capture, sizes past 32 bits, and races."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import assert_same, check, compiled
from toolchain.errors import IndexRangeError

pytestmark = pytest.mark.gpu


@pytest.fixture
def layers():
    torch.manual_seed(0)
    stack = [
        layer for _ in range(6) for layer in (nn.Linear(128, 4096), nn.GELU(), nn.Linear(4096, 128), nn.LayerNorm(128))
    ]
    return nn.Sequential(*stack).cuda().requires_grad_(False)


def test_cuda_tensors_numpy_arrays_and_misaligned_views(layers):
    x = torch.randn(49, 128, device="cuda")
    with check(layers, x) as model:
        assert model(x).is_cuda
        assert_same(torch.from_numpy(model(x.cpu().numpy())), layers(x).cpu())
        shifted = torch.randn(49 * 128 + 1, device="cuda")[1:].view(49, 128)
        assert_same(model(shifted), layers(shifted))


def test_queued_runs_on_changing_streams_and_addresses_never_race(layers):
    inputs = [torch.randn(49, 128, device="cuda") for _ in range(8)]
    streams = [torch.cuda.Stream() for _ in range(3)]
    with compiled(layers, inputs[0]) as model:
        wanted = [model(x) for x in inputs]
        got = []
        for k in range(400):
            with torch.cuda.stream(streams[k // 2 % 3]):
                got.append(model.enqueue(inputs[k % 8]))
        model.wait()
    assert all(torch.equal(result, wanted[k % 8]) for k, result in enumerate(got))


def test_a_run_follows_earlier_work_on_the_callers_stream(layers):
    x, fresh = torch.zeros(49, 128, device="cuda"), torch.randn(49, 128, device="cuda")
    with compiled(layers, x) as model, torch.cuda.stream(torch.cuda.Stream()):
        model(x)
        torch.cuda._sleep(50_000_000)
        assert_same(model(x.copy_(fresh)), layers(fresh))


def test_the_caller_can_capture_a_run(layers):
    x, graph = torch.randn(49, 128, device="cuda"), torch.cuda.CUDAGraph()
    with compiled(layers, x) as model:
        with torch.cuda.graph(graph):
            y = model(x * 2)
        x.normal_()
        graph.replay()
        assert_same(y, layers(x * 2))


def test_a_queued_failure_waits_for_wait_and_spares_the_context():
    table, ids = torch.randn(10, 8, device="cuda"), torch.arange(10, device="cuda")
    with compiled(F.embedding, ids, table) as model:
        model.enqueue(ids + 10**10, table)
        with pytest.raises(IndexRangeError):
            model.wait()
        assert torch.equal(model(ids, table), table)


def test_indices_past_32_bits():
    x = torch.zeros(2**16 + 3, 2**15, dtype=torch.int8, device="cuda")
    x[-1, -5] = 7
    with compiled(lambda x: (x.flip(0) + 1, x.argmax(), x.amax(1)), x) as model:
        flipped, position, peaks = model(x)
    assert (flipped[0, -5], flipped[-1, -5], position, peaks[-1], peaks[0]) == (8, 1, x.numel() - 5, 7, 0)


def test_tf32_only_on_request():
    x, y = torch.randn(2, 512, 512, device="cuda")
    exact = x.double() @ y.double()
    errors = [(compiled(torch.mm, x, y, tf32=tf32)(x, y) - exact).norm() / exact.norm() for tf32 in (False, True)]
    assert errors[0] < 2e-6 and 1e-4 < errors[1] < 2e-3


def test_heavy_collisions_and_long_sorts():
    def f(base, slots, values):
        return (
            base.scatter_reduce(0, slots, values, "amax"),
            base.scatter_add(0, slots, values),
            *values.sort(stable=True),
        )

    values = torch.randint(-50, 50, (50_000,), device="cuda").float()
    check(f, torch.zeros(7, device="cuda"), torch.randint(7, (50_000,), device="cuda"), values, tolerance=0)


def test_a_decomposition_takes_the_branch_of_the_gpu():
    def model(x, mean, variance):
        statistics = torch.native_batch_norm(x, None, None, None, None, True, 0.1, 1e-5)[1:]
        saved = torch.native_batch_norm(x.float(), None, None, mean, variance, False, 0.1, 1e-5)[1:]
        sigmoid = torch.ops.aten.log_sigmoid_forward(x.float())
        return *statistics, *saved, *sigmoid, x.float().quantile(0.3, 0)

    check(model, torch.randn(33, 5, device="cuda").bfloat16() + 3, *torch.rand(2, 5, device="cuda").add(1).unbind())

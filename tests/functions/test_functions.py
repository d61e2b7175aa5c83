"""Several functions in one artifact, instances, and state by name."""

import functools
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import toolchain
from tests.functions.nets import Memory, programs, randomised
from tests.support import assert_same


@pytest.fixture(scope="module")
def path(tmp_path_factory, device):
    shapes = {"add": ({0: Dim("rows", max=64)},), "read": ({0: Dim("rows", max=9)},)}
    functions = programs(randomised(Memory(), 0).to(device), device)
    return toolchain.build(functions, tmp_path_factory.mktemp("functions") / "m.tc", dynamic_shapes=shapes)


@pytest.fixture
def net(device):
    return randomised(Memory(), 0).to(device)


def test_functions_share_state_and_have_their_own_sizes(path, net, device):
    with toolchain.load(path) as model:
        assert model.functions == ["add", "read", "look"]
        for rows in (1, 7, 40):
            x, y = torch.randn(rows, 8, device=device), torch.randn(rows % 9, 8, device=device)
            assert_same(model(x), net.add(x))
            assert_same(model["read"](y=y), net.read(y))
        image = programs(net, device)["look"][1][0]
        assert_same(model["look"](image), net.look(image), 1e-3)
        with pytest.raises(toolchain.InputError, match="to 9"):
            model["read"](x)
        with pytest.raises(KeyError, match="no function 'raed': it has add, read, look"):
            model["raed"]


def test_each_key_and_each_weight_is_there_once(path, net):
    built = toolchain.inspect(path)
    assert [launch.handle for launch in built.launches] == [h for one in built.functions for h in one.handles]
    (embed,) = (weight for weight in toolchain.list_weights(path).weights if weight.name == "embed.weight")
    assert {built.function_of(int(key.rpartition(":")[2])).name for key in embed.keys} == {"add", "read"}


def test_equal_functions_share_kernels_and_weights(tmp_path):
    layer, x = nn.Linear(256, 256).eval(), torch.randn(8, 256)
    alone = toolchain.inspect(toolchain.build((layer, (x,)), tmp_path / "one.tc"))
    both = toolchain.inspect(toolchain.build({"a": (layer, (x,)), "b": (layer, (x,))}, tmp_path / "two.tc"))
    assert (len(both.kernels), both.weight_bytes) == (len(alone.kernels), alone.weight_bytes)
    assert len(both.launches) == 2 * len(alone.launches)


def test_instances_have_their_own_state(path, net, device):
    x = torch.randn(3, 8, device=device)
    with toolchain.load(path) as first:
        first(x), net.add(x)
        other = first.new_instance()
        assert not other.state()["total"].any()
        other.load_state(first.state())
        first(x)
    with other:  # it outlives the instance that it came from
        assert_same(other["read"](x), net.read(x))
        assert_same(other.state()["total"], net.total.cpu())


def test_instances_run_side_by_side(path, net, device):
    x = torch.randn(3, 8, device=device)
    with toolchain.load(path) as model:
        instances = [model.new_instance() for _ in range(4)]
        threads = [
            threading.Thread(target=lambda one=one, n=n: [one(x) for _ in range(10 * n)])
            for n, one in enumerate(instances)
        ]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        net.add(x)
        for n, one in enumerate(instances):
            assert_same(one.state()["total"], 10 * n * net.total.cpu())


def test_state_is_saved_and_loaded(path, device, tmp_path):
    x = torch.randn(3, 8, device=device)
    with toolchain.load(path) as model:
        model(x)
        model.save_state(tmp_path / "state.safetensors")
        expected = model["read"](x)
        model.reset()
        assert not torch.equal(model["read"](x), expected)
        model.load_state(tmp_path / "state.safetensors")
        assert torch.equal(model["read"](x), expected)
        for wrong, message in [
            ({"totl": np.zeros(32, np.float32)}, "did you mean 'total'"),
            ({"total": torch.zeros(31)}, r"float32\[31\], but the model has float32\[32\]"),
            ({"total": np.zeros(32)}, "float64"),
            ({"total": [0.0] * 32}, "is a list"),
        ]:
            with pytest.raises(toolchain.InputError, match=message):
                model.load_state(wrong)
        assert torch.equal(model["read"](x), expected)


class Holder:
    def __init__(self, layer):
        self.layer = layer

    def run(self, x):
        return self.layer(x) + 1


@pytest.mark.parametrize(
    "make",
    [
        lambda layer: layer.forward,
        lambda layer: lambda x: layer(x).relu(),
        lambda layer: functools.partial(lambda module, x: module(x) * 2, layer),
        lambda layer: Holder(layer).run,
    ],
)
def test_any_callable_keeps_the_names_of_its_weights(make, tmp_path):
    layer, x = nn.Linear(8, 8).requires_grad_(False), torch.randn(2, 8)
    with toolchain.load(toolchain.build((make(layer), (x,)), tmp_path / "m.tc", replaceable=True)) as model:
        model.load_weights(randomised(layer, 1).state_dict())
        assert_same(model(x), make(layer)(x))


def test_two_modules_with_the_same_names_stay_apart(tmp_path):
    a, b, x = randomised(nn.Linear(8, 8), 1), randomised(nn.Linear(8, 8), 2), torch.randn(2, 8)
    path = toolchain.build({"a": (a, (x,)), "b": (b, (x,))}, tmp_path / "m.tc", replaceable=True)
    assert [weight.name for weight in toolchain.list_weights(path).weights] == [
        "a.weight",
        "a.bias",
        "b.weight",
        "b.bias",
    ]
    with toolchain.load(path) as model:
        model.load_weights({"b.bias": b.bias.add_(1)})
        assert_same((model["a"](x), model["b"](x)), (a(x), b(x)))


def test_exported_programs_of_one_module_share_its_state(tmp_path):
    class Calls(nn.Module):
        def __init__(self, net, method):
            super().__init__()
            self.net, self.method = net, method

        def forward(self, x):
            return getattr(self.net, self.method)(x)

    net, x = randomised(Memory(), 0), torch.randn(3, 8)
    exported = {name: torch.export.export(Calls(net, name), (x,)) for name in ("read", "add")}
    with toolchain.load(toolchain.build(exported, tmp_path / "m.tc")) as model:
        assert_same((model["add"](x), model(x)), (net.add(x), net.read(x)))


@pytest.mark.parametrize(
    ("functions", "options", "message"),
    [
        ({}, {}, "1 to 256 functions"),
        ({"a b": None}, {}, "cannot name a function"),
        ({"a": (torch.relu, (torch.ones(1),)), "b": 3}, {}, "in the function 'b': expected"),
        ({"a": (torch.relu, (torch.ones(1),))}, {"dynamic_shapes": {"x": {}}}, "a key for each function"),
    ],
)
def test_a_wrong_dict_is_refused(functions, options, message, tmp_path):
    with pytest.raises(toolchain.BuildError, match=message):
        toolchain.build(functions, tmp_path / "m.tc", **options)


def test_programs_from_separate_files_warn_that_they_share_no_state(tmp_path):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(4))

        def forward(self, x):
            return self.count.add_(x) * 2

    torch.export.save(torch.export.export(Counter(), (torch.ones(4),)), tmp_path / "m.pt2")
    loaded = {name: torch.export.load(tmp_path / "m.pt2") for name in ("first", "second")}
    with pytest.warns(UserWarning, match="first and second each have their own count"):
        toolchain.build(loaded, tmp_path / "m.tc")
    loaded["second"].state_dict["count"] = loaded["first"].state_dict["count"]
    assert list(toolchain.load(toolchain.build(loaded, tmp_path / "m.tc")).state()) == ["count"]

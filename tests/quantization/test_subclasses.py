"""Wrapper subclasses of tensors, as a model's weights and buffers."""

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import toolchain
from tests.quantization.imported import Holder, check_built, check_graph, codes, planned, scales
from tests.support import assert_same
from toolchain.errors import UnsupportedError

aten = torch.ops.aten


class Scaled(torch.Tensor):
    """Passes for `values * scale`. The values may be such a tensor again."""

    def __new__(cls, values, scale):
        return cls._make_wrapper_subclass(cls, values.shape, strides=values.stride(), dtype=scale.dtype)

    def __init__(self, values, scale):
        self.held, self.scale = values, scale

    def __repr__(self):
        return f"Scaled{tuple(self.shape)}"

    def __tensor_flatten__(self):
        return ["held", "scale"], None

    @staticmethod
    def __tensor_unflatten__(parts, context, size, stride):
        return Scaled(parts["held"], parts["scale"])

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op in (aten.detach.default, aten.clone.default, aten.t.default):
            return Scaled(op(args[0].held), op(args[0].scale))
        if op is aten.mul_.Tensor:
            args[0].scale.mul_(args[1])
            return args[0]
        args, kwargs = pytree.tree_map_only(Scaled, lambda x: x.held * x.scale, (args, kwargs or {}))
        return op(*args, **kwargs)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def scaled(rows=32, columns=64):
    return Scaled(codes(rows, columns), scales(rows, 1))


def nested_linear():
    net = nn.Sequential(nn.Linear(64, 32))
    net[0].weight = nn.Parameter(Scaled(scaled(), torch.rand(1, 1)), requires_grad=False)
    return net


def test_a_nested_subclass_is_one_call_of_the_model():
    result = check_graph(nested_linear(), torch.randn(2, 3, 64), kernels=["f32 x i8"])
    assert [(node.op, node.module) for node in result.provenance.pre_grad.values()] == [("aten.linear.default", "0")]


def test_the_inner_tensors_are_replaced_by_name():
    x, other = torch.randn(3, 64), nested_linear()
    loaded = check_built(nested_linear(), x, replaceable=True)
    loaded.load_weights(other.state_dict())
    assert_same(loaded(x), other(x))
    loaded.load_weights({"0.weight.held.scale": torch.zeros(32, 1), "0.weight.scale": torch.ones(1, 1)})
    assert_same(loaded(x), other[0].bias.detach().expand(3, 32))
    with pytest.raises(toolchain.InputError, match=r"holds it as .*'0.weight.scale'.*quantise or wrap it"):
        loaded.load_weights({"0.weight": torch.zeros(32, 64)})


def test_a_view_of_a_buffer_stays_a_subclass():
    check_graph(Holder(lambda x, w: x @ w.t() + w.scale.sum(), w=scaled()), torch.randn(3, 64), kernels=["f32 x i8"])


def test_a_subclass_that_is_written_is_state(tmp_path):
    net, x = Holder(lambda x, w: x + w.mul_(2), w=scaled()), torch.randn(32, 64)
    loaded = toolchain.load(toolchain.build((net, (x,)), tmp_path / "m.tc"))
    for _ in range(2):
        assert_same(loaded(x), net(x))


def test_a_subclass_as_an_input_or_a_result_is_refused():
    with pytest.raises(UnsupportedError, match="is a Scaled; only a weight may be a tensor subclass"):
        planned(nn.ReLU(), scaled())
    with pytest.raises(UnsupportedError, match="returns a Scaled; only a weight"):
        planned(Holder(lambda x, w: (x + 1, w.t()), w=scaled()), torch.ones(1))


def test_packed_parameters_of_the_old_quantiser_are_refused():
    net = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8)))
    with pytest.raises(UnsupportedError, match=r"0 is .* torch.ao.* torchao"):
        planned(net, torch.ones(2, 8))

"""The loader on artifacts from the whole compiler: what the front end writes down is what the loader reads."""

import inspect
import math
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.export import Dim

import toolchain

Stats = namedtuple("Stats", "low rows")


class Structured(torch.nn.Module):
    def forward(self, pair, floor, *, extra):
        x = (pair[0] + pair[1]).clamp(min=floor) * extra["scale"]
        return {"stats": Stats(x.amin(0), x.shape[0]), "top": x.max(1), "rest": [None, math.inf, x.t()]}


def test_structure_and_strides_are_eagers(tmp_path):
    def call(rows):
        return ([torch.randn(rows, 3), torch.randn(rows, 3)], -math.inf), {"extra": {"scale": torch.rand(3)}}

    rows = {0: Dim("rows", max=9)}
    shapes = {"pair": [rows, rows], "floor": None, "extra": {"scale": None}}
    model = toolchain.load(toolchain.build((Structured(), *call(4)), tmp_path / "m.tc", dynamic_shapes=shapes))
    for count in (1, 7):
        args, kwargs = call(count)
        got, want = model(*args, **kwargs), Structured()(*args, **kwargs)
        torch.testing.assert_close(got, want, check_stride=True)
        assert type(got["stats"]) is Stats and type(got["stats"].rows) is int
        assert torch.equal(got["top"].indices, want["top"].indices)
    args, kwargs = call(10)
    with pytest.raises(toolchain.InputError, match=r"dimension 0 must be from \d to 9 \(rows\)"):
        model(*args, **kwargs)
    with pytest.raises(toolchain.InputError, match="floor was fixed to -inf"):
        model(call(2)[0][0], 0.0, **kwargs)


class Checked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5, 2)

    def forward(self, ids, x):
        torch._assert_async((x > 0).all(), "x must be positive")
        return self.table(ids) * x


def test_failed_checks_point_at_the_models_lines(tmp_path):
    module, ids, x = Checked(), np.array([0, 4]), np.ones(2, np.float32)
    model = toolchain.load(toolchain.build((module, (torch.tensor(ids), torch.tensor(x))), tmp_path / "m.tc"))
    first = inspect.getsourcelines(Checked.forward)[1]
    with pytest.raises(toolchain.RunError, match=f"(?s)x must be positive.*{__file__}:{first + 1}, in forward"):
        model(ids, -x)
    with pytest.raises(IndexError, match=f"(?s)77.*{__file__}:{first + 2}, in forward"):
        model(np.array([0, 77]), x)
    np.testing.assert_array_equal(model(ids, x), module.table.weight.detach().numpy()[ids])


@torch.library.custom_op("tc_runtime_test::sample", mutates_args=())
def sample(x: torch.Tensor, step: int, scale: float) -> torch.Tensor:
    return x * scale + step


@sample.register_fake
def _(x, step, scale):
    return torch.empty_like(x)


class Custom(torch.nn.Module):
    def forward(self, x):
        return sample(x.t().sin(), x.shape[0], 0.5) + 1


def test_a_fallback_gets_strided_operands_and_symbolic_sizes(tmp_path):
    options = {"dynamic_shapes": ({0: Dim("n")},), "allow_fallback": True}
    model = toolchain.load(toolchain.build((Custom(), (torch.randn(4, 3),)), tmp_path / "m.tc", **options))
    x = torch.randn(6, 3)
    torch.testing.assert_close(model(x), Custom()(x), check_stride=True)
    assert model.manifest.fallback_ops == ("tc_runtime_test.sample.default",)

"""Tensors of other libraries, in and out."""

import sys

import numpy as np
import pytest
import torch

from tests.runtime.handmade import Handmade, echo
from toolchain.errors import InputError
from toolchain.runtime.model import load


class Foreign:
    """A tensor that speaks nothing but DLPack."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.fixture(scope="module")
def double_in_place(tmp_path_factory):
    m = Handmade()
    x = m.input("x", (3,), mutated=True)
    return load(m.build(tmp_path_factory.mktemp("double") / "m.tc", [m.add(x, x, x), m.copy(x, m.output("y", (3,)))]))


@pytest.mark.parametrize("wrap", [Foreign, torch.to_dlpack])
@pytest.mark.parametrize("step", [1, 2])
def test_memory_is_shared_both_ways(double_in_place, wrap, step):
    x = torch.arange(3.0 * step)[::step]
    y = double_in_place(wrap(x))
    assert y.tolist() == x.tolist() == [0, 2 * step, 4 * step]
    torch.from_dlpack(Foreign(y)).zero_()
    assert y.tolist() == [0, 0, 0]


def test_float32_needs_no_torch_and_bfloat16_says_that_it_does(double_in_place, tmp_path, monkeypatch):
    model, x = load(echo(tmp_path / "m.tc", "bfloat16", (2,))), torch.tensor([1.5, -2], dtype=torch.bfloat16)
    assert torch.equal(model(Foreign(x)), x)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert double_in_place.run({"x": Foreign(np.ones(3, np.float32))})["y"].tolist() == [2, 2, 2]
    with pytest.raises(InputError, match=r"NumPy cannot take input 'x' by DLPack.*install torch"):
        model(Foreign(x))


def test_what_cannot_be_shared_is_refused(double_in_place):
    with pytest.raises(InputError, match="input 'x', a Foreign, cannot be taken by DLPack"):
        double_in_place(Foreign(torch.ones(3, requires_grad=True)))
    with pytest.raises(InputError, match="has dtype float64"):
        double_in_place(Foreign(np.ones(3)))

"""Outputs have the strides that eager's kernels give, also where export records others."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.frontend.reference import Evaluated, exported
from tests.support import Function, assert_same, compiled

MISRECORDED = {
    "roll": lambda x: x.roll(1, 2),
    "channel_shuffle": lambda x: F.channel_shuffle(x, 2),
    "logsigmoid": F.logsigmoid,
    "isin": lambda x: torch.isin(x, x[0, 0]),
    "power": lambda x: 2**x,
    "batch_norm": lambda x: F.batch_norm(x, x.new_zeros(4), x.new_ones(4)),
    "reflect": lambda x: F.pad(x, (1, 0, 1, 2), "reflect"),
    "replicate": lambda x: F.pad(x, (1, 0, 1, 2), "replicate"),
    "max_unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
}


def laid_out(order, shape=(2, 4, 6, 8)):
    return torch.empty_permuted(shape, order).normal_()


def and_what_follows(y):
    return y, y * 2, y[:, 1:].transpose(0, 2), y.flatten(2), y.clone().mT


@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 1, 0, 2)])
@pytest.mark.parametrize("rows", [1, 2])
def test_strides_are_eagers_in_a_program_exported_elsewhere(order, rows):
    def function(x):
        return [result for each in MISRECORDED.values() for result in and_what_follows(each(x))]

    x = laid_out(order, (rows, 4, 6, 8))
    model = Evaluated(torch.export.export(Function(function), (x,)))
    assert_same(model(x), function(x))
    assert [port.strides for port in model.program.signature.outputs] == [y.stride() for y in function(x)]


def test_strides_are_eagers_at_any_size():
    def function(x):
        return *and_what_follows(x.roll(1, 2)), MISRECORDED["reflect"](x), F.logsigmoid(x), x.unique(dim=3)

    order = (0, 2, 3, 1)
    model = compiled(function, laid_out(order), dynamic=[{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}])
    x = laid_out(order, (3, 4, 5, 8))
    torch.testing.assert_close(model(x), function(x), check_stride=True)


@pytest.mark.parametrize("name", ["roll", "logsigmoid", "power", "reflect"])
def test_copies_and_aliases_follow_eagers_strides(name):
    def function(x):
        y = MISRECORDED[name](x)
        y.reshape(-1).add_(1)
        y.contiguous().mul_(2)
        return y, y.contiguous(), y.contiguous(memory_format=torch.channels_last)

    x = laid_out((0, 2, 3, 1))
    model = Evaluated(exported(function, x))
    assert_same(model(x), function(x))
    assert [port.strides for port in model.program.signature.outputs] == [y.stride() for y in function(x)]

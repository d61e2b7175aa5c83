"""Programs that were decomposed, or saved and loaded, before tc sees them."""

import io

import pytest
import torch

from tests.frontend.reference import Evaluated
from tests.support import Function, assert_same


def reloaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def numbers_from_tensors(x, scale, flag, at):
    return x * (scale.item() + 1), x + flag.item(), x[at.item() :] * 2


@pytest.mark.parametrize("retrace", [torch.export.ExportedProgram.run_decompositions, reloaded])
def test_numbers_from_tensors_keep_their_meaning(retrace):
    def inputs(*numbers):
        return torch.arange(6.0), *map(torch.tensor, numbers)

    model = Evaluated(retrace(torch.export.export(Function(numbers_from_tensors), inputs(1.5, True, 2))))
    for args in (inputs(1.5, True, 2), inputs(-3.0, False, -1)):
        assert_same(model(*args), numbers_from_tensors(*args))

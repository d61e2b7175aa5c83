"""A build names the lines that will be slower than eager, and no others."""

import warnings

import pytest
import torch
from torch import linalg

from tests.support import compiled
from toolchain.errors import SlowOperatorWarning


def test_an_operator_that_is_built_on_a_slow_one_is_named_with_its_line():
    def model(x):
        return linalg.matrix_norm(x, 2) + x.i0()

    with pytest.warns(SlowOperatorWarning) as caught:
        compiled(model, torch.randn(5, 5))
    said = [str(warning.message) for warning in caught if warning.category is SlowOperatorWarning]
    assert len(said) == 2 and "loop" in said[0] and "series" in said[1]
    assert all(f"test_slow_operators.py:{model.__code__.co_firstlineno + 1}" in text for text in said)


def test_blocked_solvers_and_recurrent_layers_draw_no_warning():
    layer = torch.nn.GRU(40, 4).requires_grad_(False)
    with warnings.catch_warnings(action="error", category=SlowOperatorWarning):
        compiled(lambda x: linalg.solve(x, x), torch.randn(40, 40))
        compiled(layer, torch.randn(9, 2, 40))

import itertools

import pytest
from torch import nn

import toolchain


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


@pytest.fixture
def build(tmp_path):
    """Builds `function(x, *layers)`, and returns the artifact's path."""
    numbers = itertools.count()

    def make(function, x, *layers, **options):
        return toolchain.build((Function(function, *layers).eval(), (x,)), tmp_path / f"{next(numbers)}.tc", **options)

    return make

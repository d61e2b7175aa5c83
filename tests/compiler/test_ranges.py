"""What the ranges of dynamic sizes decide at build time."""

import pytest
import torch

from tests.support import check


class Positions(torch.nn.Module):
    def __init__(self, table_rows):
        super().__init__()
        self.table = torch.nn.Embedding(table_rows, 4)
        self.register_buffer("positions", torch.arange(8))

    def forward(self, x):
        steps = torch.arange(x.shape[0])[:, None]
        return (x + self.table(self.positions[: x.shape[0]])) * (steps >= 0) * (steps < 8) + (steps < 7) + (steps > 0)


def test_checks_that_hold_at_every_size_are_dropped_and_no_others():
    dynamic = ({0: torch.export.Dim("length", min=1, max=8)},)
    safe = check(Positions(8), torch.randn(3, 4), more=[(torch.randn(n, 4),) for n in (1, 8)], dynamic=dynamic)
    assert len(safe.manifest.launches) == 1
    short = check(Positions(7), torch.randn(3, 4), more=[(torch.randn(7, 4),)], dynamic=dynamic)
    with pytest.raises(IndexError):
        short(torch.randn(8, 4))

"""What the ranges of dynamic sizes decide at build time."""

import pytest
import torch

from tests.support import check, compiled, planned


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


@pytest.mark.parametrize(("rows", "is_checked"), [(6, False), (5, True)])
def test_indices_from_a_sort_are_checked_only_if_they_may_be_out_of_range(rows, is_checked):
    def routed(scores, table):
        order = scores.argsort()
        back = torch.empty_like(order).index_put((order,), torch.arange(24))
        return table[order // 4][back], table[(order % 12 - 6).clamp(min=-3)]

    args = torch.randn(24), torch.randn(rows, 3)
    assert any(step.failures for step in planned(routed, *args).plan.steps) == is_checked
    if is_checked:
        with pytest.raises(IndexError):
            compiled(routed, *args)(*args)
    else:
        check(routed, *args)

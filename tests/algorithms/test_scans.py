"""Long scans and counts, and the compaction that masks and `nonzero` rest on."""

import torch
from torch.export import Dim

from tests.support import check


def kinds(model):
    return [launch.kind for launch in model.manifest.launches]


def test_a_long_row_is_scanned_in_chunks(target):
    def scans(x, y):
        return x.abs().cumsum(0) * 2, y.cumsum(0), y.cummax(0).values

    x, y = torch.randint(-3, 4, (36_000,)).float(), torch.randint(-9, 99, (33_001, 2))
    assert kinds(check(scans, x, y, tolerance=0, **target)).count("scan") >= 6


def test_a_running_product_that_reaches_zero_stays_there():
    x = torch.full((40_000,), 1e30)
    x[0] = 0
    check(lambda x: x.cumprod(0), x, tolerance=0)


def test_a_mask_selects_in_the_kernel_that_scans_it(target):
    model = check(lambda x: x[x > 0.5], torch.randn(5000), more=[(torch.ones(5000),), (torch.zeros(5000),)], **target)
    assert "scatter" not in kinds(model)


def test_masks_of_dynamic_size(target):
    def select(x):
        return (x > 0).nonzero(), x[x[:, 0] > 0], x.masked_select(x[0] > 0)

    more = [(torch.randn(n, 7),) for n in (2, 293, 600)]
    check(select, torch.randn(9, 7), more=more, dynamic=[{0: Dim("n")}], tolerance=0, **target)


def test_many_elements_are_counted_in_few_bins(target):
    check(lambda x: torch.histc(x, 2, -1, 1), torch.randn(9001), tolerance=0, **target)

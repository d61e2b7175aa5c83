"""Attention visits only the keys that its mask leaves, and a cache that starts as zeros is not stored."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_same, check, compiled

KEYS = 1100


def attend(q, k, v, first, stop):
    key = torch.arange(KEYS, device=q.device)
    return F.scaled_dot_product_attention(q, k, v, (key >= first) & (key < stop), enable_gqa=True)


def operands(queries, dtype=torch.float32):
    return [torch.randn(2, heads, n, 16).to(dtype) for heads, n in ((4, queries), (2, KEYS), (2, KEYS))]


def limits(queries, first, stop):
    """The second sequence's range is half as far on, and each query's is one key later than the last's."""
    shifts = torch.arange(queries)[:, None]
    return [torch.tensor([n, n // 2]).view(2, 1, 1, 1) + shifts for n in (first, stop)]


@pytest.mark.parametrize("queries", [1, 3, 70])
def test_keys_outside_the_range_are_not_read(target, queries):
    q, k, v = operands(queries)
    model = compiled(attend, q, k, v, *limits(queries, 0, 2), **target)
    for first, stop in ((0, 2), (0, 300), (37, 41), (500, 1000), (0, KEYS)):
        bounds, key = limits(queries, first, stop), torch.arange(KEYS)[:, None]
        unseen = (key < bounds[0].amin(2, keepdim=True)) | (key >= bounds[1].amax(2, keepdim=True))
        spoilt = (x.masked_fill(unseen, math.nan) for x in (k, v))
        assert_same(model(q, *spoilt, *bounds), attend(q, k, v, *bounds))


def test_a_mask_that_is_folded_has_a_range_too(target):
    def fixed(q, k, v):
        return attend(q, k, v, torch.full((1, 1), 300), 700)

    (q, k, v), key = operands(3), torch.arange(KEYS)[:, None]
    spoilt = (x.masked_fill((key < 300) | (key >= 700), math.nan) for x in (k, v))
    assert_same(compiled(fixed, q, k, v, **target)(q, *spoilt), fixed(q, k, v))


def test_rows_that_see_nothing_and_masks_with_holes(target):
    def masked(q, k, v, keep):
        lowered = torch.where(keep, 0, torch.finfo(q.dtype).min)
        return [F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True) for mask in (keep, lowered)]

    keep = torch.rand(5, KEYS) < 0.01
    keep[2] = False
    check(masked, *operands(5), keep, more=[(*operands(5), torch.zeros_like(keep))], **target)


def test_blank_state_is_not_stored(target):
    class Cache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("ones", torch.ones(2000))
            self.register_buffer("zeros", torch.zeros(2000, 50))

        def forward(self, x):
            return self.zeros.add_(self.ones.add_(x)[:, None]).sum(0)

    x = torch.ones(2000)
    model = compiled(Cache(), x, **target)
    assert model.artifact.members["weights.bin"].bytes < 10_000
    for _ in range(2):
        assert [float(model(x)[0]) for _ in range(2)] == [4000, 10000]
        assert float(model.new_instance()(x)[0]) == 4000
        model.reset()

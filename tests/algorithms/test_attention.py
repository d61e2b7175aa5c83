"""Attention that is written out becomes one kernel, and still does what the separate operators do."""

import math

import pytest
import torch

from tests.support import check

FUSED = {
    "scaled": lambda s, keep, bias: s / 4,
    "biased": lambda s, keep, bias: bias + 0.25 * s,
    "hidden": lambda s, keep, bias: (s * 0.25).masked_fill(~keep, -math.inf),
    "lowered": lambda s, keep, bias: torch.where(keep, s / 4, -1e4),
}
LOOKALIKES = {
    "another dimension": lambda s, v: s.softmax(-2) @ v,
    "weights that are returned": lambda s, v: ((p := s.softmax(-1)) @ v, p),
    "weights that are masked": lambda s, v: s.softmax(-1).tril() @ v,
    "capped scores": lambda s, v: (s.tanh() * 3).softmax(-1) @ v,
    "a fill of zero": lambda s, v: s.masked_fill(s[0, 0].detach() > 0, 0).softmax(-1) @ v,
    "log": lambda s, v: s.log_softmax(-1) @ v / 100,
}


def kinds(model):
    return [launch.kind for launch in model.manifest.launches]


def operands(dtype=torch.float32):
    q, k, v = (torch.randn(1, 2, n, 16).to(dtype) for n in (21, 40, 40))
    keep, bias = torch.rand(21, 40) < 0.7, torch.randn(2, 21, 40).to(dtype)
    keep[3], bias[1, 4] = False, -math.inf  # rows that see no key
    return q, k, v, keep, bias


@pytest.mark.parametrize("name", FUSED)
def test_written_out_attention_is_one_kernel(target, name):
    def attend(q, k, v, keep, bias):
        return FUSED[name](q @ k.mT, keep, bias).softmax(-1) @ v

    q, k, v, keep, bias = operands()
    keep[:, 30:] = False
    bad_key, bad_value = k.clone(), v.clone()
    bad_key[0, 0, 35], bad_value[0, 1, 39, 2] = math.nan, math.nan  # a mask hides the first, but not the second
    model = check(attend, q, k, v, keep, bias, more=[(q, bad_key, bad_value, keep, bias)], **target)
    assert kinds(model).count("attention") == 1 and "contraction" not in kinds(model)


def test_sixteen_bit_scores_are_rounded_as_in_eager(target):
    def attend(q, k, v, keep, bias):
        return (q @ k.mT * 0.3 + bias).softmax(-1, dtype=torch.float32).to(q.dtype) @ v

    q, k, v, keep, bias = operands(torch.bfloat16)
    model = check(attend, (q * 2).round() + 8, (k / 2).round() + 8, v, keep, bias.clamp(min=-9), **target)
    assert ("attention" in kinds(model)) == bool(target)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_stay_as_they_are(name):
    model = check(lambda q, k, v: LOOKALIKES[name](q @ k.mT / 4, v), *operands()[:3])
    assert "attention" not in kinds(model)

"""A causal mask is recognised from its formula at any size, and nothing else is taken for one."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import check, planned
from toolchain.compiler.ir.graph import Attention

LOWEST = torch.finfo(torch.float32).min
CAUSAL = {
    "compared": lambda row, key: key <= row,
    "negated": lambda row, key: ~(key + 3 > row + 3),
    "tril": lambda row, key: torch.ones(key.shape[0], key.shape[0], dtype=torch.bool).tril(),
    "triu": lambda row, key: torch.full((key.shape[0], key.shape[0]), -math.inf).triu(1),
    "lowest": lambda row, key: torch.zeros(key.shape[0], key.shape[0]).masked_fill(key > row, LOWEST),
    "wide-window": lambda row, key: (key <= row) & (key > row - 5000),
}
OTHERS = {
    "shifted": lambda row, key: key <= row + 1,
    "strict": lambda row, key: key < row,
    "reversed": lambda row, key: key >= row,
    "window": lambda row, key: (key <= row) & (key > row - 20),
    "prefix": lambda row, key: (key <= row) | (key < 3),
    "mild": lambda row, key: torch.zeros(key.shape[0], key.shape[0]).masked_fill(key > row, -3.0),
    "wrapped-64": lambda row, key: (row - key) * 2**30 * 2**30 >= 0,
    "wrapped": lambda row, key: key.to(torch.int8) <= row.to(torch.int8),
}
DYNAMIC = ({2: torch.export.Dim("length", min=2, max=2000)},)


def attending(mask):
    def attend(x):
        positions = torch.arange(x.shape[2])
        return F.scaled_dot_product_attention(x, x.flip(2), x + 1, mask(positions[:, None], positions))

    return attend


def is_flag(mask, length, dynamic=None):
    graph = planned(attending(mask), torch.randn(1, 2, length, 8), dynamic=dynamic).graph
    (node,) = (node for node in graph.nodes if isinstance(node.op, Attention))
    assert node.op.causal == (len(node.args) == 3)
    return node.op.causal


@pytest.mark.parametrize("name", [*CAUSAL, *OTHERS])
def test_which_masks_become_a_flag(name):
    mask = (CAUSAL | OTHERS)[name]
    assert is_flag(mask, 1500) == is_flag(mask, 30, DYNAMIC) == (name in CAUSAL)


def test_a_length_with_no_bound():
    assert is_flag(CAUSAL["negated"], 30, ({2: torch.export.Dim.DYNAMIC},))


@pytest.mark.parametrize("name", ["lowest", "window"])
def test_results_equal_eagers(name):
    more = [(torch.randn(1, 2, 300, 8),)]
    check(attending((CAUSAL | OTHERS)[name]), torch.randn(1, 2, 30, 8), more=more, dynamic=DYNAMIC)

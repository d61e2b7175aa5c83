"""Grouped and integer products, and attention over many keys."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import toolchain
from tests.support import Function, assert_same, check, compiled


def by_group(x, weights, ends):
    result = torch.zeros(len(x), weights.shape[-1], dtype=x.dtype)
    for matrix, start, end in zip(weights, [0, *ends], ends):
        result[start:end] = x[start:end] @ matrix
    return result


@pytest.mark.parametrize("constant", [False, True])
def test_each_row_meets_its_own_expert(target, constant):
    gate, up = (torch.randn(5, 40, 24).bfloat16().mT / 4 for _ in range(2))

    def layer(x, ends, *given, multiply=torch._grouped_mm):
        first, second = given or (gate, up)
        return F.silu(multiply(x, first, ends)) * multiply(x, second, ends)

    weights = () if constant else (gate, up)
    example = torch.randn(30, 24).bfloat16(), torch.tensor([6, 12, 18, 24, 30]).int(), *weights
    model = compiled(layer, *example, dynamic=[{0: Dim("rows", max=400)}, *[None] * (len(example) - 1)], **target)
    assert len(model.manifest.launches) == 1
    for rows, ends in ((30, [0, 1, 18, 18, 30]), (2, [0, 0, 0, 1, 2]), (330, [170, 171, 171, 290, 300])):
        x, ends = torch.randn(rows, 24).bfloat16(), torch.tensor(ends).int()
        x[ends[-1] :] = torch.nan  # rows that belong to no expert give zeros
        assert_same(model(x, ends, *weights), layer(x, ends, *weights, multiply=by_group))


def test_ends_that_fall_or_overshoot_touch_no_other_memory(target):
    x, weights = torch.randn(20, 16).bfloat16(), torch.randn(4, 16, 8).bfloat16()
    model = compiled(torch._grouped_mm, x, weights, torch.tensor([5, 10, 15, 20]).int(), **target)
    got = model(x, weights, torch.tensor([-7, 9, 3, 2**31 - 1]).int())
    assert_same(got, by_group(x, weights, [0, 9, 9, 20]))


def test_experts_that_share_their_weights(target):
    def layer(x, matrix, ends, multiply=torch._grouped_mm):
        return multiply(x, matrix.expand(3, -1, -1), ends), multiply(x, matrix[None], ends[:1])

    x, matrix, ends = torch.randn(20, 16).bfloat16(), torch.randn(16, 8).bfloat16(), torch.tensor([5, 5, 17]).int()
    assert_same(compiled(layer, x, matrix, ends, **target)(x, matrix, ends), layer(x, matrix, ends, by_group))


def test_verify_keeps_the_ends_in_order(tmp_path):
    example = torch.randn(20, 16).bfloat16(), torch.randn(4, 16, 8).bfloat16(), torch.tensor([3, 9, 15, 20]).int()
    program = Function(torch._grouped_mm), example
    assert toolchain.verify(program, toolchain.build(program, tmp_path / "m.tc")).passed


@pytest.mark.parametrize("shape", [(1, 33, 9), (40, 70, 24), (17, 1100, 65)], ids=str)
def test_integer_products_are_exact(target, shape):
    rows, depth, columns = shape
    a, b = (torch.randint(-128, 128, size).char() for size in ((rows, depth), (depth, columns)))
    more = [(torch.full_like(a, -128), torch.full_like(b, -128))]
    check(lambda a, b: (torch._int_mm(a, b) + 1, a @ b), a, b, more=more, **target)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_query_meets_many_keys_that_heads_share(target, dtype):
    def attend(q, k, v, keep):
        repeated = (x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2) for x in (k, v))
        masked = F.scaled_dot_product_attention(q, *repeated, keep)
        return masked, F.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    def inputs(keys, visible):
        q, k, v = (torch.randn(1, heads, n, 16).to(dtype) for heads, n in ((6, 1), (2, keys), (2, keys)))
        return q, k, v, torch.arange(keys)[None] < visible

    n = Dim("n", min=2, max=2000)
    more = [inputs(3, 2), inputs(1100, 40), inputs(1100, 0)]
    check(attend, *inputs(1030, 1000), more=more, dynamic=[None, {2: n}, {2: n}, {1: n}], **target)

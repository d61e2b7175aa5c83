"""Calls of flex_attention that the tests of both back ends share."""

import math

import torch
from torch.nn.attention import flex_attention as module
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention


def operands(queries, keys, heads=2, shared=None, batch=1, depth=16, dtype=torch.float32):
    torch.manual_seed(0)
    sizes = [(heads, queries), (shared or heads, keys), (shared or heads, keys)]
    return [torch.randn(batch, *size, depth).to(dtype) for size in sizes]


def block_mask(function, q, k):
    """A mask whose lists name one block that holds everything, which spares the time of `create_block_mask`."""
    counts = torch.ones(1, 1, 1, dtype=torch.int32, device=q.device)
    lengths = q.shape[2], k.shape[2]
    return BlockMask(
        seq_lengths=lengths,
        kv_num_blocks=counts,
        kv_indices=counts.new_zeros(1, 1, 1, 1),
        full_kv_num_blocks=None,
        full_kv_indices=None,
        q_num_blocks=None,
        q_indices=None,
        full_q_num_blocks=None,
        full_q_indices=None,
        BLOCK_SIZE=(1 << 30, 1 << 30),
        mask_mod=function,
    )


def causal(batch, head, i, j):
    return i >= j


def window(batch, head, i, j):
    return (i >= j) & (i - j < 150)


def causal_alone(q, k, v):
    return flex_attention(q, k, v, block_mask=block_mask(causal, q, k))


def sliding_window(q, k, v):
    return flex_attention(q, k, v, block_mask=block_mask(window, q, k), enable_gqa=True, scale=0.2)


def alibi(q, k, v):
    def penalty(score, batch, head, i, j):
        return score + torch.exp2(-(head + 1.0)) * (j - i)

    return flex_attention(q, k, v, penalty, block_mask(causal, q, k), enable_gqa=True)


def capped_window(q, k, v):
    """The function is NaN where the mask hides the key, and its result is too large for 16 bits to hold well."""

    def cap(score, batch, head, i, j):
        return 300 + 20 * torch.tanh(score / 20) - torch.log(i - j + 1.0)

    return flex_attention(q, k, v, cap, block_mask(window, q, k), enable_gqa=True)


def documents(q, k, v, numbers):
    """Document -1 is padding, which sees nothing. A document may come in several pieces."""

    def same(batch, head, i, j):
        return (numbers[batch, i] == numbers[batch, j]) & (numbers[batch, i] >= 0)

    return flex_attention(q, k, v, block_mask=block_mask(same, q, k), enable_gqa=True)


def document_numbers(batch, length):
    numbers = torch.arange(length).repeat(batch, 1) // (length // 7) % 5
    numbers[-1, length // 2 :] = -1
    return numbers


def allow_max_scores(monkeypatch):
    """PyTorch refuses to return the greatest scores of CPU tensors, although eager computes them."""
    options = module._apply_kernel_options
    monkeypatch.setattr(module, "_apply_kernel_options", lambda *args: options(*args[:5]))


def statistics(q, k, v, table):
    """The last queries see the most keys, and with several queries the first sees none."""
    offset = k.shape[2] - q.shape[2]

    def relative(score, batch, head, i, j):
        biased = score + table[head, (i + offset - j).clamp(0, table.shape[1] - 1)]
        return torch.where((j <= i + offset) & ((i > 0) | (q.shape[2] == 1)), biased, -math.inf)

    wanted = AuxRequest(lse=True, max_scores=True)
    result, extra = flex_attention(q, k, v, relative, enable_gqa=True, return_aux=wanted)
    return result, extra.lse, extra.max_scores

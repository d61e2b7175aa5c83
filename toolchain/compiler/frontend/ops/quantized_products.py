"""PyTorch's fused products of quantised operands, and the packings of their weights, restated in plain operators."""

from collections.abc import Sequence
from types import MappingProxyType

import torch
import torch.nn.functional as F
from torch import Tensor

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.frontend.ops.grouped_mm import grouped_matmul
from toolchain.compiler.frontend.ops.products import matmul
from toolchain.compiler.frontend.ops.quantized import asymmetric_zero
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node

ops = Table()

_NIBBLE_BIAS = 8
# By the instructions that PyTorch's CPU kernels use: the rows in a block of packed 4-bit weights, and whether a byte of
# a whole block pairs a row with the one half a block on. Any other byte holds two neighbouring rows.
_CPU_BLOCKS = MappingProxyType({"AVX512": (64, True), "AVX2": (32, True), "DEFAULT": (32, False)})
_BLOCK_SCALED = 128  # the steps of the sum that share a scale, in a float8 product that is scaled by blocks


@ops.lower("_weight_int8pack_mm")
def int8_product(c: OpCall, x: Node, codes: Node, scales: Node) -> Node:
    return c.times(matmul(c, x, c.transpose(c.cast(codes, x.dtype))), c.cast(scales, DType.F32))


def _split_bytes(pairs: Tensor) -> Tensor:
    """Returns the low and then the high half of each byte, along a new last dimension."""
    return torch.stack([pairs & 15, pairs >> 4], -1)


def _grouped_product(x: Tensor, nibbles: Tensor, group: int, scales_and_offsets: Tensor) -> Tensor:
    """The weights are `(nibble - 8) * scale + offset`. `nibbles` is [N, K], and the other [K / group, N, 2]."""
    scales, offsets = scales_and_offsets.permute(2, 1, 0)[..., None].float()
    weights = (nibbles.unflatten(1, (-1, group)).float() - _NIBBLE_BIAS) * scales + offsets
    return F.linear(x, weights.flatten(1).to(x.dtype))


def _cpu_blocks(rows: int) -> list[tuple[int, int, bool]]:
    """Returns the runs of equal blocks: the first row of each, its blocks' rows, and whether they pair their halves."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability not in _CPU_BLOCKS:
        raise Refusal(f"tc does not know how PyTorch packs 4-bit weights for {capability}; use torchao's intx weights")
    block, pairs_halves = _CPU_BLOCKS[capability]
    runs = [(0, block, pairs_halves)] if rows >= block else []
    return [*runs, (rows - rows % block, rows % block, False)] if rows % block else runs


def _runs(x: Tensor) -> list[tuple[Tensor, int, bool]]:
    blocks = _cpu_blocks(len(x))
    parts = x.tensor_split([first for first, _, _ in blocks[1:]])
    return [(part, block, pairs_halves) for part, (_, block, pairs_halves) in zip(parts, blocks)]


@ops.decompose("_convert_weight_to_int4pack_for_cpu")
def pack_for_cpu(nibbles: Tensor, inner_tiles: int) -> Tensor:
    depth, packed = nibbles.shape[1], []
    for part, block, pairs_halves in _runs(nibbles.to(torch.uint8)):
        rows = part.reshape(-1, block, depth).mT
        low, high = rows.chunk(2, -1) if pairs_halves else (rows[..., ::2], rows[..., 1::2])
        packed.append((low | high << 4).reshape(-1, depth // 2))
    return torch.cat(packed)


@ops.decompose("_weight_int4pack_mm_for_cpu")
def int4_product_for_cpu(x: Tensor, packed: Tensor, group: int, scales_and_offsets: Tensor) -> Tensor:
    """The packing follows the vector width of the machine that builds, as it follows that of eager's."""
    depth, nibbles = 2 * packed.shape[1], []
    for part, block, pairs_halves in _runs(packed):
        pairs = _split_bytes(part.reshape(-1, depth, block // 2))
        nibbles.append((pairs.mT if pairs_halves else pairs).flatten(2).mT.reshape(-1, depth))
    return _grouped_product(x, torch.cat(nibbles), group, scales_and_offsets)


# The GPU's packing is int32 [N / 8, K / (32 * words), 32, words]. A word holds 8 of 32 neighbours along K, for one
# thread of a warp. Thread t has row t // 4, and the nibble at bit 16 * odd + 4 * j has k = 8 * j + 2 * (t % 4) + odd.


@ops.decompose("_convert_weight_to_int4pack")
def pack_for_gpu(pairs: Tensor, inner_tiles: int) -> Tensor:
    """The high half of a byte of `pairs` is the even k."""
    nibbles = _split_bytes(pairs).flip(-1).int().reshape(len(pairs) // 8, 8, -1, inner_tiles // 2, 4, 4, 2)
    fields = nibbles.permute(0, 2, 1, 5, 3, 6, 4).flatten(5).flatten(2, 3)
    return (fields << torch.arange(0, 32, 4, dtype=torch.int32)).sum(-1, dtype=torch.int32)


@ops.decompose("_weight_int4pack_mm")
def int4_product_for_gpu(x: Tensor, words: Tensor, group: int, scales_and_offsets: Tensor) -> Tensor:
    fields = words[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32) & 15
    nibbles = fields.unflatten(-1, (2, 4)).unflatten(2, (8, 4)).permute(0, 2, 1, 4, 6, 3, 5)
    return _grouped_product(x, nibbles.reshape(8 * len(words), -1), group, scales_and_offsets)


def _require_plain_packing(is_plain: bool) -> None:
    if not is_plain:
        raise Refusal("its weights are packed by KleidiAI, whose layout tc does not read; use torchao's intx weights")


@ops.decompose("_dyn_quant_pack_4bit_weight")
def pack_as_floats(pairs: Tensor, scales: Tensor, bias: Tensor | None, *_: int) -> Tensor:
    _require_plain_packing(not torch.backends.kleidiai.is_available())
    return torch.cat([part.flatten().float() for part in (pairs, scales, bias) if part is not None])


@ops.decompose("_dyn_quant_matmul_4bit")
def dynamic_int4_product(x: Tensor, packed: Tensor, group: int, depth: int, columns: int) -> Tensor:
    """`packed` holds each byte of the weights as a float, then the scales, and then perhaps a bias."""
    _require_plain_packing(packed.dtype is torch.float32)
    pairs, scales, bias = packed.tensor_split([columns * depth // 2, columns * (depth // 2 + depth // group)])
    nibbles = _split_bytes(pairs.to(torch.uint8)).reshape(columns, -1, group)
    weights = ((nibbles.float() - _NIBBLE_BIAS) * scales.reshape(columns, -1, 1)).flatten(1)

    x = x.float()
    least, most = x.amin(1, keepdim=True).clamp(max=0), x.amax(1, keepdim=True).clamp(min=0)
    gain = torch.where(least == most, 1.0, torch.full_like(most, 255) / (most - least))
    zero, levels = asymmetric_zero(least * gain, most * gain), x * gain
    nearest = levels.trunc() + (2 * levels.frac()).trunc()  # a tie goes away from zero
    codes = (nearest + zero).clamp(-128, 127).to(torch.int8)
    return F.linear((codes.int() - zero.int()) * (1 / gain), weights, bias if len(bias) else None)


def _exact_floats(c: OpCall, *operands: Node) -> list[Node]:
    """bfloat16 holds every float8, and its products are summed in float32."""
    return [c.cast(x, DType.BF16) for x in operands]


def _times_blocks(c: OpCall, x: Node, scales: Node, rows: int, columns: int) -> Node:
    i, j = shapes.axes(x.shape)
    return c.times(c.cast(x, DType.F32), c.view(scales, x.shape, (i // rows, j // columns)))


def _scaled_sums(c: OpCall, a: Node, b: Node, scale_a: Node, scale_b: Node) -> Node:
    (rows, depth), columns = a.shape, b.shape[1]
    if scale_a.dtype is not DType.F32 or scale_b.dtype is not DType.F32:
        raise Refusal("its scales must be float32")
    if sym.product(scale_a.shape) in (1, rows) and sym.product(scale_b.shape) in (1, columns):
        by_row, by_column = (c.reshape(x, (sym.product(x.shape),)) for x in (scale_a, scale_b))
        return c.times(c.times(matmul(c, *_exact_floats(c, a, b)), c.unsqueeze(by_row, 1)), by_column)
    blocks = sym.ceildiv(depth, _BLOCK_SCALED)
    if scale_a.shape[1:] != (blocks,) or scale_b.shape[:1] != (blocks,):
        raise Refusal(f"its scales must be one for each tensor, each row and column, or each block of {_BLOCK_SCALED}")
    left = _times_blocks(c, a, scale_a, 1 if scale_a.shape[0] == rows else _BLOCK_SCALED, _BLOCK_SCALED)
    right = _times_blocks(c, b, scale_b, _BLOCK_SCALED, 1 if scale_b.shape[1] == columns else _BLOCK_SCALED)
    return c.matmul(left, c.fit(right, (depth, columns)))


@ops.lower("_scaled_mm")
def scaled_product(
    c: OpCall, a: Node, b: Node, scale_a: Node, scale_b: Node, bias: Node | None, scale_result: Node | None, *_: object
) -> Node:
    result = _scaled_sums(c, a, b, scale_a, scale_b)
    result = result if bias is None else c.plus(result, c.cast(bias, DType.F32))
    if scale_result is not None and c.dtype.is_float8:  # any other result ignores it
        raise Refusal("a float8 result with scale_result is not supported; scale and convert the result yourself")
    return result


@ops.lower("_scaled_mm_v2")
def scaled_product_by_recipe(
    c: OpCall,
    a: Node,
    b: Node,
    scales_a: Sequence[Node],
    recipe_a: object,
    swizzle_a: object,
    scales_b: Sequence[Node],
    recipe_b: object,
    swizzle_b: object,
    bias: Node | None,
    out_dtype: object,
    contraction: Sequence[int],
    *_: object,
) -> Node:
    whole = [[int(F.ScalingType.TensorWise.value)], [int(F.ScalingType.RowWise.value)]]
    if recipe_a not in whole or recipe_b not in whole or [d % 2 for d in contraction] not in ([], [1, 0]):
        raise Refusal("only the recipes TensorWise and RowWise are supported; torch._scaled_mm takes blocks")
    return scaled_product(c, a, b, scales_a[0], scales_b[0], bias, None)


@ops.lower("_scaled_grouped_mm")
def scaled_grouped_product(
    c: OpCall, a: Node, b: Node, scale_a: Node, scale_b: Node, ends: Node | None, bias: Node | None, *_: object
) -> Node:
    if len(b.shape) != 3 or len(a.shape) != (3 if ends is None else 2) or bias is not None:
        raise Refusal("it must have a matrix of weights for each group, and no bias")
    left, right = (
        c.cast(c.times(c.cast(x, DType.F32), c.unsqueeze(scales, dim)), DType.BF16)
        for x, scales, dim in ((a, scale_a, -1), (b, scale_b, -2))
    )
    return grouped_matmul(c, left, right, ends)

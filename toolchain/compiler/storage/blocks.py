"""The blocks of weights.bin: the weights, and at the next aligned offset the initial state, less its blank part."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from zlib_ng.zlib_ng import crc32

from toolchain.artifact.weight_table import NamedWeight, WeightBlock
from toolchain.compiler.codegen.host.wrapper import StoredTensors
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes
from toolchain.compiler.ir.data import Identities, byte_count, stored_bytes
from toolchain.compiler.ir.graph import Data, Node, recipe_nodes
from toolchain.compiler.ir.plan import ALIGNMENT, Plan, Space
from toolchain.compiler.ir.program import ModelTensor, Port
from toolchain.errors import InternalError, UnsupportedError
from toolchain.runtime.abi import MAX_RANK


class Block(NamedTuple):
    offset: int
    data: Data


def state_start(plan: Plan) -> int:
    """Returns where in weights.bin the state would start, if its blank part were stored."""
    return -(-plan.weight_bytes // ALIGNMENT) * ALIGNMENT - plan.blank_state_bytes


def stored_blocks(plan: Plan) -> list[Block]:
    """Returns the blocks that are not empty, by rising offset."""
    placed = {}
    for buffer, offset in plan.offsets.items():
        if buffer.data is not None and byte_count(buffer.data):
            assert isinstance(offset, int)
            if buffer.space is not Space.STATE:
                placed[offset] = buffer.data
            elif offset >= plan.blank_state_bytes:
                placed[state_start(plan) + offset] = buffer.data
    return [Block(offset, placed[offset]) for offset in sorted(placed)]


def weight_chunks(plan: Plan, bytes_of: Callable[[Block], memoryview]) -> Iterator[bytes | memoryview]:
    """Yields the contents of weights.bin. Only one block is in memory at a time."""
    written, end = 0, state_start(plan) + plan.state_bytes
    for block in stored_blocks(plan):
        if block.offset < written or block.offset + byte_count(block.data) > end:
            raise InternalError(f"the block at byte {block.offset} overlaps another or runs past the end")
        yield bytes(block.offset - written)
        yield bytes_of(block)
        written = block.offset + byte_count(block.data)
    yield bytes(end - written)


def named_tensors(plan: Plan, tensors: Sequence[ModelTensor], replaceable: bool) -> StoredTensors:
    """Returns the state and the weights as the C interface lists them."""
    identities = Identities()
    offsets = {identities.key(b.data): at for b, at in plan.offsets.items() if b.space is Space.STATE and b.data}
    states = []
    for tensor in tensors:
        if tensor.is_state and len(tensor.shape) <= MAX_RANK and identities.key(tensor.data) in offsets:
            states.append((_port(tensor, tensor.names[0]), shapes.estimate(offsets[identities.key(tensor.data)])))
    weights = [_port(tensor, name) for tensor in tensors if tensor.is_saved and replaceable for name in tensor.names]
    for port in weights:
        if len(port.shape) > MAX_RANK:
            raise UnsupportedError(f"{port.name} has more than {MAX_RANK} dimensions, so it cannot be replaceable")
    return StoredTensors(states, weights, replaceable)


def _port(tensor: ModelTensor, name: str) -> Port:
    return Port(name, tensor.dtype, tensor.shape, shapes.dense_strides(tensor.shape))


def named_weights(saved: Sequence[ModelTensor]) -> tuple[NamedWeight, ...]:
    return tuple(NamedWeight(one.names, one.dtype, one.shape, crc32(stored_bytes(one.data))) for one in saved)


def weight_blocks(blocks: Sequence[Block], saved: Sequence[ModelTensor]) -> dict[Block, WeightBlock]:
    """Returns the blocks that are made from any of the `saved` tensors."""
    positions: Mapping[str, int] = {tensor.data.name: position for position, tensor in enumerate(saved)}
    return {
        block: WeightBlock(block.offset, byte_count(block.data), tuple(used), only_moves_elements(block.data))
        for block in blocks
        if (used := sorted(positions[name] for name in block.data.parameters if name in positions))
    }


def only_moves_elements(data: Data) -> bool:
    """Whether each element is a literal, or one element of one tensor, in its own floating-point type or another."""

    def moves(node: Node) -> bool:
        if isinstance(node.op, g.Constant):
            return not node.op.data.is_replaceable or only_moves_elements(node.op.data)
        if node.op == g.Pointwise("cast"):
            return node.dtype.is_float and node.args[0].dtype.is_float
        return isinstance(node.op, g.Concat | g.Full) or (isinstance(node.op, g.View) and len(node.args) == 1)

    return not isinstance(data.source, Node) or all(map(moves, recipe_nodes(data.source)))

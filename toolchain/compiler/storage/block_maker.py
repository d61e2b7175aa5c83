"""Evaluates the blocks of weights.bin for a build."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property

import numpy as np

from toolchain.artifact import dtypes
from toolchain.artifact.tensor_files.formats import StoredTensor
from toolchain.artifact.weight_table import WeightBlock
from toolchain.compiler.ir.data import stored_bytes, tensor_bytes
from toolchain.compiler.ir.program import ModelTensor
from toolchain.compiler.storage.blocks import Block
from toolchain.compiler.storage.compiled_recipes import RecipeRunner
from toolchain.compiler.storage.recipe_graphs import Planner
from toolchain.runtime.weights import BlockPreparer


class BlockMaker(ExitStack):
    """A `RecipeRunner` evaluates a block, unless it is replaceable and needs arithmetic.

    The model's own library makes those, so that a replacement gives the same bits as a build of the same weights.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        replaceable: Mapping[Block, WeightBlock],
        saved: Sequence[ModelTensor],
        library: Callable[[], bytes],
        plan_graph: Planner,
    ) -> None:
        super().__init__()
        self._numbered = {block: (number, entry) for number, (block, entry) in enumerate(replaceable.items())}
        self._saved, self._library = saved, library
        others = (block.data for block in blocks if block not in replaceable)
        self._runner = self.enter_context(RecipeRunner(others, plan_graph))

    @cached_property
    def _preparer(self) -> BlockPreparer:
        return self.enter_context(BlockPreparer(self._library()))

    def bytes_of(self, block: Block) -> memoryview:
        number, entry = self._numbered.get(block, (0, None))
        if entry is None or entry.is_separable:
            return tensor_bytes(self._runner.value(block.data))
        given = {}
        for tensor in (self._saved[position] for position in entry.weights):
            array = np.frombuffer(stored_bytes(tensor.data), dtypes.storage_dtype(tensor.dtype))
            given[tensor.names[0]] = StoredTensor(tensor.dtype, array.reshape(tensor.shape))
        data = np.empty(entry.bytes, np.uint8)
        self._preparer.prepare(number, given, data)
        return data.data

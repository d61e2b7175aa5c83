"""Evaluates constants for a build, with tc's own kernels where PyTorch would take longer than compiling them.

PyTorch passes over memory once for each operator. Rounding a large model's weights takes ten such passes, and searching
their scales over a hundred. Fused, each takes one.
"""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from functools import lru_cache

import torch

from toolchain.compiler.codegen.cpp.backend import CppBackend
from toolchain.compiler.codegen.cpp.in_process import KernelLibrary, LaunchTable
from toolchain.compiler.codegen.cpp.source import kernel_source
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes
from toolchain.compiler.ir.data import leaves, recipe_text
from toolchain.compiler.ir.evaluation import constant_value, data_value
from toolchain.compiler.ir.graph import Data, Node, recipe_nodes
from toolchain.compiler.ir.plan import Buffer, Launch, Plan, Space
from toolchain.compiler.options import Options, Progress, no_progress
from toolchain.compiler.storage.blocks import only_moves_elements
from toolchain.compiler.storage.recipe_graphs import Planner, recipe_graph

WORTH_COMPILING = 1 << 26  # elements that the operators of all equal recipes produce
_LOOP_OPERATORS = (g.Constant, g.Full, g.Iota, g.Pointwise, g.View, g.Concat, g.Reduce)
_REMEMBERED = 6  # operands, which is enough for the neighbouring blocks of one weight to share their scales


def _work(data: Data) -> int:
    """Returns how many elements the recipe's operators produce, or 0 if compiling it would not help."""
    if not isinstance(data.source, Node) or only_moves_elements(data):
        return 0
    nodes = recipe_nodes(data.source)
    if not all(isinstance(node.op, _LOOP_OPERATORS) for node in nodes):
        return 0
    return sum(node.numel for node in nodes if isinstance(node.op, g.Pointwise))


def _with_operands(constants: Iterable[Data]) -> list[Data]:
    found, waiting = dict[Data, None](), list(constants)
    while waiting:
        if (data := waiting.pop()) not in found:
            found[data] = None
            waiting += leaves(data.source) if isinstance(data.source, Node) else []
    return list(found)


class RecipeRunner(ExitStack):
    """A context manager. It evaluates any data, and is ready to be quick on `constants`."""

    def __init__(self, constants: Iterable[Data], plan_graph: Planner, progress: Progress = no_progress) -> None:
        super().__init__()
        self._operand = lru_cache(_REMEMBERED)(self.value)
        self.callback(self._operand.cache_clear)
        self._plans: dict[Data, tuple[Plan, list[Data]]] = {}
        work = {data: amount for data in _with_operands(constants) if (amount := _work(data))}
        if sum(work.values()) < WORTH_COMPILING:
            return
        graphs = {data: recipe_graph(data) for data in work}
        texts = {data: recipe_text(graph.results()[0], repr) for data, (graph, _) in graphs.items()}
        totals: Counter[str] = Counter()
        for data, amount in work.items():
            totals[texts[data]] += amount
        backend, plans = CppBackend(Options()), dict[str, Plan]()
        for data, (graph, operands) in graphs.items():
            if totals[text := texts[data]] >= WORTH_COMPILING:
                plans[text] = plans.get(text) or plan_graph(graph, backend.target)
                self._plans[data] = plans[text], operands
        kernels = dict.fromkeys(kernel for plan in plans.values() for kernel in plan.kernels.values())
        self._numbers = {kernel: number for number, kernel in enumerate(kernels)}
        if kernels:
            sources = {f"kernel_{k}": kernel_source(kernel, backend.machine) for kernel, k in self._numbers.items()}
            self._library = KernelLibrary(sources, (), progress, "Compiling the weights' preparation")
            self.callback(self._library.close)

    def value(self, data: Data) -> torch.Tensor:
        """Returns the value on the CPU."""
        if not isinstance(data.source, Node):
            return data_value(data)
        if data not in self._plans:
            return constant_value(data.source, self._operand if self._plans else data_value)
        plan, operands = self._plans[data]
        inputs = [self._operand(operand).detach().contiguous() for operand in operands]
        result = torch.empty([shapes.estimate(extent) for extent in data.source.shape], dtype=data.source.dtype.torch)
        arena = torch.empty(shapes.estimate(plan.arena_bytes), dtype=torch.uint8)

        def address(buffer: Buffer) -> int:
            if buffer.space is Space.ARENA:
                return arena.data_ptr() + shapes.estimate(plan.offsets[buffer])
            return (inputs[buffer.position] if buffer.space is Space.INPUT else result).data_ptr()

        launches = [step for step in plan.steps if isinstance(step, Launch)]
        numbers = [self._numbers[plan.kernels[launch.name]] for launch in launches]
        addresses = [[address(buffer) for buffer in launch.buffers] for launch in launches]
        sizes = [[shapes.estimate(size) for size in launch.sizes] for launch in launches]
        self._library.run(LaunchTable(numbers, addresses, sizes))
        return result

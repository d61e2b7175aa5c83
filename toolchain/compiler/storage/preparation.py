"""Compiles the recipes of a replaceable model's blocks, so that its library can make them from new weights.

The kernels are portable C++, whatever the model's device: weights can then be replaced on a machine that cannot run
the model, and every machine gives the same bytes. runtime/native/common/preparation.h describes the tables.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from toolchain.compiler.codegen.build import cache, native
from toolchain.compiler.codegen.cpp.backend import CppBackend
from toolchain.compiler.codegen.cpp.bundles import bundle_job
from toolchain.compiler.codegen.cpp.source import kernel_source, library_jobs
from toolchain.compiler.codegen.host.c_syntax import c_list, embedded_file
from toolchain.compiler.ir.data import Identities, byte_count, recipe_text, stored_bytes
from toolchain.compiler.ir.graph import Data, Graph
from toolchain.compiler.ir.plan import ALIGNMENT, Buffer, Launch, Space
from toolchain.compiler.ir.program import ModelTensor
from toolchain.compiler.options import Options, Progress
from toolchain.compiler.storage.blocks import Block, only_moves_elements
from toolchain.compiler.storage.recipe_graphs import Planner, recipe_graph
from toolchain.compiler.target import Target
from toolchain.errors import InternalError

# The model's own kernels may use the same templates with wider vectors, so these get a namespace of their own.
_OWN_NAMESPACE = "-Dkernels=preparing"


@dataclass
class _Tables:
    """The generated C++, as it grows."""

    lines: list[str] = field(default_factory=list)
    jobs: dict[native.Job, None] = field(default_factory=dict)
    recipes: dict[str, str] = field(default_factory=dict)  # the C++ name of each, by its text
    constants: bytearray = field(default_factory=bytearray)
    constant_offsets: dict[bytes, int] = field(default_factory=dict)


class PreparationCompiler:
    def __init__(self, saved: Sequence[ModelTensor], target: Target, plan_graph: Planner) -> None:
        """`saved` are the replaceable tensors."""
        self._backend, self._target, self._plan_graph = CppBackend(Options(arch="generic")), target, plan_graph
        self._identities, self._tables = Identities(), _Tables()
        self._first_names: list[int] = []
        self._weights: dict[bytes, int] = {}  # the position of each one's first name, by its identity
        for tensor in saved:
            first = self._weights[self._identities.key(tensor.data)] = len(self._first_names)
            self._first_names += [first] * len(tensor.names)

    def compile(self, blocks: Sequence[Block], progress: Progress) -> list[Path]:
        """Returns the objects that define `tc::preparation`, and the runtime that reads it."""
        rows = [self._block(number, block) for number, block in enumerate(blocks)]
        constants = bytes(self._tables.constants)
        path = cache.get_or_make("objects", cache.content_key(constants), ".bin", lambda to: to.write_bytes(constants))
        source = [
            '#include "common/preparation.h"',
            "using namespace tc;",
            *embedded_file("tc_preparation_constants", path),
            *self._tables.lines,
            f"static const StoredBlock blocks[] = {c_list([*rows, '{}'])};",
            f"static const int32_t first_names[] = {c_list([*self._first_names, 0])};",
            f"namespace tc {{ extern const Preparation preparation = {{blocks, {len(rows)}, first_names,",
            "    (const char*)tc_preparation_constants, load_named_weights, prepare_one_block}; }",
        ]
        machine = self._target.machine
        jobs = [*native.replacement_jobs(self._target.device, machine), native.Job("\n".join(source), machine=machine)]
        return native.compile_objects([*jobs, *self._tables.jobs], progress, "Compiling the weights' preparation")

    def _block(self, number: int, block: Block) -> str:
        sources, recipe = [block.data], "nullptr"
        if self._identities.key(block.data) not in self._weights:
            graph, sources = recipe_graph(block.data, self._is_made_of_others)
            recipe = f"&{self._recipe(graph, only_moves_elements(block.data))}"
        rows = (
            [self._weights[self._identities.key(one)], 0] if one.is_replaceable else [-1, self._constant(one)]
            for one in sources
        )
        self._tables.lines.append(f"static const BlockSource sources_{number}[] = {c_list(map(c_list, rows))};")
        return c_list([block.offset, byte_count(block.data), recipe, f"sources_{number}", len(sources)])

    def _is_made_of_others(self, data: Data) -> bool:
        """A weight itself may have a recipe too: its conversion from the checkpoint's dtype."""
        return data.is_replaceable and self._identities.key(data) not in self._weights

    def _recipe(self, graph: Graph, is_separable: bool) -> str:
        tables, (result,) = self._tables, graph.results()
        if (text := recipe_text(result, repr)) in tables.recipes:
            return tables.recipes[text]
        name = tables.recipes[text] = f"recipe_{len(tables.recipes)}"
        plan = self._plan_graph(graph, self._backend.target)
        steps = []
        for number, step in enumerate(plan.steps):
            if not isinstance(step, Launch):
                raise InternalError(f"the recipe of a weight has a {type(step).__name__}")
            operands, own = (self._operand(buffer, plan.offsets) for buffer in step.buffers), f"{name}_{number}"
            tables.lines += [
                self._kernel(own, step),
                f"static const PreparedOperand {own}_operands[] = {c_list(operands)};",
                f"static const int64_t {own}_sizes[] = {c_list([*step.sizes, 0])};",
            ]
            steps.append(c_list([own, f"{own}_operands", len(step.buffers), f"{own}_sizes"]))
        fields = [f"{name}_steps", len(steps), plan.arena_bytes, result.dtype.size * is_separable]
        tables.lines += [
            f"static const PreparationStep {name}_steps[] = {c_list(steps)};",
            f"static const Recipe {name} = {c_list(fields)};",
        ]
        return name

    def _kernel(self, name: str, launch: Launch) -> str:
        """Returns the kernel's declaration, and notes what must be compiled for it."""
        source = kernel_source(launch.kernel, self._backend.machine)
        source = replace(source, preamble=f"// prepares weights\n{source.preamble}")  # so that its symbol is its own
        for job in (bundle_job([source]), *library_jobs(launch.kernel, self._backend.machine)):
            self._tables.jobs[job._replace(flags=(*job.flags, _OWN_NAMESPACE), machine=self._target.machine)] = None
        return source.declaration(name)

    def _operand(self, buffer: Buffer, offsets: Mapping[Buffer, object]) -> str:
        if buffer.data is not None:
            return f"{{PreparedOperand::kConstants, {self._constant(buffer.data)}}}"
        space = {Space.INPUT: "kSource", Space.OUTPUT: "kResult", Space.ARENA: "kArena"}[buffer.space]
        return f"{{PreparedOperand::{space}, {offsets.get(buffer, buffer.position)}}}"

    def _constant(self, data: Data) -> int:
        tables, key = self._tables, self._identities.key(data)
        if key not in tables.constant_offsets:
            tables.constants += bytes(-len(tables.constants) % ALIGNMENT)
            tables.constant_offsets[key] = len(tables.constants)
            tables.constants += stored_bytes(data)
        return tables.constant_offsets[key]

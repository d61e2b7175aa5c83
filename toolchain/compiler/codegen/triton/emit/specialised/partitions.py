"""What the specialised kernels share: partitions of warps, and the rings of shared memory between them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.layouts import shared_layout
from toolchain.compiler.codegen.triton.emit.scope import emit_dependency_wait, pointer_name
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import GROUP_ROWS, Schedule, doublings
from toolchain.compiler.codegen.triton.scheduling.tensor_maps import TensorMap
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Kernel
from toolchain.compiler.ir.sym import Sym

_REGISTERS = {2: (232, 40), 3: (160, 32)}  # by the number of consumers: of a thread of theirs, and of the producer


def sums_layout(columns: int, operand_bytes: int = 2) -> str:
    """How the matrix units spread a result over a warp group."""
    return f"gl.NVMMADistributedLayout([3, 0], [4, 1], [16, {columns}, {32 // operand_bytes}])"


def vector_layout(columns: int) -> str:
    """Each thread has the rows that the matrix units give it, and runs of eight columns."""
    runs = [[0, first] for first in doublings(32, columns)]
    registers, lanes = [[0, 1], [0, 2], [0, 4], *runs, [8, 0]], [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return f"gl.DistributedLinearLayout({registers}, {lanes}, [[16, 0], [32, 0]], [], [{GROUP_ROWS}, {columns}])"


@dataclass(frozen=True)
class Ring:
    """Slots that the producer fills and the consumers empty, in turn. `count` is source for the number of a use."""

    writer: Writer
    filled: str
    emptied: str
    stages: int

    def slot(self, count: str) -> str:
        return f"({count}) % {self.stages}" if " " in count else f"{count} % {self.stages}"

    def _phase(self, count: str) -> str:
        return self.slot(count).replace(" % ", " // ") + " % 2"

    def wait_for_room(self, count: str) -> None:
        self.writer.line(f"mbarrier.wait({self.emptied}.index({self.slot(count)}), 1 - {self._phase(count)})")

    def expect(self, count: str, size: int) -> str:
        """Announces that many bytes, and returns the barrier that TMA reports them to."""
        barrier = f"{self.filled}.index({self.slot(count)})"
        self.writer.line(f"mbarrier.expect({barrier}, {size})" if size else f"mbarrier.arrive({barrier})")
        return barrier

    def wait(self, count: str) -> None:
        self.writer.line(f"mbarrier.wait({self.filled}.index({self.slot(count)}), {self._phase(count)})")

    def release(self, count: str, condition: str = "") -> None:
        only_if = f", pred={condition}" if condition else ""
        self.writer.line(f"mbarrier.arrive({self.emptied}.index({self.slot(count)}){only_if})")


@dataclass(frozen=True)
class Operand:
    """A tensor map's descriptor, and the slots that its boxes are fetched into."""

    writer: Writer
    map: TensorMap
    descriptor: str
    slots: str
    size: int  # of a box, in bytes

    def fetch(self, point: Mapping[str, Sym], barrier: str, slot: str) -> None:
        place = self.writer.int32_list(*(sym.substitute(d.coordinate, point) for d in self.map.dimensions))
        self.writer.line(f"bulk_load({self.descriptor}, {place}, {barrier}, {self.slots}.index({slot}))")

    def matrix(self, slot: str) -> str:
        *outer, inner = self.map.box
        return f"{self.slots}.index({slot})" + (f".reshape([{math.prod(outer)}, {inner}])" if outer[1:] else "")


Producer = tuple[Sequence[Operand], Callable[[], None]]  # one warp: what it fetches, and the emitter of its loop


class Partitions:
    """Collects what the kernel's entry makes, and hands it to every partition."""

    def __init__(self, writer: Writer, kernel: Kernel, schedule: Schedule) -> None:
        self.writer, self.kernel, self.schedule = writer, kernel, schedule
        writer.rank = 2
        self.shared = [*(pointer_name(kernel, k) for k in range(len(kernel.params))), *map(str, kernel.sizes)]

    def memory(self, stem: str, dtype: DType, shape: Sequence[int], layout: str) -> str:
        text = f"gl.allocate_shared_memory({operators.type_name(dtype)}, {list(shape)}, {layout})"
        self.shared.append(self.writer.let(stem, text))
        return self.shared[-1]

    def barriers(self, stem: str, count: int, arrivals: int) -> str:
        name = self.memory(stem, DType.I64, [count, 1], "mbarrier.MBarrierLayout()")
        with self.writer.block(f"for {(slot := self.writer.declare('slot'))} in gl.static_range({count})"):
            self.writer.line(f"mbarrier.init({name}.index({slot}), {arrivals})")
        return name

    def ring(self, stem: str, stages: int, readers: int, writers: int = 1) -> Ring:
        filled = self.barriers(f"{stem}_filled", stages, writers)
        emptied = self.barriers(f"{stem}_emptied", stages, readers)
        return Ring(self.writer, filled, emptied, stages)

    def operand(self, stem: str, found: TensorMap, slots: int) -> Operand:
        dtype = self.kernel.params[found.param].dtype
        memory = self.memory(f"{stem}_slots", dtype, [slots, *found.box], shared_layout(found.box, dtype))
        return Operand(
            self.writer, found, self.writer.declare(f"{stem}_map"), memory, math.prod(found.box) * dtype.size
        )

    def _describe(self, operand: Operand) -> None:
        writer, found = self.writer, operand.map
        base = writer.address(pointer_name(self.kernel, found.param), found.start)
        sizes = writer.int32_list(*(dimension.size for dimension in found.dimensions))
        strides = ", ".join(writer.integer(dimension.stride) for dimension in found.dimensions)
        layout = shared_layout(found.box, self.kernel.params[found.param].dtype)
        writer.line(
            f"{operand.descriptor} = tma.make_tensor_descriptor({base}, {sizes}, [{strides}], {found.box}, {layout})"
        )

    def start(self, producers: Sequence[Producer], consume: Callable[[Sym], None]) -> None:
        """Emits the partitions' functions, and the call that starts them. `consume` is told which consumer it is."""
        writer, count, arguments = self.writer, self.schedule.consumers, ", ".join(self.shared)
        calls = [f"(consume, ({arguments}, {k}))" for k in range(count)]
        for operands, produce in producers:
            with writer.function(f"{(name := writer.declare('produce'))}({arguments})"):
                for operand in operands:
                    self._describe(operand)
                if len(operands) > 1 or not self.kernel.params[operands[0].map.param].constant:
                    emit_dependency_wait(writer, self.schedule)
                produce()
            calls.append(f"({name}, ({arguments}))")
        with writer.function(f"consume({arguments}, {(which := writer.declare('which'))}: gl.constexpr)"):
            emit_dependency_wait(writer, self.schedule)
            consume(sym.axis(which, count))
        writer.line("hopper.fence_async_shared()")  # TMA must see the barriers' first state
        of_consumer, of_producer = _REGISTERS[count]
        warps = [4] * (count - 1) + [1] * len(producers)
        registers = [of_consumer] * (count - 1) + [of_producer] * len(producers)
        writer.line(f"gl.warp_specialize([{', '.join(calls)}], {warps}, {registers})")


class Turns:
    """Lets the consumers use the matrix units one after another, round and round."""

    def __init__(self, partitions: Partitions) -> None:
        self._writer, self._count = partitions.writer, partitions.schedule.consumers
        self._barriers = partitions.barriers("turns", self._count, 1)

    def take(self, which: Sym, rounds: str) -> None:
        """`rounds` is source for the number of turns that this consumer has had. Consumer 0 starts unasked."""
        self._writer.line(f"mbarrier.wait({self._barriers}.index({which}), ({rounds} + ({which} == 0)) % 2)")

    def pass_on(self, which: Sym) -> None:
        self._writer.line(f"mbarrier.arrive({self._barriers}.index(({which} + 1) % {self._count}))")

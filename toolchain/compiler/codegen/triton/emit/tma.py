"""Moves a product's tiles with the tensor memory accelerator (TMA), which fills what hangs over an edge with zeros."""

from toolchain.compiler.codegen.triton.emit.scope import pointer_name
from toolchain.compiler.codegen.triton.emit.tiles import Tile
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.matrices import Matrix, plain_operands, result_matrices
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule
from toolchain.compiler.ir.loops import Effect, Kernel
from toolchain.compiler.ir.sym import Sym


def can_load_with_tma(kernel: Kernel, schedule: Schedule) -> bool:
    """Whether TMA can fetch the product's operands under this schedule.

    With a skew, a descriptor treats that many rows of the left operand as one row. The row count must then be a
    multiple of the skew, and the row length a multiple of the reduce block.
    """
    operands = plain_operands(kernel)
    if operands is None or schedule.skew == 1:
        return operands is not None
    return operands.left.outer.extent % schedule.skew == 0 and operands.left.inner.extent % schedule.reduce == 0


class Descriptors:
    """The TMA descriptors of a product. Making them reads no tensor, so it need not wait for the launch ahead."""

    def __init__(self, writer: Writer, kernel: Kernel, schedule: Schedule) -> None:
        self.writer, self.kernel, self.schedule = writer, kernel, schedule
        self._results: dict[Effect, str] = {}
        if schedule.bulk_loads:
            operands = plain_operands(kernel)
            assert operands is not None
            self._left_stride = operands.left.stride
            self._left = self._describe(operands.left, schedule.rows, schedule.reduce, schedule.skew)
            self._right = [self._describe(matrix, schedule.columns, schedule.reduce) for matrix in operands.right]
        if schedule.bulk_stores:
            results = {effect: matrix for effect, matrix in result_matrices(kernel).items() if matrix.is_aligned}
            self._results = {
                e: self._describe(matrix, schedule.rows, schedule.columns) for e, matrix in results.items()
            }

    def _describe(self, matrix: Matrix, outer: int, inner: int, fold: int = 1) -> str:
        shape = (matrix.outer.extent // fold, matrix.inner.extent + (fold - 1) * matrix.stride)
        base = self.writer.address(pointer_name(self.kernel, matrix.param), matrix.start)
        layout = f"{self.writer.int32_list(*shape)}, [{matrix.stride * fold}, 1], [{outer}, {inner}]"
        return self.writer.let("matrix", f"tl.make_tensor_descriptor({base}, {layout})")

    def operands(self, tile: Tile, depth: Sym) -> tuple[str, list[str]]:
        left = self.writer.int32_list(tile.row_block * self.schedule.rows, tile.residue * self._left_stride + depth)
        right = self.writer.int32_list(tile.first_column, depth)
        let = self.writer.let
        return let("left", f"{self._left}.load({left})"), [let("right", f"{m}.load({right}).T") for m in self._right]

    def stores(self, effect: Effect) -> bool:
        return effect in self._results

    def store(self, tile: Tile, effect: Effect, value: str) -> None:
        place = self.writer.int32_list(tile.row_block * self.schedule.rows, tile.first_column)
        self.writer.line(f"{self._results[effect]}.store({place}, {value})")

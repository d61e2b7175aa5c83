"""Lowers the launch of a user's Triton kernel, as `wrap_triton` records it, to an opaque launch.

A kernel addresses memory by the strides that its caller read in eager. So it gets each tensor's whole storage, laid
out as eager has it, and tensors that share a storage share it here too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from triton.runtime.autotuner import Autotuner

from toolchain.compiler.frontend.core.functionalize import Ref, Storage
from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.scalars import scalar_node
from toolchain.compiler.frontend.core.symbols import SizeEnv, Symbolic
from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.frontend.opaque.triton_source import KernelModule, written_parameters
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.opaque import TritonCode, TritonConfig
from toolchain.compiler.ir.sym import Sym
from toolchain.compiler.pytorch.arguments import OpValue
from toolchain.compiler.pytorch.fakes import SYMBOLIC, dense_order

_INT32_LIMIT = 2**31
_ANNOTATED_TYPES = {"i64": "int64", "u32": "uint32", "u64": "uint64", "fp64": "float64", "fp32": "float32"}


class _Memory:
    """The elements of one storage in the order of their addresses."""

    def __init__(self, owner: Ref) -> None:
        meta = owner.meta
        if meta.is_complex:
            raise Refusal("a Triton kernel cannot take a complex tensor; pass it torch.view_as_real of that")
        self.owner, self.is_written = owner, False
        self._order = dense_order(*meta.example)
        self._address = shapes.flatten(shapes.axes(meta.shape), meta.strides)
        shape = [shapes.span(meta.shape, meta.strides)] if self._order is None else [meta.shape[d] for d in self._order]
        self.type = g.TensorType(meta.dtype, tuple(shape))

    @property
    def is_input(self) -> bool:
        return not (self.is_written and self.owner.storage.value is self.owner.storage.uninitialized)

    def read(self, c: OpCall) -> Node:
        value = self.owner.read(c)
        assert isinstance(value, Node)
        if self._order is None:
            return c.scatter(c.full(0, value.dtype, self.type.shape), value, (self._address,))
        return c.permute(value, self._order)

    def write(self, c: OpCall, memory: Node) -> None:
        if self._order is None:
            self.owner.write(c, c.view(memory, self.owner.meta.shape, (self._address,)))
        else:
            self.owner.write(c, c.permute(memory, sorted(range(len(self._order)), key=list(self._order).__getitem__)))


class _Launch:
    """Gathers the operands and the sizes of one launch."""

    def __init__(self, c: OpCall, given: Mapping[str, OpValue], written: set[str]) -> None:
        self.c, self.module = c, KernelModule()
        self.sizes: dict[tuple[Sym, str], int] = {}
        self._memories: dict[Storage | Ref, _Memory] = {}
        for name, x in given.items():
            if isinstance(x, Ref):
                owner = x if x.reindexing is None else Ref(x.storage, (), x.storage.meta)
                self._memories.setdefault(self._key(x), _Memory(owner)).is_written |= name in written
        self._read = [memory for memory in self._memories.values() if memory.is_input]
        self._written = [memory for memory in self._memories.values() if memory.is_written]
        self._inputs = [memory.read(c) for memory in self._read]

    @staticmethod
    def _key(x: Ref) -> Storage | Ref:
        return x if x.reindexing is None else x.storage

    def _size(self, formula: Sym, kind: str = "i64") -> str:
        return f"n{self.sizes.setdefault((formula, kind), len(self.sizes))}"

    def grid(self, extents: Sequence[OpValue]) -> tuple[Sym, ...]:
        formulas = (x.sizes.convert(x.expr) if isinstance(x, Symbolic) else int(x) for x in extents)
        return tuple(x if isinstance(x, int) else sym.size(self._size(x)) for x in formulas)

    def argument(self, parameter: Any, value: OpValue) -> str:
        """Returns source text that gives the value the type that Triton's own launcher would."""
        if isinstance(value, Ref):
            memory, offset = self._memories[self._key(value)], value.offset()
            base = f"out{self._written.index(memory)}" if memory.is_written else f"in{self._read.index(memory)}"
            return base if offset == 0 else f"{base} + {offset if isinstance(offset, int) else self._size(offset)}"
        if isinstance(value, Symbolic) and value.kind is int:
            value = value.sizes.convert(value.expr)
            if not isinstance(value, int):
                return self._dynamic_integer(parameter, value)
        if isinstance(value, Symbolic):
            number = scalar_node(self.c, value)
            self._inputs.append(self.c.cast(number, DType.F32) if value.kind is float else number)
            return f"tc_tl.load(in{len(self._inputs) - 1})"
        if isinstance(value, SYMBOLIC):
            raise Refusal(f"a heuristic computes the kernel's {parameter.name} from a dynamic size; make it a constant")
        if parameter.is_constexpr or not isinstance(value, int | float):
            return self.module.literal(value)
        kind = _ANNOTATED_TYPES.get(parameter.annotation_type) or _scalar_type(value)
        is_specialised = kind == "int32" and value == 1 and not parameter.do_not_specialize
        return "1" if is_specialised else f"tc_tl.full((), {self.module.literal(value)}, tc_tl.{kind})"

    def _dynamic_integer(self, parameter: Any, formula: Sym) -> str:
        is_wide = parameter.annotation_type == "i64" or abs(self.c.sizes.symbols.example(formula)) >= _INT32_LIMIT
        if not is_wide:
            message = f"the kernel's {parameter.name} must fit in 32 bits, unless it is annotated as tl.int64"
            self.c.require(sym.within(formula + _INT32_LIMIT, 2 * _INT32_LIMIT), message)
        kind = "i64" if is_wide else "i32"
        return f"{self._size(formula // 16, kind)} * 16" if formula % 16 == 0 else self._size(formula, kind)

    def add(self, code: TritonCode) -> None:
        aliases = tuple((k, self._read.index(memory)) for k, memory in enumerate(self._written) if memory.is_input)
        types, sizes = tuple(memory.type for memory in self._written), tuple(formula for formula, _ in self.sizes)
        for memory, result in zip(
            self._written, self.c.results(g.Opaque(types, code, "", sizes, aliases), *self._inputs)
        ):
            memory.write(self.c, result)


def _scalar_type(value: float) -> str:
    if isinstance(value, bool):
        return "int1"
    if isinstance(value, float):
        return "float32"
    return "int32" if -_INT32_LIMIT <= value < _INT32_LIMIT else "int64" if value < 2**63 else "uint64"


def launch_triton(sizes: SizeEnv, call: Mapping[str, OpValue]) -> dict[str, Ref]:
    """`call` has the keywords of `triton_kernel_wrapper_mutation`, or of its functional form, whose copies result."""
    if call.get("kernel_idx") not in kernel_side_table.id_to_kernel:
        raise Refusal("its Triton kernel was not saved with the program; export the model in this process")
    c, kernel = OpCall(sizes), kernel_side_table.get_kernel(call["kernel_idx"])
    function: Any = kernel.fn if isinstance(kernel, Autotuner) else kernel
    if call["tma_descriptor_metadata"] or function.is_gluon():
        raise Refusal("Gluon kernels and tensor descriptors that the host makes are not supported")
    given = {**kernel_side_table.get_constant_args(call["constant_args_idx"]), **call["kwargs"]}
    copies = {name: Ref.fresh(given[name].read(c), given[name].meta) for name in call.get("tensors_to_clone", ())}
    given |= copies
    parameters = {parameter.name: parameter for parameter in function.params}
    if unknown := sorted(given.keys() - parameters.keys() - {"enable_fp_fusion", "maxnreg"}):
        raise Refusal(f"{function.__name__} has no parameter {unknown[0]}, and tc knows no such launch option")
    launch = _Launch(c, given, written_parameters(function))
    name = launch.module.define(function.__name__, function)

    def texts(values: Mapping[str, OpValue]) -> tuple[tuple[str, str], ...]:
        return tuple((key, launch.argument(parameters[key], x)) for key, x in values.items() if key in parameters)

    arguments = texts(given)
    if isinstance(kernel, Autotuner):
        configs = tuple(
            TritonConfig(texts(config.kwargs), launch.grid(grid), config.num_warps, config.num_stages, config.maxnreg)
            for config, grid in zip(kernel.configs, call["grid"], strict=True)
            if config.num_ctas == 1
        )
    else:
        configs = (TritonConfig((), launch.grid(call["grid"][0])),)
    if "maxnreg" in given.keys() - parameters.keys():
        configs = tuple(replace(config, most_registers=given["maxnreg"]) for config in configs)
    if not configs:
        raise Refusal("clusters are not supported: give the kernel a config with num_ctas=1")
    size_types, fuses = tuple(kind for _, kind in launch.sizes), given.get("enable_fp_fusion", True)
    launch.add(TritonCode(name, launch.module.text(), arguments, size_types, configs, fuses))
    return copies

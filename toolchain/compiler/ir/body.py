"""Builds kernel bodies. Equal values are stored once, and buffers become parameters as they are first used."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from toolchain.compiler.ir import loops, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Full
from toolchain.compiler.ir.loops import Axis, Effect, Kernel, Kind, Value
from toolchain.compiler.ir.plan import Buffer, Space
from toolchain.compiler.ir.sym import Sym

Item = TypeVar("Item", bound=Value | Effect)


class Body:
    """The values and the parameters of a kernel that is being built."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.buffers: dict[Buffer, int] = {}
        self._positions: dict[Value, int] = {}

    def add(self, value: Value) -> int:
        """Returns the value's position in the body, and appends the value if it is new."""
        position = self._positions.setdefault(value, len(self.values))
        if position == len(self.values):
            self.values.append(value)
        return position

    def param(self, buffer: Buffer) -> int:
        """Returns the number of the buffer's parameter, and adds the parameter if it is new."""
        return self.buffers.setdefault(buffer, len(self.buffers))

    def const(self, value: int | float, dtype: DType) -> int:
        return self.add(loops.Const(dtype, Full(dtype.convert(value))))

    def copy(
        self, item: Item, moved: Mapping[int, int], variables: Mapping[str, Sym], buffers: Sequence[Buffer]
    ) -> Item:
        """Returns a value or an effect of another kernel, rewritten for this body. It is not added.

        `moved` maps that kernel's values to their positions here, `variables` replaces its axes, and `buffers` are the
        buffers behind its parameters.
        """
        looked_up: dict[str, Sym] = {
            loops.ValueName.of(k): loops.value_of(moved[k]) for k in loops.lookups(*item.formulas)
        }
        values = {**variables, **looked_up} if looked_up else variables
        changes: dict[str, object] = {}
        if isinstance(item, loops.Load | loops.Store):
            offset, mask = (sym.substitute(formula, values) for formula in item.formulas)
            changes = {"param": self.param(buffers[item.param]), "offset": offset, "mask": mask}
        if isinstance(item, loops.Store):
            changes["value"] = moved[item.value]
        elif isinstance(item, loops.Index):
            changes["formula"] = sym.substitute(item.formula, values)
        elif isinstance(item, loops.Compound):
            changes["args"] = tuple(moved[k] for k in item.args)
        elif isinstance(item, loops.Require):
            changes = {
                "condition": moved[item.condition],
                "detail": None if item.detail is None else moved[item.detail],
            }
        return replace(item, **changes) if changes else item  # type: ignore[arg-type]

    def kernel(
        self, kind: Kind, axes: Sequence[Axis], effects: Sequence[Effect], sizes: Sequence[sym.Expr] = ()
    ) -> Kernel:
        written = {effect.param for effect in effects if isinstance(effect, loops.Store)}
        params = (loops.Param(b.dtype, k in written, b.space is Space.WEIGHT) for b, k in self.buffers.items())
        return Kernel(kind, tuple(axes), tuple(params), tuple(sizes), tuple(self.values), tuple(effects))


def restate(
    kernel: Kernel,
    buffers: Sequence[Buffer],
    axes: Sequence[Axis],
    variables: Mapping[str, Sym],
    sizes: Sequence[sym.Expr] = (),
) -> tuple[Kernel, tuple[Buffer, ...]]:
    """Returns the kernel over new axes, and its buffers. Values and buffers that no effect needs are dropped."""
    live = kernel.live_values(k for effect in kernel.effects for k in loops.reads(effect))
    body = Body()
    moved: dict[int, int] = {}
    for k in live:
        moved[k] = body.add(body.copy(kernel.body[k], moved, variables, buffers))
    effects = [body.copy(effect, moved, variables, buffers) for effect in kernel.effects]
    return body.kernel(kernel.kind, axes, effects, sizes), tuple(body.buffers)

"""Runs a decomposition on fake tensors, and lowers each operator that it calls at once, with no new FX graph.

The fake tensors live on one device, in a shape environment of their own. So the exported program is left as it was,
and every assumption that the decomposition makes about sizes can be collected and checked at run time.
"""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import cast

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, constrain_range
from torch.utils._python_dispatch import TorchDispatchMode

from toolchain.compiler.frontend import operator_table
from toolchain.compiler.frontend.core.functionalize import Ref, stored, stored_data
from toolchain.compiler.frontend.core.meta import Meta
from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.scalars import as_operand, check, rules_out_one
from toolchain.compiler.frontend.core.subclasses import Wrapped, put_together, taken_apart
from toolchain.compiler.frontend.core.symbols import SizeEnv, Symbolic
from toolchain.compiler.frontend.core.values import Number, Refusal
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.sym import Sym
from toolchain.compiler.pytorch.arguments import OpValue, leaves, mapped
from toolchain.compiler.pytorch.fakes import SYMBOLIC, is_wrapper
from toolchain.errors import ToolchainError


class _InternalFailure(BaseException):
    """Carries an error of tc's own through PyTorch's code, whose errors mean that the call is unsupported."""


def _constrain(value: torch.SymInt, low: float, high: float) -> None:
    least, most = (int(end) if math.isfinite(end) else None for end in (low, high))
    constrain_range(value, min=least, max=most)


class Decomposer(TorchDispatchMode):
    """Serves one call of one decomposition. `call_op` is `dispatch.call_op`, which lowers the operators in it."""

    supports_higher_order_operators = True

    def __init__(
        self,
        outer: SizeEnv,
        call_op: Callable[..., object],
        active: tuple[OpOverload, ...],
        owner: str = "PyTorch's decomposition",
        device: str = "cpu",
    ) -> None:
        """`owner` names the function in messages."""
        super().__init__()
        self.owner, self.device = owner, torch.device(device)
        self.env = ShapeEnv(duck_shape=False)
        self.fake_mode = FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self.sizes = SizeEnv(outer.builder, outer.symbols, self.env.var_to_range, outer.streams, outer.own_operators)
        self.call_op, self.active = call_op, active
        self.refs: dict[int, tuple[torch.Tensor, Ref]] = {}
        self.variables: dict[str, torch.SymInt] = {}
        self.checked: set[sympy.Basic] = set()

    def run(self, function: Callable[..., object], args: Sequence[OpValue], kwargs: dict[str, OpValue]) -> OpValue:
        # In inference mode composite operators arrive whole, so those with a lowering keep it.
        with torch.inference_mode():
            with self.fake_mode:
                args, kwargs = mapped(self._to_fake, args), mapped(self._to_fake, kwargs)
            try:
                with enable_python_dispatcher(), self:
                    result = function(*args, **kwargs)
            except _InternalFailure as failure:
                raise failure.args[0] from None
            except (Refusal, ToolchainError):
                raise
            except Exception as error:
                reason = f"{type(error).__name__}: {error}".splitlines()[0]
                kinds = [type(x).__name__ for x in leaves([args, kwargs]) if is_wrapper(x)]
                owner = f"{kinds[0]}'s own version" if kinds else self.owner
                raise Refusal(f"{owner} of it failed here ({reason})") from error
        self._check_assumptions()
        return result if result is NotImplemented else mapped(self._from_fake, result)

    def _variable(self, atom: sym.Atom) -> torch.SymInt:
        """Returns the SymInt that stands for one of tc's size symbols."""
        symbols = self.sizes.symbols
        if atom.name not in self.variables:
            if atom.name in symbols.from_data:
                value = self.env.create_unbacked_symint()
                lo = atom.lo
            else:  # as in export, a size is taken to be at least 2, so that nothing is specialised on 0 or 1
                hint = max(symbols.examples[atom.name], 2)
                symbol = self.env.create_symbol(hint, ConstantSource(atom.name), DimDynamic.DYNAMIC)
                value = cast(torch.SymInt, self.env.create_symintnode(symbol, hint=hint))
                lo = max(atom.lo, 2)
            symbol = value.node.expr
            self.sizes.known[symbol] = sym.of_atom(atom)
            if lo < atom.hi:
                _constrain(value, lo, atom.hi)
            self.variables[atom.name] = value
        return self.variables[atom.name]

    def _atom_symint(self, atom: sym.Atom) -> OpValue:
        if atom.name:
            return self._variable(atom)
        first, *rest = map(self._symint, atom.args)
        match atom.kind:
            case "nonneg":
                return torch.sym_max(torch.sym_min(first + 1, 1), 0)
            case "div":
                return first // rest[0]
            case "mod":
                return first % rest[0]
        return torch.sym_max(first, *rest)

    def _symint(self, formula: Sym) -> OpValue:
        """Converts a formula back to a SymInt of this shape environment, or to an int if it is constant."""
        total = 0
        for atoms, coefficient in sym.terms(formula).items():
            term = coefficient
            for atom in atoms:
                term = term * self._atom_symint(atom)
            total = total + term
        return total

    def _to_fake(self, x: object) -> OpValue:
        """Turns one of the interpreter's values into the fake tensor or symbolic number that PyTorch computes with."""
        if isinstance(x, Wrapped):
            return put_together(x, self._to_fake)
        if isinstance(x, Ref):
            meta, offset = x.meta, x.offset()
            shape, strides = list(map(self._symint, meta.shape)), list(map(self._symint, meta.strides))
            if offset == 0:
                fake = torch.empty_strided(shape, strides, dtype=meta.torch_dtype, device=self.device)
            else:
                length = self._symint(offset + shapes.span(meta.shape, meta.strides))
                storage = torch.empty(length, dtype=meta.torch_dtype, device=self.device)
                fake = storage.as_strided(shape, strides, self._symint(offset))
            self.refs[id(fake)] = (fake, x)
            return fake
        if isinstance(x, Symbolic):
            c = OpCall(x.sizes)
            operand = as_operand(c, x)
            if not isinstance(operand, Number):
                return self._symint(operand)
            value = getattr(self.env, f"create_unbacked_sym{x.kind.__name__}")()
            (symbol,) = value.node.expr.free_symbols
            self.sizes.scalars[symbol] = (c.cast(operand.node, DType.F64 if x.kind is float else DType.I64), ())
            if x.kind is int and isinstance(x.expr, sympy.Symbol):
                _constrain(value, *x.sizes.range(x.expr))
            return value
        return self.device if isinstance(x, torch.device) else x

    def _from_fake(self, x: object) -> OpValue:
        """Reverses `_to_fake`. A real tensor that the decomposition made becomes a constant."""
        if isinstance(x, SYMBOLIC):
            return Symbolic.of(x, self.sizes)
        if not isinstance(x, torch.Tensor):
            return x
        if is_wrapper(x):
            return taken_apart(x, lambda _, part: self._from_fake(part))
        if id(x) in self.refs:
            return self.refs[id(x)][1]
        if isinstance(x, FakeTensor):
            raise Refusal(f"{self.owner} of it makes a tensor that tc cannot follow")
        with torch.utils._python_dispatch._disable_current_modes():
            return stored(self.sizes.builder.constant(stored_data(x).clone()), Meta(x, self.sizes))

    def _check_assumptions(self) -> None:
        """Adds a run-time check for each new guard that the decomposition has put on the sizes."""
        for name, value in self.variables.items():
            if name not in self.sizes.symbols.from_data and value.node.expr.is_number:
                raise Refusal(f"{self.owner} of it works for one value only of the dynamic size {name}")
        c = OpCall(self.sizes)
        guards = [guard.expr for guard in self.env.guards]
        deferred = [item.expr for item in chain.from_iterable(self.env.deferred_runtime_asserts.values())]
        for expr in (*guards, *deferred):
            if (
                expr not in self.checked
                and not rules_out_one(expr)
                and not any(map(self.sizes.is_new, expr.free_symbols))
            ):
                self.checked.add(expr)
                check(c, Symbolic(expr, bool, self.sizes), f"{self.active[0]} was compiled for sizes where " + "{}")

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[OpValue] = (), kwargs: OpValue = None
    ) -> OpValue:
        kwargs = kwargs or {}
        if isinstance(op, HigherOrderOperator):
            self._check_assumptions()
            return self.sizes.own_operators(self.sizes, op, (), mapped(self._from_fake, kwargs), None, self.active)
        if any(map(is_wrapper, leaves([args, kwargs]))):
            if op.namespace == "prim" or not operator_table.is_composite(op):
                return NotImplemented  # the subclass's own `__torch_dispatch__` then runs, under this mode
            with self:
                return op.decompose(*args, **kwargs)
        known = (
            operator_table.lowerings(op)
            or operator_table.lowerings(op, is_complex=True)
            or operator_table.functional_form(op)
        )
        if not known and op.namespace != "prim" and operator_table.decompositions(op) == [op.decompose]:
            with self:
                return op.decompose(*args, **kwargs)
        operands = None if op.namespace == "prim" else mapped(self._from_fake, [args, kwargs])
        with self.fake_mode:
            fake = op(*args, **kwargs)
        if operands is None:
            return fake
        try:
            self._check_assumptions()
            result = self.call_op(self.sizes, op, *operands, fake, self.active)
        except Refusal:
            raise
        except Exception as error:
            raise _InternalFailure(error) from error
        for tensor, ref in zip(leaves(fake), leaves(result)):
            if isinstance(ref, Ref):
                self.refs[id(tensor)] = (tensor, ref)
        return fake

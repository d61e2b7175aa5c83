"""Walks an exported graph node by node, lowers each call, and records in the log what became of it."""

import operator
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.fake_tensor import is_fake

from toolchain.compiler.frontend import higher_order, operator_table
from toolchain.compiler.frontend.core.functionalize import Ref, stored, stored_data
from toolchain.compiler.frontend.core.meta import Meta
from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.random_streams import UnknownGeneratorState
from toolchain.compiler.frontend.core.scalars import check
from toolchain.compiler.frontend.core.subclasses import Wrapped
from toolchain.compiler.frontend.core.symbols import Symbolic
from toolchain.compiler.frontend.core.values import Refusal, each_part
from toolchain.compiler.frontend.dispatch import NoLowering, call_on_subclass, call_op, wrap_results
from toolchain.compiler.frontend.fallback import call_fallback
from toolchain.compiler.frontend.pre_grad import place, pre_grad_node
from toolchain.compiler.frontend.scope import Scope
from toolchain.compiler.frontend.sizes.conditions import unsimplified
from toolchain.compiler.frontend.sizes.incidental_guards import is_among
from toolchain.compiler.ir.graph import Node, Pointwise
from toolchain.compiler.pytorch.arguments import OpValue, leaves, mapped
from toolchain.compiler.pytorch.block_lists import block_list_nodes
from toolchain.compiler.pytorch.export_notes import ASSIGNMENT_NAME, GENERATOR_EVENTS
from toolchain.compiler.pytorch.fakes import SYMBOLIC, Fake
from toolchain.compiler.pytorch.module_paths import has_slice
from toolchain.errors import InternalError, UnsupportedError
from toolchain.trace.record.origins import Fate, PreGradNode

_SHAPE_QUERIES = (torch.ops.aten.size.default, torch.ops.aten.sym_size.default)


def interpret(scope: Scope, module: fx.GraphModule, operands: Sequence[OpValue]) -> OpValue:
    """Lowers one FX graph into the graph that the scope's builder is building, and returns its outputs."""
    return _Interpreter(scope).run(module, operands)


class _Interpreter:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.log, self.sizes = scope, scope.log, scope.sizes

    def run(self, module: fx.GraphModule, operands: Sequence[OpValue]) -> OpValue:
        builder = self.sizes.builder
        outer, unread = builder.origins, block_list_nodes(module.graph)
        values: dict[fx.Node, OpValue] = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "get_attr":
                values[node] = self._attribute(node.name, operator.attrgetter(node.target)(module))
            elif node.op == "call_function":
                record = pre_grad_node(node, self.scope.prefix + node.name, self.scope.parent)
                if has_slice(record.module):
                    record = replace(record, module=self.log.module_paths.resolve(record.module))
                self.log.nodes.append(record)
                builder.origins = (record.name,)
                if node in unread:
                    self.log.fates[record.name] = Fate.DEAD
                values[node] = None if node in unread else self._call_or_refuse(node, record, args, dict(kwargs))
            elif node.op == "output":
                builder.origins = outer
                return args[0]
            elif node.op != "placeholder":
                raise UnsupportedError(
                    f"the program calls {node.target} as a module or a method, where torch.export.export leaves only "
                    "operators; give tc the result of the export itself, before any change to its graph"
                )
        raise InternalError("the exported graph has no output")

    def _attribute(self, name: str, value: object) -> object:
        """Returns the value of a `get_attr` node: a subgraph, or a constant tensor that a subgraph holds."""
        if not isinstance(value, torch.Tensor):
            return value
        if is_fake(value):
            raise Refusal("export lost track of a tensor in it; if that is x.data, write x.detach()")
        builder, meta = self.sizes.builder, Meta(value, self.sizes)
        builder.origins = ()
        return stored(builder.constant(stored_data(value), name), meta)

    def _call_or_refuse(
        self, node: fx.Node, record: PreGradNode, args: Sequence[OpValue], kwargs: dict[str, OpValue]
    ) -> OpValue:
        """Lowers a call. If that is refused, it tries a fallback, and failing that logs the refusal and goes on."""
        fake, sizes = self.log.value(node), self.sizes
        if node.target is operator.getitem and not isinstance(args[0], _Unlowered):
            # This comes first because the rest looks at every argument, which is quadratic for the results of `unbind`.
            self.log.fates[record.name] = Fate.VIEW
            return args[0][args[1]]
        if any(isinstance(x, _Unlowered) for x in leaves([args, kwargs])):
            return _Unlowered()
        if events := node.meta.get(GENERATOR_EVENTS):
            devices = (x.device.type for x in leaves(fake) if isinstance(x, torch.Tensor))
            sizes.streams.follow(events, next(devices, "cpu"))
        start, known = len(sizes.builder.nodes), len(sizes.known)
        storages = {
            x.storage: (x.storage.value, x.storage.writer) for x in leaves([args, kwargs]) if isinstance(x, Ref)
        }
        try:
            return self._call(node, record, args, kwargs)
        except Refusal as error:
            refusal = error
        except InternalError:
            raise
        except Exception as error:
            raise InternalError(f"lowering {record.op} failed at {place(record)}: {error!r}") from error
        # Undo the writes and the checks of the failed attempt. Its other nodes stay, as a `Ref` may have cached them.
        for storage, (value, writer) in storages.items():
            storage.value, storage.writer = value, writer
        if len(sizes.known) == known:
            sizes.builder.nodes[start:] = [n for n in sizes.builder.nodes[start:] if not higher_order.is_effect(n)]
        may_fall_back = self.log.allow_fallback and not isinstance(refusal, UnknownGeneratorState)
        if may_fall_back and isinstance(node.target, OpOverload) and not _has_subclass(args, kwargs):
            try:
                return call_fallback(sizes, node.target, args, kwargs, fake)
            except Refusal as error:
                refusal = error
        self.log.refusals.append((record, refusal))
        try:
            return self._opaque_results(node, record, args)
        except Refusal:
            return _Unlowered()

    def _opaque_results(self, node: fx.Node, record: PreGradNode, args: Sequence[OpValue]) -> OpValue:
        """Makes up results for a refused call, so that the import can go on and find the other refusals."""
        c, fake, op = OpCall(self.sizes), self.log.value(node), node.target
        if _has_subclass(args):
            return _Unlowered()
        made, known = [], len(c.sizes.symbols.examples)

        def opaque(x: object) -> Node | None:
            for raw in x.shape if isinstance(x, torch.Tensor) else [x]:
                for symbol in raw.node.expr.free_symbols if isinstance(raw, SYMBOLIC) else ():
                    if c.sizes.is_new(symbol):
                        c.sizes.known[symbol] = c.sizes.symbols.new("count", 0, 2**31)
            if not isinstance(x, torch.Tensor):
                return None
            meta = Meta(x, c.sizes)
            made.append(c.input(record.name, meta.dtype, meta.shape))
            return made[-1]

        result = wrap_results(c, mapped(opaque, fake), fake)
        if not isinstance(op, OpOverload) or not made or len(c.sizes.symbols.examples) > known:
            return result
        aliased = [k for k, argument in enumerate(op._schema.arguments) if argument.alias_info]
        in_place = aliased == [0] and op._schema.name.endswith("_") and torch.Tag.inplace_view not in op.tags
        if in_place and isinstance(result, Ref) and args:
            args[0].write(c, result.read(c))
            result = args[0]
        elif aliased or operator_table.is_composite(op) or len(made) < len(list(leaves(fake))):
            return result  # it may alias an argument or give numbers, so the graph cannot show whether it matters
        self.log.opaque_results[record.name] = made
        return result

    def _call(self, node: fx.Node, record: PreGradNode, args: Sequence[OpValue], kwargs: dict[str, OpValue]) -> OpValue:
        """Lowers a call, and notes the fate that it has if it adds no node to the graph."""
        target, fake, fates = node.target, self.log.value(node), self.log.fates
        if isinstance(target, HigherOrderOperator):
            if _has_subclass(args) and target.name() in ("cond", "while_loop", "scan", "map_impl"):
                raise Refusal("a branch or a loop cannot take a tensor subclass; pass it the tensors inside")
            fates[record.name] = Fate.VIEW  # holds if its subgraph is inlined
            if target.name().startswith("triton_kernel_wrapper"):
                return self.sizes.own_operators(self.sizes, target, args, kwargs, fake, ())
            return higher_order.call_higher_order(self.scope, record, target.name(), args, kwargs, fake)
        if target is torch.ops.aten._assert_scalar.default:
            fates[record.name] = Fate.CHECK
            return self._assert_scalar(*args)
        # For a view whose start depends on the data, export gives the storage offset a symbol of its own.
        is_offset = target is torch.ops.aten.sym_storage_offset.default
        if is_offset and isinstance(fake, torch.SymInt) and self.sizes.is_new(fake.node.expr):
            owner = args[0].storage.meta
            self.sizes.known[fake.node.expr] = owner.sizes.size(owner.raw_offset) + args[0].offset()
        if isinstance(fake, (*SYMBOLIC, int, float)) and not _reads_data(target, args):
            fates[record.name] = Fate.SIZE
            return unsimplified(node, args, self.sizes) or Symbolic.of(fake, self.sizes)
        if target in _SHAPE_QUERIES:
            fates[record.name] = Fate.SIZE
            return [Symbolic.of(extent, self.sizes) for extent in fake]
        if not isinstance(target, OpOverload):
            raise NoLowering(record.op)
        if self.scope.parent is None and _is_assignment(node):
            fates[record.name] = Fate.VIEW
            if is_read(node.all_input_nodes[0]):
                self._assign(*args)
            return args[1]
        reshapes = torch.Tag.inplace_view in target.tags and target is not torch.ops.aten.detach_.default
        if reshapes and self.scope.parent is None and node.all_input_nodes[0].op == "placeholder":
            raise Refusal("it changes the shape or the strides of an input or a buffer; use the form without the _")
        if self.scope.autocast:
            args = self._autocast(target, args, fake)
        lower = call_on_subclass if _has_subclass(args, kwargs) else call_op
        result = lower(self.sizes, target, args, kwargs, fake)
        if any(isinstance(x, Ref | Wrapped) for x in leaves(result)):
            fates[record.name] = Fate.VIEW
        else:
            fates[record.name] = Fate.CHECK if result is None else Fate.SIZE
        return result

    def _assign(self, buffer: Ref, new: Ref) -> None:
        """Logs `self.buffer = new`. The write is made last, after the outputs have been read."""
        if _has_subclass([buffer, new]):
            raise Refusal("it assigns a tensor subclass to a buffer; keep its tensors in buffers of their own")
        c, before, after = OpCall(self.sizes), buffer.meta, new.meta
        value = new.read(c)
        converted = isinstance(value, Node) and value.op == Pointwise("cast") and value.args[0] is buffer.read(c)
        if before.example[0] != after.example[0] or (before.torch_dtype is not after.torch_dtype and not converted):
            old, now = (f"{meta.torch_dtype}{list(meta.shape)}" for meta in (before, after))
            raise Refusal(f"a buffer must keep its type and its shape, but one of {old} is assigned {now}")
        self.log.assignments.append((c, buffer, value))

    def _assert_scalar(self, condition: object, message: str) -> None:
        if isinstance(condition, Symbolic):
            if is_among(condition.expr, self.log.incidental_guards, self.sizes):
                return
            generated = message.startswith("Runtime assertion failed")
            check(OpCall(self.sizes), condition, "the model requires {}" if generated else message)
        elif not condition:
            raise Refusal(f"it always fails: {message}")

    def _autocast(self, op: OpOverload, args: Sequence[OpValue], fake: Fake) -> OpValue:
        """Returns the arguments with autocast's casts, which export leaves out. The result's type shows them."""
        result = next(leaves(fake))
        casts = any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), f"Autocast{d}") for d in ("CPU", "CUDA"))
        if not (casts and isinstance(result, torch.Tensor) and result.is_floating_point()):
            return args
        c = OpCall(self.sizes)

        def cast(x: object) -> object:
            if not isinstance(x, Ref) or x.meta.torch_dtype not in (torch.float16, torch.bfloat16, torch.float32):
                return x
            meta = x.meta.with_dtype(result.dtype)
            return Ref.fresh(each_part(lambda part: c.cast(part, meta.dtype), x.read(c)), meta)

        return mapped(cast, args)


def _has_subclass(*arguments: object) -> bool:
    return any(isinstance(x, Wrapped) for x in leaves(arguments))


def _is_assignment(node: fx.Node) -> bool:
    """Whether a node is one of the `copy_`s that export appends for `self.buffer = new`.

    Unlike a real `copy_`, such a node must leave the aliases of the old value alone.
    """
    while node.target is torch.ops.aten.copy_.default and node.name.startswith(ASSIGNMENT_NAME):
        if node.all_input_nodes[0].op != "placeholder":
            return False
        node = node.next
        if node.op == "output":
            return True
    return False


def is_read(placeholder: fx.Node) -> bool:
    """Whether the program does more with a tensor than assign to it."""
    return any(not _is_assignment(user) or user.args[1] is placeholder for user in placeholder.users)


class _Unlowered:
    """The result of a call that was not lowered, and of whatever depends on it."""


def _reads_data(target: object, args: Sequence[object]) -> bool:
    """Whether an operator that gives a Python number needs more than its arguments' shapes."""
    if not isinstance(target, OpOverload) or not any(isinstance(x, Ref) for x in leaves(args)):
        return False
    name = target._schema.name.removeprefix("aten::").removeprefix("sym_")
    return name not in ("size", "stride", "numel", "storage_offset", "dim", "is_contiguous", "is_same_size")

"""Lowers a graph to steps: one launch per root, and nested steps for control flow. Gives every root its buffer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import plan, shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node, TensorType
from toolchain.compiler.ir.opaque import NativeCode, PerDevice
from toolchain.compiler.ir.plan import Buffer, Space, Step
from toolchain.compiler.ir.sym import Sym
from toolchain.compiler.lowering import kernels
from toolchain.compiler.lowering.kernels import Destination
from toolchain.compiler.lowering.layouts import output_layout
from toolchain.compiler.lowering.roots import MASKED_PARTS, choose_roots
from toolchain.compiler.lowering.scalar_body import ScalarBody
from toolchain.compiler.passes.weights import is_plain_view


@dataclass
class Lowered:
    """A whole program as unfused steps."""

    device: str = "cpu"
    steps: tuple[Step, ...] = ()
    inputs: tuple[Buffer, ...] = ()
    outputs: tuple[Buffer, ...] = ()
    elided: set[str] = field(default_factory=set)
    weights: dict[g.Data, Buffer] = field(default_factory=dict)
    temporaries: int = 0

    def temporary(
        self, kind: TensorType, order: Sequence[int] | None = None, node: str = "", layout: str = ""
    ) -> Buffer:
        self.temporaries += 1
        strides = shapes.dense_strides(kind.shape, order)
        return Buffer(
            f"buf{self.temporaries - 1}", Space.ARENA, kind.dtype, kind.shape, strides, node=node, layout=layout
        )


def _whole(buffer: Buffer) -> Destination:
    return Destination(buffer, buffer.strides)


def _is_dense(buffer: Buffer) -> bool:
    """Whether the buffer's elements fill its memory with no gap and no overlap, in any order of dimensions."""
    steps = {stride: extent for extent, stride in zip(buffer.shape, buffer.strides) if extent != 1}
    reach: Sym = 1
    while reach in steps:
        reach = reach * steps.pop(reach)
    return reach == sym.product(buffer.shape)


class _RegionLowering:
    """Lowers one graph: the whole program, or a region of a branch or a loop."""

    def __init__(
        self,
        lowered: Lowered,
        graph: Graph,
        inputs: Sequence[Buffer],
        outputs: Sequence[Destination],
        control: Node | None = None,
    ) -> None:
        """`control` is the branch or the loop that `graph` is a body of."""
        self.lowered, self.control = lowered, control
        self.graph = graph
        self.roots, self.users = choose_roots(self.graph), self.graph.users()
        self.buffer_of: dict[Node, Buffer] = dict(zip(self.graph.inputs, inputs, strict=True))
        self.outputs = [(output.node, to) for output, to in zip(self.graph.outputs, outputs, strict=True)]
        self.steps: list[Step] = []
        self.skipped: set[Node] = set()
        updated = {value for _, value in self.graph.updates}
        # A root that is also an output is computed straight into the output.
        self.reserved = {
            node: to.buffer
            for node, to in reversed(self.outputs)
            if node not in updated and (node.shape, to.strides) == (to.buffer.shape, to.buffer.strides)
            if _is_dense(to.buffer) and to.buffer.space is Space.OUTPUT and self._suits_readers(node, to.buffer)
        }

    def _suits_readers(self, node: Node, output: Buffer) -> bool:
        """Whether a product that reads the node would find it contiguous along its sum, if it lay in `output`."""
        order = self.roots.orders.get(node)
        if not (order and output.layout):
            return True
        return node.shape[order[-1]] == 1 or output.strides[order[-1]] == 1

    def scalar_body(self) -> ScalarBody:
        return ScalarBody(self.buffer_of, self.skipped)

    def copy(self, source: Node | Buffer, to: Destination, owner: Node) -> None:
        if self.control is not None and isinstance(owner.op, g.Input | g.Constant):
            owner = self.control  # a body only hands this value on, so no operator in it accounts for the copy
        if 0 not in source.shape:
            self.steps.append(kernels.copy(self.scalar_body(), source, to, owner))

    def contiguous(self, node: Node, owner: Node, fresh: bool = False) -> Buffer:
        """Returns a contiguous buffer with the node's value. With `fresh` it is always a copy."""
        buffer = self.buffer_of[node]
        if fresh or buffer.strides != shapes.dense_strides(buffer.shape):
            buffer = self.lowered.temporary(node.type)
            self.copy(node, _whole(buffer), owner)
        return buffer

    def run(self) -> tuple[Step, ...]:
        for node in self.graph.nodes:
            if node in self.roots.reasons and node not in self.buffer_of:
                self.lower(node)
        for node, to in self.outputs:
            if self.buffer_of.get(node) is not to.buffer:
                self.copy(node, to, node)
        self.write_updates()
        for node in reversed(self.graph.nodes):
            if node in self.skipped and node not in self.buffer_of:
                self.lowered.elided.update(node.origins)
                self.skipped.update(node.args)
        return tuple(self.steps)

    def write_updates(self) -> None:
        """Writes the new values of inputs and states. Each is complete before any old one is overwritten."""
        staged, targets = [], {self.buffer_of[target] for target, _ in self.graph.updates}
        for target, value in self.graph.updates:
            buffer = self.buffer_of.get(value)
            if buffer is not self.buffer_of[target]:
                if buffer is None or buffer.space is not Space.ARENA or buffer in targets:
                    buffer = self.lowered.temporary(value.type)
                    self.copy(value, _whole(buffer), value)
                staged.append((buffer, _whole(self.buffer_of[target]), value))
        for buffer, to, value in staged:
            self.copy(buffer, to, value)

    def lower(self, node: Node) -> None:
        op = node.op
        if isinstance(op, g.Constant | g.State):
            self.buffer_of[node] = self.stored(node, op.data if isinstance(op, g.Constant) else op.initial)
        elif isinstance(op, g.Check):
            self.steps.append(plan.CheckSizes(op.condition, op.message, node.origins[0]))
        elif isinstance(op, g.ReadSize):
            self.steps.append(plan.ReadSize(op.symbol, self.buffer_of[node.args[0]], node.origins[0]))
        elif isinstance(op, g.Assert):
            launch, failure = kernels.assertion(self.scalar_body(), node)
            self.steps.append(replace(launch, failures=(failure,)))
        elif isinstance(op, g.MultiResult):
            results = self.lower_multi_result(node, op)
            self.buffer_of.update({n: results[n.op.position] for n in self.users[node] if isinstance(n.op, g.Result)})
        else:
            self.buffer_of[node] = self.lower_tensor(node)

    def stored(self, node: Node, data: g.Data) -> Buffer:
        """Returns the buffer of a weight or a state, which all regions share."""
        known = self.lowered.weights
        if data not in known:
            space = Space.WEIGHT if isinstance(node.op, g.Constant) else Space.STATE
            strides = shapes.dense_strides(node.shape)
            name, served = f"{space}{len(known)}", self.first_reader(node).origins[0]
            known[data] = Buffer(name, space, node.dtype, node.shape, strides, data=data, node=served)
        return known[data]

    def first_reader(self, node: Node) -> Node:
        """Follows the node's first users through plain views, and returns where that ends."""
        while self.users[node]:
            node = self.users[node][0]
            if not is_plain_view(node):
                break
        return node

    def lower_tensor(self, node: Node) -> Buffer:
        op = node.op
        made: list[Buffer] = []
        scalar = self.scalar_body()

        def allocate(order: Sequence[int]) -> Buffer:
            wanted = op.order if isinstance(op, g.Relayout) else self.roots.orders.get(node)
            if isinstance(op, g.Scatter | g.Matmul):
                wanted = None
            follows_operand = not wanted and list(order) != sorted(order) and not isinstance(op, g.Conv)
            layout = scalar.layout() if follows_operand else ""
            name = node.origins[0]
            made.append(self.reserved.get(node) or self.lowered.temporary(node.type, wanted or order, name, layout))
            return made[0]

        if 0 in node.shape:
            return allocate(range(len(node.shape)))
        if isinstance(op, g.Concat) and len(node.args) > MASKED_PARTS:
            buffer = allocate(range(len(node.shape)))
            start: Sym = 0
            for part in node.args:
                self.copy(part, Destination(buffer, buffer.strides, start * buffer.strides[op.dim]), node)
                start += part.shape[op.dim]
        elif isinstance(op, g.Scatter) and op.one_to_one:
            self.skipped.add(node.args[0])
            self.steps.append(kernels.scatter(self.scalar_body(), node, allocate(range(len(node.shape)))))
        elif isinstance(op, g.Scatter):
            self.steps.append(kernels.copy(self.scalar_body(), node.args[0], allocate, node))
            self.steps.append(kernels.scatter(self.scalar_body(), node, made[0]))
        elif build := kernels.builder_for(op):
            self.steps.append(build(scalar, node, allocate))
        else:
            self.steps.append(kernels.copy(scalar, node, allocate, node))
        return made[0]

    def nested(
        self, control: Node, graph: Graph, inputs: Sequence[Buffer], results: Sequence[Buffer]
    ) -> tuple[Step, ...]:
        """Returns the steps of a region. It writes `results` contiguously, in the shapes of its own outputs."""
        outputs = [Destination(b, shapes.dense_strides(output.node.shape)) for b, output in zip(results, graph.outputs)]
        return _RegionLowering(self.lowered, graph, inputs, outputs, control).run()

    def lower_multi_result(self, node: Node, op: g.MultiResult) -> list[Buffer]:
        temporary = self.lowered.temporary
        operands = [self.buffer_of[arg] for arg in node.args]
        if isinstance(op, g.While | g.Repeat):
            carried = [self.contiguous(arg, node, fresh=True) for arg in node.args[: len(op.results)]]
            inputs = carried + operands[len(carried) :]
            # A trip updates the carried values as a call updates the state.
            body = replace(op.body, outputs=(), updates=tuple(zip(op.body.inputs, op.body.results())))
            if isinstance(op, g.Repeat):
                self.steps.append(plan.Repeat(op.step, op.trips, self.nested(node, body, inputs, [])))
            else:
                predicate = temporary(op.test.outputs[0].node.type)
                test = self.nested(node, op.test, inputs, [predicate])
                self.steps.append(plan.Loop(predicate, test, self.nested(node, body, inputs, [])))
            return carried
        if isinstance(op, g.Opaque):
            return self.lower_opaque(node, op)
        results = [temporary(kind) for kind in op.results]
        if isinstance(op, g.Cond):
            then = self.nested(node, op.then, operands[1:], results)
            then += tuple(plan.SetSize(symbol, size) for symbol, size, _ in op.sizes)
            other = self.nested(node, op.otherwise, operands[1:], results)
            other += tuple(plan.SetSize(symbol, size) for symbol, _, size in op.sizes)
            self.steps.append(plan.Branch(operands[0], then, other))
        else:
            assert isinstance(op, g.Fallback)
            arguments = tuple(self.contiguous(arg, node) for arg in node.args)
            costs = ((node.origins[0], 1),)
            self.steps.append(plan.Callback(call=op.call, inputs=arguments, outputs=tuple(results), costs=costs))
        return results

    def lower_opaque(self, node: Node, op: g.Opaque) -> list[Buffer]:
        """What it changes in place is a copy, which `write_in_place` drops if the original is not read again."""
        code = op.code
        if isinstance(code, PerDevice):
            code = code.cpu if self.lowered.device == "cpu" else code.cuda
        name, aliases, temporary = node.origins[0], dict(op.aliases), self.lowered.temporary
        takes_strides = isinstance(code, NativeCode) and code.strided

        def operand(position: int, arg: Node) -> Buffer:
            is_written = position in aliases.values()
            return self.buffer_of[arg] if takes_strides and not is_written else self.contiguous(arg, node, is_written)

        inputs = tuple(operand(k, arg) for k, arg in enumerate(node.args))
        outputs = {
            user.op.position: output
            for user in self.users[node]
            if isinstance(user.op, g.Result) and (output := self.reserved.get(user))
            if output.strides == shapes.dense_strides(output.shape)
        }
        results = [
            inputs[aliases[k]] if k in aliases else outputs.get(k) or temporary(kind, node=name)
            for k, kind in enumerate(op.results)
        ]
        workspace = [temporary(TensorType(DType.U8, (op.workspace,)))] if op.workspace != 0 else []
        moved = sym.total(sym.product(buffer.shape) * buffer.dtype.size for buffer in (*inputs, *results))
        self.steps.append(
            plan.Opaque(
                code=code,
                call=op.call,
                inputs=inputs,
                outputs=(*results, *workspace),
                sizes=op.sizes,
                has_workspace=bool(workspace),
                costs=((name, 1),),
                bytes=moved,
            )
        )
        return results


def _port(space: Space, position: int, node: Node, strides: sym.Shape | None) -> Buffer:
    strides = shapes.dense_strides(node.shape) if strides is None else strides
    layout = output_layout(node, strides) if space is Space.OUTPUT else ""
    return Buffer(f"{space}{position}", space, node.dtype, node.shape, strides, position, layout=layout)


def lower(graph: Graph, device: str = "cpu") -> Lowered:
    """Returns the graph as unfused steps. The graph must have been through `expand`."""
    lowered = Lowered(device)
    lowered.inputs = tuple(
        _port(Space.INPUT, k, node, node.op.strides)
        for k, node in enumerate(graph.inputs)
        if isinstance(node.op, g.Input)
    )
    lowered.outputs = tuple(_port(Space.OUTPUT, k, out.node, out.strides) for k, out in enumerate(graph.outputs))
    lowered.steps = _RegionLowering(lowered, graph, lowered.inputs, list(map(_whole, lowered.outputs))).run()
    return lowered

"""Turns an `ExportedProgram` into a `Program`. This module handles the inputs, the weights, state and the outputs."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import fx
from torch._functorch import predispatch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from toolchain.artifact.manifest import RANDOM_STATE
from toolchain.compiler.custom_operators import Operators
from toolchain.compiler.export.state.source_check import refuse_lost_state
from toolchain.compiler.frontend import signature
from toolchain.compiler.frontend.core.functionalize import Ref, Reindex, stored, stored_data
from toolchain.compiler.frontend.core.meta import Meta
from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.random_streams import ModelStreams, initial_random_state
from toolchain.compiler.frontend.core.scalars import NUMBER_TYPES, expression_node
from toolchain.compiler.frontend.core.subclasses import Wrapped, taken_apart, unwrapped
from toolchain.compiler.frontend.core.symbols import SizeEnv, Symbolic, SymbolTable
from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.frontend.dispatch import as_node, bind_scalar, conform
from toolchain.compiler.frontend.import_log import ImportLog
from toolchain.compiler.frontend.interpreter import interpret, is_read
from toolchain.compiler.frontend.opaque.operators import OwnOperators
from toolchain.compiler.frontend.pre_grad import place, pre_grad_node
from toolchain.compiler.frontend.scope import Scope
from toolchain.compiler.frontend.sizes.guards import check_guards
from toolchain.compiler.frontend.sizes.incidental_guards import incidental_guards
from toolchain.compiler.frontend.sizes.input_symbols import bind_symbols
from toolchain.compiler.frontend.sizes.upper_bounds import find_upper_bounds
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.ir.program import ModelTensor, Port, Program, Signature
from toolchain.compiler.ir.sym import Shape
from toolchain.compiler.pytorch.arguments import OpValue, by_name
from toolchain.compiler.pytorch.block_lists import block_list_nodes
from toolchain.compiler.pytorch.eager_strides import corrected_values
from toolchain.compiler.pytorch.export_notes import GENERATOR_EVENTS, needs_grad_mode, notes_of
from toolchain.compiler.pytorch.fakes import SYMBOLIC, dense_order, is_wrapper
from toolchain.compiler.pytorch.internals import TRACING_LOCK, private, set_private
from toolchain.compiler.pytorch.module_paths import ModulePaths
from toolchain.errors import BuildError, UnsupportedError
from toolchain.trace.record.origins import PreGradNode

_STATE = (InputKind.BUFFER, InputKind.CONSTANT_TENSOR)
_WEIGHTS = (InputKind.PARAMETER, *_STATE)


def _port(name: str, meta: Meta, strides: Shape) -> Port:
    return Port(name, str(meta.torch_dtype).removeprefix("torch."), meta.shape, strides)


def _stored_strides(meta: Meta, strides: Shape) -> Shape:
    return (*(2 * stride for stride in strides), 1) if meta.is_complex else strides


def _require_supported(name: str, fake: torch.Tensor, sizes: SizeEnv) -> None:
    try:
        Meta(fake, sizes)
    except Refusal as refusal:
        raise Refusal(f"{name}: {refusal}") from None


class _Importer:
    def __init__(
        self,
        exported: ExportedProgram,
        allow_fallback: bool,
        pooled: Collection[int],
        random_state: torch.Tensor,
        own: OwnOperators,
    ) -> None:
        """The weights in each of the `pooled` storages become views of one tensor, and so see each other change."""
        self.exported, self.pooled = exported, pooled
        self.builder = Builder()
        self.streams = ModelStreams(random_state)
        self.sizes = SizeEnv(self.builder, SymbolTable(expression_node), exported.range_constraints, self.streams, own)
        self.sizes.symbols.upper_bounds = find_upper_bounds(exported.graph_module, exported.range_constraints)
        self.log = ImportLog(allow_fallback, ModulePaths(exported), corrected=corrected_values(exported.graph_module))
        self.placeholders = {node.name: node for node in exported.graph.find_nodes(op="placeholder")}
        self.operands: dict[str, OpValue] = {}
        self.inputs: list[tuple[Node, Port, Ref | Symbolic]] = []
        self.weights: dict[Hashable, tuple[Node, Ref, torch.Tensor]] = {}
        self.weight_names: dict[Hashable, list[str]] = defaultdict(list)
        self.saved_names: set[str] = set()  # of the tensors that are in the state_dict, or inside one that is

    def _weight(self, name: str, fake: torch.Tensor) -> Ref | Wrapped:
        """The tensors inside a subclass are named after their attributes, as in `linear.weight.scale`."""
        tables: Sequence[Mapping[str, OpValue]] = (self.exported.state_dict, self.exported.constants)
        whole = next(table[name] for table in tables if name in table)

        def part(path: str, tensor: torch.Tensor) -> Ref:
            if name in self.exported.state_dict:
                self.saved_names.add(path)
            _require_supported(path, tensor, self.sizes)
            return self._plain_weight(path, tensor.detach(), fake if tensor is whole else tensor)

        return taken_apart(whole, part, name)

    def _plain_weight(self, name: str, tensor: torch.Tensor, fake: torch.Tensor) -> Ref:
        if tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor):
            raise BuildError(f"the weight {name} holds no data: load the model's weights before the export")
        meta = Meta(fake, self.sizes)
        if type(tensor) is not torch.Tensor:
            raise Refusal(
                f"the weight {name} is a {type(tensor).__name__}, a tensor subclass that export cannot see into; "
                "give it __tensor_flatten__ and __tensor_unflatten__, or store plain tensors"
            )
        if tensor.untyped_storage().data_ptr() not in self.pooled or meta.is_complex:
            return self._unique_weight(name, tensor, meta)
        whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
        address = int(tensor.storage_offset()) + shapes.flatten(shapes.axes(meta.shape), tensor.stride())
        return self._unique_weight(name, whole, Meta(whole, self.sizes)).viewed(
            [Reindex(meta.shape, (address,), ())], meta
        )

    def _unique_weight(self, name: str, tensor: torch.Tensor, meta: Meta) -> Ref:
        """Returns the constant for a tensor. Tied weights get the same one."""
        address = tensor.data_ptr() or name
        key = (address, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
        self.weight_names[key].append(name)
        if key not in self.weights:  # tied weights are one tensor
            node = self.builder.constant(stored_data(tensor), name)
            self.weights[key] = (node, stored(node, meta), tensor)
        return self.weights[key][1]

    def _input(self, name: str, placeholder: torch.fx.Node) -> Ref | Symbolic:
        fake = placeholder.meta["val"]
        if isinstance(fake, SYMBOLIC):
            node = self.builder.input(name, NUMBER_TYPES[fake.node.pytype], (), ())
            c = OpCall(self.sizes)
            c.origins = tuple(user.name for user in placeholder.users if user.op == "call_function")[:1]
            if not c.origins and self.sizes.is_new(fake.node.expr):  # no operator reads it, so it needs no checks
                self.sizes.scalars[fake.node.expr] = (node, ())
            value = bind_scalar(c, node, fake) if c.origins else Symbolic.of(fake, self.sizes)
            value = value if isinstance(value, Symbolic) else Symbolic(fake.node.expr, fake.node.pytype, self.sizes)
            self.inputs.append((node, Port(name, node.dtype.value, (), ()), value))
            return value
        if is_wrapper(fake):
            raise Refusal(f"the input {name} is a {type(fake).__name__}; only a weight may be a tensor subclass")
        meta = Meta(fake, self.sizes)
        strides = meta.strides if dense_order(*meta.example) is not None else shapes.dense_strides(meta.shape)
        node = self.builder.input(name, meta.dtype, meta.stored_shape, _stored_strides(meta, strides))
        self.inputs.append((node, _port(name, meta, strides), stored(node, meta)))
        return self.inputs[-1][2]

    def read_inputs(self, arguments: Sequence[signature.Argument]) -> None:
        """Fills `operands` with a value for each placeholder, and adds the checks on the inputs' sizes."""
        bind_symbols(self.exported, self.sizes, arguments)
        names = {argument.placeholder: argument.name for argument in arguments}
        for spec in self.exported.graph_signature.input_specs:
            key = spec.arg.name
            fake = self.placeholders[key].meta.get("val")
            if isinstance(fake, torch.Tensor):
                _require_supported(str(spec.target or names.get(key)), fake, self.sizes)
            if spec.kind in _WEIGHTS:
                self.operands[key] = self._weight(str(spec.target), fake)
            elif spec.kind is not InputKind.USER_INPUT:
                what = "has side effects that export orders by a token"
                if spec.kind is InputKind.CUSTOM_OBJ:
                    if isinstance(self.exported.constants.get(str(spec.target)), torch.Generator):
                        raise Refusal("it draws from a torch.Generator of its own: remove that, and call model.seed")
                    what = f"holds the TorchScript object {spec.target}"
                raise Refusal(f"it {what}; an artifact can hold only tensors and numbers")
            else:
                variable = isinstance(fake, (torch.Tensor, *SYMBOLIC))
                self.operands[key] = self._input(names[key], self.placeholders[key]) if variable else fake
        self.log.incidental_guards = incidental_guards(self.exported)
        check_guards(self.exported, OpCall(self.sizes), arguments, self.log.incidental_guards)

    def apply_mutations(self, results: Sequence[OpValue]) -> list[object]:
        """Applies the assignments, and the writes that a functional program returns. Returns the user's results."""
        specs = self.exported.graph_signature
        targets = {s.target or s.arg.name: self.operands[s.arg.name] for s in specs.input_specs}
        outputs, writes = [], self.log.assignments
        for spec, result in zip(specs.output_specs, results, strict=True):
            self.builder.origins = (spec.arg.name,)
            c = OpCall(self.sizes)
            if isinstance(result, Wrapped):
                raise Refusal(f"it returns a {result.kind.__name__}; only a weight may be a tensor subclass")
            if spec.kind is OutputKind.USER_OUTPUT:
                if isinstance(result, Ref):  # its value now, before the writes below
                    whole = spec.arg.name in self.placeholders and not result.reindexing
                    result = Ref.fresh(result.storage.value if whole else result.read(c), result.meta)
                outputs.append(result)
            elif spec.kind.name.endswith("_MUTATION"):
                writes.append((c, targets[str(spec.target)], result.read(c)))
            else:
                raise Refusal(f"the program gives a {spec.kind.name.lower().replace('_', ' ')}; tc compiles inference")
        for c, target, value in writes:
            target.write(c, conform(c, value, target.meta))
        return outputs

    def _with_copy(self, node: Node, origins: tuple[str, ...]) -> Node:
        """Adds the copy that a result needs if it is just an input or a weight, so that it has an origin."""
        if node.args or not isinstance(node.op, g.Input | g.Constant) or not origins:
            return node
        self.builder.origins = origins
        return self.builder.alias(node)

    def outputs(self, results: Sequence[object], names: Sequence[str]) -> list[tuple[g.Output, Port]]:
        specs = [s for s in self.exported.graph_signature.output_specs if s.kind is OutputKind.USER_OUTPUT]
        found = []
        for spec, result, name in zip(specs, results, names, strict=True):
            if isinstance(result, Ref | Symbolic):
                origins = () if spec.arg.name in self.placeholders else (spec.arg.name,)
                self.builder.origins = origins
                node = self._with_copy(as_node(OpCall(self.sizes), result), origins)
                if isinstance(result, Ref):
                    meta = result.meta
                    found.append((g.Output(node, _stored_strides(meta, meta.strides)), _port(name, meta, meta.strides)))
                else:
                    found.append((g.Output(node, ()), Port(name, node.dtype.value, (), ())))
        return found

    def changed_shared_storages(self) -> dict[int, tuple[str, str]]:
        """For each storage that holds several weights and is written, names the written weight and another one."""
        holders: dict[int, list[tuple[str, bool]]] = defaultdict(list)
        for node, ref, tensor in self.weights.values():
            assert isinstance(node.op, g.Constant)
            holders[tensor.untyped_storage().data_ptr()].append((node.op.data.name, ref.storage.value is not node))
        found = {}
        for storage, weights in holders.items():
            written = next((name for name, is_written in weights if is_written), None)
            if storage and written and len(weights) > 1:
                found[storage] = written, next(name for name, _ in weights if name != written)
        return found

    def unchanged_state(self) -> list[str]:
        """Returns the paths of the buffers and the tensor attributes that the program reads and never writes."""
        specs = (s for s in self.exported.graph_signature.input_specs if s.kind in _STATE)
        read = (s for s in specs if is_read(self.placeholders[s.arg.name]))
        tensors = {str(s.target): unwrapped([self.operands[s.arg.name]]) for s in read}
        return [path for path, refs in tensors.items() if not any(ref.storage.writer for ref in refs)]

    def model_tensors(self, written: Collection[Node]) -> tuple[ModelTensor, ...]:
        """Returns the module's tensors. Export lists the unused ones too, and each name of a tied one."""
        found, tables = [], set(self.exported.graph_signature.non_persistent_buffers)
        for key, (node, _, tensor) in self.weights.items():
            assert isinstance(node.op, g.Constant)
            names, dtype = tuple(self.weight_names[key]), str(tensor.dtype).removeprefix("torch.")
            is_saved = not self.saved_names.isdisjoint(names)
            roles = is_saved, node in written, tables.issuperset(names)
            found.append(ModelTensor(names, dtype, tuple(tensor.shape), node.op.data, *roles))
        if self.streams.used:
            found.append(ModelTensor((RANDOM_STATE,), "int64", (2,), self.streams.data, is_saved=False, is_state=True))
        return tuple(found)

    def updates(self) -> list[tuple[Node, Node]]:
        """Returns each input or weight that was written, with its last value."""
        owners = [(node, ref) for node, _, ref in self.inputs] + [(n, ref) for n, ref, _ in self.weights.values()]
        changed = [
            (node, ref.storage) for node, ref in owners if isinstance(ref, Ref) and ref.storage.value is not node
        ]
        updates = [
            (node, self._with_copy(storage.value, storage.writer))
            for node, storage in changed
            if isinstance(storage.value, Node)
        ]
        return [*updates, self.streams.add_update(self.builder)] if self.streams.used else updates


def _with_state(graph: Graph) -> Graph:
    """Returns the graph with each weight that it writes turned from a Constant into a State."""
    renewed = {n: replace(n, op=g.State(n.op.data)) for n, _ in graph.updates if isinstance(n.op, g.Constant)}
    if not renewed:
        return graph
    for node in graph.nodes:
        if any(arg in renewed for arg in node.args):
            renewed[node] = replace(node, args=tuple(renewed.get(arg, arg) for arg in node.args))

    def new(node: Node) -> Node:
        return renewed.get(node, node)

    outputs = tuple(replace(output, node=new(output.node)) for output in graph.outputs)
    return Graph(tuple(map(new, graph.nodes)), graph.inputs, outputs, tuple((new(a), new(b)) for a, b in graph.updates))


def _device(exported: ExportedProgram) -> str:
    values = [node.meta.get("val") for node in exported.graph.nodes]
    return "cuda" if any(isinstance(x, torch.Tensor) and x.device.type == "cuda" for x in values) else "cpu"


def _draws(node: fx.Node) -> bool:
    """A dropout in eval mode, and an attention with no dropout, are tagged as random but draw nothing."""
    if not (isinstance(op := node.target, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags):
        return False
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}
    given = defaults | by_name(op, node.args, node.kwargs)
    return bool(given.get("train", True) and given.get("dropout_p", 1))


def _refuse_draws_after_generator_changes(exported: ExportedProgram) -> None:
    """A second trace loses the record of those changes."""
    is_changed = False
    for node in exported.graph.nodes:
        is_changed |= any(event.kind != "save" for event in node.meta.get(GENERATOR_EVENTS, ()))
        if is_changed and _draws(node):
            raise UnsupportedError(
                f"the model sets a random generator before {place(pre_grad_node(node, node.name, None))}, which tc "
                "cannot follow in a model that also uses torch.vmap. Write that part with broadcasting"
            )


def _without_vmap(exported: ExportedProgram) -> ExportedProgram:
    """Traces the program again if it uses `torch.vmap`, since only that applies the batching rules."""
    batching = {node for node in exported.graph.nodes if node.target is predispatch._add_batch_dim}
    if batching <= block_list_nodes(exported.graph):
        return exported
    _refuse_draws_after_generator_changes(exported)
    batched = exported.run_decompositions({})
    for name in ("_guards_code", "_example_inputs"):
        set_private(batched, name, private(exported, name))
    if notes := notes_of(exported):
        notes.attach_to(batched)
    return batched


def _warn_if_seeded(draws: Sequence[PreGradNode]) -> None:
    if draws:
        warnings.warn(
            f"the model seeds the generator itself, but gets tc's numbers and not PyTorch's, at {place(draws[0])}\n"
            "They are the same in every call. If they must be eager's, draw them once and keep them in a buffer.",
            stacklevel=1,
        )


def _warn_if_training(exported: ExportedProgram, program: Program) -> None:
    """Warns of training mode. tc compiles it faithfully, but it is seldom what was meant."""
    records = {record.name: record for record in program.pre_grad}
    for node in exported.graph.nodes:
        if not isinstance(node.target, OpOverload):
            continue
        given = by_name(node.target, node.args, node.kwargs)
        learns = given.get("running_mean") is not None and (given.get("training") or given.get("use_input_stats"))
        if learns or (given.get("train") and given.get("p")):
            what = "uses each batch's own statistics" if learns else "drops values at random"
            text = f"the model is in training mode, so it {what} at {place(records[node.name])}"
            warnings.warn(f"{text}\nFor inference, call model.eval() before the export.", stacklevel=1)
            return


def import_program(
    exported: ExportedProgram,
    allow_fallback: bool = False,
    pooled: Collection[int] = (),
    random_state: torch.Tensor | None = None,
    operators: Operators | None = None,
) -> Program:
    """Lowers an exported program to the tensor graph, and leaves `exported` as it was.

    It raises one `UnsupportedError` that lists all the calls which cannot be compiled. The weights in each of the
    `pooled` storages become views of one tensor. The functions of one artifact are given the same `random_state`.
    """
    random_state = initial_random_state() if random_state is None else random_state
    with TRACING_LOCK:
        exported = _without_vmap(exported)
        program = _import(exported, allow_fallback, pooled, random_state, OwnOperators(operators or {}))
    _warn_if_training(exported, program)
    return program


def _import(
    exported: ExportedProgram,
    allow_fallback: bool,
    pooled: Collection[int],
    random_state: torch.Tensor,
    own: OwnOperators,
) -> Program:
    importer = _Importer(exported, allow_fallback, pooled, random_state, own)
    log = importer.log
    try:
        arguments = signature.arguments(exported)
        importer.read_inputs(arguments)
        operands = [importer.operands[name] for name in importer.placeholders]
        results = Scope(interpret, log, importer.sizes).run(exported.graph_module, operands)
        log.raise_certain_refusals()
        results = importer.apply_mutations(results)
        if shared := importer.changed_shared_storages():
            if not shared.keys() <= set(pooled):  # import again, with the weights in these storages as one tensor
                return _import(exported, allow_fallback, {*pooled, *shared}, random_state, own)
            written, other = next(iter(shared.values()))
            raise Refusal(
                f"it writes to {written}, whose memory {other} reads in another way: as another dtype, as complex "
                f"numbers or negated. Keep only {written}, and take the other view of it in forward"
            )
        refuse_lost_state(log.nodes, importer.unchanged_state())
        outputs = importer.outputs(results, signature.output_names(exported))
        updates = importer.updates()
        positional, keywords = signature.call_trees(exported, [importer.operands[a.placeholder] for a in arguments])
        result_tree = signature.result_tree(exported, results)
    except Refusal as refusal:
        raise UnsupportedError(f"tc cannot compile this model: {refusal}") from None
    _warn_if_seeded([record for record in log.nodes if record.name in importer.streams.seeded_origins])
    inputs = [node for node, _, _ in importer.inputs]
    graph = importer.builder.finish(inputs, [output for output, _ in outputs], updates)
    graph = _with_state(log.without_dead_refusals(graph))
    updated = {node for node, _ in updates}
    ports = tuple(replace(port, mutated=node in updated) for node, port, _ in importer.inputs)
    computed = {origin for node in graph.walk() for origin in node.origins}
    return Program(
        graph,
        signature.with_optional_ports(
            Signature(ports, tuple(port for _, port in outputs), positional, keywords, result_tree), exported
        ),
        tuple(log.nodes),
        {name: fate for name, fate in log.fates.items() if name not in computed},
        signature.examples(arguments),
        _device(exported),
        tensors=importer.model_tensors(updated),
        needs_grad_mode=needs_grad_mode(exported),
    )

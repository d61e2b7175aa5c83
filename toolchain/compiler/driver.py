"""A build from start to end: export, import, the pipeline, code generation and packaging."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from toolchain.artifact import members
from toolchain.artifact.manifest import QuantizationSummary
from toolchain.compiler.accuracy.choice import Choice, Subject, check_mode
from toolchain.compiler.accuracy.named_layers import FloatGraphs
from toolchain.compiler.codegen.backend import Backend, KernelCode
from toolchain.compiler.codegen.build import cache, native
from toolchain.compiler.codegen.build.ahead import Ahead
from toolchain.compiler.codegen.build.probe import probe_library
from toolchain.compiler.codegen.cpp.backend import CppBackend
from toolchain.compiler.codegen.host.wrapper import PlannedFunction
from toolchain.compiler.codegen.native_operators import check_devices, compile_native_operators
from toolchain.compiler.codegen.sizes import analyse_sizes
from toolchain.compiler.collector import young_collections_only
from toolchain.compiler.dump import Dump
from toolchain.compiler.explain.explained import explained
from toolchain.compiler.explain.slow_operators import warn_of_slow_operators
from toolchain.compiler.export.functions import export_functions
from toolchain.compiler.frontend.functions import import_functions
from toolchain.compiler.ir.graph import Constant, Graph, Node
from toolchain.compiler.ir.plan import Plan
from toolchain.compiler.ir.program import Program
from toolchain.compiler.options import Options, Progress, no_progress
from toolchain.compiler.package import check_writable, package
from toolchain.compiler.passes.history import History
from toolchain.compiler.passes.pack_weights import tied_tables
from toolchain.compiler.passes.quantization.request import Quantization
from toolchain.compiler.pipeline import Compilation, plan_graph, run_pipeline
from toolchain.compiler.planning.linkage import Linkage, joined_plan
from toolchain.compiler.provenance import joined_record, record_provenance, with_relative_paths
from toolchain.compiler.sources.generation.export import ExportedGeneration
from toolchain.compiler.storage.blocks import stored_blocks
from toolchain.compiler.storage.compiled_recipes import RecipeRunner
from toolchain.compiler.target import Target
from toolchain.errors import BuildError
from toolchain.trace.record.origins import Fate
from toolchain.trace.record.record import Provenance


@dataclass(frozen=True)
class Planned:
    """A program as far as it goes without a back end."""

    graph: Graph
    names: Mapping[Node, str]
    plan: Plan
    provenance: Provenance
    float_graphs: FloatGraphs | None = None  # if it was quantised


class _Compiled(NamedTuple):
    functions: Sequence[PlannedFunction]
    code: Mapping[str, KernelCode]
    record: Provenance
    float_graphs: Sequence[FloatGraphs]


def choose_backend(device: str, options: Options, ahead: Ahead | None = None) -> Backend:
    backend = _backend_of(device, options, ahead)
    check_mode(options.quantize, backend.target)
    return backend


def _backend_of(device: str, options: Options, ahead: Ahead | None) -> Backend:
    if device == "cpu":
        return CppBackend(options, ahead)
    if device != "cuda":
        raise BuildError(f"the inputs are on the device {device!r}; tc builds for cpu and cuda")
    from toolchain.compiler.codegen.triton.backend import TritonBackend  # importing Triton takes a second

    return TritonBackend(options)


def plan_program(
    program: Program,
    target: Target,
    dump: Dump | None = None,
    progress: Progress = no_progress,
    history: History | None = None,
    linkage: Linkage | None = None,
    quantization: Quantization | None = None,
) -> Planned:
    progress("Optimising, fusing and planning", 0, 0)
    if history:
        history.begin(program)
    linkage = linkage or Linkage()
    first_handle, start = (
        linkage.handles + 1,
        Compilation(program.graph, target, program.pre_grad, program.node_prefix, linkage, quantization),
    )
    done = run_pipeline(start, dump=dump, history=history)
    # A pass may have removed only a part of a pre-grad node. A merged node stays an origin of the node that it joined.
    present = {name for node in done.graph.walk() for name in node.origins}
    fates = {name: fate for name, fate in done.fates.items() if name not in present or fate is Fate.MERGED}
    record = record_provenance(
        program, done.graph, done.names, {**fates, **program.fates}, done.plan, history, first_handle
    )
    record = explained(record, program, done.names, done.plan, target)
    before = FloatGraphs(program, done.inputs_of["merge_projections"], done.inputs_of["quantize_weights"])
    return Planned(done.graph, done.names, done.plan, record, before if quantization else None)


@cache.in_use()
@young_collections_only()
def build(
    source: Any,
    output: Path,
    options: Options,
    dynamic_shapes: Any = None,
    progress: Progress = no_progress,
    ahead: Ahead | None = None,
    subject: Subject | None = None,
) -> None:
    """`ahead` may have begun on the runtime already. The build closes it before packaging."""
    ahead = ahead or Ahead()
    device = options.device or ("cuda" if (options.arch or "").startswith("sm_") else None)
    backend = choose_backend(device, options, ahead) if device else None  # so that a wrong choice is reported at once
    check_writable(output)
    generation = source if isinstance(source, ExportedGeneration) else None
    subject = subject or Subject()
    if generation:
        subject = replace(subject, tokenizer=partial(generation.files.get, members.TOKENIZER))
    exported = export_functions(generation.programs if generation else source, dynamic_shapes, progress)
    progress("Lowering operators", 0, 0)
    imported = import_functions(exported, options.allow_fallback, options.replaceable, options.operators)
    programs = [with_relative_paths(program, options.source_root) for program in imported.programs]
    backend = backend or choose_backend(
        "cuda" if any(one.device == "cuda" for one in programs) else "cpu", options, ahead
    )
    for program in programs:
        warn_of_slow_operators(program, backend.target.device)
    target = backend.target
    with ahead:
        ahead.start(native.runtime_jobs(target.device, target.machine))
        if isinstance(backend, CppBackend):
            ahead.submit(probe_library, target.machine)
            for program in programs:
                backend.compile_ahead(program.graph)
        description = generation.description if generation else None
        choice = Choice(programs, target, options, description, subject, progress) if options.quantize else None
        if not subject.stores_examples:
            programs = [replace(program, examples=None) for program in programs]
        compiled = _compile(programs, backend, options, choice.request if choice else None, progress, ahead)

    def write(path: Path, summary: QuantizationSummary | None = None, files: Mapping[str, bytes] | None = None) -> None:
        functions, code, record, _ = compiled
        package(path, functions, imported.tensors, backend, code, record, options, progress, generation, summary, files)

    if choice is None:
        write(output)
        return
    while choice.needs_trial:
        with TemporaryDirectory(prefix=".tc-trial-", dir=output.parent) as folder:
            write(Path(folder, "trial.tc"))
            if choice.accepts(Path(folder, "trial.tc")):
                break
        compiled = _compile(programs, backend, options, choice.request, progress, ahead)
    write(output, choice.summary(compiled.float_graphs), choice.files())


def _compile(
    programs: Sequence[Program],
    backend: Backend,
    options: Options,
    quantization: Quantization | None,
    progress: Progress,
    ahead: Ahead,
) -> _Compiled:
    planned = _plan_functions(programs, backend.target, options, quantization, progress)
    functions = [
        PlannedFunction(program, one.plan, analyse_sizes(program, one.plan)) for program, one in zip(programs, planned)
    ]
    if options.tune:
        ahead.shutdown()  # a compiler beside it would disturb the timing
        for function in functions:
            with RecipeRunner((block.data for block in stored_blocks(function.plan)), plan_graph, progress) as runner:
                backend.tune(function.plan, function.sizes, runner.value, progress)
    record = joined_record({program.name: one.provenance for program, one in zip(programs, planned)})
    plan = joined_plan([function.plan for function in functions])
    check_devices(plan, backend.target, record)
    native_code = compile_native_operators(plan, backend.target)
    code = backend.compile(plan, progress, record if options.provenance else None) | native_code
    return _Compiled(functions, code, record, [one.float_graphs for one in planned if one.float_graphs])


def _plan_functions(
    programs: Sequence[Program], target: Target, options: Options, quantization: Quantization | None, progress: Progress
) -> list[Planned]:
    tables = (table.op for program in programs if len(programs) > 1 for table in tied_tables(program.graph))
    linkage = Linkage(frozenset(op.data for op in tables if isinstance(op, Constant)))
    linkage.place_blank_state(dict.fromkeys(x.data for program in programs for x in program.tensors if x.is_state))
    planned = []
    for program in programs:
        dump = Dump(options.dump / program.name if options.dump and len(programs) > 1 else options.dump)
        history = History() if options.provenance == 2 else None
        planned.append(plan_program(program, target, dump, progress, history, linkage, quantization))
    return planned

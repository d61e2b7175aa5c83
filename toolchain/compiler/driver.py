"""A build from start to end: export, import, the pipeline, code generation and packaging."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from toolchain.compiler.codegen.backend import Backend
from toolchain.compiler.codegen.build import cache, native
from toolchain.compiler.codegen.build.probe import probe_library
from toolchain.compiler.codegen.cpp.backend import CppBackend
from toolchain.compiler.codegen.sizes import analyse_sizes
from toolchain.compiler.collector import young_collections_only
from toolchain.compiler.dump import Dump
from toolchain.compiler.explain.explained import explained
from toolchain.compiler.explain.slow_operators import warn_of_slow_operators
from toolchain.compiler.export.export import export_program
from toolchain.compiler.frontend.importer import import_program
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.ir.plan import Plan
from toolchain.compiler.ir.program import Program
from toolchain.compiler.options import Options, Progress, no_progress
from toolchain.compiler.package import check_writable, package
from toolchain.compiler.passes.history import History
from toolchain.compiler.pipeline import Compilation, run_pipeline
from toolchain.compiler.provenance import record_provenance, with_relative_paths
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


def choose_backend(device: str, options: Options) -> Backend:
    if device == "cpu":
        return CppBackend(options)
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
) -> Planned:
    progress("Optimising, fusing and planning", 0, 0)
    if history:
        history.begin(program)
    done = run_pipeline(Compilation(program.graph, target, program.pre_grad), dump=dump, history=history)
    # A pass may have removed only a part of a pre-grad node. A merged node stays an origin of the node that it joined.
    present = {name for node in done.graph.walk() for name in node.origins}
    fates = {name: fate for name, fate in done.fates.items() if name not in present or fate is Fate.MERGED}
    record = record_provenance(program, done.graph, done.names, {**fates, **program.fates}, done.plan, history)
    return Planned(done.graph, done.names, done.plan, explained(record, program, done.names, done.plan, target))


@cache.in_use()
@young_collections_only()
def build(
    source: Any, output: Path, options: Options, dynamic_shapes: Any = None, progress: Progress = no_progress
) -> None:
    device = options.device or ("cuda" if (options.arch or "").startswith("sm_") else None)
    backend = choose_backend(device, options) if device else None  # so that a wrong choice is reported at once
    check_writable(output)
    if not isinstance(source, ExportedProgram):
        progress("Exporting", 0, 0)
    exported = export_program(source, dynamic_shapes)
    progress("Lowering operators", 0, 0)
    program = with_relative_paths(import_program(exported, options.allow_fallback), options.source_root)
    backend = backend or choose_backend(program.device, options)
    warn_of_slow_operators(program, backend.target.device)
    with ThreadPoolExecutor(1) as pool:
        # The runtime depends on no model, so it compiles into the cache meanwhile. Packaging reports any failure.
        for job in native.runtime_jobs(backend.target.device, backend.target.machine):
            pool.submit(native.compile_object, *job)
        if backend.target.device == "cpu":
            pool.submit(probe_library, backend.target.machine)
        history = History() if options.provenance == 2 else None
        planned = plan_program(program, backend.target, Dump(options.dump), progress, history)
    if options.tune:
        backend.tune(planned.plan, analyse_sizes(program, planned.plan), progress)
    code = backend.compile(planned.plan, progress, planned.provenance if options.provenance else None)
    package(output, program, planned.plan, backend, code, planned.provenance, options, progress)

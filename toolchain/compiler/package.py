"""The last stage: links the wrapper, the kernels and the runtime, and writes the artifact and its trace folder."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from msgspec.structs import replace

from toolchain.artifact import members
from toolchain.artifact.atomic import Drafts
from toolchain.artifact.manifest import QuantizationSummary
from toolchain.artifact.tensor_files.formats import RawTensor, encode_safetensors
from toolchain.artifact.weight_table import WeightTable, with_checksum
from toolchain.artifact.writer import ArtifactWriter
from toolchain.compiler.codegen.backend import Backend, KernelCode
from toolchain.compiler.codegen.build import native
from toolchain.compiler.codegen.build.probe import probe_library
from toolchain.compiler.codegen.host.wrapper import PlannedFunction, checksum_places, generate_wrapper
from toolchain.compiler.explain.instruction_table import instruction_table
from toolchain.compiler.explain.library_lines import annotate_library
from toolchain.compiler.ir.data import tensor_bytes
from toolchain.compiler.ir.program import ModelTensor, Port
from toolchain.compiler.make_manifest import make_manifest
from toolchain.compiler.make_recipes import make_recipes
from toolchain.compiler.options import Options, Progress, no_progress
from toolchain.compiler.pipeline import plan_graph
from toolchain.compiler.planning.linkage import joined_plan
from toolchain.compiler.planning.table import buffer_table
from toolchain.compiler.sources.generation.export import ExportedGeneration
from toolchain.compiler.storage.block_maker import BlockMaker
from toolchain.compiler.storage.blocks import named_tensors, named_weights, stored_blocks, weight_blocks, weight_chunks
from toolchain.compiler.storage.preparation import PreparationCompiler
from toolchain.compiler.target import Target
from toolchain.errors import BuildError
from toolchain.trace.record.folder import Trace, trace_folder
from toolchain.trace.record.json_io import encode
from toolchain.trace.record.record import Provenance

# The wrapper runs once per call and is mostly a list of calls, so optimising it would only slow the build.
_WRAPPER_FLAGS = ("-O0", "-fwrapv", "-w")


def package(
    output: Path,
    functions: Sequence[PlannedFunction],
    tensors: Sequence[ModelTensor],
    backend: Backend,
    code: Mapping[str, KernelCode],
    record: Provenance,
    options: Options,
    progress: Progress = no_progress,
    generation: ExportedGeneration | None = None,
    quantization: QuantizationSummary | None = None,
    files: Mapping[str, bytes] | None = None,
) -> None:
    """Writes `output` and its trace folder, both whole or not at all. `files` are further members."""
    output, plan = Path(output), joined_plan([function.plan for function in functions])
    saved = [tensor for tensor in tensors if tensor.is_saved]
    blocks, stored = weight_blocks(stored_blocks(plan), saved), named_tensors(plan, tensors, options.replaceable)
    objects = [path for kernel in code.values() for path in kernel.objects]
    if options.replaceable:
        objects += PreparationCompiler(saved, backend.target, plan_graph).compile(list(blocks), progress)
    progress("Packaging", 0, 0)
    wrapper = generate_wrapper(functions, plan, backend, code, stored)
    manifest = make_manifest(functions, plan, stored, backend, code, record if options.provenance else None, options)
    trace = Trace(record, wrapper, {name: kernel.source for name, kernel in code.items()})
    manifest = replace(manifest, build_id=trace.build_id, quantization=quantization)
    if generation:
        manifest = replace(manifest, generation=generation.description)
    generated = {name: code[name] for name in plan.kernels}
    has_table = options.provenance or options.replaceable
    with _writing(output), ThreadPoolExecutor(1) as pool, ArtifactWriter(output) as writer:
        library = pool.submit(_build_library, wrapper, list(code.values()), objects, backend.target)
        named = pool.submit(named_weights, saved if has_table else [])
        runs_here = options.replaceable and backend.target.machine in (None, os.uname().machine)
        with BlockMaker(stored_blocks(plan), blocks if runs_here else {}, saved, library.result, plan_graph) as maker:
            weights_crc32 = writer.add_aligned(members.WEIGHTS, weight_chunks(plan, maker.bytes_of))
        writer.add(members.MANIFEST, encode(manifest))
        writer.add(members.HEADER, (native.RUNTIME_FOLDER / members.HEADER).read_bytes())
        writer.add(members.BUFFERS, encode(buffer_table(plan)))
        for name, data in {**(generation.files if generation else {}), **(files or {})}.items():
            writer.add(name, data)
        if manifest.device == "cpu":
            writer.add(members.PROBE, probe_library(backend.target.machine))
        for number, (program, _, _) in enumerate(functions):
            if program.examples is not None:
                writer.add(members.examples_of(number), _examples(program.signature.inputs, program.examples))
        if options.provenance:
            writer.add(members.PROVENANCE, trace.record_json)
            writer.add(members.WRAPPER, wrapper.encode())
            writer.add(members.RECIPES, make_recipes(plan, code))
        for kernel in manifest.kernels:
            if kernel.source is not None:
                writer.add(kernel.source, code[kernel.name].source.encode())
        image, debug_file, addresses = annotate_library(library.result(), generated, record)
        places = tuple(checksum_places(image, len(functions)))
        if has_table:
            writer.add(members.WEIGHT_TABLE, encode(WeightTable(named.result(), tuple(blocks.values()), places)))
        writer.add(members.LIBRARY, with_checksum(image, places, weights_crc32), executable=True)
        if debug_file and options.provenance:
            writer.add(members.DEBUG_FILE, debug_file)
        if addresses:
            writer.add(members.ADDRESSES, encode(addresses))
        if instructions := instruction_table(image, code, record):
            writer.add(members.INSTRUCTIONS, encode(instructions))
        for name, data in trace.files(trace.build_id).items():
            writer.add_beside(trace_folder(output) / name, data)


def check_writable(output: Path) -> None:
    """Raises a BuildError if the artifact or its trace folder could not be written, so that no build is wasted."""
    with _writing(output), Drafts() as drafts:
        drafts.open(output)
        drafts.open(trace_folder(output) / "trace.log")
        drafts.abandon()


@contextmanager
def _writing(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(f"cannot write {output} and its trace folder: {error.strerror or error}") from error


def _build_library(wrapper: str, kernels: Sequence[KernelCode], others: Sequence[Path], target: Target) -> bytes:
    flags = dict.fromkeys(flag for kernel in kernels for flag in kernel.flags)
    folders = dict.fromkeys(folder for kernel in kernels for folder in kernel.include_dirs)
    wrapper_job = native.Job(wrapper, (*_WRAPPER_FLAGS, *flags), tuple(folders), target.machine)
    objects = native.compile_objects([wrapper_job, *native.runtime_jobs(target.device, target.machine)])
    link_flags = [flag for own in dict.fromkeys(kernel.link_flags for kernel in kernels) for flag in own]
    return native.link_library([*objects, *others], target.machine, link_flags)


def _examples(ports: Sequence[Port], tensors: Sequence[torch.Tensor]) -> bytes:
    by_name = {
        port.name: RawTensor(port.dtype, tuple(tensor.shape), tensor_bytes(tensor))
        for port, tensor in zip(ports, tensors, strict=True)
    }
    return b"".join(encode_safetensors(by_name))

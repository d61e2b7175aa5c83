"""The last stage: links the wrapper, the kernels and the runtime, and writes the artifact and its trace folder."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from toolchain.artifact import members
from toolchain.artifact.atomic import Drafts
from toolchain.artifact.tensor_files.formats import RawTensor, encode_safetensors
from toolchain.artifact.writer import ArtifactWriter
from toolchain.compiler.codegen.backend import Backend, KernelCode
from toolchain.compiler.codegen.build import native
from toolchain.compiler.codegen.build.probe import probe_library
from toolchain.compiler.codegen.host.wrapper import generate_wrapper, seal_library
from toolchain.compiler.codegen.sizes import analyse_sizes
from toolchain.compiler.explain.instruction_table import instruction_table
from toolchain.compiler.explain.library_lines import annotate_library
from toolchain.compiler.ir.plan import ALIGNMENT, Plan, Space
from toolchain.compiler.ir.program import Port, Program
from toolchain.compiler.make_manifest import make_manifest
from toolchain.compiler.make_recipes import make_recipes
from toolchain.compiler.options import Options, Progress, no_progress
from toolchain.compiler.planning.table import buffer_table
from toolchain.compiler.target import Target
from toolchain.errors import BuildError, InternalError
from toolchain.trace.record.folder import Trace, trace_folder
from toolchain.trace.record.json_io import encode
from toolchain.trace.record.record import Provenance

# The wrapper runs once per call and is mostly a list of calls, so optimising it would only slow the build.
_WRAPPER_FLAGS = ("-O0", "-fwrapv", "-w")


def package(
    output: Path,
    program: Program,
    plan: Plan,
    backend: Backend,
    code: Mapping[str, KernelCode],
    record: Provenance,
    options: Options,
    progress: Progress = no_progress,
) -> None:
    """Writes `output` and its trace folder, both whole or not at all."""
    output = Path(output)
    progress("Packaging", 0, 0)
    sizes = analyse_sizes(program, plan)
    wrapper = generate_wrapper(program, plan, sizes, backend, code)
    manifest = make_manifest(program, plan, sizes, backend, code, record if options.provenance else None, options)
    trace = Trace(record, wrapper, {name: code[name].source for name in plan.kernels})
    manifest = replace(manifest, build_id=trace.build_id)
    with _writing(output), ThreadPoolExecutor(1) as pool, ArtifactWriter(output) as writer:
        library = pool.submit(_build_library, wrapper, [code[name] for name in plan.kernels], backend.target)
        weights_crc32 = writer.add_aligned(members.WEIGHTS, _weight_chunks(plan))
        writer.add(members.MANIFEST, encode(manifest))
        writer.add(members.HEADER, (native.RUNTIME_FOLDER / members.HEADER).read_bytes())
        writer.add(members.BUFFERS, encode(buffer_table(plan)))
        if manifest.device == "cpu":
            writer.add(members.PROBE, probe_library(backend.target.machine))
        if program.examples is not None:
            writer.add(members.EXAMPLES, _examples(program.signature.inputs, program.examples))
        if options.provenance:
            writer.add(members.PROVENANCE, trace.record_json)
            writer.add(members.WRAPPER, wrapper.encode())
            writer.add(members.RECIPES, make_recipes(plan, code))
        for kernel in manifest.kernels:
            if kernel.source is not None:
                writer.add(kernel.source, code[kernel.name].source.encode())
        sealed = seal_library(library.result(), weights_crc32)
        image, debug_file, addresses = annotate_library(sealed, code, record)
        writer.add(members.LIBRARY, image, executable=True)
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


def _build_library(wrapper: str, kernels: Sequence[KernelCode], target: Target) -> bytes:
    flags = dict.fromkeys(flag for kernel in kernels for flag in kernel.flags)
    folders = dict.fromkeys(folder for kernel in kernels for folder in kernel.include_dirs)
    wrapper_job = native.Job(wrapper, (*_WRAPPER_FLAGS, *flags), tuple(folders), target.machine)
    objects = native.compile_objects([wrapper_job, *native.runtime_jobs(target.device, target.machine)])
    return native.link_library([*objects, *(path for kernel in kernels for path in kernel.objects)], target.machine)


def _tensor_bytes(tensor: torch.Tensor) -> memoryview:
    """Returns a tensor's bytes in row-major order. A contiguous tensor on the CPU is not copied."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided((dense.numel(),), (1,))
    return (flat.view(torch.uint8).numpy() if dense.numel() else np.empty(0, np.uint8)).data


def _weight_chunks(plan: Plan) -> Iterator[bytes | memoryview]:
    """Yields the contents of weights.bin: the weights, and then the initial state at the next aligned offset."""
    state_start = (plan.weight_bytes + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
    written = 0
    for space, start, length in ((Space.WEIGHT, 0, plan.weight_bytes), (Space.STATE, state_start, plan.state_bytes)):
        placed = {}
        for buffer, offset in plan.offsets.items():
            if buffer.space is space and buffer.data is not None and buffer.data.numel():
                assert isinstance(offset, int)
                placed[start + offset] = buffer.data
        for offset in sorted(placed):
            data = _tensor_bytes(placed[offset])
            if offset < written or offset + len(data) > start + length:
                raise InternalError(
                    f"the {space} buffer at byte {offset - start} overlaps another or runs past the end"
                )
            yield bytes(offset - written)
            yield data
            written = offset + len(data)
        yield bytes(start + length - written)
        written = start + length


def _examples(ports: Sequence[Port], tensors: Sequence[torch.Tensor]) -> bytes:
    by_name = {
        port.name: RawTensor(port.dtype, tuple(tensor.shape), _tensor_bytes(tensor))
        for port, tensor in zip(ports, tensors, strict=True)
    }
    return b"".join(encode_safetensors(by_name))

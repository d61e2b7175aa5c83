"""The last stage: links the wrapper, the kernels and the runtime, and writes the artifact and its trace folder."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import numpy as np
import orjson
import torch
from msgspec.structs import replace

from toolchain.artifact import limits, manifest, members
from toolchain.artifact.atomic import Drafts
from toolchain.artifact.tensor_files.formats import RawTensor, encode_safetensors
from toolchain.artifact.writer import ArtifactWriter
from toolchain.compiler.codegen.backend import Backend, KernelCode
from toolchain.compiler.codegen.build import native
from toolchain.compiler.codegen.build.probe import probe_library
from toolchain.compiler.codegen.host.sizes import SizeBindings, analyse_sizes
from toolchain.compiler.codegen.host.wrapper import generate_wrapper, seal_library
from toolchain.compiler.codegen.triton.compile.versions import needed_driver
from toolchain.compiler.ir.plan import ALIGNMENT, Callback, Launch, Plan, Space
from toolchain.compiler.ir.program import Port, Program, Tree
from toolchain.compiler.ir.sym import Sym
from toolchain.compiler.options import Options, Progress, no_progress
from toolchain.compiler.planning.table import buffer_table
from toolchain.compiler.target import Target
from toolchain.errors import BuildError, InternalError, UnsupportedError
from toolchain.runtime.abi import ABI_VERSION
from toolchain.runtime.cuda_driver import OLDEST_DRIVER
from toolchain.trace.record.folder import Trace, trace_folder
from toolchain.trace.record.formulas import Size
from toolchain.trace.record.json_io import encode
from toolchain.trace.record.launch import Launch as ManifestLaunch
from toolchain.trace.record.record import Provenance
from toolchain.version import VERSION

_SUFFIXES = {"cpp": "cpp", "triton": "py"}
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
    described = _manifest(program, plan, sizes, backend, code, record if options.provenance else None, options)
    trace = Trace(record, wrapper, {name: code[name].source for name in plan.kernels})
    described = replace(described, build_id=trace.build_id)
    with _writing(output), ThreadPoolExecutor(1) as pool, ArtifactWriter(output) as writer:
        library = pool.submit(_build_library, wrapper, [code[name] for name in plan.kernels], backend.target)
        weights_crc32 = writer.add_aligned(members.WEIGHTS, _weight_chunks(plan))
        writer.add(members.MANIFEST, encode(described))
        writer.add(members.HEADER, (native.RUNTIME_FOLDER / members.HEADER).read_bytes())
        writer.add(members.BUFFERS, encode(buffer_table(plan)))
        if described.device == "cpu":
            writer.add(members.PROBE, probe_library(backend.target.machine))
        if program.examples is not None:
            writer.add(members.EXAMPLES, _examples(program.signature.inputs, program.examples))
        if options.provenance:
            writer.add(members.PROVENANCE, trace.record_json)
            writer.add(members.WRAPPER, wrapper.encode())
        for kernel in described.kernels:
            if kernel.source is not None:
                writer.add(kernel.source, code[kernel.name].source.encode())
        writer.add(members.LIBRARY, seal_library(library.result(), weights_crc32), executable=True)
        for name, data in trace.files(trace.build_id).items():
            writer.add_beside(trace_folder(output) / name, data)


def check_writable(output: Path) -> None:
    """Finds out before a build whether it could be stored."""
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
    own = native.Job(wrapper, (*_WRAPPER_FLAGS, *flags), tuple(folders), target.machine)
    objects = native.compile_objects([own, *native.runtime_jobs(target.device, target.machine)])
    return native.link_library([*objects, *(path for kernel in kernels for path in kernel.objects)], target.machine)


def _raw(tensor: torch.Tensor) -> memoryview:
    """The row-major bytes of a tensor, with no copy if it is already so."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    flat = dense.as_strided((dense.numel(),), (1,))
    return (flat.view(torch.uint8).numpy() if dense.numel() else np.empty(0, np.uint8)).data


def _weight_chunks(plan: Plan) -> Iterator[bytes | memoryview]:
    """The weights, and then the state's initial values from the next multiple of the alignment."""
    state_start = -(-plan.weight_bytes // ALIGNMENT) * ALIGNMENT
    written = 0
    for space, start, length in ((Space.WEIGHT, 0, plan.weight_bytes), (Space.STATE, state_start, plan.state_bytes)):
        placed = {}
        for buffer, offset in plan.offsets.items():
            if buffer.space is space and buffer.data is not None and buffer.data.numel():
                assert isinstance(offset, int)
                placed[start + offset] = buffer.data
        for offset in sorted(placed):
            data = _raw(placed[offset])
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
    pairs = zip(ports, tensors, strict=True)
    return b"".join(encode_safetensors({p.name: RawTensor(p.dtype, tuple(t.shape), _raw(t)) for p, t in pairs}))


def _size(e: Sym) -> Size:
    return e if isinstance(e, int) else str(e)


def _port(port: Port) -> manifest.Port:
    shape, strides = tuple(map(_size, port.shape)), tuple(map(_size, port.strides))
    return manifest.Port(port.name, port.dtype, shape, strides, port.mutated, port.optional, port.default)


def _survives_json(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_survives_json, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or isinstance(value, str) or (isinstance(value, int) and -(2**63) <= value < 2**64)


def _stored_tree(tree: Tree, depth: int = 0) -> manifest.Tree:
    """Returns the structure of an argument or a result in a form that JSON can hold, or raises an UnsupportedError."""
    if depth > limits.NESTING:
        raise UnsupportedError(f"the model's arguments or results are nested deeper than {limits.NESTING} levels")
    value = tree.get("value")
    if isinstance(value, float):
        if math.isfinite(value):
            return {"kind": "constant", "value": float(value)}
        if math.isnan(value):  # JSON would store this, and an infinity, as null
            return {"kind": "constant", "float": "nan"}
        return {"kind": "constant", "float": "inf" if value > 0 else "-inf"}
    for item in (value, *tree.get("keys", ())):
        if not _survives_json(item):
            raise UnsupportedError(
                f"the model's arguments or results hold the constant or key {item!r}, which an artifact cannot store: "
                "use strings and numbers of at most 64 bits"
            )
    stored = cast(manifest.Tree, dict(tree))
    if "items" in tree:
        stored["items"] = [_stored_tree(item, depth + 1) for item in tree["items"]]
    return stored


def _bound(value: float) -> int | None:
    return int(value) if abs(value) < 2**63 - 1 else None


def _launch(
    site: Launch | Callback, sizes: SizeBindings, backend: Backend, record: Provenance | None
) -> ManifestLaunch:
    launch = site if isinstance(site, Launch) else None
    return ManifestLaunch(
        key=site.key,
        name=site.name,
        handle=site.handle,
        kind=launch.kernel.kind.value if launch else "fallback",
        modules=tuple(record.modules(record.launch(site.handle))) if record else (),
        flops=sizes.example(site.flops),
        bytes=sizes.example(site.bytes),
        grid=tuple(map(sizes.example, backend.grid(launch))) if launch else (),
        after=site.after,
        refusals=launch.refusals if launch and record else (),
    )


def _manifest(
    program: Program,
    plan: Plan,
    sizes: SizeBindings,
    backend: Backend,
    code: Mapping[str, KernelCode],
    record: Provenance | None,
    options: Options,
) -> manifest.Manifest:
    """`record` is None at provenance level 0."""
    signature, target = program.signature, backend.target
    fallbacks = sorted({orjson.loads(site.call)["op"] for site in plan.sites() if isinstance(site, Callback)})
    tools = {tool: version for kernel in code.values() for tool, version in kernel.tools.items()}
    driver = needed_driver(tools["ptxas"]) if "ptxas" in tools else OLDEST_DRIVER
    return manifest.Manifest(
        format_version=manifest.FORMAT_VERSION,
        abi_version=ABI_VERSION,
        producer={"toolchain": VERSION, "torch": str(torch.__version__), **tools},
        device=target.device,
        arch=target.arch,
        machine=target.machine or os.uname().machine,
        tf32=target.tf32,
        math=options.math,
        quantize=options.quantize,
        cuda_driver=str(driver) if target.device == "cuda" else None,
        provenance=options.provenance,
        needs_pytorch=bool(fallbacks),
        fallback_ops=tuple(fallbacks),
        symbols=tuple(
            manifest.Symbol(a.name, _bound(a.lo), _bound(a.hi), sizes.examples[a.name], a in sizes.from_data)
            for a in sizes.symbols
        ),
        inputs=tuple(map(_port, signature.inputs)),
        outputs=tuple(map(_port, signature.outputs)),
        positional=tuple((name, _stored_tree(tree)) for name, tree in signature.positional),
        keywords=tuple((name, _stored_tree(tree)) for name, tree in signature.keywords),
        result=_stored_tree(signature.result),
        arena_bytes=sizes.example(plan.arena_bytes),
        arena_formula=_size(plan.arena_bytes),
        weight_bytes=plan.weight_bytes,
        state_bytes=plan.state_bytes,
        launches=tuple(_launch(site, sizes, backend, record) for site in plan.sites()),
        kernels=tuple(
            manifest.Kernel(
                name,
                code[name].language,
                f"{members.SOURCES}/{name}.{_SUFFIXES[code[name].language]}" if record else None,
                dict(code[name].details),
            )
            for name in plan.kernels
        ),
    )

"""Describes a compiled program in the terms of the artifact's manifest."""

import math
import os
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import cast

import orjson
import torch
from msgspec.structs import replace

from toolchain.artifact import limits, manifest, members
from toolchain.compiler.codegen.backend import Backend, KernelCode
from toolchain.compiler.codegen.host.wrapper import PlannedFunction, StoredTensors
from toolchain.compiler.codegen.sizes import SizeBindings
from toolchain.compiler.codegen.triton.compile.versions import needed_driver
from toolchain.compiler.explain.precision import precision_of
from toolchain.compiler.ir.plan import External, Launch, Opaque, Plan, calls_pytorch
from toolchain.compiler.ir.program import Port, Program, Tree
from toolchain.compiler.ir.sym import Sym
from toolchain.compiler.options import Options
from toolchain.errors import UnsupportedError
from toolchain.runtime.abi import ABI_VERSION
from toolchain.runtime.cuda_driver import OLDEST_DRIVER
from toolchain.trace.record.formulas import Size
from toolchain.trace.record.launch import Launch as ManifestLaunch
from toolchain.trace.record.record import Provenance
from toolchain.version import VERSION

_SUFFIXES = {"cpp": "cpp", "triton": "py"}


def make_manifest(
    functions: Sequence[PlannedFunction],
    plan: Plan,
    stored: StoredTensors,
    backend: Backend,
    code: Mapping[str, KernelCode],
    record: Provenance | None,
    options: Options,
) -> manifest.Manifest:
    """Returns the manifest, with no build id yet. `plan` is the joined one, and `record` is None at level 0."""
    target = backend.target
    first_handles = accumulate((len(function.plan.sites()) for function in functions), initial=1)
    described = tuple(map(_function, functions, first_handles))
    fallbacks = sorted({orjson.loads(site.call)["op"] for site in plan.sites() if calls_pytorch(site)})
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
        **described[0].signature(),
        functions=described,
        state=tuple(
            manifest.StateBuffer(port.name, port.dtype, cast(tuple[int, ...], port.shape)) for port, _ in stored.states
        ),
        replaceable=stored.is_replaceable,
        needs_grad_mode=any(function.program.needs_grad_mode for function in functions),
        weight_bytes=plan.weight_bytes,
        state_bytes=plan.state_bytes,
        launches=tuple(_launch(site, one.sizes, backend, record) for one in functions for site in one.plan.sites()),
        kernels=tuple(
            manifest.Kernel(
                name,
                code[name].language,
                f"{members.SOURCES}/{name}.{_SUFFIXES[code[name].language]}" if record else None,
                dict(code[name].details),
            )
            for name in code
        ),
    )


def _function(function: PlannedFunction, first_handle: int) -> manifest.Function:
    program, plan, sizes = function
    return replace(
        describe_call(program, sizes),
        arena_bytes=sizes.example(plan.arena_bytes),
        arena_formula=_size(plan.arena_bytes),
        first_handle=first_handle,
        launch_count=len(plan.sites()),
    )


def describe_call(program: Program, sizes: SizeBindings) -> manifest.Function:
    """Returns how to call the program, as a function that has no launches yet."""
    signature = program.signature
    return manifest.Function(
        name=program.name,
        symbols=tuple(
            manifest.Symbol(one.name, _bound(one.lo), _bound(one.hi), sizes.examples[one.name], one in sizes.from_data)
            for one in sizes.symbols
        ),
        inputs=tuple(map(_port, signature.inputs)),
        outputs=tuple(map(_port, signature.outputs)),
        positional=tuple((name, _stored_tree(tree)) for name, tree in signature.positional),
        keywords=tuple((name, _stored_tree(tree)) for name, tree in signature.keywords),
        result=_stored_tree(signature.result),
        arena_bytes=0,
        arena_formula=0,
        first_handle=1,
        launch_count=0,
    )


def _size(size: Sym) -> Size:
    return size if isinstance(size, int) else str(size)


def _port(port: Port) -> manifest.Port:
    shape, strides = tuple(map(_size, port.shape)), tuple(map(_size, port.strides))
    return manifest.Port(port.name, port.dtype, shape, strides, port.mutated, port.optional, port.default)


def _fits_json(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_fits_json, value))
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
        if not _fits_json(item):
            raise UnsupportedError(
                f"the model's arguments or results hold the constant or key {item!r}, which an artifact cannot store: "
                "use strings and numbers of at most 64 bits"
            )
    stored = cast(manifest.Tree, dict(tree))
    if "items" in tree:
        stored["items"] = [_stored_tree(item, depth + 1) for item in tree["items"]]
    return stored


def _bound(value: float) -> int | None:
    """Returns None for a bound that does not limit a 64-bit size."""
    return int(value) if abs(value) < 2**63 - 1 else None


def _launch(
    site: Launch | External, sizes: SizeBindings, backend: Backend, record: Provenance | None
) -> ManifestLaunch:
    launch = site if isinstance(site, Launch) else None
    costliest = record.costliest_node(record.launch(site.handle)) if record else None
    return ManifestLaunch(
        key=site.key,
        name=site.name,
        handle=site.handle,
        kind=launch.kernel.kind.value if launch else site.code.kind if isinstance(site, Opaque) else "fallback",
        modules=tuple(record.modules(record.launch(site.handle))) if record else (),
        flops=sizes.example(site.flops),
        bytes=sizes.example(site.bytes),
        grid=tuple(map(sizes.example, backend.grid(site))) if isinstance(site, Launch | Opaque) else (),
        after=site.after,
        refusals=launch.refusals if launch and record else (),
        precision=precision_of(launch.kernel) if launch else None,
        backward=bool(costliest and costliest.backward),
    )

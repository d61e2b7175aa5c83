"""The CUDA back end: Triton kernels, compiled to cubins that the model's library embeds."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from toolchain.compiler.codegen.backend import KernelCode
from toolchain.compiler.codegen.c_syntax import c_list
from toolchain.compiler.codegen.native import compile_object
from toolchain.compiler.codegen.triton.contraction import workspace_bytes
from toolchain.compiler.codegen.triton.cubins import Cubin, Request, compile_cubins
from toolchain.compiler.codegen.triton.emit import Source, emit, reports_failures
from toolchain.compiler.codegen.triton.gpu import Gpu, find_gpu
from toolchain.compiler.codegen.triton.heuristics import Choice, choose, shrink, varying_rows
from toolchain.compiler.codegen.triton.schedule import Schedule, extent
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.loops import Kernel, Kind, Role
from toolchain.compiler.ir.plan import Launch
from toolchain.compiler.ir.sym import Atom, Shape
from toolchain.compiler.options import Options, Progress
from toolchain.compiler.target import Target
from toolchain.errors import InternalError


@dataclass(frozen=True)
class Variant:
    """A kernel under one of its schedules."""

    choice: Choice
    source: Source
    cubin: Cubin


class TritonBackend:
    def __init__(self, options: Options) -> None:
        self._gpu, self._tf32 = find_gpu(options.arch), options.tf32
        self._variants: dict[Kernel, list[Variant]] = {}

    @property
    def target(self) -> Target:
        gpu = self._gpu
        return Target("cuda", gpu.arch, panel=0, min_rows=gpu.processors, split_length=16384, tf32=self._tf32)

    def compile(self, kernels: Mapping[str, Kernel], progress: Progress) -> dict[str, KernelCode]:
        slowest_first = sorted(kernels, key=lambda name: kernels[name].kind not in (Kind.ATTENTION, Kind.CONTRACTION))
        wanted = [(name, choice) for name in slowest_first for choice in choose(kernels[name], self._gpu, self._tf32)]
        variants: dict[str, list[Variant]] = {name: [] for name in kernels}
        for (name, _), variant in zip(wanted, self._compile_to_fit(kernels, wanted, progress)):
            variants[name].append(variant)
        self._variants.update({kernels[name]: variants[name] for name in kernels})
        embedded = compile_object(_embedding(kernels, variants))
        return {
            name: KernelCode(
                language="triton",
                source=_shown_source(name, kernels[name], variants[name]),
                declaration=f"extern const tc::CudaKernel {name};",
                objects=(embedded,),
                details=_details(name, variants[name]),
            )
            for name in kernels
        }

    def integers(self, launch: Launch) -> Shape:
        """The sizes, then the number of blocks under whichever schedule those sizes select."""
        *smaller, last = self._variants[launch.kernel]
        grid = last.source.grid
        for variant in reversed(smaller):
            selected = sym.le(varying_rows(launch.kernel), int(variant.choice.most_rows))
            grid = selected * variant.source.grid + (1 - selected) * grid
        return (*launch.sizes, sym.substitute(grid, {f"n{i}": size for i, size in enumerate(launch.sizes)}))

    def _compile_to_fit(
        self, kernels: Mapping[str, Kernel], wanted: Sequence[tuple[str, Choice]], progress: Progress
    ) -> list[Variant]:
        """Only Triton knows how much shared memory a schedule takes. One that takes too much is shrunk and retried."""
        sources = [emit(kernels[name], choice.schedule) for name, choice in wanted]
        requests = [request_for(s, _entry(name), c.schedule, self._gpu) for (name, c), s in zip(wanted, sources)]
        variants = [
            Variant(c, s, cubin) for (_, c), s, cubin in zip(wanted, sources, compile_cubins(requests, progress))
        ]
        retries: dict[int, tuple[str, Choice]] = {}
        for i, ((name, choice), variant) in enumerate(zip(wanted, variants)):
            if variant.cubin.shared_bytes > self._gpu.shared_bytes:
                smaller = shrink(choice.schedule)
                if smaller is None or kernels[name].kind not in (Kind.ATTENTION, Kind.CONTRACTION):
                    raise InternalError(f"{name} needs more shared memory than {self._gpu.arch} has: {choice.schedule}")
                retries[i] = (name, replace(choice, schedule=smaller))
        if retries:
            for i, variant in zip(retries, self._compile_to_fit(kernels, list(retries.values()), progress)):
                variants[i] = variant
        return variants


def request_for(source: Source, entry: str, schedule: Schedule, gpu: Gpu) -> Request:
    return Request(source.module(entry), entry, source.signature, schedule.warps, schedule.stages, gpu.capability)


def _entry(name: str) -> str:
    """The function's name in the cubin. It leaves out the kernel's number, so that other builds can reuse the cubin."""
    return re.sub(r"_\d+$", "", name)


def _shown_source(name: str, kernel: Kernel, variants: Sequence[Variant]) -> str:
    parts = []
    for variant in variants:
        schedule, limit = variant.choice.schedule, variant.choice.most_rows
        note = f"# {variant.source.grid} programs of {schedule.warps} warps, {schedule.stages} pipeline stages"
        if variant is not variants[-1]:
            note += f"; launched if {varying_rows(kernel)} <= {limit}"
        parts.append(f"{note}\n{variant.source.module(name)}")
    return "\n\n".join(parts)


def _details(name: str, variants: Sequence[Variant]) -> dict[str, int | str]:
    """Of a kernel with several schedules, the figures of the one for the most rows."""
    cubin = variants[-1].cubin
    return {
        "entry": _entry(name),
        "schedules": len(variants),
        "block": cubin.threads,
        "registers": cubin.registers,
        "shared_bytes": cubin.shared_bytes,
        "spilled_bytes": cubin.spilled_bytes,
    }


def _workspace(kernel: Kernel, choice: Choice) -> int:
    schedule = choice.schedule
    if schedule.split == 1:
        return 0
    batch, columns = (sym.bounds(extent(kernel.with_role(role)))[1] for role in (Role.PARALLEL, Role.COLUMN))
    tiles = int(batch) * math.ceil(choice.most_rows / schedule.rows) * math.ceil(columns / schedule.columns)
    return workspace_bytes(kernel, schedule, tiles * schedule.split)


def _spell_in_c(atom: Atom, args: Sequence[str]) -> str:
    forms = {"div": "tc::floor_div({}, {})", "mod": "tc::floor_mod({}, {})", "max": "tc::maximum({}, {})"}
    return f"n[{atom.name[1:]}]" if atom.name else forms.get(atom.kind, "({} >= 0)").format(*args)


def _embedding(kernels: Mapping[str, Kernel], variants: Mapping[str, Sequence[Variant]]) -> str:
    """C++ that holds every cubin, and defines each kernel's name as cuda_device.h describes."""
    lines = ['#include "cuda_device.h"']
    slot = 0
    for name, kernel in kernels.items():
        records = []
        for variant in variants[name]:
            cubin, choice, image = variant.cubin, variant.choice, f"tc_cubin_{slot}"
            path = "".join(f"\\\\{byte:03o}" for byte in bytes(cubin.path))
            lines += [
                f'asm(".pushsection .rodata\\n.balign 64\\n{image}: .incbin \\"{path}\\"\\n.byte 0\\n.popsection");',
                f'extern "C" __attribute__((visibility("hidden"))) const unsigned char {image}[];',
            ]
            limit = "INT64_MAX" if variant is variants[name][-1] else choice.most_rows
            fields = (image, slot, limit, cubin.threads, cubin.shared_bytes, _workspace(kernel, choice))
            records.append(c_list((*fields, int(choice.schedule.overlap))))
            slot += 1
        rows = "nullptr"
        if len(records) > 1:
            rows = f"[](const int64_t* n) -> int64_t {{ return {sym.render(varying_rows(kernel), _spell_in_c)}; }}"
        lines += [
            f"static constexpr tc::Cubin {name}_cubins[] = {{{', '.join(records)}}};",
            f"extern constexpr tc::CudaKernel {name} = "
            f'{{"{_entry(name)}", {name}_cubins, {len(records)}, {rows}, {int(reports_failures(kernel))}}};',
        ]
    return "\n".join(lines) + "\n"

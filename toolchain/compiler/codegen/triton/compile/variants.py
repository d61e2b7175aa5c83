"""A kernel under one schedule: its source and its cubin."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from toolchain.compiler.codegen.triton.compile.cubins import Cubin, Request, compile_cubins
from toolchain.compiler.codegen.triton.emit.contraction import uses_workspace, workspace_bytes
from toolchain.compiler.codegen.triton.emit.dependent_launch import Start
from toolchain.compiler.codegen.triton.emit.kernel import Source, emit
from toolchain.compiler.codegen.triton.scheduling.cublaslt import library_product
from toolchain.compiler.codegen.triton.scheduling.estimates import typical
from toolchain.compiler.codegen.triton.scheduling.gpu import Gpu
from toolchain.compiler.codegen.triton.scheduling.heuristics import Choice, shrink
from toolchain.compiler.codegen.triton.scheduling.schedule import SPLIT_TILES, Schedule, extent
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.loops import Kernel, Kind, Role
from toolchain.compiler.options import Progress
from toolchain.errors import InternalError

_ROOMY_WARPS = 4  # with all their registers, these leave half of the register file to the next launch

Wanted = tuple[str, Kernel, Choice]  # the kernel's name comes first


@dataclass(frozen=True)
class Variant:
    entry: str
    kernel: Kernel
    choice: Choice
    source: Source
    cubin: Cubin

    @property
    def workspace_bytes(self) -> int:
        kernel, schedule = self.kernel, self.choice.schedule
        if schedule.split == 1:
            return 4 * SPLIT_TILES if uses_workspace(kernel, schedule) else 0
        if kernel.kind is Kind.ATTENTION:
            return workspace_bytes(kernel, schedule, int(sym.bounds(self.source.grid)[1]))
        batch, columns = (sym.bounds(extent(kernel.with_role(role)))[1] for role in (Role.PARALLEL, Role.COLUMN))
        tiles = int(batch) * math.ceil(self.choice.most_rows / schedule.rows) * math.ceil(columns / schedule.columns)
        return workspace_bytes(kernel, schedule, tiles * schedule.split)

    @property
    def scratch_bytes(self) -> int:
        return self.cubin.scratch_bytes * self.choice.schedule.programs

    def start(self, gpu: Gpu) -> Start:
        """Returns how the launch may overlap the one before it.

        A launch of very many programs that use no matrix units streams through memory, and needs the L1 cache.
        """
        schedule = self.choice.schedule
        if not schedule.overlap:
            return Start.AFTER
        if self.kernel.kind in (Kind.CONTRACTION, Kind.ATTENTION) and schedule.rows > 1:
            return Start.EARLY_SPREAD
        streams = schedule.strip > 1 or typical(self.kernel, self.source.grid) > 8 * gpu.processors
        return Start.EARLY if streams else Start.EARLY_BESIDE

    @property
    def library(self) -> tuple[int, ...] | None:
        """The fields of the `LibraryProduct` that takes the cubin's place wherever cuBLASLt is installed."""
        rank = self.choice.schedule.library
        product = library_product(self.kernel) if rank >= 0 else None
        return None if product is None else (*product, rank)


def request_for(source: Source, entry: str, schedule: Schedule, gpu: Gpu) -> Request:
    warps = math.ceil(min(sym.bounds(source.grid)[1], 2**31) / gpu.processors) * schedule.warps  # of a multiprocessor
    has_room = warps <= _ROOMY_WARPS and not schedule.consumers
    return Request(
        source.module(entry), entry, source.signature, schedule.warps, schedule.stages, gpu.capability, has_room
    )


def compile_variants(wanted: Sequence[Wanted], gpu: Gpu, progress: Progress, lenient: bool = False) -> list[Variant]:
    """Emits and compiles each kernel under its schedule. If `lenient`, those that do not compile are left out."""
    entries = [re.sub(r"_\d+$", "", name) for name, _, _ in wanted]  # unnumbered, so that other builds share the cubin
    sources = [emit(kernel, choice.schedule) for _, kernel, choice in wanted]
    requests = [request_for(s, entry, choice.schedule, gpu) for s, entry, (*_, choice) in zip(sources, entries, wanted)]
    cubins = compile_cubins(requests, progress, lenient)
    return [
        Variant(entry, kernel, choice, source, cubin)
        for entry, (_, kernel, choice), source, cubin in zip(entries, wanted, sources, cubins)
        if cubin
    ]


def compile_to_fit(wanted: Sequence[Wanted], gpu: Gpu, progress: Progress) -> list[Variant]:
    """Compiles the variants, and retries with a smaller schedule any that needs too much shared memory.

    Only Triton's compiler knows how much a schedule takes.
    """
    variants = compile_variants(wanted, gpu, progress)
    retries: dict[int, Wanted] = {}
    for i, ((name, kernel, choice), variant) in enumerate(zip(wanted, variants, strict=True)):
        if variant.cubin.shared_bytes > gpu.shared_bytes:
            has_other = choice.schedule.consumers or choice.schedule.streamed
            smaller = shrink(choice.schedule) or (choice.general if has_other else None)
            if smaller is None or kernel.kind not in (Kind.ATTENTION, Kind.CONTRACTION):
                raise InternalError(f"{name} needs more shared memory than {gpu.arch} has: {choice.schedule}")
            retries[i] = (name, kernel, replace(choice, schedule=smaller))
    if retries:
        for i, variant in zip(retries, compile_to_fit(list(retries.values()), gpu, progress)):
            variants[i] = variant
    return variants

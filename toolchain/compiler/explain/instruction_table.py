"""Lists where each cubin lies in a CUDA model's library, with its launches and its statements, for the sampler."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from toolchain.artifact.instructions import InstructionTable, KernelTable
from toolchain.compiler.codegen.backend import KernelCode
from toolchain.trace.record.record import Provenance


def instruction_table(library: bytes, code: Mapping[str, KernelCode], record: Provenance) -> InstructionTable | None:
    handles = defaultdict(list)
    for launch in record.launches:
        handles[launch.name].append(launch.handle)
    kernels, end = [], 0
    for name, kernel in code.items():
        cubins = []
        for image, table in kernel.cubin_lines:  # the library holds them in this order
            start = library.index(image, end)
            end = start + len(image)
            cubins.append(replace(table, image=(start, end)))
        if cubins:
            kernels.append(KernelTable(handles[name], cubins))
    return InstructionTable(kernels) if kernels else None

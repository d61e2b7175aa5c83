"""Cubins of opaque Triton launches. Each is compiled as the one call in a kernel that takes what the runtime passes."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from toolchain.compiler.codegen.backend import KernelCode
from toolchain.compiler.codegen.build import cache
from toolchain.compiler.codegen.build.native import compile_object
from toolchain.compiler.codegen.host.c_syntax import c_list, embedded_file
from toolchain.compiler.codegen.triton.compile import variants
from toolchain.compiler.codegen.triton.compile.cubins import Cubin, Request
from toolchain.compiler.codegen.triton.compile.versions import needed_driver, triton_version
from toolchain.compiler.codegen.triton.emit.operators import signature_type
from toolchain.compiler.codegen.triton.scheduling.gpu import Gpu
from toolchain.compiler.codegen.tuning.tuning_file import Winner, unsuitable
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.opaque import TritonCode, TritonConfig
from toolchain.compiler.ir.plan import Opaque, Plan
from toolchain.compiler.ir.sym import Shape
from toolchain.compiler.options import Progress
from toolchain.errors import BuildError, InternalError


@dataclass(frozen=True)
class _UserRequest(Request):
    fuses_multiply_add: bool = True
    most_registers: int | None = None

    @property
    def options(self) -> dict[str, int | bool]:
        """Triton's defaults, so that the kernel rounds as it does in eager."""
        registers = {"maxnreg": self.most_registers} if self.most_registers else {}
        chosen = {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": self.fuses_multiply_add}
        return chosen | registers


@dataclass(frozen=True)
class UserVariant:
    config: TritonConfig
    request: Request
    cubin: Cubin

    def grid(self, launch: Opaque) -> Shape:
        return tuple(sym.substitute(e, shapes.bind(launch.sizes, "n")) for e in self.config.grid)

    @property
    def scratch_bytes(self) -> int:
        return self.cubin.scratch_bytes * math.prod(e for e in self.config.grid if isinstance(e, int))

    def misfit(self, gpu: Gpu) -> str | None:
        """Says why it cannot be launched, if it cannot."""
        if self.cubin.shared_bytes > gpu.shared_bytes:
            return f"it needs {self.cubin.shared_bytes} bytes of shared memory, and there are {gpu.shared_bytes}"
        if self.cubin.scratch_bytes and sym.names(*self.config.grid):
            return "it makes tensor descriptors, for which its grid must not depend on a dynamic size"
        return None


def triton_launches(plan: Plan) -> list[tuple[Opaque, TritonCode]]:
    return [(site, site.code) for site in plan.opaque_launches().values() if isinstance(site.code, TritonCode)]


def _request(launch: Opaque, code: TritonCode, config: TritonConfig, gpu: Gpu) -> Request:
    signature = [
        (f"{prefix}{k}", "*i1" if buffer.dtype is DType.BOOL else f"*{signature_type(buffer.dtype)}")
        for prefix, buffers in (("in", launch.inputs), ("out", launch.outputs))
        for k, buffer in enumerate(buffers)
    ]
    signature += [(f"n{k}", kind) for k, kind in enumerate(code.size_types)]
    entry = re.sub(r"_\d+$", "", launch.name)
    arguments = "".join(f"        {name}={text},\n" for name, text in (*code.arguments, *config.constants))
    head = f"def {entry}({', '.join(name for name, _ in signature)}):"
    module = f"{code.module}\n\n@tc_triton.jit\n{head}\n    {code.name}(\n{arguments}    )\n"
    schedule = (config.warps, config.stages, gpu.capability)
    return _UserRequest(
        module, entry, tuple(signature), *schedule, False, code.fuses_multiply_add, config.most_registers
    )


def compile_configs(
    wanted: Sequence[tuple[Opaque, TritonCode, TritonConfig]], gpu: Gpu, progress: Progress
) -> list[UserVariant | None]:
    """Gives None for each that does not compile or does not fit the GPU."""
    requests = [_request(*one, gpu) for one in wanted]
    cubins = variants.compile_cubins(requests, progress, True)
    made = (cubin and UserVariant(config, r, cubin) for (*_, config), r, cubin in zip(wanted, requests, cubins))
    return [variant if variant and not variant.misfit(gpu) else None for variant in made]


def tuning_key(launch: Opaque, code: TritonCode, gpu: Gpu) -> str:
    requests = [_request(launch, code, config, gpu) for config in code.configs]
    return cache.content_key(gpu.arch, json.dumps([(request.module, request.settings()) for request in requests]))


def choose_variants(plan: Plan, gpu: Gpu, winners: Mapping[str, Winner], progress: Progress) -> dict[str, UserVariant]:
    """Returns, by name, the config that won a timing, or else the first that compiles and fits."""
    launches, chosen = triton_launches(plan), {}
    options = {launch.name: list(code.configs) for launch, code in launches}
    for launch, code in launches:
        if winner := winners.get(key := tuning_key(launch, code, gpu)):
            if winner.schedule.get("config") not in range(len(code.configs)):
                raise unsuitable(key, winner)
            options[launch.name] = [code.configs[int(winner.schedule["config"])]]
    while waiting := [(launch, code) for launch, code in launches if launch.name not in chosen]:
        wanted = [(launch, code, options[launch.name].pop(0)) for launch, code in waiting]
        for (launch, code, config), variant in zip(wanted, compile_configs(wanted, gpu, progress)):
            if variant:
                chosen[launch.name] = variant
            elif not options[launch.name]:
                reason = _reason(_request(launch, code, config, gpu), config, gpu, progress)
                raise BuildError(f"the model's Triton kernel {code.name} does not compile for {gpu.arch}: {reason}")
    return chosen


def _reason(request: Request, config: TritonConfig, gpu: Gpu, progress: Progress) -> str | None:
    try:
        (cubin,) = variants.compile_cubins([request], progress)
    except InternalError as error:
        return str(error).removeprefix("generated Triton does not compile; ")
    return UserVariant(config, request, cubin).misfit(gpu) if cubin else None


def embed_variants(chosen: Mapping[str, UserVariant], first_slot: int, gpu: Gpu) -> dict[str, KernelCode]:
    """The library's cubins are counted through, and `first_slot` of them come before these."""
    lines = ['#include "cuda/device.h"']
    for slot, (name, variant) in enumerate(chosen.items(), first_slot):
        cubin, image = variant.cubin, f"tc_cubin_{slot}"
        memory, driver = (cubin.shared_bytes, 0, variant.scratch_bytes), needed_driver(cubin.ptxas).number
        record = c_list((image, slot, "INT64_MAX", cubin.threads, *memory, "tc::Start::kAfter", "nullptr", driver))
        lines += [
            *embedded_file(image, cubin.path),
            f"static constexpr tc::Cubin {name}_cubin = {record};",
            f'extern constexpr tc::CudaKernel {name} = {{"{variant.request.entry}", &{name}_cubin, 1, nullptr, 0, 3}};',
        ]
    objects = (compile_object("\n".join(lines), machine=gpu.host_machine),) if chosen else ()
    return {
        name: KernelCode(
            language="triton",
            source=variant.request.module,
            declaration=f"extern const tc::CudaKernel {name};",
            objects=objects,
            details={"entry": variant.request.entry, "schedules": 1, **variant.cubin.figures()},
            tools={"triton": triton_version(), "ptxas": variant.cubin.ptxas},
        )
        for name, variant in chosen.items()
    }

"""C++ that holds every cubin, and defines each kernel's name as cuda/device.h describes."""

from collections.abc import Mapping, Sequence

from toolchain.compiler.codegen.build.cache import content_key
from toolchain.compiler.codegen.host.c_syntax import c_expr, c_list
from toolchain.compiler.codegen.triton.compile.variants import Variant
from toolchain.compiler.codegen.triton.compile.versions import needed_driver
from toolchain.compiler.codegen.triton.emit.kernel import reports_failures
from toolchain.compiler.codegen.triton.scheduling.gpu import Gpu
from toolchain.compiler.codegen.triton.scheduling.heuristics import varying_rows


def embed_cubins(kernels: Mapping[str, Sequence[Variant]], gpu: Gpu) -> str:
    lines = ['#include "cuda/device.h"']
    slot = 0
    for name, variants in kernels.items():
        records = []
        for variant in variants:
            cubin, image, library = variant.cubin, f"tc_cubin_{slot}", "nullptr"
            path = "".join(f"\\\\{byte:03o}" for byte in bytes(cubin.path))
            lines += [
                # The object is cached by this text, which must therefore change whenever the file does.
                f"// {content_key(cubin.path.read_bytes())}",
                f'asm(".pushsection .rodata\\n.balign 64\\n{image}: .incbin \\"{path}\\"\\n.byte 0\\n.popsection");',
                f'extern "C" __attribute__((visibility("hidden"))) const unsigned char {image}[];',
            ]
            if variant.library:
                library = f"&product_{slot}"
                lines.append(f"static constexpr tc::LibraryProduct product_{slot} = {c_list(variant.library)};")
            limit = "INT64_MAX" if variant is variants[-1] else variant.choice.most_rows
            memory = (cubin.shared_bytes, variant.workspace_bytes, variant.scratch_bytes)
            start = f"tc::Start({variant.start(gpu).value})"
            driver = needed_driver(cubin.ptxas).number
            records.append(c_list((image, slot, limit, cubin.threads, *memory, start, library, driver)))
            slot += 1
        kernel, rows = variants[0].kernel, "nullptr"
        if len(records) > 1:
            count = c_expr(varying_rows(kernel), lambda size: size.removeprefix("n"))
            rows = f"[](const int64_t* size) -> int64_t {{ using namespace tc; return {count}; }}"
        lines += [
            f"static constexpr tc::Cubin {name}_cubins[] = {{{', '.join(records)}}};",
            f"extern constexpr tc::CudaKernel {name} = "
            f'{{"{variants[0].entry}", {name}_cubins, {len(records)}, {rows}, {int(reports_failures(kernel))}}};',
        ]
    return "\n".join(lines) + "\n"

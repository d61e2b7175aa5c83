"""Builds the library with which a profile measures the processor and samples kernels. It depends on no model."""

from toolchain.compiler.codegen.build import cache, native

_FOLDER = native.RUNTIME_FOLDER.parent / "probe"


def probe_library(machine: str | None = None) -> bytes:
    source = '#include "probe.cpp"\n#include "sampler.cpp"\n'
    compiled = native.compile_object(source, ("-O2", "-ffp-contract=fast"), (_FOLDER,), machine)
    key = cache.content_key(compiled.name)
    return cache.get_or_make(
        "probes", key, ".so", lambda path: path.write_bytes(native.link_library([compiled], machine))
    ).read_bytes()

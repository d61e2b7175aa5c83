"""Builds the small library with which a profile measures the processor's ceilings. It depends on no model."""

from toolchain.compiler.codegen.build import cache, native

_SOURCE = native.RUNTIME_FOLDER.parent / "probe" / "probe.cpp"


def probe_library(machine: str | None = None) -> bytes:
    flags = ("-O2", "-ffp-contract=fast")
    compiled = native.compile_object(_SOURCE.read_text(encoding="utf-8"), flags, machine=machine)
    key = cache.content_key(compiled.name)
    return cache.get_or_make(
        "probes", key, ".so", lambda path: path.write_bytes(native.link_library([compiled], machine))
    ).read_bytes()

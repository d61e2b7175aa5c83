"""Compiles the C and C++ files of custom operators. What goes wrong in them is reported as the user's to mend."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from toolchain.compiler.codegen.backend import KernelCode
from toolchain.compiler.codegen.build import cache, native
from toolchain.compiler.codegen.cpp.machines import MACHINES
from toolchain.compiler.codegen.host.native_adapter import adapter
from toolchain.compiler.ir.opaque import NativeCode, TritonCode
from toolchain.compiler.ir.plan import Opaque, Plan
from toolchain.compiler.target import Target
from toolchain.errors import BuildError, InternalError, UnsupportedError
from toolchain.trace.record.record import Provenance

_CPP_FLAGS = ("-fexceptions", "-frtti", "-fthreadsafe-statics")
_STATIC_LIBRARY = "-static-libstdc++"

# An exception must not reach the runtime, which is compiled without them.
_PRELUDE = """#include "tc_operator.h"
#include "{source}"
#ifdef __cpp_exceptions
#include <exception>
#define TC_GUARDED(call_it) try {{ return call_it; }} \\
  catch (const std::exception& error) {{ return tc_fail(call, "%s", error.what()); }} \\
  catch (...) {{ return tc_fail(call, "it threw an exception"); }}
#else
#define TC_GUARDED(call_it) return call_it;
#endif
"""
_ENTRY = """#ifdef __cplusplus
extern "C"
#endif
int32_t {entry}(const tc_operator_call* call) {{
  int32_t (*const function)(const tc_operator_call*) = {function};
  TC_GUARDED(function(call))
}}
"""


def check_devices(plan: Plan, target: Target, record: Provenance) -> None:
    """Refuses an opaque launch whose code is for the other device."""
    for launch in plan.opaque_launches().values():
        code = launch.code
        if isinstance(code, NativeCode | TritonCode) and code.device != target.device:
            frame = record.line(record.launch(launch.handle))
            place = f" at {frame.file}:{frame.line} ({frame.text})" if frame else ""
            raise UnsupportedError(
                f"the model calls {code.name}{place}, which is written for {code.device}, but this build is for "
                f"{target.device}. Build with --device {code.device}, or define the operator for {target.device} in "
                "`operators`"
            )


def compile_native_operators(plan: Plan, target: Target) -> dict[str, KernelCode]:
    """Returns the code of each such launch, by name. A file is compiled once, however many operators it has."""
    by_file: dict[Path, list[tuple[Opaque, NativeCode]]] = defaultdict(list)
    for launch in plan.opaque_launches().values():
        if isinstance(launch.code, NativeCode):
            by_file[launch.code.source].append((launch, launch.code))
    compiled: dict[str, KernelCode] = {}
    for path, launches in by_file.items():
        text = _text(path)
        codes = list(dict.fromkeys(code for _, code in launches))
        if len({(code.flags, code.include_dirs) for code in codes}) > 1:
            raise BuildError(
                f"the operators in {path} have different `flags` or `include_dirs`, but a file is compiled once. "
                "Give them the same, or give each a file of its own that includes this one"
            )
        keys = {code.name: cache.content_key(text, code.name, *code.flags)[:16] for code in codes}
        entries = {name: f"tc_operator_{key}" for name, key in keys.items()}
        source = _PRELUDE.format(source=path) + "".join(_ENTRY.format(entry=e, function=f) for f, e in entries.items())
        own_flags = tuple(flag for flags in dict.fromkeys(code.link_flags for code in codes) for flag in flags)
        shared = KernelCode("cpp", text, "", (_compile(source, codes, target),), link_flags=own_flags)
        for launch, code in launches:
            declaration, details = adapter(launch, entries[code.name]), {"entry": code.name, "file": path.name}
            compiled[launch.name] = replace(shared, declaration=declaration, details=dict(details))
    more = _further_link_flags(list(compiled.values()), list(by_file), target) if compiled else ()
    return {name: replace(code, link_flags=(*code.link_flags, *more)) for name, code in compiled.items()}


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise BuildError(f"cannot read {path}, the source of a custom operator: {error.strerror}") from error


def _complaint(error: InternalError) -> str:
    return str(error).partition("\n")[2]


def _compile(source: str, codes: Sequence[NativeCode], target: Target) -> Path:
    path = codes[0].source
    is_c = path.suffix == ".c"
    flags = [
        *("-O3", "-ffp-contract=off", f"-ffile-prefix-map={path.parent}/="),
        *(("-Werror=implicit-function-declaration", "-Werror=incompatible-pointer-types") if is_c else _CPP_FLAGS),
        *(MACHINES[target.arch].flags if target.device == "cpu" else ()),
        *codes[0].flags,
    ]
    try:
        return native.compile_object(source, flags, codes[0].include_dirs, target.machine, "c" if is_c else "c++")
    except InternalError as error:
        wanted = " and ".join(f"`int32_t {code.name}(const tc_operator_call* call)`" for code in codes)
        raise BuildError(f"{path}, which must define {wanted}, does not compile:\n{_complaint(error)}") from None


def _further_link_flags(codes: Sequence[KernelCode], paths: Sequence[Path], target: Target) -> tuple[str, ...]:
    """Links the operators alone. They take their own copy of the C++ library, if this machine has one to copy."""
    objects = [path for code in codes for path in code.objects]
    flags = [flag for own in dict.fromkeys(code.link_flags for code in codes) for flag in own]
    for more in ((_STATIC_LIBRARY,), ()):
        try:
            native.link_library(objects, target.machine, [*flags, *more])
            return more
        except InternalError as error:
            complaint = _complaint(error)
    raise BuildError(
        f"the custom operators in {', '.join(map(str, paths))} do not link. Name the libraries that they need in "
        f"`link_flags`, and make a function static if two files define it:\n{complaint}"
    )

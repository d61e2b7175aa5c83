"""The C interface may only grow. frozen/vN.h is the header as it was at ABI version N, and is never edited."""

import re
from pathlib import Path

import pytest

from toolchain.compiler.codegen.build import native

FROZEN = sorted((Path(__file__).parent / "frozen").glob("v*.h"))
HEADER = (native.RUNTIME_FOLDER / "tc_model.h").read_text()


def declarations(header):
    """What a caller can depend on, by name: a macro, a constant, a type, a function, or a structure's fields."""
    text = re.sub(r"/\*.*?\*/", " ", header, flags=re.DOTALL)
    found = {name: value.strip() for name, value in re.findall(r"^#define (\w+) (.*)", text, re.MULTILINE)}
    text = " ".join(re.sub(r'^(#.*|extern "C" \{)$', "", text, flags=re.MULTILINE).split())
    for constants in re.findall(r"enum \{(.*?)\}", text):
        found |= {name.strip(): value.strip() for name, value in (c.split("=") for c in constants.split(","))}
    for name, fields in re.findall(r"typedef struct (\w+) \{(.*?)\}", text):
        found[name] = [field.strip() for field in fields.split(";")[:-1]]
    for statement in re.findall(r"(?:TC_API|typedef|static inline) [^;{]*(?:;|\) \{)", text):
        found[re.search(r"(\w+)[(;]", statement)[1]] = statement
    return found


def breaches(frozen, current):
    old, new = declarations(frozen), declarations(current)
    old_version, new_version = int(old.pop("TC_ABI_VERSION")), int(new.pop("TC_ABI_VERSION"))
    may_grow = {name for name, fields in old.items() if fields[0] == "size_t size" and name in new}
    broken = [name for name in old if old[name] != (new[name][: len(old[name])] if name in may_grow else new.get(name))]
    return broken or ["TC_ABI_VERSION"] * (new_version < old_version + (old != new))


@pytest.mark.parametrize("frozen", FROZEN, ids=lambda path: path.name)
def test_the_header_keeps_every_frozen_declaration(frozen):
    assert breaches(frozen.read_text(), HEADER) == []


def test_this_version_is_frozen():
    assert f"v{declarations(HEADER)['TC_ABI_VERSION']}.h" in [path.name for path in FROZEN]


@pytest.mark.parametrize(
    ("old", "new", "broken"),
    [
        ("TC_ERROR_MEMORY = 6", "TC_ERROR_MEMORY = 9", ["TC_ERROR_MEMORY"]),
        ("#define TC_MAX_RANK 16", "#define TC_MAX_RANK 32", ["TC_MAX_RANK"]),
        ("typedef int32_t tc_dtype", "typedef int64_t tc_dtype", ["tc_dtype"]),
        ("char message[1000];", "char message[1000]; int more;", ["tc_error"]),
        ("int32_t threads; ", "int32_t more; int32_t threads; ", ["tc_create_options"]),
        ("int64_t count, double", "int32_t count, double", ["tc_profiler"]),
        ("tc_model_reset(", "tc_model_clear(", ["tc_model_reset"]),
        ("tc_tensor tc_contiguous(void*", "tc_tensor tc_contiguous(char*", ["tc_contiguous"]),
        ("} tc_run_options;", "int more; } tc_run_options;", []),
        ("TC_RUN_WAIT = 1", "TC_RUN_WAIT = 1, TC_RUN_MORE = 2", []),
    ],
)
def test_each_kind_of_change_is_judged(old, new, broken):
    changed = HEADER.replace(old, new)
    assert breaches(HEADER, changed) == (broken or ["TC_ABI_VERSION"])
    assert breaches(HEADER, changed.replace("#define TC_ABI_VERSION ", "#define TC_ABI_VERSION 1")) == broken

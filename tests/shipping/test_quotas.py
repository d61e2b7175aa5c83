"""A build and a model keep to their control group's share of the processors."""

import os

import pytest

from toolchain.compiler.codegen.build import native
from toolchain.compiler.codegen.build.processors import available_processors
from toolchain.runtime.abi import load_image

VERSION_1 = {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}

# The runtime's own count, on 64 processors, with /proc and /sys looked up in the working folder.
RUNTIME = """
#include <sched.h>
#include <stdio.h>
#include <string.h>
#define fopen(path, mode) fopen(&(path)[1], mode)
#define sched_getaffinity(process, size, mask) (memset(mask, 0, size), memset(mask, 255, 8), 0)
#include "common/checksum.cpp"
#include "common/host_memory.cpp"
#include "cpu/pool.cpp"
bool tc::fail(tc_error*, tc_status, const char*, ...) { return false; }
int64_t tc::maximum(int64_t a, int64_t b) { return a > b ? a : b; }
extern "C" __attribute__((visibility("default"))) int tc_model_processors() { return tc::available_processors(); }
"""


@pytest.fixture(scope="module")
def runtime():
    return load_image(native.link_library([native.compile_object(RUNTIME)]))


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/a", {}, 64),
        ("5:memory:/x\n4:cpu,cpuacct:/not/visible", VERSION_1, 3),
        ("4:cpu:/", VERSION_1 | {"cpu/cpu.cfs_quota_us": "-1"}, 64),
        ("4:cpuset:/", VERSION_1, 64),
    ],
)
def test_the_tightest_quota_counts(tmp_path, monkeypatch, runtime, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_processors(tmp_path) == expected
    monkeypatch.chdir(tmp_path)
    assert runtime.tc_model_processors() == expected

"""A build keeps to its control group's share of the processors."""

import os

import pytest

from toolchain.compiler.codegen.build.processors import available_processors

VERSION_1 = {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}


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
def test_the_tightest_quota_counts(tmp_path, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_processors(tmp_path) == expected

"""However a build ends, it loses nothing."""

import errno
import json
import os
import subprocess
import sys
import threading

import pytest
import torch

import toolchain
from tests.shipping.crashes import contents
from tests.support import ROOT, export
from toolchain.artifact import atomic
from toolchain.compiler.codegen.build import cache, native


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    command = [sys.executable, "-m", "tests.shipping.crashes", tmp_path_factory.mktemp("crashes")]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def whole(ending, build):
    return {"ending": ending, "artifact": build, "trace": build, "trace_accepted": True, "litter": 0}


def test_a_kill_at_any_step(endings):
    *killed, last = endings["kill"]
    assert last == whole("finished", "new") and killed[0] == whole("killed", "old") and len(killed) > 10
    for left in killed:
        assert left["artifact"] in ("old", "new")
        # Between two renames the trace folder is of neither build, and that is detected.
        assert left["trace_accepted"] == (left["trace"] == left["artifact"])


def test_ctrl_c_at_any_step(endings):
    *interrupted, last = endings["interrupt"]
    assert last == whole("finished", "new")
    assert all(left in (whole("interrupted", "old"), whole("interrupted", "new")) for left in interrupted), interrupted
    assert {left["artifact"] for left in interrupted} == {"old", "new"}


def test_a_disk_that_fills_at_any_byte(endings):
    assert endings["full"] == [whole("refused", "old")] * 5


def test_two_builds_share_a_cache_and_an_output(endings):
    assert all(
        left in (whole("finished finished", "old"), whole("finished finished", "new")) for left in endings["race"]
    )


@pytest.fixture(scope="module")
def program():
    return export(torch.neg, (torch.ones(3),))


@pytest.fixture
def earlier(tmp_path):
    """An output folder with a build in it, which must be the same after the test."""
    folder = tmp_path / "out"
    toolchain.build(export(torch.abs, (torch.ones(3),)), folder / "m.tc")
    before = contents(folder)
    yield folder / "m.tc"
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo 'cannot execute cc1plus' >&2; exit 1", "does not work:\ncannot execute cc1plus\n.*install g++"),
        ("exit 0", "does not work:\nit reported success, but wrote nothing"),
        ("kill -KILL $$", "was stopped: Killed"),
        ("echo 'No space left on device' >&2; exit 1", "failed:\nNo space left on device"),
    ],
)
def test_a_failing_compiler_is_not_a_bug_in_tc(program, earlier, tmp_path, monkeypatch, script, message):
    compiler = tmp_path / "broken++"
    compiler.write_text(f"#!/bin/sh\n{script}\n")
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    with pytest.raises(toolchain.BuildError, match=message.replace("+", r"\+")):
        toolchain.build(program, earlier)


def test_a_missing_compiler_says_what_to_install(program, earlier, tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("platform.freedesktop_os_release", lambda: {"ID": "rocky", "ID_LIKE": "rhel centos"})
    with pytest.raises(toolchain.BuildError, match=r"install g\+\+ \(`dnf install gcc-c\+\+`\) or clang\+\+"):
        toolchain.build(program, earlier)
    with pytest.raises(toolchain.BuildError, match=r"apt install g\+\+-riscv64-linux-gnu.* CXX_RISCV64"):
        native.find_compiler("riscv64")


def test_wrong_compiler_flags_are_named(program, earlier, monkeypatch):
    for flags, message in (("-include no-such.h", "does not work with TC_CXXFLAGS"), ("'", "TC_CXXFLAGS cannot")):
        monkeypatch.setenv("TC_CXXFLAGS", flags)
        with pytest.raises(toolchain.BuildError, match=message):
            toolchain.build(program, earlier)


def test_a_disk_that_fills_in_the_trace_folder(program, earlier, monkeypatch):
    finish = atomic._Draft.finish

    def fail(draft):
        if draft.path.name == "trace.log":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        finish(draft)

    monkeypatch.setattr(atomic._Draft, "finish", fail)
    with pytest.raises(toolchain.BuildError, match=r"m\.tc and its trace folder: No space left"):
        toolchain.build(program, earlier)


def test_an_output_that_cannot_be_written_is_refused_before_the_export(tmp_path):
    (tmp_path / "m.trace").write_text("notes")
    with pytest.raises(toolchain.BuildError, match=r"m\.trace is a file, not a folder"):
        toolchain.build("no model at all", tmp_path / "m.tc")
    with pytest.raises(toolchain.BuildError, match="does not exist"):
        toolchain.build("no model at all", tmp_path / "new" / "folders" / "m.tc")
    assert os.listdir(tmp_path) == ["m.trace"]


@pytest.mark.parametrize("nameless", [True, False])
def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path, monkeypatch, nameless):
    if not nameless:
        monkeypatch.setattr(atomic, "_open_nameless", lambda folder: None)
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    with atomic.replacing(tmp_path / "link") as file:
        file.write(b"new")
    with pytest.raises(ZeroDivisionError), atomic.replacing(tmp_path / "link") as file:
        file.write(bytes(1 // 0))
    assert contents(tmp_path) == {"file": b"new", "link": b"new"} and (tmp_path / "link").is_symlink()
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


def test_damaged_cache_entries_are_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TC_CACHE_DIR", str(tmp_path))
    other = native.compile_object("int other;")
    path = native.compile_object("int x = 1;")
    good, checksum = path.read_bytes(), path.with_name(path.name + ".sum")
    flipped = good[:100] + bytes([good[100] ^ 1]) + good[101:]
    for file, damage in ((path, good[:-1]), (path, flipped), (path, other.read_bytes()), (checksum, b"")):
        file.write_bytes(damage)
        assert not cache.is_made(path)
        assert native.compile_object("int x = 1;").read_bytes() == good and cache.is_made(path)


def test_clearing_the_cache_waits_for_a_build(tmp_path, monkeypatch):
    monkeypatch.setenv("TC_CACHE_DIR", str(tmp_path))
    waiting = threading.Event()
    clearing = threading.Thread(target=cache.clear, args=(float("inf"), waiting.set))
    with cache.in_use():
        path = native.compile_object("int x;")
        clearing.start()
        assert waiting.wait(60) and cache.is_made(path)
    clearing.join()
    assert not any(tmp_path.iterdir())

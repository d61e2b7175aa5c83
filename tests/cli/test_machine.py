"""The commands about the machine (cache, doctor, completion), and how the program behaves in a shell."""

import os
import pty
import re
import subprocess
import sys
import time

import pytest

from tests.manual import programs_on_path
from tests.support import ROOT
from toolchain.cli.main import COMMANDS
from toolchain.compiler import diagnosis
from toolchain.compiler.codegen.build import cache, native
from toolchain.compiler.codegen.triton.compile.versions import ptxas_version

TC = [sys.executable, "-m", "toolchain"]

DRIVER = """
#include <string.h>
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { return *version = VERSION, 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int, int device) { return strcpy(name, device ? "Old card" : "New card"), 0; }
int cuDeviceGetAttribute(int* value, int which, int device) { return *value = which == 76 ? 0 : device ? 7 : 9, 0; }
}
"""


def test_the_cache_is_shown_and_cleared(tc, tmp_path, monkeypatch):
    monkeypatch.setenv("TC_CACHE_DIR", str(tmp_path / "cache"))
    assert "is empty" in tc("cache").stdout and "Removed 0 entries" in tc("cache", "clear").stdout
    stale, reused, fresh = (
        cache.get_or_make("things", key * 32, ".o", lambda p: p.write_bytes(bytes(68))) for key in "abc"
    )
    for path in [*stale.parent.iterdir(), *reused.parent.iterdir()]:
        os.utime(path, (time.time() - 10 * 86400,) * 2)
    assert cache.is_made(reused)
    mine = [tmp_path / "cache" / "notes.txt", stale.with_name("notes.txt")]
    for path in mine:
        path.write_text("not the cache's")

    shown = tc.json("cache")
    assert (shown["folder"], shown["kinds"]) == (
        str(tmp_path / "cache"),
        [{"name": "things", "entries": 3, "bytes": 300}],
    )
    assert "holds 3 entries, 300 B" in tc("cache").stdout
    tc("cache", "--older-than", 7, status=2)
    assert tc.json("cache", "clear", "--older-than", 7)["removed"] == {"entries": 1, "bytes": 100}
    assert [path.exists() for path in (stale, reused, fresh)] == [False, True, True]
    assert tc.json("cache", "--clear")["entries"] == 0
    assert sorted(path for path in tmp_path.rglob("*") if path.is_file()) == mine


def test_the_cache_follows_xdg(tc, tmp_path):
    for xdg, folder in ((str(tmp_path / "x"), "x/tc"), ("relative", ".cache/tc"), (None, ".cache/tc")):
        environment = {"TC_CACHE_DIR": None, "XDG_CACHE_HOME": xdg, "HOME": str(tmp_path)}
        assert tc.json("cache", env=environment)["folder"] == str(tmp_path / folder)


def doctor(tc, status=0, **environment):
    document = tc.json("doctor", status=status, env=environment)
    assert document["passed"] == (status == 0)
    return {check["name"]: check for check in document["checks"]}


def test_the_doctor_finds_what_is_wrong(tc, net, tmp_path):
    healthy = doctor(tc, TC_CUDA_DRIVER=str(tmp_path / "none.so"))
    assert [healthy[name]["status"] for name in ("torch", "compiler", "gpu")] == ["ok", "ok", "absent"]
    assert f"--arch {tc.json('inspect', net)['arch']}," in healthy["processor"]["detail"]
    assert "install g++" in doctor(tc, 1, PATH=str(tmp_path), CXX=None)["compiler"]["advice"]
    assert doctor(tc, 1, TC_CACHE_DIR=str(net / "cache"))["cache"]["status"] == "problem"
    assert re.search(r"problem +compiler .*\n.*does not work", tc("doctor", status=1, env={"CXX": "false"}).stdout)


@pytest.mark.parametrize(("version", "status"), [(13000, "ok"), (12080, None), (12020, "warning")])
def test_the_doctor_asks_the_driver(tc, tmp_path, version, status):
    status = status or ("warning" if ptxas_version(90).startswith("13.") else "ok")
    command = [
        *native.find_compiler(),
        "-shared",
        "-fPIC",
        f"-DVERSION={version}",
        "-xc++",
        "-",
        "-o",
        tmp_path / "d.so",
    ]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    found = doctor(tc, TC_CUDA_DRIVER=str(tmp_path / "d.so"))
    assert (
        found["gpu 0"]["detail"] == f"New card: --arch sm_90, driver for CUDA {version // 1000}.{version % 100 // 10}"
    )
    assert found["gpu 0"]["status"] == status
    assert found["gpu 1"]["status"] == "warning" and "sm_70" in found["gpu 1"]["advice"]


def test_the_doctor_names_releases_that_are_newer_than_those_tested(monkeypatch):
    monkeypatch.setattr("torch.__version__", "2.100.0+cpu")
    monkeypatch.setattr(diagnosis.metadata, "version", lambda name: "3.10.0")
    found = {finding.name: finding for finding in diagnosis.diagnose()}
    assert all(found[name].status == "warning" and "newer than" in found[name].advice for name in ("torch", "triton"))


def test_bash_completes_commands_options_and_values(tc, tmp_path):
    script = """
        eval "$(tc completion bash)"
        offer() { COMP_WORDS=(tc "$@"); COMP_CWORD=$#; COMPREPLY=(); _tc_completion tc; echo "${COMPREPLY[*]}"; }
        offer pro; offer build --dev; offer build --device cu; offer build --arch ne
    """
    done = subprocess.run(["bash", "-c", script], env=programs_on_path(tmp_path), capture_output=True, text=True)
    assert done.stdout.splitlines() == ["provenance", "--device", "cuda", "neon"], done.stderr
    assert "#compdef tc" in tc("completion", env={"SHELL": "/bin/zsh"}).stdout
    assert "_TC_COMPLETE=fish_complete" in tc("completion", "fish").stdout
    tc("completion", env={"SHELL": "/bin/csh"}, status=2)


def in_a_terminal(*arguments, **environment):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm-256color", "NO_COLOR": "", **environment}
    shown = b""
    with subprocess.Popen([*TC, *arguments], stdout=theirs, stderr=theirs, cwd=ROOT, env=environment):
        os.close(theirs)
        try:
            while True:
                shown += os.read(ours, 1 << 16)
        except OSError:  # the program has closed the terminal
            os.close(ours)
    return shown.decode()


def test_no_color(net):
    colour = re.compile(r"\x1b\[(\d+;)*[349]\d[;m]")
    for arguments in (["check", net], ["provenance", "1", net], ["inspect", "missing.tc"]):
        assert colour.search(in_a_terminal(*arguments))
        assert not colour.search(in_a_terminal(*arguments, NO_COLOR="1"))


def test_pipes_are_plain_and_may_close(net):
    done = subprocess.run([*TC, "provenance", "1", net], cwd=ROOT, capture_output=True, check=True)
    assert done.stdout and b"\x1b" not in done.stdout and not done.stderr
    for arguments in (["inspect", net], ["inspect", net, "--json"], ["--help"]):
        closed, pipe = os.pipe()
        os.close(closed)
        assert subprocess.run([*TC, *arguments], cwd=ROOT, stdout=pipe, stderr=subprocess.PIPE).stderr == b""
        os.close(pipe)


def test_verbose_shows_the_traceback(tc):
    for command in COMMANDS:
        assert "--verbose" in tc(command, "--help").stdout
    for arguments in (["-v", "inspect", "missing.tc"], ["inspect", "missing.tc", "--verbose"]):
        complaint = subprocess.run([*TC, *arguments], cwd=ROOT, capture_output=True, text=True).stderr
        assert "Traceback" in complaint and complaint.splitlines()[-1].startswith("error: cannot open missing.tc")


def test_slips_and_odd_names(tc):
    assert "Did you mean 'build'?" in tc("biuld", status=2).stderr
    assert "a?[2J.tc" in tc("inspect", "a\x1b[2J.tc", status=1).stderr

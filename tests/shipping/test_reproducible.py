"""The same program and options give the same bytes."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

from tests.program import Tc
from tests.shipping.crashes import contents
from tests.support import ROOT


def test_across_processes_hash_seeds_threads_caches_and_folders(tmp_path):
    names = ["cpu", "cuda"] if find_spec("triton") else ["cpu"]
    first = {"PYTHONHASHSEED": "1", "OMP_NUM_THREADS": "1", "TZ": "UTC"}
    second = {"PYTHONHASHSEED": "2", "OMP_NUM_THREADS": "3", "TZ": "JST-9", "TC_CACHE_DIR": str(tmp_path / "càche 2")}
    for folder, order, environment in (("first", names, first), ("sécond one", names[::-1], second)):
        work = tmp_path / folder
        work.mkdir()
        environment = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(work), **environment}
        command = [sys.executable, "-m", "tests.shipping.repeated", work / "out", *order]
        subprocess.run(command, cwd=work, env=environment, check=True)

    first, second = contents(tmp_path / "first" / "out"), contents(tmp_path / "sécond one" / "out")
    assert first.keys() == second.keys() > {f"{name}.tc" for name in names}
    assert [name for name in first if first[name] != second[name]] == []


def test_across_checkouts_with_a_source_root(tmp_path):
    built = []
    for folder in (tmp_path / "one", tmp_path / "other" / "deeper"):
        source = shutil.copytree(ROOT / "samples", folder / "samples") / "mlp.py"
        Tc()("build", source, "--source-root", folder, "-o", folder / "m.tc")
        built.append((folder / "m.tc").read_bytes())
    assert built[0] == built[1] and b'"samples/mlp.py"' in built[0]
    assert not any(os.fsencode(path) in built[0] for path in (tmp_path, ROOT, sys.prefix))

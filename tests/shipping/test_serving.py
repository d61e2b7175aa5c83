"""Many instances and many threads in one process."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from tests.runtime.handmade import Handmade, shifter
from tests.support import ROOT
from toolchain import load


def test_many_calls_and_loads_give_right_answers_and_flat_memory():
    done = subprocess.run([sys.executable, "-m", "tests.shipping.soak"], cwd=ROOT, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def test_instances_share_their_weights(tmp_path):
    shift = torch.ones(2 << 20)
    path = shifter(tmp_path / "m.tc", shift)
    models = [load(path, 1) for _ in range(4)]
    assert all(torch.equal(model(shift), 3 * shift) for model in models)
    # Pss counts a page that several mappings share once in all.
    shares = re.findall(rf"{re.escape(str(path))}\n(?:.*\n)*?Pss: +(\d+) kB", Path("/proc/self/smaps").read_text())
    assert len(shares) == 4 and 0.9 < sum(map(int, shares)) * 1024 / shift.nbytes < 1.1


def test_python_goes_on_during_a_run(tmp_path):
    m = Handmade()
    steps = [m.launch("await_answer", [m.input("flags", (2,), "int32", mutated=True), m.output("y", (), "bool")], [])]
    flags = np.zeros(2, np.int32)
    with load(m.build(tmp_path / "m.tc", steps)) as model, ThreadPoolExecutor(1) as pool:
        answered = pool.submit(model, flags)
        while not flags[0] and not answered.done():
            pass
        flags[1] = 1
        assert answered.result()

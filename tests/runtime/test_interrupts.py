"""Ctrl-C in a run that would never end."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.runtime.handmade import Handmade
from tests.runtime.test_threads import eventually
from toolchain.compiler.ir.plan import Loop
from toolchain.runtime.model import load


@pytest.fixture(autouse=True)
def interruptible():
    """A shell starts a background job with SIGINT ignored, and these tests would then never end."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(scope="module")
def doubler(tmp_path_factory):
    """Doubles x until it reaches 100, which 0 never does."""
    m = Handmade()
    x, flag, y = m.input("x", (1,)), m.temporary((), "bool"), m.output("y", (1,))
    steps = [m.copy(x, y), Loop(flag, (m.launch("first_below", [y, flag], [100]),), (m.add(y, y, y),))]
    return m.build(tmp_path_factory.mktemp("doubler") / "m.tc", steps, examples=(torch.zeros(1),))


@pytest.mark.parametrize("hooked", [False, True])
def test_a_python_call_stops_and_the_model_stays_usable(doubler, hooked):
    model, handler = load(doubler), signal.getsignal(signal.SIGINT)
    with model.hooks(lambda event: None) if hooked else nullcontext():
        for _ in range(3):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
                model(np.zeros(1, np.float32))
            assert model(np.ones(1, np.float32)).item() == 128
    assert signal.getsignal(signal.SIGINT) is handler


def test_tc_run_stops(doubler):
    command = [sys.executable, "-m", "toolchain", "run", doubler, "--threads", "2"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert eventually(lambda: "tc-model" in Path(f"/proc/{process.pid}/maps").read_text())
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode > 0 and "Traceback" not in said

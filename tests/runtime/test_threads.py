"""The thread pool, and calls from several threads and processes."""

import os
import signal
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.runtime.handmade import Handmade, accumulator
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.plan import Space
from toolchain.errors import RunError
from toolchain.runtime.model import load


def workers():
    """The state letter of each pool thread in this process, by thread id."""
    found = {}
    for task in Path("/proc/self/task").iterdir():
        try:
            name, _, rest = (task / "stat").read_text().partition(") ")
        except OSError:
            continue
        if name.endswith("(tc-worker"):
            found[task.name] = rest[0]
    return found


def eventually(condition):
    for _ in range(2000):
        if condition():
            return True
        time.sleep(0.01)
    return False


@pytest.fixture(scope="module")
def meeting(tmp_path_factory):
    """x[n] -> the scratch address of each of n tasks that wait for one another."""
    m, n = Handmade(), sym.size("n")
    m.input("x", (n,), "bool")
    return m.build(tmp_path_factory.mktemp("meeting") / "m.tc", [m.launch("meet", [m.output("y", (n,), "int64")], [n])])


def threads_met(model, count):
    scratch = model(np.zeros(count, bool))
    assert not (scratch % 4096).any()
    return len(set(scratch.tolist()))


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_every_task_runs_exactly_once(tmp_path, threads):
    m, periods, most = Handmade(), 2000, 16
    steps = [m.launch("count_tasks", [m.output("counts", (most,), "int64")], [periods * (most + 1), most])]
    with load(m.build(tmp_path / "m.tc", steps), threads) as model:
        for _ in range(3):
            assert model().tolist() == [periods * (most - task) for task in range(most)]


def test_workers_sleep_between_runs_wake_for_the_next_and_end_with_the_model(meeting):
    others = set(workers())
    with load(meeting, threads=4) as model:
        own = set(workers()) - others
        assert len(own) == 3 and model.threads == 4
        for _ in range(2):
            assert threads_met(model, 4) == 4
            assert eventually(lambda: all(workers()[thread] == "S" for thread in own))
    assert eventually(lambda: not own & set(workers()))


def test_the_default_follows_the_affinity_mask(meeting):
    script = "import os, sys; from toolchain.runtime.model import load\n"
    script += "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); print(load(sys.argv[1]).threads)"
    assert subprocess.check_output([sys.executable, "-c", script, meeting], text=True) == "1\n"
    assert 1 <= load(meeting).threads <= len(os.sched_getaffinity(0))


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", 10**10])
def test_a_bad_thread_count_is_refused(meeting, threads):
    with pytest.raises(ValueError, match="threads must be"):
        load(meeting, threads)


@pytest.mark.parametrize("child_runs", [True, False])
def test_a_forked_child_gets_threads_of_its_own(meeting, child_runs):
    with load(meeting, threads=3) as model, warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        assert threads_met(model, 3) == 3
        if (child := os.fork()) == 0:
            status = 1
            try:
                signal.alarm(60)
                met = threads_met(model, 3) if child_runs else 3
                model.close()
                status = int(met != 3)
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        assert threads_met(model, 3) == 3


@pytest.mark.parametrize("has_state", [False, True])
def test_a_child_forked_during_another_threads_call_can_call(tmp_path, has_state):
    m = Handmade()
    flags = m.input("flags", (2,), "int32", mutated=True)
    steps = [m.launch("await_answer", [flags, m.output("answered", (), "bool")], [])]
    if has_state:
        state = m.weight(torch.ones(3), Space.STATE)
        steps.append(m.add(state, state, state))
    with load(m.build(tmp_path / "m.tc", steps), threads=2) as model, ThreadPoolExecutor(1) as pool:
        waiting = np.zeros(2, np.int32)
        call = pool.submit(model, waiting)
        assert eventually(lambda: waiting[0])
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if child == 0:
            status = 1
            try:
                signal.alarm(60)
                if has_state:
                    with pytest.raises(RunError, match="partly updated: reset it"):
                        model(np.ones(2, np.int32))
                    model.reset()
                answered = model(np.ones(2, np.int32))
                model.close()
                status = int(not answered)
            finally:
                os._exit(status)
        waiting[1] = 1
        assert call.result() and os.waitpid(child, 0)[1] == 0


def test_workers_follow_the_callers_floating_point_mode(tmp_path):
    m = Handmade()
    steps = [m.launch("halve_apart", [m.input("x", (3,)), m.output("y", (3,))], [3])]
    subnormal = np.full(3, 8, np.int32).view(np.float32)
    with load(m.build(tmp_path / "m.tc", steps), threads=3) as model:
        try:
            for flush in (True, False, True):
                assert torch.set_flush_denormal(flush)
                assert model(subnormal).view(np.int32).tolist() == [0 if flush else 4] * 3
        finally:
            torch.set_flush_denormal(False)


def test_concurrent_calls_take_turns(tmp_path):
    model = load(accumulator(tmp_path / "m.tc"), threads=2)

    def call(k):
        y = np.full(1 + k % 3, k, np.float32)
        total, double = model(np.ones(3, np.float32), y)
        assert double.tolist() == (2 * y).tolist()
        return total[0]

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(call, range(600))) == list(range(12, 612))

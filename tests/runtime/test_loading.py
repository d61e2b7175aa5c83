"""Loading, unloading and loading again."""

import copy
import gc
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.runtime.handmade import Handmade, shifter
from toolchain.errors import ArtifactError, RunError
from toolchain.runtime.model import load

ZERO = np.zeros(1, np.float32)


@pytest.mark.parametrize("has_temporary_folder", [True, False])
def test_each_load_gives_its_own_code(tmp_path, monkeypatch, has_temporary_folder):
    def build(name, doublings):
        m = Handmade()
        x, y = m.input("x", (1,)), m.output("y", (1,))
        return m.build(tmp_path / name, [m.copy(x, y), *(m.add(y, y, y) for _ in range(doublings))])

    def answer(path):
        with monkeypatch.context() as patch:
            if not has_temporary_folder:
                patch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
            model = load(path)
        return model, model(ZERO + 1).item()

    a, b = build("a.tc", 1), build("b.tc", 2)
    for _ in range(2):
        (first, two), (second, four) = answer(a), answer(b)
        assert (two, four) == (2, 4)
        first.close()
        assert second(ZERO + 1) == 4
        second.close()
    old, _ = answer(a)
    assert answer(build("a.tc", 3))[1] == 8
    assert old(ZERO + 1) == 2


@pytest.mark.parametrize("copy_weights", [False, True])
def test_large_weights_are_mapped_and_survive_a_rebuild(tmp_path, copy_weights):
    shift = torch.arange(9 << 20, dtype=torch.float32)
    path = shifter(tmp_path / "m.tc", shift)
    with load(path, threads=1, copy_weights=copy_weights) as model:
        assert (str(path) in Path("/proc/self/maps").read_text()) != copy_weights
        shifter(path, torch.ones(1))
        assert torch.equal(model(torch.zeros_like(shift)), 2 * shift)
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_closing_or_dropping_a_model_frees_its_library_and_files(tmp_path):
    def held():
        return Path("/proc/self/maps").read_text().count("tc-model-"), len(os.listdir("/proc/self/fd"))

    path = shifter(tmp_path / "m.tc", torch.ones(1))
    gc.collect()
    before = held()
    model, dropped = load(path), load(path)
    assert dropped(ZERO) == 2 and held() != before
    del dropped
    model.close()
    model.close()
    assert held() == before
    for use in (lambda: model(ZERO), lambda: model.run({"x": ZERO}), model.reset, model.wait):
        with pytest.raises(RunError, match="closed"):
            use()


def test_a_model_is_not_copied_by_accident(tmp_path):
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(load(shifter(tmp_path / "m.tc", torch.ones(1))))


def test_serving_imports_neither_torch_nor_triton(tmp_path):
    script = "import sys, numpy, toolchain\n"
    script += "print(toolchain.load(sys.argv[1])(numpy.ones(1, 'float32')), {'torch', 'triton'} & set(sys.modules))"
    path = shifter(tmp_path / "m.tc", torch.ones(1))
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "[3.] set()\n"


def test_a_processor_without_the_instructions_is_refused(tmp_path):
    foreign = "neon" if os.uname().machine == "x86_64" else "avx2"
    with pytest.raises(ArtifactError, match=f"built for {foreign}, but this processor lacks"):
        load(shifter(tmp_path / "m.tc", torch.ones(1), arch=foreign))

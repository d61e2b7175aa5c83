"""Inputs and outputs that a call may leave out."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.runtime.handmade import Handmade
from tests.runtime.test_c_interface import HERE, compile_c, output_of
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.plan import Space
from toolchain.errors import InputError
from toolchain.runtime.input_files import read_inputs
from toolchain.runtime.model import load


def copier(path):
    """(a[n], b[n] = -1, c[n] = 7) -> copies of b, c and a, the last of them optional."""
    m, n = Handmade(), sym.size("n", 1, 10_000)
    a, b, c = m.input("a", (n,), "int64"), m.input("b", (n,), "int64"), m.input("c", (n,), "int32")
    steps = [m.copy(x, m.output(f"{x.name}_copy", (n,), x.dtype.value)) for x in (b, c, a)]
    inputs, outputs = m.ports[Space.INPUT], m.ports[Space.OUTPUT]
    inputs[1:] = replace(inputs[1], optional=True, default=-1), replace(inputs[2], optional=True, default=7)
    outputs[2] = replace(outputs[2], optional=True)
    return m.build(path, steps)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return load(copier(tmp_path_factory.mktemp("optional") / "m.tc"))


def lists(arrays):
    return [array.tolist() for array in arrays]


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_python_calls_may_leave_out_any_optional_input(model, convert):
    for n in (2, 2, 5000, 3):
        a, b, c = convert(np.arange(n)), convert(np.full(n, 4)), convert(np.full(2 * n, 5, np.int32))[::2]
        assert lists(model(a)) == [[-1] * n, [7] * n, list(range(n))]
        assert lists(model(a, b))[:2] == [[4] * n, [7] * n]
        assert lists(model(a, c=c))[:2] == lists(model(a, None, c))[:2] == [[-1] * n, [5] * n]
        assert lists(model.run({"a": a, "c": c}).values())[:2] == [[-1] * n, [5] * n]
        with model.bench({"a": a, "c": c}) as bench:
            assert len(bench.profile()) == 3


def test_what_is_given_is_checked_and_the_rest_is_required(model):
    with pytest.raises(InputError, match="input 'c' has shape"):
        model(np.arange(3), c=np.zeros(2, np.int32))
    with pytest.raises(InputError, match="lacks 'a'"):
        model(b=np.arange(3))
    with pytest.raises(InputError, match="input 'a' must be"):
        model(None, np.arange(3))


def test_a_file_may_leave_them_out(model, tmp_path):
    (tmp_path / "in.json").write_text(json.dumps({"a": [1, 2], "b": None}))
    np.savez(tmp_path / "in.npz", np.array([1, 2]))
    for name in ("in.json", "in.npz"):
        assert lists(read_inputs(tmp_path / name, model.manifest).values()) == [[1, 2], [-1, -1], [7, 7]]


def test_a_c_program_with_shorter_arrays_and_an_older_header(tmp_path, monkeypatch):
    flags = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    monkeypatch.setenv("TC_CXXFLAGS", " ".join(flags))
    with zipfile.ZipFile(copier(tmp_path / "m.tc")) as archive:
        archive.extractall(tmp_path)
    assert output_of(compile_c(HERE / "optional_check.c", tmp_path, *flags, "-include", HERE / "frozen/v2.h")) == ""

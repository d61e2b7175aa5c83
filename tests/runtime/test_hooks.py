"""Launch hooks, and the events that they give `torch.profiler`."""

import ctypes
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.profiler import profile

from tests.runtime.handmade import Handmade, accumulator
from tests.support import compiled
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.plan import Failure, Loop, ReadSize
from toolchain.errors import RunError
from toolchain.runtime.fallback import TensorRef, encode_call
from toolchain.runtime.model import load

ONES = np.ones(3, np.float32)


def shapes(operands):
    return [operand.shape for operand in operands]


@pytest.fixture(scope="module")
def adder(tmp_path_factory):
    return load(accumulator(tmp_path_factory.mktemp("adder") / "m.tc"), threads=1)


def test_hooks_see_each_launch_with_the_sizes_of_the_call(adder):
    seen = []

    def end(launch):
        result = launch.outputs[0]
        seen.append(np.frombuffer(ctypes.string_at(result.address, result.bytes), result.dtype).tolist())

    adder.reset()
    with adder.hooks(seen.append, end):
        adder(ONES, np.arange(4, dtype=np.float32))
    adder(ONES, ONES)
    assert seen[1::2] == [[2, 3, 4], [12, 23, 34], [0, 2, 4, 6]]
    assert [(e.name, e.handle, e.key, e.grid) for e in seen[::2]] == [
        ("add_floats", handle, f"add_floats:{handle}", ()) for handle in (1, 2, 3)
    ]
    assert [shapes(e.inputs) for e in seen[::2]] == [[(3,), (3,)], [(3,), (3,)], [(4,), (4,)]]


def test_loops_fallbacks_and_sizes_from_the_data(tmp_path):
    m, kept = Handmade(), sym.size("u0", 0, 4)
    x, flag, count = m.input("x", (4,)), m.temporary((), "bool"), m.temporary((), "int64")
    y, z = m.output("y", (kept,), capacity=4), m.output("z", (kept,), capacity=4)
    steps = [m.launch("keep_positive", [x, y, count], [4]), ReadSize(kept, count, "check")]
    steps.append(Loop(flag, (m.launch("first_below", [y, flag], [4]),), (m.add(y, y, y),)))
    steps.append(m.callback(encode_call("aten.neg.default", [TensorRef(0)], {}), [y], [z]))
    model, seen = load(m.build(tmp_path / "m.tc", steps), threads=1), []
    with model.hooks(seen.append), profile(record_shapes=True) as profiler:
        assert model(torch.tensor([1.0, -1, 3, 0]))[1].tolist() == [-4, -12]
    assert [launch.handle for launch in seen] == [1, 2, 3, 2, 3, 2, 4]
    assert shapes(seen[0].inputs) == [(4,), (-1,)] and shapes(seen[1].inputs) == [(2,)]
    assert (seen[1].outputs[0].dtype, seen[-1].name, shapes(seen[-1].outputs)) == ("bool", "fallback", [(2,)])
    assert [event.cpu_parent.name for event in profiler.events() if event.name == "aten::neg"] == ["fallback:4"]


def test_the_end_comes_even_if_the_launch_fails(tmp_path):
    m = Handmade()
    x = m.input("x", (3,))
    steps = [m.launch("require_below", [x], [3, 1], failures=(Failure("too big", "check", False),)), m.add(x, x, x)]
    model, seen = load(m.build(tmp_path / "m.tc", steps), threads=1), []
    with model.hooks(seen.append, seen.append), pytest.raises(RunError, match="too big"):
        model(ONES.copy())
    assert [launch.key for launch in seen] == ["require_below:1"] * 2


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda model: 1 / 0, ZeroDivisionError, "division"),
        (lambda model: model.close(), RunError, "cannot be closed during its own call"),
        (lambda model: model(ONES, ONES), RunError, "may not call the instance"),
    ],
)
def test_what_a_hook_raises_reaches_the_caller(adder, misuse, error, message):
    with adder.hooks(lambda launch: misuse(adder)), pytest.raises(error, match=message):
        adder(ONES, ONES)
    assert adder(ONES, ONES)[1].tolist() == [2, 2, 2]


def test_a_library_from_before_hooks_says_so():
    model = load(Path(__file__).parents[1] / "artifact" / "format1.tc")
    with pytest.raises(RunError, match="rebuild it"), model.hooks(print):
        pass
    with profile() as profiler:
        model(ONES, ONES)
    assert [event.name for event in profiler.events()] == ["tc::run"]


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_torch_profiler_shows_each_launch_with_its_shapes(tmp_path, convert):
    def f(x, ids):
        return x.cumsum(1)[ids].softmax(0)

    model = compiled(f, torch.randn(5, 7), torch.arange(3), dynamic=[{0: Dim("n")}, None], threads=1)
    x, ids = convert(np.ones((9, 7), np.float32)), convert(np.arange(3))
    model(x, ids)
    with profile(record_shapes=True) as profiler:
        model(x, ids)
    model(x, ids)
    (run,) = (event for event in profiler.events() if event.name == "tc::run")
    assert [event.name for event in run.cpu_children] == [launch.key for launch in model.manifest.launches]
    assert len(run.cpu_children) > 1 and not any(event.cpu_children for event in run.cpu_children)
    assert run.cpu_children[0].input_shapes == [[9, 7]]
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    traced = {e["name"]: e.get("args") for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    first, second = (traced[launch.key] for launch in model.manifest.launches[:2])
    assert (first["Input type"], first["handle"], first["outputs"]) == (["float"], 1, "float32[9, 7]")
    assert "long int" in second["Input type"]

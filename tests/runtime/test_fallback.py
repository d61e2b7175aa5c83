"""Operators that call back into PyTorch."""

import math
import subprocess
import sys

import numpy as np
import orjson
import pytest
import torch

from tests.runtime.handmade import Handmade
from toolchain.compiler.ir import sym
from toolchain.errors import RunError
from toolchain.runtime.fallback import SizeRef, TensorRef, decode_argument, encode_call
from toolchain.runtime.model import load


def test_arguments_survive_json():
    plain = [
        None,
        True,
        2**62,
        1.0,
        -math.inf,
        1 - 2j,
        "tanh",
        [[1], []],
        torch.int8,
        torch.strided,
        torch.channels_last,
    ]
    references = {"z": TensorRef(0, complex=True), "n": SizeRef(1), "on": torch.device("cuda:3"), "nan": math.nan}
    call = orjson.loads(encode_call("aten.f.default", plain, references))
    assert repr(decode_argument(call["args"], [], None)) == repr(plain)
    z, n, on, nan = decode_argument(list(call["kwargs"].values()), [torch.ones(2), torch.tensor(5)], "here")
    assert (z.item(), n, on) == (1 + 1j, 5, "here") and math.isnan(nan)
    with pytest.raises(ValueError, match="Generator"):
        encode_call("aten.f.default", [torch.Generator()], {})


def unary(path, op, *more):
    m, n = Handmade(), sym.size("n")
    x, t = m.input("x", (n,)), m.temporary((n,))
    steps = [m.callback(encode_call(op, [TensorRef(0), *more], {}), [x], [t]), m.add(t, t, m.output("y", (n,)))]
    return m.build(path, steps)


def test_several_results_complex_numbers_and_sizes(tmp_path):
    m = Handmade()
    x, k = m.input("x", (4,)), m.input("k", (), "int64")
    top = [m.output("values", (2,)), m.output("positions", (2,), "int64")]
    steps = [
        m.callback(encode_call("aten.topk.default", [TensorRef(0), SizeRef(1)], {}), [x, k], top),
        m.callback(encode_call("aten.fft_fft.default", [TensorRef(0)], {}), [x], [m.output("z", (4,), "complex64")]),
    ]
    model = load(m.build(tmp_path / "m.tc", steps))
    data = torch.tensor([1.0, 7, 3, 5])
    torch.testing.assert_close(model(data, torch.tensor(2)), (*data.topk(2), torch.fft.fft(data)))
    assert model.manifest.needs_pytorch and model.manifest.fallback_ops == ("aten.fft_fft.default", "aten.topk.default")
    with pytest.raises(RunError, match=r"gave torch.float32\[3\], but the exported program expects torch.float32\[2\]"):
        model(data, torch.tensor(3))


@torch.library.custom_op("tc_runtime_test::picky", mutates_args=("x",))
def picky(x: torch.Tensor) -> torch.Tensor:
    if (x < 0).any():
        raise KeyboardInterrupt if x.min() < -5 else IndexError("no negatives")
    return x.add_(1).clone()


def test_a_custom_operator_runs_is_timed_and_may_fail(tmp_path):
    model = load(unary(tmp_path / "m.tc", "tc_runtime_test.picky.default"))
    with pytest.raises(RunError, match=r"no negatives\n  in launch fallback:1\n  at model\.py:101") as caught:
        model(torch.tensor([-1.0]))
    assert isinstance(caught.value, IndexError) and type(caught.value.__cause__) is IndexError
    with pytest.raises(KeyboardInterrupt):
        model(torch.tensor([-9.0]))
    x = np.ones(2, np.float32)
    assert model(x).tolist() == [4, 4] and x.tolist() == [1, 1]
    assert model(x[:0]).shape == (0,)
    with model.bench({"x": x}) as bench:
        assert list(bench.profile()) == ["fallback:1", "add_floats:2"]


def test_a_mutated_operand_is_a_further_result(tmp_path):
    m = Handmade()
    call = orjson.loads(encode_call("tc_runtime_test.picky.default", [TensorRef(0)], {})) | {"mutated": [0]}
    step = m.callback(orjson.dumps(call).decode(), [m.input("x", (1,))], [m.output("y", (1,)), m.output("x", (1,))])
    assert load(m.build(tmp_path / "m.tc", [step]))(torch.ones(1)) == (2, 2)


def test_what_is_missing_is_named(tmp_path):
    path = unary(tmp_path / "m.tc", "absent.op.default")
    with pytest.raises(RunError, match=r"absent\.op\.default is not registered"):
        load(path)(torch.ones(1))
    script = "import sys; sys.modules['torch'] = None; from toolchain.runtime.model import load; load(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert "needs PyTorch to run absent.op.default: install torch" in done.stderr

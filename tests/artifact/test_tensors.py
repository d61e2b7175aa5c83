"""Tensor files, against NumPy's and safetensors' own readers and writers."""

import contextlib
import pickle
import sys

import numpy as np
import pytest
import torch

from toolchain.artifact.tensor_files.formats import write_tensors
from toolchain.artifact.tensor_files.values import read_value
from toolchain.errors import TensorFileError

ARRAYS = {
    "file": np.array([True, False, True]),
    "größe/0": np.arange(6, dtype=np.int64).reshape(2, 3).T,
    "scalar": np.array(1.5, np.float16),
    "empty": np.zeros((0, 4), np.float32),
    "z": np.array([1 + 2j], np.complex64),
}


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name in want:
        np.testing.assert_array_equal(got[name], want[name], strict=True)


@pytest.mark.parametrize("name", ["t.npz", "t.safetensors", "T.NPZ"])
def test_what_is_written_is_read(tmp_path, name):
    write_tensors(tmp_path / name, ARRAYS)
    arrays = read_value(tmp_path / name)
    assert_same(arrays, ARRAYS)
    assert all(array.flags.writeable and array.flags.aligned for array in arrays.values())


def test_numpy_agrees(tmp_path):
    write_tensors(tmp_path / "ours.npz", ARRAYS)
    assert_same(dict(np.load(tmp_path / "ours.npz")), ARRAYS)
    np.savez_compressed(tmp_path / "theirs.npz", x=np.arange(3, dtype=">i4"))
    assert_same(read_value(tmp_path / "theirs.npz"), {"x": np.arange(3, dtype=np.int32)})


@pytest.mark.parametrize("has_ml_dtypes", [True, False])
def test_safetensors_agrees_bfloat16_included(tmp_path, monkeypatch, has_ml_dtypes):
    library = pytest.importorskip("safetensors.torch")
    pytest.importorskip("ml_dtypes") if has_ml_dtypes else monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    tensors = {"ids": torch.arange(3), "x": torch.tensor([[0.1, -3e38]]).bfloat16(), "s": torch.tensor(2.5).bfloat16()}
    library.save_file(tensors, tmp_path / "theirs.safetensors", metadata={"by": "test"})
    arrays = read_value(tmp_path / "theirs.safetensors")
    write_tensors(tmp_path / "ours.safetensors", arrays)
    write_tensors(tmp_path / "ours.npz", arrays)
    ours = library.load_file(tmp_path / "ours.safetensors")
    assert ours["x"].dtype == (torch.bfloat16 if has_ml_dtypes else torch.float32)
    for found in (ours, np.load(tmp_path / "ours.npz")):
        assert {name: found[name].tolist() for name in found} == {name: t.tolist() for name, t in tensors.items()}


@pytest.mark.parametrize("name", ["t.npz", "t.safetensors"])
def test_damage_is_a_tensor_file_error(tmp_path, name):
    path = tmp_path / name
    write_tensors(path, {"x": np.ones((2, 2), np.float32)})
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(TensorFileError, match=name):
            read_value(path)
        path.write_bytes(data[:length] + bytes([data[length] ^ 0x11]) + data[length + 1 :])
        with contextlib.suppress(TensorFileError):
            read_value(path)


def test_other_files_get_advice(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}]))
    np.savez(tmp_path / "text.npz", x=np.array(["a"]))
    np.savez(tmp_path / "void.npz", x=np.zeros(1, "V2"))
    torch.save(torch.nn.ReLU(), tmp_path / "t.pt")
    (tmp_path / "t.pkl").write_bytes(pickle.dumps([1]))
    (tmp_path / "t.csv").write_text("1,2")
    (tmp_path / "t.json").write_text('{"x": [1,]}')
    advice = {
        "objects.npz": "Python objects",
        "text.npz": "dtype <U1",
        "void.npz": "cannot hold bfloat16",
        "t.pt": "ReLU, and loading one could run code",
        "t.pkl": "is a pickle",
        "t.csv": "is not an .npz",
        "t.json": "not valid JSON.*line 1",
        "absent": "No such file",
    }
    for name, message in advice.items():
        with pytest.raises(TensorFileError, match=message):
            read_value(tmp_path / name)
    with pytest.raises(TensorFileError, match="must end in"):
        write_tensors(tmp_path / "out.txt", ARRAYS)
    with pytest.raises(TensorFileError, match="cannot hold 'z'"):
        write_tensors(tmp_path / "out.safetensors", {"z": np.ones(1, np.complex128)})
    assert not list(tmp_path.glob("out*"))

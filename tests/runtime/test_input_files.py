"""Files of inputs as people have them."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import toolchain
from tests.runtime.handmade import echo
from toolchain.errors import InputError, TensorFileError
from toolchain.runtime.input_files import read_inputs

IDS, X = np.array([[1, 2, 3], [4, 5, 6]]), np.array([[0.5, -1, 2], [3, 4.25, 5]], np.float32)


class Pair(torch.nn.Module):
    def forward(self, ids, x):
        return ids * x


class Nested(torch.nn.Module):
    def forward(self, batch, steps, mask=None, *, extra, causal):
        return (batch["ids"] * batch["x"] + extra[0]) * steps * (2 if causal else 3)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    example = torch.tensor(IDS), torch.tensor(X)
    return toolchain.load(toolchain.build((Pair(), example), tmp_path_factory.mktemp("pair") / "m.tc"))


def as_json(value, encoding="utf-8"):
    text = json.dumps(value, default=np.ndarray.tolist, indent=1).replace("\n", "\r\n")
    return lambda file: file.write(text.encode(encoding))


def by_torch(value, **options):
    return lambda file: torch.save(value, file, **options)


def read(model, folder, write):
    path = folder / "mes entrées"
    with path.open("wb") as file:
        write(file)
    return model.run(read_inputs(path, model.manifest))[model.manifest.outputs[0].name]


TENSORS = {"ids": torch.tensor(IDS), "x": torch.tensor(X)}
FORMS = {
    "npz": lambda file: np.savez(file, x=X, ids=IDS),
    "npz by position": lambda file: np.savez_compressed(file, IDS, X),
    "fortran order": lambda file: np.savez(file, ids=np.asfortranarray(IDS), x=np.asfortranarray(X)),
    "big-endian": lambda file: np.savez(file, ids=IDS.astype(">i8"), x=X.astype(">f4")),
    "other dtypes": lambda file: np.savez(file, ids=IDS.astype("i4"), x=X.astype("f8")),
    "whole floats as ids": lambda file: np.savez(file, ids=IDS.astype("f2"), x=X.astype("c8")),
    "torch's other dtypes": by_torch({"ids": TENSORS["ids"].byte(), "x": TENSORS["x"].bfloat16()}),
    "safetensors": lambda file: save_file(TENSORS, file.name),
    "json": as_json({"ids": IDS, "x": X}),
    "json by position": as_json([IDS, X]),
    "json with a byte order mark": as_json({"ids": IDS * 1.0, "x": X}, "utf-8-sig"),
    "json in utf-16": as_json({"ids": IDS, "x": X}, "utf-16"),
    "torch dict": by_torch(TENSORS),
    "torch tuple": by_torch(tuple(TENSORS.values())),
    "torch args and kwargs": by_torch(((TENSORS["ids"],), {"x": TENSORS["x"]})),
    "torch view with a gradient": by_torch([TENSORS["ids"], torch.tensor(X.T.copy(), requires_grad=True).T]),
    "torch's old format": by_torch(TENSORS, _use_new_zipfile_serialization=False),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_result(pair, tmp_path, form):
    np.testing.assert_array_equal(read(pair, tmp_path, FORMS[form]), IDS * X)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: np.save(file, X), "one value with no name; the model takes ids, x"),
        (lambda file: np.savez(file, X), "1 unnamed array"),
        (lambda file: np.savez(file, ids=IDS), "lack 'x'"),
        (lambda file: np.savez(file, ids=IDS, x=X, labels=IDS), "unknown 'labels'"),
        (lambda file: np.savez(file, ids=X, x=X), r"0.5 at \[0, 0\], which does not fit int64"),
        (lambda file: np.savez(file, ids=IDS * 2.0**63, x=X), r"at \[0, 0\], which does not fit int64"),
        (lambda file: np.savez(file, ids=(-IDS).astype("u8"), x=X), "does not fit int64"),
        (lambda file: np.savez(file, ids=IDS * np.nan, x=X), "nan at"),
        (lambda file: np.savez(file, ids=IDS, x=X.astype("f8") * 1e38), r"at \[1, 1\], which does not fit float32"),
        (lambda file: np.savez(file, ids=IDS, x=X * 1j), "does not fit float32"),
        (as_json({"ids": X, "x": X}), r"0.5 at \[0, 0\], which does not fit int64"),
        (as_json({"ids": IDS, "x": X.astype("f8") * 1e39}), "does not fit float32"),
        (as_json({"ids": [[1, 2, 3], [4]], "x": X}), "rows of different lengths"),
        (as_json({"ids": [[1, 2, 3], [4, "5", None]], "x": X}), r"'5' at \[1, 1\], which is not a number"),
        (as_json({"ids": [IDS], "x": X}), "nested deeper than its shape"),
        (lambda file: file.write(b'{"x": 1, "x": 2}'), "gives 'x' twice"),
        (lambda file: None, "is empty"),
        (by_torch({**TENSORS, "x": TENSORS["x"].to_sparse()}), "sparse"),
    ],
)
def test_what_does_not_fit_is_named(pair, tmp_path, write, message):
    with pytest.raises((InputError, TensorFileError), match=message):
        read(pair, tmp_path, write)


def test_masks_convert_both_ways(pair, tmp_path):
    np.testing.assert_array_equal(read(pair, tmp_path, lambda file: np.savez(file, IDS > 2, X)), (IDS > 2) * X)
    model = toolchain.load(echo(tmp_path / "m.tc", "bool", (2,)))
    assert read(model, tmp_path, lambda file: np.save(file, [1, 0])).tolist() == [True, False]
    with pytest.raises(InputError, match=r"2 at \[1\], which does not fit bool"):
        read(model, tmp_path, lambda file: np.save(file, [1, 2]))


def test_a_python_call_converts_nothing_and_names_the_remedy(pair):
    with pytest.raises(InputError, match=r"float64, but the model takes float32: convert it with .astype\('float32'\)"):
        pair(IDS, X.astype("f8"))
    with pytest.raises(InputError, match=r"convert it with .to\(torch.int64\)"):
        pair(TENSORS["ids"].int(), TENSORS["x"])


def test_one_array_serves_a_model_of_one_input(tmp_path):
    model = toolchain.load(toolchain.build((torch.nn.ReLU(), (TENSORS["x"],)), tmp_path / "m.tc"))
    for write in (lambda file: np.save(file, np.asfortranarray(X)), as_json(X), by_torch(TENSORS["x"])):
        np.testing.assert_array_equal(read(model, tmp_path, write), X.clip(0))


def test_nested_scalar_optional_and_keyword_arguments(tmp_path):
    call = (TENSORS, 5, None), {"extra": [torch.ones(3)], "causal": True}
    fixed = {"batch": {"ids": None, "x": None}, "mask": None, "extra": [None], "causal": None}
    shapes = fixed | {"steps": torch.export.Dim.DYNAMIC}
    model = toolchain.load(toolchain.build((Nested(), *call), tmp_path / "m.tc", dynamic_shapes=shapes))
    given = {"batch": {"x": X, "ids": IDS}, "steps": 7, "extra": [X[0]]}
    flat = {"batch.ids": IDS, "batch.x": X, "steps": 7, "extra.0": X[0]}
    for write in (
        as_json(given),
        as_json(given | {"mask": None, "causal": True}),
        lambda file: np.savez(file, **flat),
        by_torch(((TENSORS, 7), {"extra": [TENSORS["x"][0]], "causal": True})),
    ):
        np.testing.assert_array_equal(read(model, tmp_path, write), (IDS * X + X[0]) * 14)
    with pytest.raises(InputError, match="causal was fixed to True"):
        read(model, tmp_path, as_json(given | {"causal": False}))

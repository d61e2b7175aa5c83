"""What the Python model accepts and returns."""

import sys
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from tests.runtime.handmade import Handmade, echo, shifter, tensor_tree
from toolchain.artifact.reader import Artifact
from toolchain.compiler.ir import sym
from toolchain.errors import InputError, UnsupportedError
from toolchain.runtime import arrays
from toolchain.runtime.instance import Instance
from toolchain.runtime.model import Model, load

Pair = namedtuple("Pair", "left right")


@dataclass
class Result:
    total: object
    note: object


@pytest.fixture(scope="module")
def columns(tmp_path_factory):
    """Echoes a [3, 4] tensor that was exported column-major."""
    return load(echo(tmp_path_factory.mktemp("columns") / "m.tc", "float32", (3, 4), (1, 3)))


def misaligned(array):
    shifted = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1, order="F")
    shifted[...] = array
    return shifted


GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
LAYOUTS = {
    "as exported": np.asfortranarray(GRID),
    "row-major": GRID,
    "reversed": GRID[::-1, ::-1],
    "broadcast": np.broadcast_to(GRID[0], (3, 4)),
    "big-endian": np.asfortranarray(GRID).astype(">f4"),
    "misaligned": misaligned(GRID),
    "subclass": GRID.view(np.recarray),
    "torch": torch.from_numpy(np.asfortranarray(GRID)),
    "torch slice": torch.arange(100.0).view(10, 10)[1:7:2, 3:7],
    "torch negated lazily": torch.from_numpy(np.asfortranarray(GRID))._neg_view(),
    "torch parameter": torch.nn.Parameter(torch.from_numpy(GRID)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_goes_in_and_the_exported_one_comes_out(columns, name):
    x = LAYOUTS[name]
    y = columns(x)
    assert y.tolist() == x.tolist()
    if isinstance(x, torch.Tensor):
        assert type(y) is torch.Tensor and y.stride() == (1, 3) and not y.requires_grad
    else:
        assert type(y) is np.ndarray and y.strides == (4, 12)


def test_outputs_are_fresh_and_outlive_the_model(tmp_path):
    with load(shifter(tmp_path / "m.tc", torch.ones(1 << 20))) as model:
        results = [model(torch.full((1 << 20,), float(k))) for k in range(3)]
    assert [result.unique().item() for result in results] == [2, 3, 4]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (GRID.astype(np.float64), "input 'x' has dtype float64, but the model takes float32"),
        (GRID.astype(str), "has dtype str"),
        (torch.zeros(3, 4, dtype=torch.float8_e5m2), "has dtype float8_e5m2"),
        (GRID[:2], r"has shape \[2, 4\], but dimension 0 must be 3: the model was built for shape \[3, 4\]"),
        (GRID.tolist(), "must be a torch tensor, a NumPy array or a DLPack tensor, not list"),
        (None, "not NoneType"),
        (np.ma.masked_less(GRID, 3), "masked array"),
        (torch.zeros(3, 4).to_sparse(), "sparse"),
        (torch.zeros(3, 4, device="meta"), "is on meta, but the model runs on cpu"),
    ],
)
def test_what_does_not_fit_is_refused(columns, value, message):
    with pytest.raises(InputError, match=message):
        columns(value)


def test_a_lazy_conjugate_is_resolved(tmp_path):
    model = load(echo(tmp_path / "m.tc", "complex64", (2,)))
    z = torch.tensor([1 + 2j, 3 - 4j])
    assert model(z).tolist() == [1 + 2j, 3 - 4j]
    assert model(z.conj()).tolist() == [1 - 2j, 3 + 4j]
    assert model(z.numpy()).tolist() == [1 + 2j, 3 - 4j]


def test_bfloat16_through_numpy(tmp_path, monkeypatch):
    model = load(echo(tmp_path / "m.tc", "bfloat16", (6,)))
    x = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -0.1, torch.nan, torch.inf, 3.4e38])
    want = x.bfloat16().float().numpy()
    assert model(x.bfloat16()).dtype == torch.bfloat16
    with pytest.raises(InputError, match="takes bfloat16"):
        model(x)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "ml_dtypes", None)
        np.testing.assert_array_equal(model(x.numpy()), want, strict=True)
    ml_dtypes = pytest.importorskip("ml_dtypes")
    y = model(want.astype(ml_dtypes.bfloat16))
    assert y.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(y.astype(np.float32), want)


@pytest.fixture(scope="module")
def add_into(tmp_path_factory):
    m = Handmade()
    x, y = m.input("x", (3,), mutated=True), m.input("y", (3,))
    return load(m.build(tmp_path_factory.mktemp("add_into") / "m.tc", [m.add(x, y, x)]))


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_mutation_reaches_the_caller_unless_inputs_overlap(add_into, convert):
    data = convert(np.arange(6, dtype=np.float32))
    add_into(data[:3], data[3:])
    assert data.tolist() == [3, 5, 7, 3, 4, 5]
    add_into(data[::2], data[1::2])
    assert data.tolist() == [8, 5, 10, 3, 9, 5]
    for x, y in ((data[:3], data[:3]), (data[:3], data[2:5]), (data[::2], data[2:5])):
        with pytest.raises(InputError, match="writes to input 'x', which shares memory with input 'y'"):
            add_into(x, y)
    assert data.tolist() == [8, 5, 10, 3, 9, 5]


def test_inputs_that_cannot_be_written_are_refused(add_into):
    x, y = np.ones(3, np.float32), torch.ones(3)
    add_into(x, y)
    x.flags.writeable = False
    with pytest.raises(InputError, match="read-only"):
        add_into(x, y)
    with pytest.raises(InputError, match="whose elements share memory"):
        add_into(torch.ones(1).expand(3), y)


def test_autograd_notices_a_mutation(add_into):
    saved, weight = torch.ones(3), torch.ones(3, requires_grad=True)
    loss = (saved * weight).sum()
    add_into(saved, torch.ones(3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        x = torch.ones(6)
        add_into(x[::2], torch.ones(3))
    assert x.tolist() == [2, 1] * 3


def constant(value):
    return {"kind": "constant", "value": value}


@pytest.fixture(scope="module")
def structured(tmp_path_factory):
    """(pair, steps, mask=None, *, extra, mode="fast") -> Result(a + b, {"c": [c], "pair": Pair(steps, None)})."""
    m = Handmade()
    a, b, steps, c = m.input("a", (1,)), m.input("b", (1,)), m.input("steps", (), "int64"), m.input("c", (1,))
    plan = [
        m.add(a, b, m.output("sum", (1,))),
        m.copy(c, m.output("c", (1,))),
        m.copy(steps, m.output("n", (), "int64")),
    ]
    pair = {"kind": "namedtuple", "type": f"{__name__}:Pair", "keys": ["left", "right"]}
    note = [
        {"kind": "list", "items": [tensor_tree(1)]},
        {**pair, "items": [{"kind": "scalar", "index": 2}, constant(None)]},
    ]
    lost = {"kind": "object", "type": "no_such_module:Gone", "keys": ["c", "pair"], "items": note}
    path = m.build(
        tmp_path_factory.mktemp("structured") / "m.tc",
        plan,
        positional=(
            ("pair", {**pair, "items": [tensor_tree(0), tensor_tree(1)]}),
            ("steps", {"kind": "scalar", "index": 2}),
            ("mask", constant(None)),
        ),
        keywords=(("extra", {"kind": "dict", "keys": ["c"], "items": [tensor_tree(3)]}), ("mode", constant("fast"))),
        result={
            "kind": "object",
            "type": f"{__name__}:Result",
            "keys": ["total", "note"],
            "items": [tensor_tree(0), lost],
        },
    )
    return load(path)


ONE = torch.ones(1)
GOOD = {"pair": Pair(ONE, 2 * ONE), "steps": 7, "extra": {"c": 5 * ONE}, "mode": "fast"}


def test_the_original_structure_goes_in_and_out(structured):
    for result in (structured(**GOOD), structured((ONE, 2 * ONE), np.int32(7), None, mode="fast", extra=GOOD["extra"])):
        assert result == Result(3, {"c": [5], "pair": Pair(7, None)})
        assert type(result.total) is torch.Tensor and type(result.note.pair) is Pair
        assert type(result.note[1].left) is int


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mode": "slow"}, "mode was fixed to 'fast' when the model was built, but the call has 'slow'"),
        ({"mask": ONE}, "mask was fixed to None"),
        ({"steps": 1.5}, "steps must be a number that fits int64"),
        ({"steps": 2**70}, "steps must be a number that fits int64"),
        ({"pair": (ONE,)}, "pair must be a namedtuple of 2 items, but the call has 1 items"),
        ({"extra": {"d": ONE}}, r"extra must have the keys \['c'\], but the call has \['d'\]"),
        ({"other": 1}, r"unknown argument 'other', but the model takes \(pair, steps, mask, \*, extra, mode\)"),
    ],
)
def test_a_wrong_structure_is_explained(structured, change, message):
    with pytest.raises(InputError, match=message):
        structured(**GOOD | change)


def test_keys_and_constants_survive_the_manifest_or_are_refused(tmp_path):
    def returning(keys, values):
        result = {"kind": "dict", "keys": keys, "items": list(map(constant, values))}
        return load(Handmade().build(tmp_path / "m.tc", [], result=result))()

    assert repr(returning([1, ("a", 2), None], [np.nan, -np.inf, 2.0])) == "{1: nan, ('a', 2): -inf, None: 2.0}"
    for keys, values in (([torch.int8], [1]), (["big"], [2**70])):
        with pytest.raises(UnsupportedError, match="an artifact cannot store"):
            returning(keys, values)


def test_plain_arguments_go_by_position_or_name(add_into):
    x = torch.zeros(3)
    add_into(x, y=torch.ones(3))
    add_into(y=torch.ones(3), x=x)
    add_into.enqueue(x, torch.ones(3))
    add_into.wait()
    assert x.tolist() == [3, 3, 3]
    with pytest.raises(InputError, match="the call lacks 'y'"):
        add_into(x)
    with pytest.raises(InputError, match="got 'x' twice"):
        add_into(x, x=x)
    with pytest.raises(InputError, match="got 3 positional arguments"):
        add_into(x, x, x)
    with pytest.raises(InputError, match="the inputs lack 'y' and hold the unknown 'z'; the model takes x, y"):
        add_into.run({"x": x, "z": x})


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_host_data_of_a_gpu_model_travels_through_device_memory(tmp_path, convert):
    """The loader is told that a CPU library is a GPU's, so that its copies are tested on any machine."""
    m, n = Handmade(), sym.size("n")
    x, y = m.input("x", (n,), mutated=True), m.input("y", (n,))
    with Artifact(m.build(tmp_path / "m.tc", [m.add(x, y, x), m.add(x, x, m.output("z", (n,)))])) as artifact:
        artifact.manifest = replace(artifact.manifest, device="cuda")
        model = Model(Instance(artifact, threads=1, device_index=0, flags=0))
        for length in (2, 300, 0, 5):
            before = np.arange(2 * length, dtype=np.float32)
            data, total = convert(before.copy()), before[::2] + before[1::2]
            z = model.enqueue(data[::2], data[1::2])
            assert type(z) is type(data) and z.tolist() == (2 * total).tolist()
            assert data[::2].tolist() == total.tolist() and data[1::2].tolist() == before[1::2].tolist()
        model.close()


def test_numpy_addresses_stay_right_if_its_structure_changes():
    views = [GRID, GRID[1:, 2:], GRID[::-1], np.broadcast_to(GRID[2], (5, 4))]
    usual, moved = arrays.numpy_address_reader(), arrays.numpy_address_reader(offset=object.__basicsize__ + 8)
    assert (usual.__name__, moved.__name__) == ("from_structure", "from_attribute")
    for read in (usual, moved):
        assert [read(view) for view in views] == [view.ctypes.data for view in views]


@pytest.mark.parametrize("direct", [True, False])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_outputs_are_allocated_alike_with_and_without_the_dispatcher(device, direct, monkeypatch):
    assert arrays.direct_allocator(torch.device(device).type), "every call has become slower under this PyTorch"
    if not direct:
        monkeypatch.setattr(arrays, "direct_allocator", lambda device_type: None)
    for shape, strides in (((3, 4), (1, 3)), ((), ()), ((0, 2), (2, 1))):
        allocate = arrays.TorchArrays(device).allocator(arrays.Layout("bfloat16", shape, strides))
        x = allocate()
        assert (x.shape, x.stride(), x.dtype, x.device) == (shape, strides, torch.bfloat16, torch.device(device))
        with torch.inference_mode():
            assert allocate().is_inference() and not x.is_inference()

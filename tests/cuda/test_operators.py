"""Every scalar operator, on the values where definitions differ."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from tests.cuda.graphs import check, graph_of
from tests.cuda.launchers import run_graph
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.scalars import SCALAR_OPS

FLOATS = [
    0.0,
    -0.0,
    0.5,
    -0.5,
    1.0,
    -1.0,
    1.5,
    2.5,
    -2.5,
    3.0,
    1e-5,
    1e-40,
    20.25,
    -90.0,
    math.inf,
    -math.inf,
    math.nan,
]
# NumPy rounds these correctly. Eager's vector fmod overflows, and its float64 square root can be one bit off.
EXACT = {"neg": np.negative, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "round": np.rint}
EXACT |= {name: getattr(np, name) for name in "abs add sqrt floor ceil trunc copysign nextafter fmod".split()}  # noqa: SIM905
TYPES = [t for t in DType if t not in (DType.U16, DType.U32, DType.U64)]  # eager has no arithmetic on those


def edge_values(dtype):
    if dtype.is_float:
        return torch.tensor(FLOATS, dtype=torch.float64).to(dtype.torch)
    width = 8 * dtype.size
    values = [0, 1, -1, 2, -2, 3, -7, 13, width - 1, width, 100, dtype.lowest, dtype.highest]
    return torch.tensor([dtype.convert(v) for v in values], dtype=dtype.torch)


@pytest.mark.parametrize("dtype", [t for t in TYPES if not t.is_narrow_float], ids=str)
def test_operators_on_edge_values(launcher, dtype):
    names = [name for name, op in SCALAR_OPS.items() if dtype in op.types and name not in ("cast", "bitcast", "where")]
    values = edge_values(dtype)
    x, y = (t.contiguous() for t in torch.meshgrid(values, values, indexing="ij"))

    def make(chosen, b, x, y):
        return [b.pointwise(name, *(x, y, x)[: SCALAR_OPS[name].arity]) for name in chosen]

    exact = [name for name in names if dtype.is_float and name in EXACT]
    others = [name for name in names if name not in exact]
    check(launcher, partial(make, others), x, y, tolerance={DType.F32: 2e-6, DType.F64: 1e-14}.get(dtype, 0))
    if exact:
        got, _ = run_graph(launcher, graph_of(partial(make, exact), (x, y)), (x, y))
        for name, ours in zip(exact, got):
            with np.errstate(all="ignore"):
                theirs = EXACT[name](*(x.numpy(), y.numpy())[: SCALAR_OPS[name].arity])
            assert repr(ours.tolist()) == repr(theirs.tolist()), name  # tells the zeros apart, and not the NaNs


@pytest.mark.parametrize("source", list(DType), ids=str)
def test_casts(launcher, source):
    values = torch.tensor([0.0, -0.0, 0.75, 1.0, -1.5, 100.9, -3.0, 257.0, 1 + 2**-8, 1 + 3 * 2**-8, 4097.0])
    x = source.rounded(values) if source.is_float else edge_values(source)
    check(launcher, lambda b, x: [b.cast(x, result) for result in DType], x, tolerance=0)


def test_constants_keep_every_bit(launcher):
    constants = [(-0.0, DType.F32), (-0.0, DType.F64), (0.1, DType.F64), (-math.inf, DType.BF16), (math.nan, DType.F16)]
    constants += [(-(2**63), DType.I64), (2**64 - 1, DType.U64), (True, DType.BOOL), (1e-42, DType.F32)]
    got, _ = check(launcher, lambda b, _: [b.full(*pair, (3,)) for pair in constants], torch.zeros(1), tolerance=0)
    assert got[0].signbit().all() and got[1].signbit().all()


def test_a_product_is_rounded_before_it_is_added(launcher):
    x = torch.linspace(1, 2, 64)
    check(launcher, lambda b, x, y: b.pointwise("sub", b.pointwise("mul", x, x), y), x, x * x, tolerance=0)


def test_one_plus_erf_and_a_round_trip_through_bfloat16(launcher):
    def make(b, x):
        return b.pointwise("add", b.pointwise("erf", x), 1.0), b.cast(b.cast(x, DType.BF16), DType.F32)

    x = torch.cat([torch.linspace(-7, 7, 2001), edge_values(DType.F32), torch.tensor([1 + 2**-8, 3.4e38, -3.4e38])])
    (sums, rounded), _ = run_graph(launcher, graph_of(make, (x,)), (x,))
    torch.testing.assert_close(sums.double(), 1 + x.double().erf(), rtol=0, atol=2.5e-7, equal_nan=True)
    assert repr(rounded.tolist()) == repr(x.bfloat16().float().tolist())

"""Special functions over their whole range, edge values, and errors that only a run can find."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import special

import toolchain
from tests.frontend.reference import Evaluated, exported
from tests.support import TOLERANCES, assert_same, check, compiled, export

EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 5.0, 8.0, math.nan]
BESSEL = [
    f"{kind}{n}" for kind in ("bessel_j", "bessel_y", "modified_bessel_k", "scaled_modified_bessel_k") for n in "01"
]


def evaluated(function, *args):
    return Evaluated(exported(function, *args))(*args)


def line(dtype):
    sizes = torch.cat([torch.logspace(-30, 0, 100, dtype=dtype), torch.linspace(1.01, 70.3, 300, dtype=dtype)])
    return torch.cat([sizes, -sizes, torch.tensor(EDGES, dtype=dtype)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["i0", "i1", "i0e", "i1e", "erfcx", "digamma", "log_ndtr", *BESSEL])
def test_special_functions(name, dtype):
    function, x = getattr(special, name), line(dtype)
    assert_same(evaluated(function, x), function(x.double()).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_inverse_error_functions_in_their_tails(dtype):
    small = torch.logspace(math.log10(torch.finfo(dtype).tiny), 0, 500, dtype=dtype)
    p = torch.cat([small, 1 - small, torch.linspace(0, 1, 200, dtype=dtype), torch.tensor(EDGES, dtype=dtype)])
    assert_same(evaluated(lambda p: (special.ndtri(p), (-p).erfinv()), p), (special.ndtri(p), (-p).erfinv()))


@pytest.mark.parametrize("function", [special.gammainc, special.gammaincc, special.zeta])
def test_functions_of_two_arguments(function):
    values = torch.tensor([*EDGES, -2.5, 3.0, 0.01, 7.3, 19.0, 150.0], dtype=torch.float64)
    a, x = torch.cartesian_prod(values, values).T.contiguous()
    assert_same(evaluated(function, a, x), function(a, x), TOLERANCES[torch.float32] ** 2)


@pytest.mark.parametrize("name", "sqrt log exp sin cos tan tanh asin acos atan asinh acosh atanh log1p expm1".split())  # noqa: SIM905
def test_complex_functions_on_both_sides_of_their_cuts(name):
    parts = torch.tensor([0.0, -0.0, 1e-9, 0.3, -0.7, 2.0, -3.0], dtype=torch.float64)
    z = torch.view_as_complex(torch.cartesian_prod(parts, parts))
    assert_same(evaluated(getattr(torch, name), z), getattr(torch, name)(z), TOLERANCES[torch.float64])


def test_order_statistics_with_nan_and_ties():
    def statistics(x):
        values = [x.median(1)[0], x.nanmedian(1)[0], x.kthvalue(4, 1)[0], x.median(), x[1].mode()[0]]
        return *values, x.fmax(x.flip(1)), *x.frexp(), torch.isin(x, torch.arange(100.0)), x.logcumsumexp(1)

    x = torch.tensor([[1, math.nan, 3, -math.inf], [2, 5, 5, 2], [math.nan] * 4, [1e-42, 0, math.inf, math.inf]])
    assert_same(compiled(statistics, x)(x), statistics(x))


def test_the_median_of_an_empty_selection_is_nan():
    def medians(x):
        return x[x > 0].median(), x[x > 0].nanmedian()

    x = torch.tensor([3.0, -1, 1, 2])
    check(medians, x, more=[(-x.abs(),)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_numbers_round_to_16_bits_where_eager_rounds_them(dtype):
    def arithmetic(x):
        return x + 0.3, x - 0.3, 0.3 - x, x % 0.3, x.fmod(0.3), 0.7 % x, 0.3**x, x * 0.3, x / 0.3

    x = torch.tensor([0.3, -0.3, 0.6, 1.7, 5.3, -9.1], dtype=dtype)
    assert_same(compiled(arithmetic, x)(x), arithmetic(x), tolerance=0)


@pytest.mark.parametrize("function", [torch.unique, torch.unique_consecutive])
def test_the_inverse_and_the_counts_of_distinct_floats_are_integers(function):
    def distinct(x):
        values, inverse, counts = function(x, return_inverse=True, return_counts=True)
        return values[inverse], inverse, counts

    x = torch.tensor([0.5, 0.5, -1.5, 2, 0.5])
    assert_same(compiled(distinct, x)(x), distinct(x))


def test_counts_that_were_recorded_as_floats_are_refused(tmp_path):
    program = export(lambda x: x.unique(return_counts=True), (torch.ones(3),))
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten._unique2.default)
    node.meta["val"] = tuple(x.float() for x in node.meta["val"])
    with pytest.raises(toolchain.UnsupportedError, match=r"counts as torch\.float32, but they are int64"):
        toolchain.build(program, tmp_path / "m.tc")


def test_sizes_from_the_data_work_where_the_model_bounds_them():
    def repeat(x, times):
        repeated, counts = x.repeat_interleave(times), times.bincount()
        torch._check(repeated.shape[0] <= 12)
        torch._check(counts.shape[0] <= 8)
        return repeated, counts, *times.unique(return_inverse=True, return_counts=True)

    x = torch.randn(4)
    model = compiled(repeat, x, torch.tensor([1, 0, 3, 1]))
    for times in ([1, 0, 3, 1], [0, 0, 0, 0], [7, 1, 2, 2]):
        assert_same(model(x, torch.tensor(times)), repeat(x, torch.tensor(times)))
    with pytest.raises(toolchain.RunError):
        model(x, torch.tensor([4, 4, 4, 1]))
    with pytest.raises(toolchain.UnsupportedError, match="upper bound"):
        compiled(torch.bincount, torch.tensor([1, 2]))


# Each is given a 3 by 3 matrix and two integers: first [0, 1], which is valid, and then the listed ones.
FAILURES = {
    "index": (lambda x, i: x[i], [0, -4]),
    "index_put": (lambda x, i: x.index_put([i], x[:2]), [0, 3]),
    "index_select": (lambda x, i: x.index_select(1, i), [0, -1]),
    "index_add": (lambda x, i: x.index_add(0, i, x[:2]), [3, 0]),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:2]), [3, 0]),
    "index_fill": (lambda x, i: x.index_fill(0, i, 1), [3, 0]),
    "gather": (lambda x, i: x.gather(1, i[None]), [0, 3]),
    "scatter": (lambda x, i: x.scatter(1, i[None], 2), [-1, 0]),
    "take": (lambda x, i: x.take(i), [9, 0]),
    "put": (lambda x, i: x.put(i, x[0, :2]), [-10, 0]),
    "embedding": (lambda x, i: F.embedding(i, x), [0, 3]),
    "embedding_bag": (lambda x, i: F.embedding_bag(i[None], x), [0, 3]),
    "bag offsets": (lambda x, i: F.embedding_bag(torch.arange(3), x, i), [0, 4]),
    "one_hot": (lambda x, i: F.one_hot(i, 3), [0, 3]),
    "negative one_hot": (lambda x, i: F.one_hot(i, 3), [0, -1]),
    "nll_loss": (lambda x, i: F.nll_loss(x[:2], i), [0, 3]),
    "cross_entropy": (lambda x, i: F.cross_entropy(x[:2], i), [-1, 0]),
    "multi_margin_loss": (lambda x, i: F.multi_margin_loss(x[:2], i), [0, 3]),
    "binary_cross_entropy": (lambda x, i: F.binary_cross_entropy(i.float(), x[0, :2].sigmoid()), [0, 2]),
    "max_unpool": (lambda x, i: F.max_unpool1d(x[:1, :2], i[None], 2), [0, 4]),
    "repeats": (lambda x, i: x[:2].repeat_interleave(i, 0, output_size=1), [2, -1]),
    "floor_divide": (lambda x, i: 7 // (i + 1), [0, -1]),
    "remainder": (lambda x, i: i % (i + 1), [0, -1]),
    "inverse": (lambda x, i: (i + 1.0).diag().inverse(), [0, -1]),
    "cholesky": (lambda x, i: torch.linalg.cholesky((i + 1.0).diag()), [0, -2]),
}


@pytest.mark.parametrize("name", FAILURES)
def test_what_eager_refuses_at_run_time_fails_the_run(name):
    function, bad = FAILURES[name]
    x, good, bad = torch.arange(9.0).view(3, 3), torch.tensor([0, 1]), torch.tensor(bad)
    with pytest.raises((RuntimeError, IndexError)):
        function(x, bad)
    model = Evaluated(exported(function, x, good))
    assert_same(model(x, good), function(x, good))
    with pytest.raises(toolchain.RunError):
        model(x, bad)

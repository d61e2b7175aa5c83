"""Aliasing, sizes and control flow, against eager under the reference evaluator."""

import copy
import io
import sysconfig
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim
from torch.utils import _pytree as pytree

from tests.frontend.reference import Evaluated, exported
from tests.support import Function
from toolchain.compiler.frontend.importer import import_program
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.interpreter import evaluate_graph
from toolchain.errors import RunError, UnsupportedError


def saved(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def agree(model, eager, *args):
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    with torch.no_grad():
        torch.testing.assert_close(model(*ours), pytree.tree_leaves(eager(*theirs)), equal_nan=True)
    torch.testing.assert_close(ours, theirs)


def through_views(x):
    row, before = x[1], x[1] * 1
    x.t()[2:].mul_(2)
    x.view(-1)[::5] = 7
    x.diagonal().add_(before[:4])
    return row + 0, before


def reshape_aliases_only_when_it_can(x):
    x.reshape(2, 12).add_(1)
    x.t().reshape(-1).add_(10)
    x[:, :4].reshape(2, 2, 4).add_(100)
    x[:, :4].flatten().add_(1000)
    x.contiguous().mul_(2)
    x.t().contiguous().mul_(3)
    x.to(torch.float32).sub_(1)
    x.to(torch.float32, copy=True).sub_(2)
    return x.clone()


def through_pieces(x):
    y = x + 1
    a, b = y.chunk(2, 1)
    a.copy_(b)
    b.zero_()
    y.unbind(0)[3].fill_(5)
    y.expand(3, 4, 6)[1, 0].neg_()
    y.movedim(0, 1).tensor_split(2)[0].clamp_(min=0.5)
    return y, a, b


def in_place_views_and_out(x):
    y = x * 2
    alias = y[0]
    y.t_().unsqueeze_(0).add_(1)
    torch.add(x[0], x[1], out=x[2])
    torch.max(x, 0, out=(alias, torch.empty(6, dtype=torch.int64)))
    return y, alias


def through_storage(x):
    y = x + 1
    y.as_strided((3,), (7,), 2).mul_(2)
    return y, y.t().as_strided((2, 2), (1, 2), 3), y[1:].as_strided((2,), (5,))


def through_wider_and_narrower_types(x):
    x.view(torch.uint8)[:, 3::4] &= 0x7F
    x.view(torch.int64)[0] = 0
    return x.view(torch.int16)


def through_complex_views(x):
    z = torch.view_as_complex(x.view(4, 3, 2))
    z[1].mul_(z[0])
    z.imag[2].zero_()
    z.conj()[3].add_(z[1])
    return z * 2


def mixed_types_in_place(x):
    half = x.half()
    half.add_(x)
    x.mul_(x.double())
    x[x > 1] = 0
    x[0].gt_(0.2)
    return half


@pytest.mark.parametrize("form", ["raw", "saved", "functional"])
@pytest.mark.parametrize(
    "function",
    [
        through_views,
        reshape_aliases_only_when_it_can,
        through_pieces,
        in_place_views_and_out,
        through_storage,
        through_wider_and_narrower_types,
        through_complex_views,
        mixed_types_in_place,
    ],
)
def test_a_write_reaches_every_alias(function, form):
    program = exported(function, torch.randn(4, 6))
    program = {"raw": lambda: program, "saved": lambda: saved(program), "functional": program.run_decompositions}[
        form
    ]()
    agree(Evaluated(program), function, torch.randn(4, 6))


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.randn(2, 8, 3))
        self.register_buffer("unchanged", torch.randn(3))

    def forward(self, key, position):
        self.keys[1].index_copy_(0, position, key)
        return self.keys.sum(1) + self.unchanged


def test_a_cache_update_is_one_scatter_into_the_state():
    eager = Cache()
    model = Evaluated(exported(copy.deepcopy(eager), torch.randn(1, 3), torch.tensor([0])))
    ((state, update),) = model.program.graph.updates
    assert isinstance(state.op, g.State) and isinstance(update.op, g.Scatter) and update.args[0] is state
    for position in (5, 2, 5):
        agree(model, eager, torch.randn(1, 3), torch.tensor([position]))


def test_batch_norm_in_training_mode_updates_its_statistics():
    eager = nn.BatchNorm1d(3)
    with pytest.warns(UserWarning, match=r"(?s)training mode.*own statistics.*model.eval"):
        model = Evaluated(exported(copy.deepcopy(eager), torch.randn(5, 3)))
    for _ in range(2):
        agree(model, eager, torch.randn(5, 3))
    state = {data.name: value for data, value in model.state.items()}
    torch.testing.assert_close(state, dict(eager.named_buffers()))


def masked(x):
    kept = x[x > 0]
    y = x.clone()
    y[x > 0] = kept * 2
    return kept.sum(), kept, x.nonzero(), x[x[:, 0] > 0].softmax(-1), y, x.masked_select(x < 0), torch.where(x > 1)


def counted(x):
    count = (x[0] > 0).sum().item()
    torch._check(count >= 0)
    torch._check(count <= 5)
    return torch.arange(count) * x.max().item(), x[:, :count], count + 1, (x.sum() > 0).item()


def positioned(x):
    at = x[0].argmax().item()
    torch._check(at >= 0)
    return x[:, at], x * at


def scaled_by_sizes(x):
    return x / x.shape[0] ** 0.5, x[: (x.shape[0] + 1) // 2], x.shape[0] * 2, x[-1], x.flip(0).roll(1, 0)


def branching(x):
    scale = x.amax()
    first = torch.cond(x.sum() > 0, lambda t: t.sin() * scale, lambda t: t.cos() + t.shape[0], (x,))
    return first, torch.cond(x.shape[0] > 3, lambda t: t.sum(0), lambda t: t.mean(0), (x,))


def looping(x):
    def step(i, t):
        return i + 1, torch.cond(i % 2 == 0, lambda u: u * 2, lambda u: u + x, (t,))

    by_tensor = torch.while_loop(lambda i, t: (t.abs().sum() < 99) & (i < 9), step, (torch.tensor(0), x.clone()))
    return by_tensor, torch.while_loop(lambda i, t: i < x.shape[0], lambda i, t: (i + 1, t + i), (0, x.clone()))


def row_by_row(x):
    total, products = scan(lambda carry, row: (carry + row, carry * row), x.new_ones(5), x)
    return total, products, map_rows(lambda row, scale: row.sin() * scale, x, x.amax())


def neighbours(x):
    return (x[1:] - x[:-1]).cumsum(0), x.diff(dim=0).logcumsumexp(0)


def decomposed(x):
    return torch.einsum("ab,cb->ac", x, x), x.diff(dim=1), x.logsumexp(0), F.normalize(x), torch.vmap(torch.dot)(x, x)


@pytest.mark.parametrize("function", [masked, counted, positioned, scaled_by_sizes, branching, decomposed])
def test_one_program_serves_every_size(function):
    model = Evaluated(exported(function, torch.randn(6, 5), dynamic=[{0: Dim.DYNAMIC}]))
    for count in (1, 3, 16):
        x = torch.randn(count, 5)
        for values in (x, x.abs(), -x.abs()):
            agree(model, function, values)


@pytest.mark.parametrize("how", ["plain", "strict", "saved"])
@pytest.mark.parametrize(
    ("condition", "good", "bad"),
    [
        (lambda n, m: n < m, (5, 6), (6, 6)),
        (lambda n, m: n <= m, (6, 6), (7, 6)),
        (lambda n, m: 2 * n == m, (5, 10), (5, 11)),
        (lambda n, m: m % n == 0, (3, 9), (3, 10)),
        (lambda n, m: n % 4 == 0, (12, 3), (13, 3)),
    ],
)
def test_checks_on_sizes_hold_at_run_time(condition, good, bad, how):
    def function(x, y):
        torch._check(condition(x.shape[0], y.shape[0]))
        return x.sum() + y.sum()

    shapes = (({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}),)
    program = torch.export.export(
        Function(function), (torch.ones(4), torch.ones(8)), dynamic_shapes=shapes, strict=how == "strict"
    )
    model = Evaluated(saved(program) if how == "saved" else program)
    assert model(*map(torch.ones, good))[0] == sum(good)
    with pytest.raises(RunError, match=r"args_._dim0"):
        model(*map(torch.ones, bad))


@pytest.mark.parametrize("size", [Dim("n", max=9), Dim.AUTO])
def test_a_size_that_the_model_rules_out_stays_ruled_out(size):
    def function(x):
        torch._check(x.shape[0] != 5)
        return x + 1

    with pytest.raises(RunError, match="!= 5"):
        Evaluated(exported(function, torch.ones(6), dynamic=[{0: size}]))(torch.ones(5))


def test_a_condition_that_no_dim_can_state_becomes_a_check():
    model = Evaluated(
        exported(lambda x: x.view(-1, 4).sum(1), torch.ones(8), dynamic=[{0: Dim("length", min=8, max=64)}])
    )
    assert model(torch.ones(12))[0].tolist() == [4, 4, 4]
    with pytest.raises(RunError, match="length"):
        model(torch.ones(13))


@pytest.mark.parametrize("function", [lambda x: x.squeeze(0), lambda x: x[1], lambda x: x[:2]])
def test_a_size_of_one_is_refused_where_export_assumed_more(function):
    model = Evaluated(exported(function, torch.ones(4, 3), dynamic=[{0: Dim.DYNAMIC}]))
    agree(model, function, torch.randn(5, 3))
    with pytest.raises(RunError):
        model(torch.ones(1, 3))


def test_the_models_own_test_for_a_size_of_one_is_kept():
    def function(x):
        return x * 2 if (x.shape[0] + 1) // 2 == 1 else x

    model = Evaluated(exported(function, torch.ones(6), dynamic=[{0: Dim.DYNAMIC}]))
    with pytest.raises(RunError, match="!= 1"):
        model(torch.ones(2))


@pytest.mark.parametrize("harmless", [True, False])
def test_a_python_branch_on_a_size_of_one_is_refused_if_it_matters(harmless):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            if x.shape[0] > 1:
                x = x.cumsum(0) if harmless else x * 2
            return x + self.calls

    eager = Model()
    model = Evaluated(exported(eager, torch.ones(3), dynamic=[{0: Dim("n", min=1, max=9)}]))
    assert eager.calls == 0
    agree(model, eager, torch.randn(4))
    if harmless:
        agree(model, eager, torch.randn(1))
    else:
        with pytest.raises(RunError, match=r"n must not be 1.*test_semantics.py:\d+"):
            model(torch.ones(1))


@pytest.mark.parametrize(
    ("test", "refused", "message"),
    [
        ("x.shape[0] - 1", (1, 3), "n must not be 1"),
        ("x.numel() != 1", (1, 1), "m and n must not all be 1"),
    ],
)
def test_a_librarys_branch_on_a_size_of_one_is_found_too(test, refused, message):
    library = {}
    file = str(Path(sysconfig.get_path("purelib"), "library.py"))
    exec(compile(f"def function(x): return x.sum() + (1 if {test} else 2)", file, "exec"), library)
    model = Evaluated(exported(library["function"], torch.ones(3, 4), dynamic=[{0: Dim("n"), 1: Dim("m")}]))
    agree(model, library["function"], torch.randn(2, 1))
    with pytest.raises(RunError, match=f"{message}.*library.py:1"):
        model(torch.ones(refused))


def test_a_python_integer_can_be_an_input():
    def function(x, shift):
        return x[shift] * shift, shift + 1

    model = Evaluated(exported(function, torch.randn(9, 2), 3, dynamic=[None, Dim.DYNAMIC]))
    agree(model, function, torch.randn(9, 2), 7)
    with pytest.raises(RunError):
        model(torch.randn(9, 2), 9)


def test_autocast_and_no_grad_regions():
    def function(x):
        with torch.no_grad(), torch.autocast("cpu", dtype=torch.bfloat16):
            y = F.linear(x, x).relu()
            with torch.autocast("cpu", enabled=False):
                return y, x @ x

    agree(Evaluated(torch.export.export(Function(function), (torch.randn(4, 4),))), function, torch.randn(4, 4))


def test_a_tensor_given_twice_as_the_example_is_still_two_inputs():
    x = torch.randn(3)
    agree(Evaluated(exported(torch.sub, x, x)), torch.sub, torch.randn(3), torch.randn(3))


def test_integer_division_by_zero_is_an_error():
    model = Evaluated(exported(torch.remainder, torch.tensor([5]), torch.tensor([2])))
    with pytest.raises(RunError, match="by zero"):
        model(torch.tensor([5]), torch.tensor([0]))


def test_derived_sizes_of_one_need_no_check():
    model = Evaluated(exported(neighbours, torch.randn(6, 5), dynamic=[{0: Dim("rows", min=2, max=9)}]))
    for rows in (2, 9):
        agree(model, neighbours, torch.randn(rows, 5))


@pytest.mark.parametrize(
    "function",
    [
        lambda one, x: (one + x, x * one, torch.where(one > 0, one, x), one.expand(x.shape)),
        lambda one, x: (x.clone().copy_(one), x.masked_fill(one > 0, 2), torch.lerp(one, x, 0.3)),
        lambda one, x: (one[:, None] @ x[..., None], x[..., None] @ one[:, None]),
        lambda one, x: (x[(one[:, 0] > 0).long(), (x[:, 0] > 0).long()], one.masked_select(x > 0)),
    ],
)
def test_a_derived_size_that_broadcast_in_the_example_must_stay_one(function):
    def eager(y, x):
        return function(y[::4], x)

    x = torch.randn(5, 2)
    model = Evaluated(exported(eager, torch.randn(3, 2), x, dynamic=[{0: Dim.AUTO}, None]))
    for rows in (3, 4):
        agree(model, eager, torch.randn(rows, 2), x)
    with pytest.raises((ValueError, RunError)):
        model(torch.randn(20, 2), x)


def test_image_sizes_may_shrink_to_one_pixel_and_scale_by_any_factor():
    layers = nn.Conv2d(3, 4, 3, 2, 1), nn.MaxPool2d(3, 2, 1), nn.Upsample(scale_factor=1.7), nn.AdaptiveAvgPool2d(3)
    eager = nn.Sequential(*layers)
    dynamic = [{2: Dim("height", min=4, max=200), 3: Dim("width", min=4, max=200)}]
    model = Evaluated(exported(eager, torch.randn(1, 3, 32, 48), dynamic=dynamic))
    for size in ((4, 9), (40, 120)):
        agree(model, eager, torch.randn(1, 3, *size))


def test_assigning_to_a_buffer_leaves_the_old_tensor_alone():
    class Fibonacci(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("previous", torch.zeros(2))
            self.register_buffer("current", torch.ones(2))

        def forward(self, x):
            old = self.previous
            self.previous, self.current = self.current * 1, self.current + old + x
            return old, old[1:], self.current

    model, eager = Evaluated(exported(Fibonacci(), torch.ones(2))), Fibonacci()
    for _ in range(3):
        agree(model, eager, torch.randn(2))


class Remembering(nn.Module):
    def __init__(self, as_buffer, active=True):
        super().__init__()
        self.active = active
        self.register_buffer("table", torch.ones(2))
        self.last = nn.Buffer(torch.zeros(2)) if as_buffer else torch.zeros(2)

    def forward(self, x):
        self.table = self.table.to(x.dtype)
        y = x * self.table + self.last
        if not self.active:
            return y
        z = y * 2
        self.last = z
        return z


@pytest.mark.filterwarnings("ignore:.*(side effects|assigned during export)")
@pytest.mark.parametrize(("as_buffer", "strict"), [(True, True), (False, False)])
def test_an_assignment_that_export_leaves_out_is_refused(as_buffer, strict):
    def program(active):
        return saved(
            torch.export.export(nn.Sequential(Remembering(as_buffer, active)), (torch.ones(2),), strict=strict)
        )

    with pytest.raises(UnsupportedError, match=r"test_semantics.py:\d+ \(self.last = z\).*register_buffer"):
        Evaluated(program(True))
    agree(Evaluated(program(False)), Remembering(as_buffer, False), torch.randn(2))


def test_batch_norm_saves_what_a_gpu_does_for_an_example_that_is_on_one():
    def saved(x, mean, variance):
        learnt = torch.native_batch_norm(x, None, None, None, None, True, 0.1, 0.0)[1]
        return learnt, *torch.native_batch_norm(x, None, None, mean, variance, False, 0.1, 0.0)[1:]

    x, mean, variance = torch.tensor([[1.0], [1.0], [2.0]]).bfloat16(), torch.tensor([3.0]), torch.tensor([4.0])
    with FakeTensorMode():
        example = tuple(torch.empty(one.shape, dtype=one.dtype, device="cuda") for one in (x, mean, variance))
    graph = import_program(torch.export.export(Function(saved), example)).graph
    assert torch.cat(evaluate_graph(graph, [x, mean, variance])).tolist() == pytest.approx([4 / 3, 3, 0.5])

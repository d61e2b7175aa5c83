"""Random operators: the generator itself, each distribution, and what a seed promises."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops import scan, while_loop

import toolchain
from tests.support import Function, compiled, planned
from toolchain.compiler.ir import evaluation
from toolchain.errors import RunError, UnsupportedError

COUNT = 20_000


def philox(seed, stream, position):
    return evaluation._philox(*(torch.as_tensor(x) for x in (seed, stream, position)))


def signed(number):
    return number - 2**64 * (number >= 2**63)


@pytest.mark.parametrize(
    ("seed", "stream", "position", "bits"),
    [  # the known answers that Random123 publishes for Philox 4x32-10
        (0, 0, 0, 0xE169C58D_6627E8D5),
        (-1, -1, -1, 0x41C83B0E_408F276D),
        (0x299F31D0_A4093822, 0x03707344_13198A2E, 0x85A308D3_243F6A88, 0x94FDCCEB_D16CFE09),
    ],
)
def test_the_generator_is_philox(seed, stream, position, bits):
    assert int(philox(seed, stream, signed(position))) == signed(bits)


def test_kernels_draw_the_generators_bits(target):
    model = compiled(lambda x: torch.randint_like(x, -(2**63), 2**63 - 1), torch.zeros(7, 11).long(), **target)
    model.seed(0xFEDCBA98_76543210)
    for call in range(2):
        drawn = model(torch.zeros(7, 11).long()).flatten()
        assert torch.equal(drawn ^ -(2**63), philox(signed(0xFEDCBA98_76543210), call, torch.arange(77)))


def laws(x):
    """`x` is all ones."""
    wide, weights = x.double(), torch.tensor([0.1, 0.0, 2.0, 0.5, 1.0]) * x[:, None]
    return {
        "rand": torch.rand(COUNT),
        "rand float64": torch.rand_like(wide),
        "rand bfloat16": torch.rand_like(x.bfloat16()),
        "randn": torch.randn_like(x),
        "randn float64": torch.randn(COUNT, dtype=torch.float64),
        "randn complex": torch.randn(COUNT, dtype=torch.complex64).abs(),
        "product of two draws": torch.randn(COUNT) * torch.randn(COUNT),
        "randint": torch.randint(-3, 10, (COUNT,)),
        "randint wide": torch.randint_like(x.long(), 3 * 2**40),
        "random_": x.to(torch.uint8).random_(),
        "uniform_": x.clone().uniform_(-2, 5),
        "normal": torch.normal(x, 3 * x),
        "normal_": x.clone().normal_(2, 0.1),
        "log_normal_": x.clone().log_normal_(0.5, 2),
        "exponential_": x.clone().exponential_(3),
        "cauchy_": x.clone().cauchy_(1, 2),
        "geometric_": x.clone().geometric_(0.2),
        "bernoulli": torch.bernoulli(0.3 * x),
        "bernoulli_": x.clone().bernoulli_(0.9),
        "dropout": F.dropout(x, 0.25),
        "native_dropout": torch.native_dropout(x, 0.75, True)[0],
        "dropout1d": F.dropout1d(x[:, None].expand(-1, 2), 0.5).sum(1),
        "alpha_dropout": F.alpha_dropout(x, 0.3, True).round(decimals=3),
        "rrelu": F.rrelu(-x, training=True),
        "gumbel_softmax": F.gumbel_softmax(weights)[:, 0],
        "multinomial": torch.multinomial(weights, 1),
        "multinomial, third": torch.multinomial(weights, 3)[:, 2],
        "multinomial, replaced": torch.multinomial(weights[0], COUNT, True),
    }


def rejection_laws(x):
    return {
        "small gamma": torch._standard_gamma(0.3 * x),
        "gamma": torch._standard_gamma(7 * x),
        "dirichlet": torch._sample_dirichlet(x[:, None] * torch.tensor([0.5, 2.0, 3.0]))[:, 0],
        "small poisson": torch.poisson(2.5 * x),
        "poisson": torch.poisson(40 * x),
        "poisson of 0": torch.poisson(0 * x),
        "small binomial": torch.binomial(12 * x, 0.8 * x),
        "binomial": torch.binomial(500 * x, 0.3 * x),
        "certain binomial": torch.binomial(5 * x, x),
    }


def largest_gap(a, b):
    """Kolmogorov and Smirnov's statistic of two samples."""
    a, b = (x.flatten().double().sort().values for x in (a, b))
    points = torch.cat([a, b])
    return float((torch.searchsorted(a, points, right=True) - torch.searchsorted(b, points, right=True)).abs().max())


@pytest.mark.parametrize("function", [laws, rejection_laws])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_operator_has_eagers_distribution(function, device):
    x = torch.ones(COUNT)
    torch.manual_seed(0)
    ours, theirs = compiled(function, x, device=device)(x), function(x)
    assert {name: (y.dtype, y.shape) for name, y in ours.items()} == {n: (y.dtype, y.shape) for n, y in theirs.items()}
    gaps = {name: largest_gap(ours[name].cpu(), theirs[name]) / COUNT for name in theirs}
    assert {name: gap for name, gap in gaps.items() if gap > 0.023} == {}  # by chance once in 20,000


def test_a_seed_decides_the_results_at_any_thread_count(tmp_path):
    x = torch.ones(300, 1001)
    path = toolchain.build((Function(lambda x: F.dropout(x) + torch.randn_like(x)).eval(), (x,)), tmp_path / "m.tc")
    one, two = toolchain.load(path, 1), toolchain.load(path, 2)
    one.seed(5)
    first, second = one(x), one(x)
    assert (first != second).all()
    two.seed(5)
    assert torch.equal(two(x), first)
    other = two.new_instance()
    other.load_state(two.state())
    assert torch.equal(other(x), second)
    two.seed(6)
    assert (two(x) != first).all()
    with pytest.raises(ValueError, match="whole number"):
        two.seed(1.5)


def test_calls_differ_when_a_graph_replays_them(target):
    model = compiled(lambda x: x + torch.rand(5), torch.zeros(5), **target)
    assert len({tuple(model(torch.zeros(5)).tolist()) for _ in range(5)}) == 5


def test_functions_share_one_sequence(tmp_path):
    x = torch.zeros(4)
    model = toolchain.load(toolchain.build({name: (torch.rand_like, (x,)) for name in "ab"}, tmp_path / "m.tc"))
    first, second = model["a"](x), model["b"](x)
    model.reset()
    assert torch.equal(model["b"](x), first)
    assert (first != second).all()


def test_every_trip_and_branch_draws_anew():
    def loops(x):
        rows = scan(lambda total, row: (total + 1, row + torch.rand(3)), x[0].clone(), x)[1]
        start = torch.tensor(0), x.clone()
        shifted = while_loop(lambda k, y: k < 4, lambda k, y: (k + 1, torch.cat([y[1:], torch.rand(1, 3)])), start)[1]
        branch = torch.cond(x.sum() < 1, lambda y: y + torch.rand(4, 3), lambda y: y * 2, (x,))
        tosses = while_loop(lambda k: torch.rand(()) < 0.9, lambda k: (k + 1,), (torch.tensor(0),))[0]
        return torch.cat([rows, shifted, branch, torch.rand(4, 3)]), tosses

    model = compiled(loops, torch.zeros(4, 3))
    drawn, tosses = zip(*(model(torch.zeros(4, 3)) for _ in range(400)))
    assert len(torch.stack(drawn[:5]).unique()) == 5 * 48
    assert 7 < float(torch.stack(tosses).double().mean()) < 11


def test_a_permutation_at_dynamic_sizes():
    model = compiled(lambda x: torch.randperm(x.shape[0]), torch.zeros(9), dynamic=[{0: torch.export.Dim("n")}])
    order = model(torch.zeros(300))
    assert order.sort().values.tolist() == list(range(300)) != order.tolist()


@pytest.mark.filterwarnings("ignore:the model is in training mode")
def test_dropout_inside_attention_and_recurrent_layers(tmp_path):
    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(8, 8, 2, dropout=0.5)

        def forward(self, x):
            return self.lstm(x)[0], F.scaled_dot_product_attention(x, x, x, dropout_p=0.5), x.sin()

    source = Layers(), (torch.randn(4, 6, 8),)
    result = toolchain.verify(source, toolchain.build(source, tmp_path / "m.tc"), trials=1)
    assert result.passed
    assert ["random" in output.note for output in result.trials[0].outputs] == [True, True, False]


@pytest.mark.parametrize(
    "other", [lambda x: x + 1.2 * torch.randn_like(x), lambda x: x + torch.rand_like(x), torch.neg]
)
def test_verify_finds_another_distribution(tmp_path, other):
    x = torch.zeros(500)
    path = toolchain.build((lambda x: x + torch.randn_like(x), (x,)), tmp_path / "m.tc")
    assert not toolchain.verify((other, (x,)), path, trials=0).passed


@pytest.mark.parametrize(
    "noisy",
    [lambda x: x + 1e-3 * torch.randn_like(x), lambda x: x * torch.rand_like(x).round(), lambda x: x + torch.randn(())],
)
def test_verify_finds_the_right_values_in_the_wrong_places(tmp_path, noisy):
    x = torch.linspace(-2, 2, 500)
    path = toolchain.build((noisy, (x,)), tmp_path / "m.tc")
    assert toolchain.verify((noisy, (x,)), path).passed
    assert not toolchain.verify((lambda x: noisy(x).flip(0), (x,)), path, trials=0).passed


def test_a_generator_of_the_models_own_is_refused():
    generator = torch.Generator()
    with pytest.raises(UnsupportedError, match=r"(?i)generator.*model\.seed"):
        planned(lambda x: x.clone().uniform_(generator=generator), torch.ones(2))


def test_bad_weights_are_an_error():
    model = compiled(lambda p: torch.multinomial(p, 1), torch.ones(2, 3))
    with pytest.raises(RunError, match="negative weight"):
        model(-torch.ones(2, 3))
    with pytest.raises(RunError, match="all zero"):
        model(torch.zeros(2, 3))


def test_an_empty_range_is_refused():
    with pytest.raises((UnsupportedError, toolchain.errors.BuildError), match="less than"):
        planned(lambda x: x + torch.randint(3, 3, (2,)), torch.ones(2))


def test_a_model_that_never_draws_has_no_state():
    model = compiled(torch.nn.Dropout(), torch.ones(3))
    model.seed(1)
    assert model.state() == {}


def test_torch_compile_follows_torchs_seed():
    function = torch.compile(lambda x: x + torch.rand_like(x), backend="tc")
    results = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append(function(torch.zeros(8)).tolist())
    assert results[0] == results[1] != results[2]

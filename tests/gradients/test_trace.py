"""What a trace loses of a model that takes gradients, unless tc sees to it: the grad mode, hooks and generators."""

import pytest
import torch
import torch.nn.functional as F
from torch import get_rng_state, nn, set_rng_state
from torch.autograd import grad as slope_of
from torch.utils.checkpoint import checkpoint

import toolchain
from tests.frontend.reference import Evaluated, exported
from tests.support import Function, assert_same, compiled
from toolchain.compiler.export.grad_mode import may_take_gradients
from toolchain.errors import BuildError, UnsupportedError


class Net(nn.Module):
    def __init__(self, call):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.call = nn.Linear(4, 8), nn.Linear(8, 2), call
        self.trainable = list(self.parameters())

    def loss(self, x):
        return self.second(self.first(x).tanh()).square().mean()

    def forward(self, x):
        return self.call(self, x)


def step(net, x, **options):
    optimizer = torch.optim.AdamW(net.trainable, 0.1, **options)
    optimizer.zero_grad()
    (loss := net.loss(x)).backward()
    optimizer.step()
    return loss.detach()


def asks_the_mode(net, x):
    x = x * 2
    return step(net, x) if torch.is_grad_enabled() else net.loss(x)


def asks_a_tensor(net, x):
    loss = net.loss(x.requires_grad_())
    return torch.autograd.grad(loss, x)[0] if loss.requires_grad else torch.zeros_like(x)


class Penalty:
    def of(self, y, x):
        if not y.requires_grad:
            return 0.0
        return slope_of(y, x)[0].square().sum()


PENALTIES = (Penalty(),)


def asks_in_a_helper(net, x):
    return (loss := net.loss(x.requires_grad_())).detach() + PENALTIES[0].of(loss, x)


def checkpoints_a_stored_parameter(net, x):
    net.zero_grad()
    (net.loss(x) + checkpoint(torch.sin, net.trainable[0], use_reentrant=True).sum()).backward()
    return net.first.weight.grad


def decays_a_stored_list(net, x):
    with torch.no_grad():
        for parameter in net.trainable:
            parameter *= 0.5
        return net.loss(x)


def catches_the_error(net, x):
    try:
        return torch.autograd.grad(net.loss(x.requires_grad_()), x)[0]
    except RuntimeError:
        return torch.zeros_like(x)


def retains(net, x):
    (hidden := net.first(x)).retain_grad()
    net.zero_grad()
    net.second(hidden).square().sum().backward()
    return hidden.grad


def of_a_stored_list(net, x):
    return torch.autograd.grad(net.loss(x), net.trainable, materialize_grads=True)


def updates_a_stored_list(net, x):
    net.zero_grad()
    (loss := net.loss(x)).backward()
    with torch.no_grad():
        for parameter in (one for one in net.trainable if one.grad is not None):
            parameter -= 0.1 * parameter.grad
    return loss.detach()


def branches_afterwards(net, x):
    slope = asks_a_tensor(net, x)
    return torch.cond(slope.sum() > 0, torch.sin, torch.cos, (slope,))


def assert_calls_match(make):
    model, eager = Evaluated(exported(make(), torch.randn(3, 4))), make()
    for x in torch.randn(3, 3, 4):
        assert_same(model(x.clone()), eager(x.clone()))


@pytest.mark.parametrize(
    "call",
    [
        asks_the_mode,
        asks_a_tensor,
        catches_the_error,
        retains,
        asks_in_a_helper,
        checkpoints_a_stored_parameter,
        decays_a_stored_list,
        of_a_stored_list,
        updates_a_stored_list,
        branches_afterwards,
    ],
)
def test_a_model_does_what_it_does_in_eager(call):
    assert_calls_match(lambda: Net(call))


@pytest.mark.parametrize("option", ["foreach", "fused"])
def test_an_optimizer_may_ask_for_its_own_kernels(option):
    assert_calls_match(lambda: Net(lambda net, x: step(net, x, **{option: True})))


def test_a_model_that_asks_is_built_for_the_callers_mode(tmp_path):
    source = Net(asks_the_mode), (x := torch.randn(3, 4),)
    path = toolchain.build(source, tmp_path / "m.tc")
    assert toolchain.load(path).manifest.state and toolchain.verify(source, path).passed
    with torch.no_grad():
        assert not compiled(source[0], x).manifest.state


def test_a_parameter_that_cannot_be_followed_is_refused():
    class Sine(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.sin())
        backward = staticmethod(lambda context, gradient: gradient)

    def call(net, x):
        past_python = super(torch.autograd.Function, Sine).apply(net.trainable[0])
        return torch.autograd.grad(net.loss(x) + past_python.sum(), net.trainable)

    with pytest.raises(BuildError, match=r"test_trace.py:\d+.*cannot follow first.weight"):
        exported(Net(call), torch.randn(3, 4))


def test_the_hooks_of_parameters_run():
    def descend(parameter):
        with torch.no_grad():
            parameter -= parameter.grad
        parameter.grad = None

    def call(net, x):
        (loss := net.loss(x)).backward()
        return loss.detach()

    def make():
        net = Net(call)
        net.first.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        for parameter in net.parameters():
            parameter.register_post_accumulate_grad_hook(descend)
        return net

    assert_calls_match(make)


@pytest.mark.filterwarnings("ignore:the model is in training mode")
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_drops_the_same_elements_again(reentrant, device):
    def model(x):
        x = x.clone().requires_grad_()
        kept = checkpoint(F.dropout, x, use_reentrant=reentrant)
        between = F.dropout(x.detach())
        kept.sum().backward()
        return kept.detach(), x.grad, between, F.dropout(x.detach())

    ones = torch.ones(200, device=device)
    loaded = compiled(model, ones)
    calls = [loaded(ones) for _ in range(2)]
    assert all(torch.equal(kept, gradient) for kept, gradient, *_ in calls)
    assert len({tuple(x.tolist()) for call in calls for x in call[1:]}) == 6


def test_a_restored_generator_repeats_its_numbers():
    def model(x):
        state, first = get_rng_state(), torch.rand_like(x)
        set_rng_state(state)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(5)
        return first, torch.rand_like(x), torch.rand_like(x)

    before = get_rng_state()
    first, again, other = Evaluated(exported(model, torch.ones(9)))(torch.ones(9))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(get_rng_state(), before)


@pytest.mark.parametrize("seed", [1, -1, 2**64 - 2])
def test_the_models_own_seed_holds_in_every_call(seed, device):
    def model(x):
        free = torch.rand_like(x)
        torch.manual_seed(seed)
        first, second = torch.rand_like(x), torch.rand_like(x)
        torch.manual_seed(seed)
        return free, first, second, torch.rand_like(x)

    x = torch.ones(9, device=device)
    with pytest.warns(UserWarning, match=r"not PyTorch's, at .*test_trace.py.*first, second"):
        loaded = compiled(model, x)
    results = [tuple(y.tolist()) for _ in range(2) for y in loaded(x)]
    assert [results.index(one) for one in results] == [0, 1, 2, 1, 4, 1, 2, 1]


@pytest.mark.parametrize("allow_fallback", [False, True])
def test_a_draw_from_a_computed_state_is_refused(allow_fallback):
    def model(x):
        torch.set_rng_state(torch.get_rng_state().clone())
        return x + torch.rand_like(x)

    with pytest.raises(UnsupportedError, match=r"(?s)computed or copied.*test_trace.py"):
        Evaluated(exported(model, torch.ones(3)), allow_fallback)


def test_a_model_that_only_asks_is_traced_once():
    calls = []

    def model(x):
        calls.append(torch.is_grad_enabled())
        return x * 2 if x.requires_grad else x + 1

    exported(model, torch.ones(3))
    assert calls == [False]


def test_reading_the_models_code_runs_none_of_it():
    class Lazy(dict):
        __slots__ = ()

        def fail(self, *_):
            raise ValueError

        values = __len__ = __iter__ = __getattr__ = fail

    class Proxy:
        __slots__ = ()
        __getattr__ = Lazy.fail

    held = Lazy(), Proxy()
    assert not may_take_gradients(Function(lambda x: held and x))


def test_under_vmap_only_a_real_draw_after_a_seed_is_refused():
    def model(x, p):
        torch.manual_seed(1)
        x = F.dropout(torch.vmap(torch.sin)(x), 0.5, training=False)
        return F.scaled_dot_product_attention(x, x, x, dropout_p=p)

    x = torch.randn(1, 2, 3, 4)
    assert_same(Evaluated(exported(lambda x: model(x, 0.0), x))(x), model(x, 0.0))
    with pytest.raises(UnsupportedError, match=r"sets a random generator before .*test_trace.py.*torch.vmap"):
        Evaluated(exported(lambda x: model(x, 0.5), x))

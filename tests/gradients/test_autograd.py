"""The ways in which a model takes gradients, and where the backward pass is said to come from."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import toolchain
from samples import training
from tests.support import assert_same, check, compiled
from toolchain.errors import BuildError


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def energy(x, w):
    return (x @ w).tanh().square().sum()


def curvature(x, w):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(energy(x, w), x, create_graph=True)
        return slope.detach(), torch.autograd.grad(slope.square().sum(), x)[0]


def by_backward(x, w):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        energy(x, w).backward()
    return x.grad


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(context, inputs, output):
        pass

    @staticmethod
    def backward(context, gradient):
        return -2 * gradient


def own_rule(x, w):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        return torch.autograd.grad(energy(Reversed.apply(x), w), x)


WAYS = {
    "twice": curvature,
    "backward": by_backward,
    "own rule": own_rule,
    "grad_and_value": torch.func.grad_and_value(energy, (0, 1)),
    "jacrev": torch.func.jacrev(lambda x, w: (x @ w).sin().sum(0)),
    "jacfwd": torch.func.jacfwd(lambda x, w: (x @ w).sin().sum(0)),
    "jacrev for each sample": torch.vmap(torch.func.jacrev(lambda x, w: (x @ w).sin()), (0, None)),
    "jvp": lambda x, w: torch.func.jvp(lambda x: (x @ w).sin(), (x,), (x.cos(),)),
    "own rule in a transform": torch.func.grad(lambda x, w: energy(Reversed.apply(x), w)),
    "for each sample": torch.vmap(torch.func.grad(energy, 1), (0, None)),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_equals_eager(way, device):
    x, w = torch.randn(5, 6, device=device), torch.randn(6, 7, device=device) / 3
    check(WAYS[way], x, w, more=[(x * 2, -w)])


class Guided(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen, self.classifier = nn.GRU(8, 8), nn.Sequential(nn.Linear(8, 16), nn.Softplus())

    def forward(self, x):
        guess = F.max_pool1d(self.frozen(x)[0], 3, 1, 1)
        with torch.enable_grad():
            guess = guess.requires_grad_()
            score = self.classifier(guess)
            score = score.logsumexp(-1).sum()
            return guess.detach() + torch.autograd.grad(score, guess)[0]


def test_a_backward_node_leads_to_the_forward_line(tmp_path):
    model, x = Guided().eval(), torch.randn(3, 2, 8)
    path = toolchain.build((model, (x,)), tmp_path / "m.tc")
    assert toolchain.verify((model, (x,)), path).passed
    nodes = toolchain.provenance(path, "classifier.1").nodes
    assert [(node.op, node.backward) for node in nodes] == [
        ("aten.softplus.default", False),
        ("aten.softplus_backward.default", True),
    ]
    assert {node.line.text for node in nodes} == {"score = self.classifier(guess)"}
    line = Guided.forward.__code__.co_firstlineno + 5
    assert any(node.backward for node in toolchain.provenance(path, f"test_autograd.py:{line}").nodes)


def test_a_backward_function_of_the_model_has_its_own_line(tmp_path):
    path = toolchain.build((own_rule, (torch.randn(5, 6), torch.randn(6, 7))), tmp_path / "m.tc")
    (node,) = toolchain.provenance(path, f"test_autograd.py:{Reversed.backward.__code__.co_firstlineno + 2}").nodes
    assert node.backward and node.line.text == "return -2 * gradient" and "Reversed.apply" in node.stack_trace
    launches = toolchain.inspect(path).launches
    assert (launches[0].backward, launches[-1].backward) == (False, True)


def test_a_size_that_a_gradient_fixes_is_refused_with_its_line():
    def model(x):
        return torch.func.grad(lambda x: x.cumprod(0).sum())(x)

    with pytest.raises(BuildError, match=r"became a constant at .*test_autograd.py:\d+.*CumprodBackward"):
        compiled(model, torch.rand(5), dynamic=[{0: torch.export.Dim("n")}])


def test_the_gradient_of_a_stepped_slice_holds_at_every_size():
    gradient = torch.func.grad(lambda x: x[::2].sin().sum() + x[:, -4:9:3].square().sum())
    others = [(torch.randn(rows, 5),) for rows in (1, 2, 3, 8)]
    check(gradient, torch.randn(5, 5), more=others, dynamic=[{0: torch.export.Dim("n", min=1, max=8)}])


def test_a_model_may_leave_it_to_its_caller_to_enable_gradients(tmp_path):
    class Forces(nn.Linear):
        def forward(self, x):
            x = x.detach().requires_grad_()
            hidden = checkpoint(super().forward, x, use_reentrant=False)
            return hidden, torch.autograd.grad(hidden.tanh().sum(), x)[0]

    source = Forces(3, 8), (torch.randn(5, 3),)
    path = toolchain.build(source, tmp_path / "m.tc", dynamic_shapes=({0: torch.export.Dim("n", min=1)},))
    assert toolchain.verify(source, path).passed
    assert_same(toolchain.load(path)(x := torch.randn(1, 3)), source[0](x))


def test_the_training_sample_matches_the_losses_of_eager(capsys):
    training.main()
    assert "trained: net.0.weight" in capsys.readouterr().out


class Step(nn.Module):
    def __init__(self, clears=True, keeps_optimizer=False):
        super().__init__()
        self.net, self.clears = nn.Linear(6, 3), clears
        self.optimizer = torch.optim.SGD(self.parameters(), 0.1, 0.9) if keeps_optimizer else None

    def forward(self, x):
        if self.clears:
            self.zero_grad()
        with torch.enable_grad():
            (loss := self.net(x).square().mean()).backward()
        (self.optimizer or torch.optim.SGD(self.parameters(), 0.1)).step()
        return loss.detach()


def test_backward_and_an_optimizer_of_the_call_train_the_artifact_and_not_the_module(device, tmp_path):
    step, x = Step().to(device), torch.randn(4, 6, device=device)
    before = copy.deepcopy(step)
    loaded = compiled(step, x)
    assert torch.equal(step.net.weight, before.net.weight) and step.net.weight.grad is None
    assert toolchain.verify((step, (x,)), toolchain.build((step, (x,)), tmp_path / "m.tc")).passed
    for _ in range(4):
        assert_same(loaded(x), before(x))


def test_state_that_an_artifact_would_lose_is_refused():
    with pytest.raises(BuildError, match=r"adds to the gradients.*zero_grad"):
        compiled(Step(clears=False), torch.randn(4, 6))
    with pytest.raises(BuildError, match=r"test_autograd.py:\d+.*SGD was made before the call"):
        compiled(Step(keeps_optimizer=True), torch.randn(4, 6))

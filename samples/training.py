"""A whole training step as one artifact: forward, backward and Adam. The parameters and the moments are its state.

python samples/training.py
"""

import copy
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import toolchain

RATE, DECAYS, EPSILON = 1e-2, (0.9, 0.999), 1e-8


def network() -> nn.Module:
    torch.manual_seed(0)
    features = nn.Conv2d(1, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.GELU(), nn.AvgPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(16 * 6 * 6, 4))


def batch(size: int = 32) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy images in which one row is brighter. The label says which."""
    images, labels = torch.randn(size, 1, 12, 12), torch.randint(4, (size,))
    images[torch.arange(size), 0, 3 * labels] += 1
    return images, labels


class TrainingStep(nn.Module):
    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net
        self.register_buffer("steps", torch.zeros((), dtype=torch.float64))
        for number, parameter in enumerate(net.parameters()):
            self.register_buffer(f"mean{number}", torch.zeros_like(parameter))
            self.register_buffer(f"square{number}", torch.zeros_like(parameter))

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        parameters = list(self.net.parameters())
        with torch.enable_grad():
            loss = F.cross_entropy(self.net(images), labels)
            gradients = torch.autograd.grad(loss, parameters)
        with torch.no_grad():
            self.steps.add_(1)
            first, second = ((1 - decay**self.steps).float() for decay in DECAYS)
            for number, (parameter, gradient) in enumerate(zip(parameters, gradients)):
                mean = self.get_buffer(f"mean{number}").lerp_(gradient, 1 - DECAYS[0])
                square = self.get_buffer(f"square{number}").lerp_(gradient * gradient, 1 - DECAYS[1])
                parameter.sub_(RATE * (mean / first) / ((square / second).sqrt() + EPSILON))
        return loss.detach()


def model() -> tuple[nn.Module, tuple[torch.Tensor, torch.Tensor]]:
    return TrainingStep(network()), batch()


def main() -> None:
    step, example = model()
    eager = copy.deepcopy(step.net)
    optimizer = torch.optim.Adam(eager.parameters(), RATE, DECAYS, EPSILON)
    with tempfile.TemporaryDirectory() as folder:
        compiled = toolchain.load(toolchain.build((step, example), Path(folder, "step.tc")))
    for number in range(30):
        images, labels = batch()
        optimizer.zero_grad()
        (loss := F.cross_entropy(eager(images), labels)).backward()
        optimizer.step()
        ours = compiled(images, labels)
        torch.testing.assert_close(ours, loss.detach(), rtol=1e-3, atol=1e-4)
        if number % 5 == 0:
            print(f"step {number:2}: the loss is {ours:.5f}, and in eager {loss:.5f}")
    print("trained:", ", ".join(name for name in compiled.state() if name.startswith("net.")))


if __name__ == "__main__":
    main()

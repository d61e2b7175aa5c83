"""A multi-layer perceptron. Each bias and activation rides on its matrix product, so a layer is one launch.

tc build samples/mlp.py -o mlp.tc
tc run mlp.tc --profile
"""

import torch
from torch import nn


class MLP(nn.Module):
    def __init__(self, features: int = 784, hidden: int = 512, classes: int = 10) -> None:
        super().__init__()
        self.first = nn.Linear(features, hidden)
        self.second = nn.Linear(hidden, hidden)
        self.head = nn.Linear(hidden, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = torch.relu(self.first(x))
        x = nn.functional.gelu(self.second(x))
        return self.head(x).softmax(-1)


def model() -> tuple[nn.Module, tuple[torch.Tensor]]:
    torch.manual_seed(0)
    return MLP().eval(), (torch.randn(32, 784),)

"""A small residual network. Its batch norms fold into the convolutions before them.

tc build samples/cnn.py -o cnn.tc
tc run cnn.tc --profile --by module
"""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(channels)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = torch.relu(self.norm1(self.conv1(x)))
        y = self.norm2(self.conv2(y))
        return torch.relu(x + y)


class CNN(nn.Module):
    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 3, padding=1)
        self.early = Block(32)
        self.widen = nn.Conv2d(32, 64, 3, stride=2, padding=1)
        self.late = Block(64)
        self.head = nn.Linear(64, classes)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x = torch.relu(self.stem(image))
        x = nn.functional.max_pool2d(x, 2)
        x = self.early(x)
        x = torch.relu(self.widen(x))
        x = self.late(x)
        return self.head(x.mean((2, 3)))


def model() -> tuple[nn.Module, tuple[torch.Tensor]]:
    torch.manual_seed(0)
    network = CNN()
    with torch.no_grad():
        network(torch.randn(8, 3, 64, 64))  # one step in training mode gives the batch norms real statistics
    return network.eval(), (torch.randn(4, 3, 64, 64),)

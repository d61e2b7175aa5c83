import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(8, 16), nn.Linear(16, 8), nn.LayerNorm(8)
        self.activation = activation

    def forward(self, x):
        hidden = self.activation(self.up(x))
        return self.norm(x + self.down(hidden))


class Net(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.blocks = nn.Sequential(Block(torch.relu), Block(activation))

    def forward(self, x):
        return self.blocks(x).softmax(-1)


def model(activation=torch.relu):
    torch.manual_seed(0)
    return Net(activation).eval(), (torch.randn(4, 8),)

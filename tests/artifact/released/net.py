import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.head = nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Linear(24, 5)
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls.add_(1)
        features = self.norm(self.conv(x)).relu()
        return {"scores": self.head(features.flatten(1)).softmax(-1) * self.calls}


def model():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(3, 2, 8),)

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        self.first, self.second, self.last = nn.Linear(512, 512), nn.Linear(512, 512), nn.Linear(512, 4)

    def forward(self, image):
        x = self.conv(image).relu().flatten(1)
        x = self.first(x).tanh()
        x = self.second(x).tanh()
        x = self.last(x)
        return x.softmax(-1)


def model():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(16, 3, 8, 8),)


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.taken, self.other, self.step = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        def other(x):
            return self.other(x).sin()

        def taken(x):
            return self.taken(x).cos()

        def step(i, x):
            return i + 1, self.step(x).tanh()

        x = torch.cond(x.sum() < 0, other, taken, (x,))
        return torch.while_loop(lambda i, x: i < 4, step, (torch.tensor(0), x))[1].exp()


def flow():
    return Flow().eval(), (torch.ones(4, 8),)

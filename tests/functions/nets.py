"""Modules with several methods. `model` is also a SOURCE, and what the stored fixture was built from."""

import torch
from torch import nn


class Memory(nn.Module):
    """`add` writes the buffer that `read` only reads. Both use `embed`."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(8, 32), nn.Linear(32, 4)
        self.conv, self.norm = nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8)
        self.register_buffer("total", torch.zeros(32))

    def add(self, x):
        self.total.add_(self.embed(x).relu().sum(0))
        return self.total.sum()

    def read(self, y):
        return self.head(self.embed(y).tanh() + self.total)

    def look(self, image):
        return self.norm(self.conv(image)).relu()


def randomised(module, seed):
    """Gives every weight and statistic a new value."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and name != "total":
            draw = torch.rand(tensor.shape, generator=generator)
            tensor.copy_(draw + 0.5 if name.endswith("running_var") else draw - 0.5)
    return module.eval().requires_grad_(False)


def programs(net, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    x, y, image = (torch.randn(shape, generator=generator).to(device) for shape in [(3, 8), (5, 8), (1, 4, 9, 9)])
    return {"add": (net.add, (x,)), "read": (net.read, (y,)), "look": (net.look, (image,))}


def model():
    return programs(randomised(Memory(), 0))


def other_head():
    net = randomised(Memory(), 0)
    net.head.weight.neg_()
    return programs(net)

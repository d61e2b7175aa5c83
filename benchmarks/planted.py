"""Models with one planted slowdown each. `slow` adds the line marked CAUSE, and harmless ones beside it."""

import torch
import torch.nn.functional as F
from torch import nn

PLANTED = {}


class Planted(nn.Module):
    def __init__(self, function, layers, slow):
        super().__init__()
        self.function, self.layers, self.slow = function, nn.ModuleList(layers), slow

    def forward(self, x):
        return self.function(x, self.slow, *self.layers)


def planted(shape, *layers):
    """Registers a model. `layers` make its modules, and `shape` is that of its input at scale 1."""

    def register(function):
        def make(slow, scale=1):
            torch.manual_seed(0)
            model = Planted(function, [layer() for layer in layers], slow).eval()
            return model, (torch.randn(max(int(shape[0] * scale), 2), *shape[1:]),)

        PLANTED[function.__name__] = make
        return function

    return register


def linear(inputs, outputs):
    return lambda: nn.Linear(inputs, outputs)


def conv(inputs, outputs):
    return lambda: nn.Conv2d(inputs, outputs, 3, padding=1)


@planted((1024, 128), linear(128, 1024), linear(1024, 128))
def stray_double(x, slow, up, down):
    y = up(x)
    if slow:
        y = y + 0.5
        y = y.double()  # CAUSE
    y = F.gelu(y)
    return x + down(y.float())


@planted((2048, 64), linear(64, 1024))
def float64_operand(x, slow, layer):
    y = layer(x)
    if slow:
        y = y * torch.linspace(1, 2, 1024, dtype=torch.float64, device=x.device)  # CAUSE
        y = y - 1
    return y.softmax(-1).float()


@planted((2048, 32), linear(32, 2048), linear(2048, 32))
def transposed_output(x, slow, up, down):
    y = up(x)
    if slow:
        y = y.t().contiguous()  # CAUSE
        y = y.softmax(0).t()
    else:
        y = y.softmax(1)
    return down(y), y


@planted((2048, 16), linear(16, 2048))
def transposed_store(x, slow, layer):
    y = layer(x).relu()
    if slow:
        y = y * 0.5
        y = y.t().contiguous()  # CAUSE
    return y


@planted((2048, 64), linear(64, 1024), linear(1024, 64))
def shuffled_features(x, slow, up, down):
    y = up(x).relu()
    if slow:
        y = y[:, torch.arange(1024, device=x.device) * 389 % 1024]  # CAUSE
        y = y * 0.5
    return down(y)


@planted((2048, 64), linear(64, 1024), linear(1024, 64))
def running_sum(x, slow, up, down):
    y = up(x)
    if slow:
        y = y.clamp(-9, 9)
        y = y.cumsum(-1)  # CAUSE
    return down(y.relu())


@planted((1024, 64), linear(64, 1024), linear(1024, 64))
def sorted_features(x, slow, up, down):
    y = up(x).tanh()
    if slow:
        y = y.sort(-1).values  # CAUSE
        y = y + 1
    return down(y)


@planted((2048, 32), linear(32, 1024))
def costly_activation(x, slow, layer):
    y = layer(x)
    if slow:
        y = y.abs()
        y = (y + 1).pow(1.7).atan().sin().log1p()  # CAUSE
    return y.relu()


@planted((1024, 64), linear(64, 512), linear(512, 64))
def log_gamma(x, slow, up, down):
    y = up(x).exp()
    if slow:
        y = y + 2
        y = y.lgamma()  # CAUSE
    return down(y)


@planted((2048, 16), linear(16, 1024))
def integer_remainder(x, slow, layer):
    ids = (layer(x).abs() * 1000).long()
    if slow:
        ids = ids % (ids // 7 + 3)  # CAUSE
    return ids.float()


@planted((2, 32, 48, 48), conv(32, 32), conv(32, 32))
def early_upsampling(x, slow, first, second):
    y = first(x).relu()
    if slow:
        y = F.interpolate(y, scale_factor=2)  # CAUSE
        y = y * 0.5
    return second(y).relu().mean((2, 3))


@planted((256, 256), linear(256, 512), linear(512, 256))
def repeated_rows(x, slow, up, down):
    if slow:
        x = x.unsqueeze(1).repeat(1, 8, 1)  # CAUSE
        return down(up(x).relu() + 0.1)
    return down(up(x).relu()).unsqueeze(1).expand(-1, 8, -1)


@planted((2, 32, 64, 64), conv(32, 32), conv(32, 64))
def weaker_pooling(x, slow, first, second):
    y = first(x).relu()
    y = F.avg_pool2d(y, 2 if slow else 8)  # CAUSE
    return second(y).relu().mean((2, 3))


@planted((512, 256), linear(256, 256), linear(256, 256))
def second_call(x, slow, layer, head):
    y = layer(x).relu()
    if slow:
        y = y + layer(x.flip(0))  # CAUSE
        y = y * 0.5
    return head(y)


@planted((4, 512, 64), linear(64, 192))
def capped_attention(x, slow, project):
    q, k, v = project(x).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
    scores = q @ k.mT / 8
    if slow:
        scores = scores.tanh()  # CAUSE
        v = v + 1
    return scores.softmax(-1) @ v


@planted((2, 1024, 32), linear(32, 32), linear(32, 32))
def product_order(x, slow, query, key):
    q, k = query(x).relu(), key(x).relu()
    if slow:
        return (q @ k.mT) @ x  # CAUSE
    return q @ (k.mT @ x)


@planted((2048, 32), linear(32, 512), linear(2560, 8))
def concatenation(x, slow, up, down):
    y = up(x).relu()
    if slow:
        y = torch.cat([y, y, y, y, y], -1)  # CAUSE
    return F.linear(y, down.weight[:, : y.shape[-1]])


@planted((1024, 128), linear(128, 128), linear(128, 128))
def rows_in_a_loop(x, slow, first, second):
    y = first(x).relu()
    if slow:
        y = torch.stack([part.softmax(-1).cumsum(0) for part in y.chunk(32)]).flatten(0, 1)  # CAUSE
    return second(y)


@planted((64, 64), linear(64, 64), linear(64, 64))
def masked_mean(x, slow, first, second):
    y = first(x).relu()
    if slow:
        y = y - y[y > 0].sum()  # CAUSE
    return second(y)

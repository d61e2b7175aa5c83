"""The models whose pages the tests open."""

import torch
from torch import nn

NAME = "<img src=x onerror=alert(1)></script>&#%41"


class Markup(nn.Module):
    def __init__(self, is_wide):
        super().__init__()
        self.is_wide, self.parts = is_wide, nn.ModuleDict({NAME: nn.Linear(64, 4), "last": nn.Linear(4, 4)})

    def forward(self, x):
        y = self.parts[NAME](x)  # <!--<script> </SCRIPT><b>&amp; [bold] */ \
        if self.is_wide:
            y = y.double().sin().float()  # <i onclick=alert(2)>
        return self.parts["last"](y)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.taken, self.skipped, self.step = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        def taken(x):
            return self.taken(x)

        def skipped(x):
            return self.skipped(x)

        def body(count, x):
            return count + 1, self.step(x)

        x = torch.cond(x.sum() > 0, taken, skipped, (x,))
        return torch.while_loop(lambda count, x: count < 3, body, (torch.tensor(0), x))[1]


class Edited(nn.Module):
    def __init__(self, is_edited):
        super().__init__()
        self.is_edited, self.up, self.down = is_edited, nn.Linear(32, 512), nn.Linear(512, 32)
        self.norm = nn.LayerNorm(32)

    def forward(self, x):
        x.tan()
        if not self.is_edited:
            x = self.norm(x)
        y = self.up(x)
        if self.is_edited:
            y = y.double()
        y = self.down(nn.functional.gelu(y).float())
        return y.cumsum(0) if self.is_edited else y


def markup(is_wide=False):
    return Markup(is_wide), (torch.ones(2, 64),)


def wide_markup():
    return markup(is_wide=True)


def gated():
    return Gated(), (torch.ones(2, 8),)


def narrow():
    return Edited(False), (torch.ones(256, 32),)


def wide():
    return Edited(True), (torch.ones(256, 32),)


def long():
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(100))), (torch.ones(2, 4),)


def norm():
    return nn.LayerNorm(64), (torch.ones(8, 64),)


def empty():
    return nn.Identity(), (torch.ones(0),)


class Transposed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(32, 1024)

    def forward(self, x):
        y = self.up(x)
        return y.t().contiguous()


def transposed():
    return Transposed(), (torch.ones(1024, 32),)

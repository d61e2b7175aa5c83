"""A slowdown that fuses into its neighbour's launch, so that no launch's time points at it.

tc build samples/slowdown.py:before -o old.tc
tc build samples/slowdown.py:after -o new.tc
tc diff old.tc new.tc --measure
"""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, widens: bool) -> None:
        super().__init__()
        self.widens = widens
        self.up, self.down = nn.Linear(128, 1024), nn.Linear(1024, 128)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.up(x)
        if self.widens:
            hidden = hidden.double()
        hidden = nn.functional.gelu(hidden)
        return x + self.down(hidden.float())


def before() -> tuple[nn.Module, tuple[torch.Tensor]]:
    torch.manual_seed(0)
    return Block(widens=False).eval(), (torch.randn(1024, 128),)


def after() -> tuple[nn.Module, tuple[torch.Tensor]]:
    torch.manual_seed(0)
    return Block(widens=True).eval(), (torch.randn(1024, 128),)

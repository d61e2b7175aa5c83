"""`python -m tests.shipping.repeated FOLDER NAME...`: builds the named programs, in that order, into the folder."""

import sys
from pathlib import Path

import torch
from torch import nn

import toolchain


class Varied(nn.Module):
    """Folded and merged weights, state, a mutated input, regions, and sizes from the inputs and from the data."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8)
        self.q, self.k, self.v = (nn.Linear(8, 8) for _ in range(3))
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x, *, seen):
        self.calls.add_(1)
        seen.add_(self.calls)
        x = self.norm(self.conv(x.mT)).mT
        x = nn.functional.scaled_dot_product_attention(*(layer(x)[:, None] for layer in (self.q, self.k, self.v)))
        y = torch.cond(self.calls[0] > 1, torch.sin, torch.cos, (x,))
        return {"y": y, "positive": seen.nonzero()}


def varied(output, **options):
    batch, length = torch.export.Dim("batch", max=16), torch.export.Dim("length", max=64)
    call = (Varied().eval(), (torch.randn(2, 5, 8),), {"seen": torch.ones(3)})
    toolchain.build(call, output, dynamic_shapes={"x": {0: batch, 1: length}, "seen": None}, **options)


def small(output, **options):
    toolchain.build((nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1)), (torch.randn(4, 8),)), output, **options)


BUILDS = {"cpu": varied, "cuda": lambda output: small(output, arch="sm_90")}

if __name__ == "__main__":
    for name in sys.argv[2:]:
        torch.manual_seed(0)
        BUILDS[name](Path(sys.argv[1], f"{name}.tc"))

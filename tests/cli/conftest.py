import textwrap
from pathlib import Path

import pytest

from tests.program import Tc

SAMPLES = Path(__file__).parents[2] / "samples"

MODELS = """
    import torch
    from torch import nn

    print("a model file may print")


    class Net(nn.Module):
        def __init__(self, seed=0, activation=torch.relu, deeper=False):
            super().__init__()
            torch.manual_seed(seed)
            self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 4)
            self.extra = nn.Linear(4, 4) if deeper else nn.Identity()
            self.activation = activation

        def forward(self, x):
            x.tan()
            hidden = self.activation(self.first(x))  # [bold]</script><img src=x>
            return {"logits": self.extra(self.second(hidden))}


    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            self.calls.add_(1)
            x.mul_(2)
            return x + self.calls


    class Opaque(nn.Module):
        def forward(self, x):
            return torch.ops.cli_tests.mystery(x) + 1


    def model(**options):
        return Net(**options).eval(), (torch.randn(3, 8),)


    def reseeded():
        return model(seed=1)


    def edited():
        return model(activation=torch.tanh, deeper=True)


    def bare():
        return Net().eval()


    class Masked(nn.Module):
        def __init__(self, heeds):
            super().__init__()
            self.heeds = heeds

        def forward(self, x, mask):
            return x * (mask if self.heeds else torch.ones_like(mask))


    def masked(heeds=True):
        return Masked(heeds), (torch.randn(2, 6), torch.ones(2, 6, dtype=torch.int64))


    def unmasked():
        return masked(heeds=False)


    def counter():
        return Counter(), (torch.ones(4),)


    def opaque():
        @torch.library.custom_op("cli_tests::mystery", mutates_args=())
        def mystery(x: torch.Tensor) -> torch.Tensor:
            return x * 3

        mystery.register_fake(torch.empty_like)
        return Opaque(), (torch.eye(3),)


    def broken():
        raise ValueError("no such checkpoint")
"""


@pytest.fixture(scope="session")
def tc():
    return Tc()


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("my modèles") / "net.py"
    path.write_text(textwrap.dedent(MODELS))
    return path


@pytest.fixture(scope="session")
def net(tc, source):
    tc("build", source, "-o", source.with_suffix(".tc"))
    return source.with_suffix(".tc")


@pytest.fixture(scope="session")
def edited(tc, source):
    tc("build", f"{source}:edited", "-o", source.with_name("edited.tc"))
    return source.with_name("edited.tc")


@pytest.fixture(scope="session")
def transformer(tc, tmp_path_factory):
    path = tmp_path_factory.mktemp("sample") / "transformer.tc"
    tc("build", SAMPLES / "transformer.py", "-o", path)
    return path

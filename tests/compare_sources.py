"""Shows that a refactoring leaves the generated code unchanged.

It builds a fixed set of programs for both back ends with the compiler of each of two commits, and compares every
wrapper and kernel. No GPU is needed. Both sides share the build cache, so equal code compiles once.
"""

import argparse
import difflib
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

ROOT = Path(__file__).parents[1]
TARGETS = {"cpu": {"device": "cpu"}, "cuda": {"device": "cuda", "arch": "sm_90"}}


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 128, activation="gelu", batch_first=True)
    tokens = {1: torch.export.Dim("tokens", min=2, max=200)}
    return Function(lambda x, layer: layer(x), layer).bfloat16(), torch.randn(2, 24, 64).bfloat16(), tokens


def decoding_step():
    def step(x, norm, gate, up):
        y = norm(x)
        cache = x.new_zeros(1, 2, 16, 32).index_copy(2, x[0, :1].long().abs(), y.view(1, 2, 1, 32))
        attended = F.scaled_dot_product_attention(y.view(1, 2, 1, 32), cache, cache)
        return F.silu(gate(y)) * up(y), attended

    return Function(step, nn.RMSNorm(64), nn.Linear(64, 96), nn.Linear(64, 96)), torch.randn(1, 64), None


def convolutions():
    layers = [nn.Conv2d(3, 64, 5, 2), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, 64, 3, padding=1), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(64, 64, 3, groups=64), nn.GroupNorm(4, 64), nn.ConvTranspose2d(64, 8, 2, 2)]
    return nn.Sequential(*layers), torch.randn(2, 3, 40, 40), None


def large_product():
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU()).half(), torch.randn(16384, 256).half(), None


def rows():
    def program(x):
        best = x.topk(3).indices
        counts = x.new_zeros(x.shape[1]).index_add(0, best.flatten(), x.gather(1, best).flatten())
        return x.softmax(1).cumsum(1), x.sum(), x.argmax(0), counts, x[x > 1], x.roll(3, 1).t().contiguous()

    return Function(program), torch.randn(40, 1000), None


def control_flow():
    def program(x, layer):
        def body(count, y):
            return count + 1, torch.cond(y.sum() > 0, lambda y: layer(y).tanh(), torch.neg, (y,))

        return torch.while_loop(lambda count, y: count < 3, body, (torch.zeros((), dtype=torch.int64), x))[1]

    return Function(program, nn.Linear(8, 8)), torch.randn(4, 8), None


PROGRAMS = (encoder, decoding_step, convolutions, large_product, rows, control_flow)


def write_sources(folder):
    """Uses only the public API and the artifact's format, which every release has."""
    import toolchain

    for program in PROGRAMS:
        for target, options in TARGETS.items():
            torch.manual_seed(0)
            module, x, dynamic = program()
            artifact = folder / "m.tc"
            toolchain.build((module.eval(), (x,)), artifact, dynamic_shapes=dynamic and (dynamic,), **options)
            with zipfile.ZipFile(artifact) as members:
                sources = [name for name in members.namelist() if name.startswith("sources/")]
                members.extractall(folder / "generated" / program.__name__ / target, sources)


def sources_at(commit, folder):
    """The generated files' text, by name. With no commit, the working tree's compiler is used."""
    folder.mkdir()
    if commit:
        tree = subprocess.run(["git", "archive", commit, "toolchain"], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x"], input=tree.stdout, cwd=folder, check=True)
    environment = os.environ | {"PYTHONPATH": str(folder if commit else ROOT)}
    subprocess.run([sys.executable, "-P", __file__, "--write", folder], env=environment, check=True)
    generated = folder / "generated"
    files = (path for path in generated.rglob("*") if path.is_file() and path.suffix != ".gz")  # not the recipes
    return {str(path.relative_to(generated)): path.read_text() for path in files}


def differences(old, new):
    """A unified diff for each file that differs or that only one side has."""
    return [
        "".join(difflib.unified_diff(*(side.get(name, "").splitlines(True) for side in (old, new)), name, name))
        for name in sorted(old.keys() | new.keys())
        if old.get(name) != new.get(name)
    ]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.compare_sources", description=__doc__)
    parser.add_argument("old", nargs="?", default="HEAD", help="a commit; by default HEAD")
    parser.add_argument("new", nargs="?", help="another; by default the working tree")
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        return write_sources(options.write)
    with tempfile.TemporaryDirectory(prefix="tc-compare-") as folder:
        old, new = sources_at(options.old, Path(folder, "old")), sources_at(options.new, Path(folder, "new"))
    changed = differences(old, new)
    print(*changed, f"{len(changed)} of {len(old.keys() | new.keys())} generated files differ.", sep="\n")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main())

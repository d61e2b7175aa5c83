"""Times kernels that only stream through memory, on tensors far larger than the GPU's L2 cache, beside a plain copy."""

import argparse
import functools
import tempfile
from pathlib import Path

import torch

import toolchain
from benchmarks.command import save
from benchmarks.gpu_probes import copy_bandwidth, device_seconds
from benchmarks.tables import table

_ELEMENTS = 1 << 27


class Chain(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(x * 1.5 + 0.25) * x - 1


def _modules(length: int) -> dict[str, torch.nn.Module]:
    return {
        "softmax": torch.nn.Softmax(-1),
        "layer norm": torch.nn.LayerNorm(length),
        "RMS norm": torch.nn.RMSNorm(length, eps=1e-6),
        "pointwise chain": Chain(),
    }


def _measure(module: torch.nn.Module, x: torch.Tensor) -> dict[str, float]:
    """Bytes read and written a second."""
    with tempfile.TemporaryDirectory(prefix="tc-bandwidth-") as folder:
        toolchain.build((module, (x,)), output=f"{folder}/model.tc")
        model = toolchain.load(f"{folder}/model.tc")
        torch.testing.assert_close(model(x), module(x))
        calls = {"tc": model.enqueue, "eager": module}
        return {name: 2 * x.nbytes / device_seconds(functools.partial(call, x)) for name, call in calls.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.bandwidth", description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=[1024, 4096], help="of a row")
    parser.add_argument("--output", type=Path, default=Path("build/benchmark"), metavar="DIR")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    copy, results = copy_bandwidth(2 * _ELEMENTS), []
    for length in arguments.lengths:
        x = torch.randn(_ELEMENTS // length, length, device="cuda", dtype=torch.bfloat16)
        for name, module in _modules(length).items():
            results.append({"kernel": name, "shape": list(x.shape), **_measure(module.to(x).eval(), x)})
    rows = [[r["kernel"], r["shape"], f"{r['tc'] / copy:.0%}", f"{r['eager'] / copy:.0%}"] for r in results]
    heading = f"{torch.cuda.get_device_name()}, bfloat16. Share of a copy's {copy / 1e9:.0f} GB/s:"
    text = f"{heading}\n\n{table(['kernel', 'shape', 'tc', 'eager'], rows)}\n"
    save(arguments.output / "bandwidth", {"copy": copy, "kernels": results}, text)
    print(text)


if __name__ == "__main__":
    main()

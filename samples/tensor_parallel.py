"""The transformer of transformer.py, with its attention heads and its hidden units shared out among the ranks.

GLOO_SOCKET_IFNAME=lo torchrun --nproc-per-node 2 --master-addr 127.0.0.1 samples/tensor_parallel.py

Each rank builds its own artifact, checks it against the whole model, and prints its time in collectives by line.
"""

import copy
from collections import Counter
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import transformer
from torch import nn

import toolchain


def own_outputs(whole: nn.Linear) -> nn.Linear:
    """Returns the layer that computes this rank's share of the outputs."""
    part = nn.Linear(whole.in_features, whole.out_features // dist.get_world_size())
    for name, tensor in whole.named_parameters():
        setattr(part, name, nn.Parameter(tensor.chunk(dist.get_world_size())[dist.get_rank()].clone()))
    return part


class OwnInputs(nn.Module):
    """Multiplies this rank's share of the inputs, and adds up the products of all ranks."""

    def __init__(self, whole: nn.Linear) -> None:
        super().__init__()
        self.weight = nn.Parameter(whole.weight.chunk(dist.get_world_size(), 1)[dist.get_rank()].clone())
        self.bias = whole.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = nn.functional.linear(x, self.weight)
        dist.all_reduce(y)
        return y + self.bias


class GatheredHead(nn.Module):
    """Scores this rank's share of the vocabulary, and collects the scores of all ranks."""

    def __init__(self, whole: nn.Linear) -> None:
        super().__init__()
        self.part = own_outputs(whole)
        self.part.bias = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        scores = self.part(x)
        shares = [torch.empty_like(scores) for _ in range(dist.get_world_size())]
        dist.all_gather(shares, scores)
        return torch.cat(shares, -1)


def sharded(whole: nn.Module) -> nn.Module:
    net = copy.deepcopy(whole)
    for layer in net.layers:
        attention = layer.attention
        attention.heads //= dist.get_world_size()
        attention.query, attention.key, attention.value = map(
            own_outputs, (attention.query, attention.key, attention.value)
        )
        attention.out = OwnInputs(attention.out)
        layer.up, layer.down = own_outputs(layer.up), OwnInputs(layer.down)
    net.head = GatheredHead(net.head)
    return net.eval()


def main() -> None:
    dist.init_process_group("gloo", timeout=timedelta(minutes=2))
    rank = dist.get_rank()
    whole, (tokens,) = transformer.model()
    path = toolchain.build((sharded(whole), (tokens,)), f"rank{rank}.tc")
    dist.barrier()
    with torch.no_grad():
        torch.testing.assert_close(toolchain.load(path, threads=1)(tokens), whole(tokens), rtol=1e-4, atol=1e-4)

    profile = toolchain.profile(path, runs=20, threads=1)
    by_line: Counter[str] = Counter()
    for launch in profile.launches:
        if launch.kind == "collective":
            by_line[f"{Path(launch.line.file).name}:{launch.line.line}  {launch.line.text}"] += launch.time_us
    lines = [f"rank {rank} equals the whole model, and takes {profile.total_us:.0f} us. In collectives:"]
    lines += [f"  {time:6.0f} us  {line}" for line, time in by_line.most_common()]
    print("\n".join(lines), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

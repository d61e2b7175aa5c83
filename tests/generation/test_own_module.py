"""A module of the user's own, with an attention layer and a recurrent one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import toolchain
from toolchain.errors import BuildError, InputError
from toolchain.generation import KeyValueCache, LanguageModel, RecurrentState


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.places = nn.Embedding(50, 16), nn.Embedding(300, 16)
        self.project, self.head = nn.Linear(16, 48), nn.Linear(16, 50)
        self.cache, self.total = KeyValueCache(), RecurrentState([16])

    def heads(self, x):
        return self.project(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)

    def forward(self, input_ids, step):
        x = self.tokens(input_ids) + self.places(step.positions)
        q, k, v = self.heads(x)
        mixed = F.scaled_dot_product_attention(q, *self.cache.update(k, v, step), step.mask(window=5))
        total = self.total.read(step) + x.sum(1)
        self.total.write(total, step)
        return self.head(mixed[:, :, -1].flatten(1) + total.sin())

    def greedy(self, tokens, count):
        """With no cache."""
        for _ in range(count):
            x = self.tokens(torch.tensor([tokens])) + self.places.weight[: len(tokens)]
            q, k, v = self.heads(x[:, -5:])
            mixed = F.scaled_dot_product_attention(q, k, v)[:, :, -1].flatten(1)
            tokens = [*tokens, int(self.head(mixed + x.sum(1).sin()).argmax())]
        return tokens[-count:]


def model():
    return LanguageModel(Net(), chunk=8)


def test_it_generates_from_ids_and_takes_new_weights(tc, device, tmp_path):
    path, net = tmp_path / "m.tc", Net()
    tc(
        "build",
        __file__,
        "--task",
        "generate",
        "--context",
        300,
        "--batch",
        2,
        "--replaceable",
        "--device",
        device,
        "-o",
        path,
    )
    prompts = [list(range(20)), [4], [9, 9]]
    with toolchain.load(path) as loaded:
        done = loaded.generate(prompts, 10)
        assert (done.tokens, done.text) == ([net.greedy(prompt, 10) for prompt in prompts], None)
        with pytest.raises(InputError, match=r"no tokenizer.*give token ids"):
            loaded.generate("text")
        net.head.weight.data.neg_()
        loaded.load_weights(net.state_dict())
        assert loaded.generate([4], 10).tokens == [net.greedy([4], 10)] != [done.tokens[1]]
    assert tc("generate", "[9, 9]", path, "--max-tokens", 10).stdout.split() == list(map(str, done.tokens[2]))
    assert toolchain.verify(__file__, path, trials=1).passed


def test_a_module_with_another_signature_is_refused(tmp_path):
    with pytest.raises(BuildError, match=r"forward\(input_ids, step\)"):
        toolchain.build(nn.Embedding(4, 4), tmp_path / "m.tc", task="generate", context=8)

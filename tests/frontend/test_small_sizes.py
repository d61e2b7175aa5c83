"""Dynamic sizes of 0 and 1, which export does not trace, give eager's result or are refused."""

import copy

import pytest
import torch
from torch import nn
from torch.export import Dim

import toolchain
from tests.frontend.reference import exported
from tests.support import assert_same, check, compiled
from toolchain.compiler.export.export import export_program
from toolchain.compiler.export.unsafe_calls import rejecting_unsafe_calls
from toolchain.compiler.pytorch.export_notes import notes_of
from toolchain.errors import InputError, RunError


@pytest.mark.parametrize(("dim", "example"), [(Dim.AUTO, 4), (Dim.DYNAMIC(min=0, max=9), 0), (Dim("n", max=9), 0)])
def test_a_dynamic_size_may_be_zero(dim, example):
    def join(past, new):
        return torch.cat([past, new]).softmax(0), past.sum(0)

    calls = [(torch.randn(n, 3), torch.randn(2, 3)) for n in (example, 0, 1, 5)]
    check(join, *calls[0], more=calls[1:], dynamic=({0: dim}, None))


@pytest.mark.parametrize("least", [1, 2])
def test_a_stated_minimum_holds(least):
    model = compiled(lambda x: x * 2, torch.ones(4), dynamic=({0: Dim.DYNAMIC(min=least)},))
    assert_same(model(torch.ones(least)), torch.full((least,), 2.0))
    with pytest.raises(InputError):
        model(torch.ones(least - 1))


def safe_mean(x):
    return x.sum() / max(x.shape[0], 1)


def early_return(x):
    return x.new_ones(()) if x.shape[0] == 0 else x.sum()


@pytest.mark.parametrize(("function", "reason"), [(safe_mean, "torch.cond"), (early_return, r"small_sizes.py:\d+")])
def test_a_size_of_zero_that_the_model_treats_apart_is_refused(function, reason):
    model = check(function, torch.randn(4), more=[(torch.randn(1),)], dynamic=({0: Dim("n")},))
    with pytest.raises(RunError, match=f"n must not be 0.*{reason}"):
        model(torch.ones(0))


class Cache:
    def __init__(self):
        self.total = torch.zeros(2)


class Wrapper(nn.Module):
    """As in transformers, the state belongs to a plain object, and is registered as a buffer too."""

    def __init__(self):
        super().__init__()
        self.cache, self.weight = Cache(), nn.Parameter(torch.ones(2))
        self.register_buffer("total", self.cache.total)

    def forward(self, x):
        self.cache.total.add_(x.sum(0) if x.shape[0] > 1 else x[0])
        return self.cache.total * self.weight.mul_(0.5)


@torch.no_grad()
def test_trying_a_size_follows_state_under_two_names_and_leaves_the_model_alone():
    eager = Wrapper()
    before = copy.deepcopy(eager.state_dict())
    program = exported(eager, torch.ones(3, 2), dynamic=({0: Dim("n", max=9)},))
    assert [refused.size for refused in notes_of(program).refused_sizes] == [0]  # x[0] fails in eager
    assert_same(eager.state_dict(), before)


@torch.no_grad()
def test_one_token_goes_through_the_static_cache_wrapper_of_transformers(tmp_path):
    hf = pytest.importorskip("transformers")
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    torch.manual_seed(0)
    eager = hf.GPT2LMHeadModel(hf.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50)).eval()
    cache = {"batch_size": 1, "max_cache_len": 16}
    eager.generation_config = hf.GenerationConfig(use_cache=True, cache_implementation="static", cache_config=cache)
    n = Dim("n", max=15)
    prompt = {"input_ids": torch.tensor([[5, 6, 7]]), "cache_position": torch.arange(3)}
    call = TorchExportableModuleWithStaticCache(eager).eval(), (), prompt
    program = export_program(call, {"input_ids": {1: n}, "cache_position": {0: n}})
    model = toolchain.load(toolchain.build(program, tmp_path / "m.tc"))
    model(**prompt)
    step = model(input_ids=torch.tensor([[9]]), cache_position=torch.tensor([3]))
    assert_same(step[:, -1], eager(torch.tensor([[5, 6, 7, 9]])).logits[:, -1])


@pytest.mark.parametrize("last_offset", [False, True])
def test_trying_no_bags_does_not_reach_the_kernel_that_crashes_on_them(last_offset):
    model = torch.nn.EmbeddingBag(9, 5, mode="max", include_last_offset=last_offset)
    ids, offsets = torch.tensor([1, 2, 4, 5]), torch.tensor([0, 1, 4])
    program = export_program((model, (ids, offsets)), ({0: Dim.AUTO}, {0: Dim.AUTO}))
    assert notes_of(program).refused_sizes == ()
    with rejecting_unsafe_calls(program.graph_module), pytest.raises(RuntimeError, match="no bag"):
        model(ids, offsets[: int(last_offset)])


def test_keys_and_values_of_different_lengths_reach_no_kernel():
    attend, q, k, v = nn.functional.scaled_dot_product_attention, *torch.randn(3, 1, 2, 9, 8)
    model = check(lambda *qkv: attend(*qkv), q, k, v, dynamic=[{2: Dim.AUTO}] * 3)
    with pytest.raises((InputError, RunError)):
        model(q, k, v[:, :, :4])

"""Whole models through the compiler: fallbacks, sizes from the data, text generation and transformers."""

import importlib

import pytest
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

from tests.frontend import test_semantics as programs
from tests.support import compiled
from toolchain.errors import UnsupportedError

DEVICES = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@torch.library.custom_op("tc_compiled::halves", mutates_args=())
def halves(x: torch.Tensor, count: int, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    return x[:count] * scale, (x[count:] * 1j).sum(0)


@halves.register_fake
def _(x, count, scale):
    return x.new_empty(count, x.shape[1]), x.new_empty(x.shape[1], dtype=torch.complex64)


@torch.library.custom_op("tc_compiled::bump", mutates_args=("x",))
def bump(x: torch.Tensor, by: torch.Tensor) -> None:
    x.add_(by)


def with_custom_operators(x):
    y = x.sin()
    bump(y[:, 1], x[:, 0])
    bump(x, y)
    first, rest = halves(y, x.shape[0] - 2, 0.5)
    return first + 1, rest.imag


def agree(model, function, x):
    ours, theirs = x.clone(), x.clone()
    expected = pytree.tree_map_only(torch.Tensor, lambda y: y.to(x.device), function(theirs))  # a model has one device
    torch.testing.assert_close(model(ours), expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(ours, theirs)


@DEVICES
def test_custom_operators_run_through_pytorch_on_request(device):
    example, dynamic = torch.randn(6, 3, device=device), [{0: Dim("rows", min=4, max=9)}]
    with pytest.raises(UnsupportedError, match="2 operators"):
        compiled(with_custom_operators, example, dynamic=dynamic)
    model = compiled(with_custom_operators, example, dynamic=dynamic, allow_fallback=True)
    for rows in (4, 9):
        agree(model, with_custom_operators, torch.randn(rows, 3, device=device))


def test_random_operators_draw_anew_in_each_run_through_pytorch():
    model = compiled(lambda x: torch.rand(64) - torch.rand(64) + x, torch.zeros(64), allow_fallback=True)
    first, second = model(torch.zeros(64)), model(torch.zeros(64))
    assert first.count_nonzero() == (first - second).count_nonzero() == 64


@DEVICES
@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("masked", None),
        ("counted", 16),
        ("positioned", 16),
        ("scaled_by_sizes", 16),
        ("looping", 16),
        ("row_by_row", 16),
    ],
)
def test_sizes_and_control_flow_follow_the_data(name, most, device):
    function = getattr(programs, name)
    model = compiled(function, torch.randn(6, 5, device=device), dynamic=[{0: Dim("rows", min=1, max=most)}])
    for rows in (1, 3, 16):
        x = torch.randn(rows, 5, device=device)
        for values in (x, x.abs(), -x.abs()):
            agree(model, function, values)


def test_a_tensor_may_be_written_out_in_a_branch_or_a_loop():
    def function(x):
        y = torch.cond(x.sum() > 0, lambda a: a * torch.tensor([1.0, 2.0]), lambda a: torch.tensor([3.0, 4.0]), (x,))
        return torch.while_loop(lambda a: a.sum() < 20, lambda a: (a + torch.tensor([1, 5]),), (y,))

    model = compiled(function, torch.ones(2))
    for x in (torch.ones(2), -torch.ones(2)):
        agree(model, function, x)
    with pytest.raises(UnsupportedError, match=r"x\.detach\(\)\n +at \S+test_compiled.py"):
        compiled(lambda x: torch.cond(x.sum() > 0, lambda a: a.data * 2, lambda a: a + 1, (x,)), torch.ones(2))


@DEVICES
@pytest.mark.parametrize("name", ["through_views", "through_wider_and_narrower_types", "through_complex_views"])
def test_writes_through_views_reach_the_callers_tensor(name, device):
    function = getattr(programs, name)
    agree(compiled(function, torch.randn(4, 6, device=device)), function, torch.randn(4, 6, device=device))


@DEVICES
def test_greedy_tokens_from_a_static_cache_equal_eagers(device, tmp_path):
    transformers = pytest.importorskip("transformers")
    sample = importlib.import_module("samples.generate")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=99,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.3,
        eos_token_id=None,
    )
    eager = transformers.LlamaForCausalLM(config).eval()
    decoder = sample.compile_decoder(eager, 24, tmp_path / "decoder.tc", device)
    for prompt in (torch.tensor([[5, 17, 3, 88, 41]]), torch.tensor([[7]])):
        decoder.reset()
        expected = eager.generate(prompt, max_new_tokens=16, do_sample=False)[0, prompt.shape[1] :].tolist()
        assert len(set(expected)) > 4
        assert list(sample.generate(decoder, prompt.to(device), 16, stop=-1)) == expected


@DEVICES
@pytest.mark.parametrize(
    ("name", "dynamic"),
    [("BertForMaskedLM", True), ("SwinModel", False), ("MixtralForCausalLM", False), ("HubertModel", False)],
)
def test_architectures_match_eager(name, dynamic, device):
    pytest.importorskip("transformers")
    architectures = importlib.import_module("tests.frontend.architectures")
    assert architectures.check(name, dynamic=dynamic, device=device) <= architectures.TOLERANCE

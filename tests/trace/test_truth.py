"""Provenance of real builds is true, and not merely there."""

import linecache
from collections import Counter

import pytest
import torch
from torch import nn

from toolchain.artifact.reader import Artifact
from toolchain.trace.query.queries import answer, keys_of
from toolchain.trace.record.origins import Fate
from toolchain.trace.record.record import user_frame


def nodes_of(record, op):
    return [node for node in record.pre_grad.values() if node.op.split(".")[1:2] == [op]]


def assert_products_are_named(path, record):
    """Every contraction is headed by a product, and every product is in exactly one contraction."""
    with Artifact(path) as artifact:
        contractions = {launch.key for launch in artifact.manifest.launches if launch.kind == "contraction"}
    products = nodes_of(record, "linear") + nodes_of(record, "conv2d")
    owners = [[key for key in keys_of(record, node.name) if key in contractions] for node in products]
    assert all(len(keys) == 1 for keys in owners), owners
    assert {keys[0] for keys in owners} == contractions
    for launch in record.launches:
        if launch.key in contractions:
            assert record.costliest_node(launch) in products


def test_transformer_products(sample):
    path, record = sample("transformer")
    assert len(nodes_of(record, "linear")) == 13
    assert all(len(keys_of(record, node.name)) == 1 for node in nodes_of(record, "linear"))  # readers do not claim it
    assert_products_are_named(path, record)


def test_a_folded_batch_norm_bears_little_of_its_convolution(sample):
    path, record = sample("cnn")
    assert_products_are_named(path, record)
    (launch,) = answer(record, "early.conv1").launches
    assert record.modules(launch)[0] == "early.conv1"
    assert record.shares(launch)[0][1] > 0.9


def test_bert_products_and_costliest_lines(traced):
    hf = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = hf.BertConfig(
        vocab_size=50, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=128
    )
    path, record = traced((hf.BertModel(config).eval(), (torch.randint(50, (1, 12)), (torch.arange(12) < 9)[None])))
    for launch in record.launches:  # though every layer makes its attention bias from the same mask
        layers = {node.module.split(".")[2] for node in record.origins(launch) if "encoder.layer." in node.module}
        assert len(layers) <= 1, launch.key
    assert_products_are_named(path, record)
    for layer in range(2):
        for part in ("intermediate.dense", "output.dense"):
            module = f"encoder.layer.{layer}.{part}"
            (launch,) = answer(record, module).launches
            assert record.modules(launch)[0] == module
            assert record.line(launch).file.endswith("modeling_bert.py")
            assert record.line(launch).text == "hidden_states = self.dense(hidden_states)"


def test_storing_through_the_next_layers_reshape_is_not_that_layers_work(traced):
    class Flat(nn.Linear):
        def forward(self, x):
            return torch.addmm(self.bias, x.view(-1, 16), self.weight.t())

    _, record = traced((nn.Sequential(nn.LayerNorm(16), Flat(16, 8)), (torch.randn(2, 3, 16),)))
    assert [record.modules(launch) for launch in record.launches] == [["0"], ["1"]]


def test_an_operator_in_a_helper_resolves_to_the_helper(sample):
    _, record = sample("transformer")
    roots = nodes_of(record, "rsqrt")
    assert len(roots) == 5
    for node in roots:
        frame = user_frame(node.stack)
        assert frame.function == "rms_norm"
        assert "torch.rsqrt" in frame.text
        assert linecache.getline(frame.file, frame.line).strip() == frame.text
        assert "rms_norm(" in node.stack[-2].text
    found = answer(record, f"transformer.py:{frame.line}")
    assert {key for node in roots for key in keys_of(record, node.name)} <= {one.key for one in found.launches}


def test_equal_layers_share_kernels_and_keep_their_handles(sample):
    _, record = sample("transformer")
    (first,), (second,) = (answer(record, f"layers.{k}.up").launches for k in range(2))
    assert first.name == second.name
    assert first.handle < second.handle
    assert not set(first.nodes) & set(second.nodes)


def test_every_kind_of_fate(traced):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.rand(8))

        def forward(self, x):
            torch._assert_async((x > -100).all())
            x.tan()
            return (x.sin() * x.sin() + self.weight.exp()).t().cos()

    _, record = traced((Model(), (torch.randn(4, 8),)))
    fates = {name: record.fates[name] for name in ("_assert_async", "tan", "sin", "sin_1", "exp", "t", "cos")}
    assert fates == {
        "_assert_async": Fate.CHECK,
        "tan": Fate.DEAD,
        "sin": Fate.COMPUTED,
        "sin_1": Fate.MERGED,
        "exp": Fate.FOLDED,
        "t": Fate.VIEW,
        "cos": Fate.COMPUTED,
    }
    assert keys_of(record, "tan") == keys_of(record, "exp") == []


def test_cond_bodies_resolve_to_their_own_lines(traced):
    def positive(x):
        return x.exp()

    def negative(x):
        return x.tanh()

    class Model(nn.Module):
        def forward(self, x):
            return torch.cond(x.sum() > 0, positive, negative, (x,))

    _, record = traced((Model(), (torch.randn(4, 8),)))
    keys = set()
    for op, function in (("exp", "positive"), ("tanh", "negative")):
        (node,) = nodes_of(record, op)
        (launch,) = answer(record, f"pre:{node.name}").launches
        assert (record.line(launch).function, record.line(launch).text) == (function, f"return x.{op}()")
        keys.add(launch.key)
    assert len(keys) == 2


def test_each_call_of_a_repeated_region_has_its_own_handles(traced):
    @torch.compiler.nested_compile_region
    def block(x, weight):
        return torch.tanh(x @ weight)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.randn(16, 16) for _ in range(3))

        def forward(self, x):
            for weight in self.weights:
                x = block(x, weight)
            return x

    _, record = traced(torch.export.export(Model(), (torch.randn(4, 16),), strict=True))
    launches = [launch for node in nodes_of(record, "tanh") for launch in answer(record, f"pre:{node.name}").launches]
    assert len({launch.handle for launch in launches}) == 3
    assert Counter(launch.name for launch in launches).most_common(1)[0][1] == 3
    assert {record.line(launch).text for launch in launches} == {"return torch.tanh(x @ weight)"}


def test_copies_made_for_control_flow_have_its_line(traced):
    class Model(nn.Module):
        def forward(self, x, y, count):
            def swap(i, a, b):
                return i + 1, b.clone(), a.clone()

            _, a, b = torch.while_loop(lambda i, a, b: i < count, swap, (torch.tensor(0), x, y))
            c = torch.cond(count > 1, lambda: a.clone(), lambda: torch.tensor([1.0, 2.0, 3.0]))
            torch.cond(count > 2, lambda: y.add_(1).sum(), lambda: b.sum())
            return a, b, c

    _, record = traced((Model(), (torch.randn(3), torch.randn(3), torch.tensor(3))))
    assert [launch.key for launch in record.launches if record.line(launch) is None] == []
    assert {record.line(launch).file for launch in record.launches} == {__file__}

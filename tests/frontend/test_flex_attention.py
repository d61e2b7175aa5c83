"""flex_attention on the CPU, against eager."""

import types

import pytest
import torch
from torch.export import Dim
from torch.nn.attention.flex_attention import and_masks, create_block_mask, flex_attention

import toolchain
from tests import flex_functions as flex
from tests.support import assert_same, check, compiled, planned
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.dtypes import DType
from toolchain.errors import ToolchainError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

LIMIT, SETTINGS, LEFT_OUT = torch.tensor(30), None, {"key": torch.tensor(2)}


def stored_bytes(function, *args):
    plan = planned(function, *args).plan
    return plan.arena_bytes + plan.weight_bytes


@pytest.mark.parametrize("function", [flex.alibi, flex.sliding_window, flex.capped_window])
def test_functions_run_in_one_launch(function):
    loaded = check(function, *flex.operands(300, 300, heads=4, shared=2))
    assert len(loaded.manifest.launches) == 1


def test_a_causal_mask_becomes_the_flag():
    graph = planned(flex.alibi, *flex.operands(40, 40)).graph
    (node,) = (node for node in graph.nodes if isinstance(node.op, g.Attention))
    assert node.op.causal and not node.mask_operands


def test_scores_of_16_bit_queries_stay_wide():
    check(flex.capped_window, *flex.operands(40, 40, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    "number",
    [
        lambda i, j: i * 1103515245 + j * 12345,
        lambda i, j: i.int() * 1103515245 + j.int(),
        lambda i, j: (i - j) ** 9 + (j << 40),
        lambda i, j: ((j - i) // 3 ^ -i).abs().clamp(2, 30) * 100_000_000,
    ],
)
def test_positions_wrap_only_where_eagers_do(number):
    def attend(q, k, v):
        mask = create_block_mask(lambda b, h, i, j: number(i, j) % 7 < 5, None, None, 37, 37, "cpu")
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + number(j, i) % 5, mask)

    check(attend, *flex.operands(37, 37))


def test_small_arithmetic_on_positions_is_in_int32():
    def attend(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + (i - j).abs() // 8 % 3 * (i + 5 > j))

    assert DType.I64 not in {node.dtype for node in planned(attend, *flex.operands(40, 40)).graph.nodes}


def test_the_example_of_a_captured_input_may_be_a_view():
    def attend(q, k, v, bias):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + bias[h, j])

    example = (*flex.operands(20, 20), torch.randn(2, 50)[:, :20])
    check(attend, *example)


def test_documents_with_dynamic_lengths():
    length = Dim("length", min=8)
    calls = [(*flex.operands(n, n, batch=2), flex.document_numbers(2, n)) for n in (300, 21, 523)]
    loaded = check(flex.documents, *calls[0], more=calls[1:], dynamic=[{2: length}] * 3 + [{1: length}])
    assert len(loaded.manifest.launches) == 2


@pytest.mark.parametrize(("queries", "keys"), [(37, 290), (1, 600)])
def test_statistics(queries, keys, monkeypatch):
    flex.allow_max_scores(monkeypatch)
    check(flex.statistics, *flex.operands(queries, keys, heads=4, shared=2), torch.randn(4, 32))


def test_hidden_keys_are_not_read():
    q, k, v = flex.operands(20, 400)
    want = flex.sliding_window(q, k, v)
    k[:, :, 64:] = v[:, :, 64:] = torch.nan
    assert_same(compiled(flex.sliding_window, q, k, v)(q, k, v), want)


def test_nothing_is_stored_for_each_score(monkeypatch):
    flex.allow_max_scores(monkeypatch)
    assert stored_bytes(flex.statistics, *flex.operands(512, 512), torch.randn(2, 32)) < 512 * 512 / 4


def test_a_block_mask_made_at_build_time():
    numbers = flex.document_numbers(1, 300)[0]
    mask = create_block_mask(lambda b, h, i, j: numbers[i] == numbers[j], None, None, 300, 300, "cpu")
    loaded = check(lambda q, k, v: flex_attention(q, k, v, block_mask=mask), *flex.operands(300, 300))
    assert len(loaded.manifest.launches) == 1


def test_a_block_mask_made_in_the_call():
    def attend(q, k, v, numbers):
        n = q.shape[2]
        mask = create_block_mask(lambda b, h, i, j: numbers[b, i] == numbers[b, j], 1, None, n, n, q.device)
        return flex_attention(q, k, v, block_mask=mask)

    length = Dim("length")
    first, second = ((*flex.operands(n, n), flex.document_numbers(1, n)) for n in (300, 70))
    loaded = check(attend, *first, more=[second], dynamic=[{2: length}] * 3 + [{1: length}])
    assert len(loaded.manifest.launches) == 2
    assert not torch._C._functorch.peek_interpreter_stack()  # the build's trial at length 0 raises inside vmap


def test_a_block_mask_as_an_input(tmp_path):
    def within(numbers):
        return create_block_mask(lambda b, h, i, j: numbers[i] == numbers[j], None, None, 40, 40, "cpu")

    def attend(q, k, v, mask):
        return flex_attention(q, k, v, block_mask=mask)

    numbers = torch.arange(40)
    operands, first, second = flex.operands(40, 40), within(torch.arange(40) // 7), within(torch.arange(40) // 11)
    loaded = toolchain.load(toolchain.build((attend, (*operands, first)), tmp_path / "m.tc"))
    assert_same(loaded(*operands, second), attend(*operands, second))
    with pytest.raises(ToolchainError, match=r"mask_mod.*was fixed"):
        loaded(*operands, create_block_mask(lambda b, h, i, j: numbers[i] < numbers[j], None, None, 40, 40, "cpu"))


def test_a_global_tensor_of_a_mask_argument_is_an_input(tmp_path, monkeypatch):
    def attend(q, k, v, mask):
        return flex_attention(q, k, v, block_mask=mask)

    mask = create_block_mask(and_masks(flex.causal, lambda b, h, i, j: j < LIMIT), None, None, 40, 40, "cpu")
    inputs = (*flex.operands(40, 40), mask)
    loaded = toolchain.load(toolchain.build((attend, inputs), tmp_path / "m.tc"))
    assert toolchain.verify((attend, inputs), tmp_path / "m.tc").passed
    monkeypatch.setitem(globals(), "LIMIT", torch.tensor(9))
    assert_same(loaded(*inputs), attend(*inputs))


def below_limit(j):
    return (j < LIMIT) & (j != SETTINGS.skipped) & LEFT_OUT["key"].ne(j)


def test_a_mask_argument_is_followed_through_helpers_modules_and_containers(tmp_path, monkeypatch):
    def attend(q, k, v, mask):
        return flex_attention(q, k, v, block_mask=mask)

    settings = types.ModuleType("settings")
    settings.skipped = torch.tensor(1)
    monkeypatch.setitem(globals(), "SETTINGS", settings)
    inputs = (*flex.operands(40, 40), create_block_mask(lambda b, h, i, j: below_limit(j), None, None, 40, 40, "cpu"))
    loaded = toolchain.load(toolchain.build((attend, inputs), tmp_path / "m.tc"))
    monkeypatch.setitem(globals(), "LIMIT", torch.tensor(9))
    monkeypatch.setitem(LEFT_OUT, "key", torch.tensor(5))
    settings.skipped = torch.tensor(3)
    assert_same(loaded(*inputs), attend(*inputs))
    monkeypatch.setitem(globals(), "SETTINGS", types.SimpleNamespace(skipped=3))
    with pytest.raises(ToolchainError, match="SETTINGS is a SimpleNamespace"):
        loaded(*inputs)


def test_a_reduction_in_a_function():
    def attend(q, k, v, points):
        return flex_attention(q, k, v, lambda x, b, h, i, j: x * points[0, 1] - (points[i] - points[j]).abs().sum())

    check(attend, *flex.operands(20, 20), torch.randn(20, 3))


def test_an_index_out_of_range_is_an_error():
    def attend(q, k, v, table):
        return flex_attention(q, k, v, lambda x, b, h, i, j: x + table[i + j])

    inputs = (*flex.operands(20, 20), torch.randn(30))
    with pytest.raises(ToolchainError, match="out of range"):
        compiled(attend, *inputs)(*inputs)


def test_a_reduction_of_the_score_is_refused():
    def attend(q, k, v, factors):
        return flex_attention(q, k, v, lambda x, b, h, i, j: (x * factors).sin().sum())

    with pytest.raises(UnsupportedError, match=r"aten.sum.* cannot run inside .*test_flex_attention.py"):
        planned(attend, *flex.operands(20, 20), torch.randn(3))


def test_operators_keep_their_lines():
    record = planned(flex.capped_window, *flex.operands(200, 200)).provenance
    (launch,) = record.launches
    nodes = [record.pre_grad[origin] for name in launch.nodes for origin in record.post_grad[name].origins]
    lines = {node.op: node.stack[-1].text for node in nodes}
    assert lines["aten.tanh.default"].startswith("return 300 + 20")
    assert lines["aten.lt.Scalar"].startswith("return (i >= j) &")

"""Queries, profiles and the JSON form, on a record written out by hand."""

import orjson
import pytest
import torch

from toolchain.errors import ArtifactError, QueryError
from toolchain.trace.profile.times import by_kernel, by_origin, launch_times
from toolchain.trace.query.queries import answer, suggestions
from toolchain.trace.record.origins import Fate, Frame, PreGradNode
from toolchain.trace.record.pytorch_files import is_pytorch_file
from toolchain.trace.record.record import LaunchRecord, PostGradNode, Provenance, format_stack, user_frame
from toolchain.trace.record.stored import decode_record, encode_record

TOP = Frame("/src/net/model.py", 10, "forward", "x = block(x)")
DENSE = Frame("/src/net/model.py", 20, "forward", "x = self.dense(x)")
HELPER = Frame("/src/net/helpers.py", 5, "act", "return x.relu()")
STOCK = Frame("/env/site-packages/torch/nn/modules/linear.py", 134, "forward", "return F.linear(input, w, b)")

NODES = [
    ("linear", "aten.linear.default", (TOP, DENSE, STOCK), "blocks.1.dense", Fate.COMPUTED),
    ("relu", "aten.relu.default", (TOP, HELPER), "blocks.1", Fate.COMPUTED),
    ("linear_1", "aten.linear.default", (TOP, DENSE, STOCK), "blocks.10.dense", Fate.COMPUTED),
    ("relu_1", "aten.relu.default", (TOP, HELPER), "relu", Fate.COMPUTED),
    ("tan", "aten.tan.default", (TOP,), "", Fate.DEAD),
]
POST = [
    ("mm0", "matmul", "linear"),
    ("max0", "pointwise", "relu"),
    ("mm1", "matmul", "linear_1"),
    ("max1", "pointwise", "relu_1"),
]
RECORD = Provenance(
    pre_grad={name: PreGradNode(name, op, "x", "f32[2]", stack, module, "M") for name, op, stack, module, _ in NODES},
    fates={name: fate for name, *_, fate in NODES},
    post_grad={name: PostGradNode(name, op, (origin,)) for name, op, origin in POST}
    | {"x": PostGradNode("x", "input", ())},
    pre_grad_text="pre",
    post_grad_text="post",
    launches=(
        LaunchRecord("cpp_fused_mm_0", 1, (("max0", 10), ("mm0", 90))),
        LaunchRecord("cpp_fused_mm_0", 2, (("mm1", 75), ("max1", 25)), ("a product starts a launch",)),
        LaunchRecord("cpp_copy_1", 3, (("x", 4),)),
    ),
)


def test_json_round_trip_stores_each_frame_once():
    data = orjson.loads(encode_record(RECORD))
    assert decode_record(orjson.dumps(data)) == RECORD
    assert len(data["frames"]) == 4
    assert decode_record(orjson.dumps({**data, "from_a_later_release": 1})) == RECORD


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "upgrade tc"),
        ({"frames": []}, "damaged"),
        ({"stacks": [["0"]]}, r"Expected `int`, got `str` - at `\$.stacks"),
        ({"post_grad_nodes": []}, "unknown node max0"),
    ],
)
def test_unreadable_records_are_refused(change, message):
    with pytest.raises(ArtifactError, match=message):
        decode_record(orjson.dumps(orjson.loads(encode_record(RECORD)) | change))


def test_pytorchs_files_are_known_here_and_on_other_machines(tmp_path):
    lookalike = tmp_path / "backend" / "torch" / "nn.py"
    lookalike.parent.mkdir(parents=True)
    lookalike.touch()
    assert is_pytorch_file(torch.distributions.normal.__file__) and not is_pytorch_file(str(lookalike))
    for elsewhere in ("/absent/site-packages/torch/overrides.py", r"C:\src\torch\nn\modules\linear.py"):
        assert is_pytorch_file(elsewhere)
    assert not any(map(is_pytorch_file, ["/absent/site-packages/torchvision/ops.py", "<string>", "model.py"]))


def test_a_launchs_line_is_that_of_its_costliest_node_outside_pytorch():
    first, _, copy = RECORD.launches
    assert RECORD.line(first) == DENSE
    assert RECORD.modules(first) == ["blocks.1.dense", "blocks.1"]
    assert (RECORD.line(copy), RECORD.modules(copy)) == (None, [])
    assert user_frame((STOCK,)) == STOCK
    mine = Frame("/home/me/torch/model.py", 1, "forward", "")
    assert user_frame((TOP, mine, STOCK)) == mine


def test_stacks_have_pytorchs_form():
    assert format_stack((TOP, HELPER)) == (
        'File "/src/net/model.py", line 10, in forward\n    x = block(x)\n'
        '  File "/src/net/helpers.py", line 5, in act\n    return x.relu()'
    )


@pytest.mark.parametrize(
    ("query", "handles"),
    [
        ("cpp_fused_mm_0:2", [2]),
        ("2", [2]),
        (" cpp_fused_mm_0 ", [1, 2]),
        ("linear_1", [2]),
        ("mm0", [1]),
        ("blocks.1", [1]),
        ("blocks", [1, 2]),
        ("blocks.*.dense", [1, 2]),
        ("10.dense", [2]),
        ("helpers.py:5", [1, 2]),
        ("net/model.py:10", [1, 2]),
        ("/src/net/model.py:20", [1, 2]),
        ("relu", [1, 2]),
        ("pre:relu", [1]),
        ("module:relu", [2]),
        ("tan", []),
    ],
)
def test_queries(query, handles):
    assert [launch.handle for launch in answer(RECORD, query).launches] == handles


@pytest.mark.parametrize(
    ("query", "nearest"),
    [
        ("cpp_fused_mm_0:9", "cpp_fused_mm_0:2"),
        ("cpp_fused_nm_0:1", "cpp_fused_mm_0:1"),
        ("blocks.1.dens", "blocks.1.dense"),
        ("model.py:19", "model.py:20"),
        ("odel.py:10", "model.py"),
    ],
)
def test_near_misses(query, nearest):
    assert suggestions(RECORD, query)[0] == nearest
    with pytest.raises(QueryError, match=f"Did you mean:\n  {nearest}"):
        answer(RECORD, query)


def test_groups_split_fused_launches_and_keep_the_total():
    times = {"cpp_fused_mm_0:1": 100.0, "cpp_fused_mm_0:2": 200.0, "cpp_copy_1:3": 7.0}

    def totals(groups):
        return [(group.name, round(group.time_us, 6)) for group in groups]

    assert totals(by_kernel(times)) == [("cpp_fused_mm_0", 300), ("cpp_copy_1", 7)]
    lines = [("/src/net/model.py:20", 240), ("/src/net/helpers.py:5", 60), ("(copies)", 7)]
    assert totals(by_origin(RECORD, times, "line")) == lines
    modules = [("blocks.10.dense", 150), ("blocks.1.dense", 90), ("relu", 50), ("blocks.1", 10), ("(copies)", 7)]
    assert totals(by_origin(RECORD, times, "module")) == modules


def test_interruptions_are_not_blamed_on_a_launch():
    usual = {"a:1": 10.0, "b:2": 30.0, "c:3": 60.0}
    runs = [usual | {key: usual[key] + delay} for key, delay in (("a:1", 5000), ("b:2", 10), ("c:3", 10))]
    assert launch_times(runs) == pytest.approx({"a:1": 11, "b:2": 33, "c:3": 66})

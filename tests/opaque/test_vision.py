"""torchvision's nms, roi_align and deform_conv2d, on both back ends."""

import pytest
import torch
from torch.export import Dim

import toolchain
from tests.cuda.conftest import driver, fake_driver  # noqa: F401
from tests.opaque.vision import ops
from tests.support import check, export
from toolchain.errors import IndexRangeError


@pytest.fixture(params=["cpu", "simulated", pytest.param("real", marks=pytest.mark.gpu)])
def target(request):
    torch.manual_seed(0)
    if request.param == "simulated":
        request.getfixturevalue("driver")
    return {"cpu": {}, "simulated": {"arch": "sm_90"}, "real": {"device": "cuda"}}[request.param]


def boxes(count, room=40, dtype=torch.float32):
    corners = torch.rand(count, 2, dtype=dtype) * room
    return torch.cat([corners, corners + 2 + torch.rand(count, 2, dtype=dtype) * 14], 1)


def test_nms(target):
    chain = torch.tensor([[0.0, 0, 10, 10]]) + torch.arange(100.0)[:, None] * torch.tensor([3, 0, 3, 0])
    more = [(boxes(count), torch.rand(count).round(decimals=1)) for count in (0, 1, 64, 150)]
    more += [(chain, torch.ones(100)), (torch.zeros(3, 4), torch.rand(3))]
    if target.get("device"):
        more.append((boxes(20000, 400), torch.rand(20000)))
    dynamic = [{0: Dim("count", min=0, max=20000 if target.get("device") else 256)}] * 2
    check(lambda b, s: ops.nms(b, s, 0.35), boxes(9), torch.rand(9), more=more, dynamic=dynamic, **target)


def test_nms_of_the_boxes_that_pass_a_test_by_class(target):
    def function(boxes, scores, classes):
        good = scores > 0.3
        apart = boxes + classes[:, None] * (boxes.max() + 1)
        return boxes[good][ops.nms(apart[good], scores[good], 0.25)]

    example = boxes(90, dtype=torch.float64), torch.rand(90, dtype=torch.float64), torch.randint(3, (90,))
    check(function, *example, more=[(example[0], example[1] * 0, example[2])], **target)


REGIONS = torch.tensor(
    [[0, 1.3, 2.1, 14.9, 12.2], [1, -7.1, -5.2, 6.3, 4.1], [1, 9.1, 8.3, 31.7, 22.9], [0, 5.1, 5.1, 5.1, 5.4]]
)


@pytest.mark.parametrize(
    ("channels", "ratio", "aligned", "dtype"), [(9, 2, False, torch.float32), (3, -1, True, torch.float64)]
)
def test_roi_align(target, channels, ratio, aligned, dtype):
    def function(x, regions):
        return ops.roi_align(x, regions, 0.5, 3, 2, ratio, aligned)

    x, regions = torch.randn(2, channels, 8, 9, dtype=dtype), REGIONS.to(dtype)
    more = [(x[:, :, :3].contiguous(), regions[1:3]), (x, regions[:0])]
    model = check(function, x, regions, more=more, dynamic=[{2: Dim("h")}, {0: Dim("k", min=0)}], **target)
    with pytest.raises(IndexRangeError, match="index 2 is out of range"):
        model(x, regions + 1)


@pytest.mark.parametrize(("groups", "offset_groups", "uses_mask"), [(1, 1, False), (2, 3, True)])
def test_deform_conv2d(target, groups, offset_groups, uses_mask):
    weight, bias = torch.randn(4, 6 // groups, 3, 2), torch.randn(4)

    def function(x, offset, mask):
        return ops.deform_conv2d(x, weight, offset, mask, bias, 2, 1, 1, 0, 1, 2, groups, offset_groups, uses_mask)

    def inputs(batch):
        mask = torch.rand(batch, offset_groups * 6, 3, 4) if uses_mask else torch.zeros(batch, 1)
        return torch.randn(batch, 6, 5, 6), 2 * torch.randn(batch, offset_groups * 12, 3, 4), mask

    check(function, *inputs(2), more=[inputs(3)], dynamic=[{0: Dim("batch", max=8)}] * 3, **target)


def test_the_kernels_compile_to_cubins(tmp_path):
    def function(x, regions):
        return ops.roi_align(x, regions, 0.5, 3, 2, -1, True), ops.nms(regions[:, 1:], regions[:, 0], 0.5)

    path = toolchain.build(export(function, (torch.ones(2, 5, 8, 9), REGIONS)), tmp_path / "m.tc", arch="sm_90")
    own = [launch for launch in toolchain.inspect(path).launches if launch.kind == "triton"]
    assert [launch.details["spilled_bytes"] for launch in own] == [0, 0]


def test_torchvisions_own_functions(target):
    if not hasattr(ops, "roi_pool"):
        pytest.skip("torchvision's operators do not load here")
    import torchvision

    layer = torchvision.ops.DeformConv2d(4, 4, 3, padding=1).requires_grad_(False)

    def function(x, offset, boxes, scores, classes):
        kept = torchvision.ops.batched_nms(boxes, scores, classes, 0.3)
        return torchvision.ops.roi_align(layer(x, offset), [boxes[kept]], 2, 0.25)

    example = torch.randn(1, 4, 9, 9), torch.randn(1, 18, 9, 9), boxes(30), torch.rand(30), torch.randint(2, (30,))
    check(function, *example, **target)


def test_batched_nms_of_any_number_of_boxes(target):
    if not hasattr(ops, "roi_pool"):
        pytest.skip("torchvision's operators do not load here")
    from torchvision.ops import batched_nms

    def function(boxes, scores, classes):
        good = scores > 0.1
        return batched_nms(boxes[good], scores[good], classes[good], 0.3)

    example = boxes(1200, 100), torch.randperm(1200) / 1200, torch.randint(5, (1200,))
    check(function, *example, more=[(example[0], example[1] * scale, example[2]) for scale in (0.125, 0)], **target)

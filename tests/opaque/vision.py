"""torchvision's operators: the real ones where they load, and otherwise their schemas with plain references."""

import contextlib
import itertools
import math

import torch

with contextlib.suppress(ImportError, RuntimeError):
    import torchvision  # noqa: F401


def nms(boxes, scores, threshold):
    order, kept = scores.sort(stable=True, descending=True).indices, []
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    while len(order):
        best, order = order[0], order[1:]
        sides = torch.minimum(boxes[best, 2:], boxes[order, 2:]) - torch.maximum(boxes[best, :2], boxes[order, :2])
        shared = sides.clamp(min=0).prod(1)
        order = order[~((shared / (areas[best] + areas[order] - shared)).double() > threshold)]
        kept.append(int(best))
    return torch.tensor(kept, dtype=torch.int64)


def _interpolated(image, y, x):
    """The channels at a point, with zeros around the image."""
    total = image.new_zeros(len(image))
    for row, column in itertools.product((math.floor(y), math.floor(y) + 1), (math.floor(x), math.floor(x) + 1)):
        if 0 <= row < image.shape[1] and 0 <= column < image.shape[2]:
            total += (1 - abs(y - row)) * (1 - abs(x - column)) * image[:, row, column]
    return total


def roi_align(images, regions, scale, rows, columns, ratio, aligned):
    def samples(first, last, bins, number, extent):
        start, length = first * scale - aligned / 2, (last - first) * scale
        size = (length if aligned else max(length, 1)) / bins
        count = ratio if ratio > 0 else math.ceil(size)
        points = [start + (number + (k + 0.5) / count) * size for k in range(count)]
        return [min(max(at, 0), extent - 1) for at in points if -1 <= at <= extent], count

    result = images.new_zeros(len(regions), images.shape[1], rows, columns)
    for k, row, column in itertools.product(range(len(regions)), range(rows), range(columns)):
        number, left, top, right, bottom = regions[k].tolist()
        ys, y_count = samples(top, bottom, rows, row, images.shape[2])
        xs, x_count = samples(left, right, columns, column, images.shape[3])
        for y, x in itertools.product(ys, xs):
            result[k, :, row, column] += _interpolated(images[int(number)], y, x) / (y_count * x_count)
    return result


def deform_conv2d(x, weight, offset, mask, bias, sy, sx, py, px, dy, dx, groups, offset_groups, uses_mask):
    (_, _, height, width), (batch, _, rows, columns) = weight.shape, offset.shape
    parts, result = x.unflatten(1, (offset_groups, -1)), x.new_zeros(batch, len(weight), rows, columns)
    for b, row, column in itertools.product(range(batch), range(rows), range(columns)):
        window = x.new_zeros(*parts.shape[1:3], height, width)
        for tap, (group, i, j) in enumerate(itertools.product(range(offset_groups), range(height), range(width))):
            down, across = offset[b, 2 * tap : 2 * tap + 2, row, column].tolist()
            value = _interpolated(parts[b, group], row * sy - py + i * dy + down, column * sx - px + j * dx + across)
            window[group, :, i, j] = value * mask[b, tap, row, column] if uses_mask else value
        result[b, :, row, column] = torch.conv2d(window.flatten(0, 1), weight, bias, groups=groups).flatten()
    return result


_OPERATORS = [
    (
        nms,
        "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor",
        lambda boxes, *_: boxes.new_empty(torch.library.get_ctx().create_unbacked_symint(), dtype=torch.int64),
    ),
    (
        roi_align,
        "(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width, "
        "int sampling_ratio, bool aligned) -> Tensor",
        lambda x, regions, _, rows, columns, *__: x.new_empty(regions.shape[0], x.shape[1], rows, columns),
    ),
    (
        deform_conv2d,
        "(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, SymInt stride_w, "
        "SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, SymInt groups, SymInt offset_groups, "
        "bool use_mask) -> Tensor",
        lambda x, weight, offset, *_: x.new_empty(x.shape[0], weight.shape[0], *offset.shape[2:]),
    ),
]

ops = torch.ops.torchvision
if not hasattr(ops, "nms"):
    for reference, schema, fake in _OPERATORS:
        name = f"torchvision::{reference.__name__}"
        torch.library.define(name, schema)
        torch.library.impl(name, "CPU", reference)
        torch.library.register_fake(name, fake)

"""The GPU's side of ops/vision.py, which says what the tensors hold. This file is compiled as text, never imported."""

# mypy: ignore-errors
import triton as tc_triton
import triton.language as tl


@tc_triton.jit
def divided(a, b):
    """Rounds as IEEE 754 does, which Triton's `/` does only in float64."""
    if a.dtype == tl.float32:  # noqa: SIM108
        quotient = tl.math.div_rn(a, b)
    else:
        quotient = a / b
    return quotient


@tc_triton.jit
def edges(boxes, count, numbers, SIDE: tl.constexpr):
    return tl.load(boxes + SIDE * count + numbers, numbers < count, 0.0)


@tc_triton.jit
def overlaps(boxes, count, rows, columns, THRESHOLD: tl.constexpr):
    left, top = edges(boxes, count, rows, 0)[:, None], edges(boxes, count, rows, 1)[:, None]
    right, bottom = edges(boxes, count, rows, 2)[:, None], edges(boxes, count, rows, 3)[:, None]
    x1, y1 = edges(boxes, count, columns, 0)[None, :], edges(boxes, count, columns, 1)[None, :]
    x2, y2 = edges(boxes, count, columns, 2)[None, :], edges(boxes, count, columns, 3)[None, :]
    width = tl.maximum(tl.minimum(right, x2) - tl.maximum(left, x1), 0.0)
    height = tl.maximum(tl.minimum(bottom, y2) - tl.maximum(top, y1), 0.0)
    shared = width * height
    union = (right - left) * (bottom - top) + (x2 - x1) * (y2 - y1) - shared
    return (divided(shared, union) > THRESHOLD).to(tl.int32)


@tc_triton.jit
def nms(boxes, dropped, count, THRESHOLD: tl.constexpr, BLOCK: tl.constexpr):
    """Each program settles one block of boxes, once those before it are settled.

    After the flags come two counters: of the blocks that are taken, and of those that are settled. A program takes its
    block when it starts, so it waits only for programs that are running.
    """
    block = tl.atomic_add(dropped + count, 1)
    own = block * BLOCK + tl.arange(0, BLOCK)
    inside = overlaps(boxes, count, own, own, THRESHOLD) & (own[:, None] < own[None, :]).to(tl.int32)
    by_earlier = tl.zeros([BLOCK], tl.int32)
    settled = block * 0
    for earlier in range(0, block):
        others = earlier * BLOCK + tl.arange(0, BLOCK)
        hits = overlaps(boxes, count, others, own, THRESHOLD)
        while settled <= earlier:
            settled = tl.atomic_add(dropped + count + 1, 0, sem="acquire")
        kept = 1 - tl.load(dropped + others, volatile=True)
        by_earlier = by_earlier | tl.max(hits & kept[:, None], 0)
    # Each round settles at least one more box, so the rounds end at the greedy answer.
    flags = by_earlier
    changed = block * 0 + 1
    while changed > 0:
        new = by_earlier | tl.max(inside & (1 - flags)[:, None], 0)
        changed = tl.max(new ^ flags, 0)
        flags = new
    tl.store(dropped + own, flags, own < count)
    tl.debug_barrier()
    tl.atomic_xchg(dropped + count + 1, block + 1, sem="release")


@tc_triton.jit
def axis_of(edge, bins, SCALE: tl.constexpr, RATIO: tl.constexpr, ALIGNED: tl.constexpr):
    """Returns where a region starts along one dimension, the length of a bin, and the samples in a bin."""
    first, last = tl.load(edge), tl.load(edge + 2)
    scale = tl.full((), SCALE, first.dtype)
    start = first * scale - 0.5 * ALIGNED
    length = last * scale - 0.5 * ALIGNED - start
    if not ALIGNED:
        length = tl.maximum(length, 1.0)
    size = divided(length, bins.to(first.dtype))
    if RATIO > 0:
        samples = tl.full((), RATIO, tl.int32)
    else:
        samples = tl.math.ceil(tl.minimum(tl.maximum(size, -32768.0), 32768.0)).to(tl.int32)
    return start, size, samples


@tc_triton.jit
def locate(start, size, samples, number, sample, extent):
    """Returns the two pixels around a sample, the weight of the second, and whether it is inside the image."""
    kind = start.dtype
    at = start + number.to(kind) * size + divided((sample.to(kind) + 0.5) * size, samples.to(kind))
    inside = (at >= -1) & (at <= extent.to(kind))
    at = tl.minimum(tl.maximum(tl.where(inside, at, 0.0), 0.0), (extent - 1).to(kind))
    low = tl.minimum(at.to(tl.int64), extent - 1)
    return low, tl.minimum(low + 1, extent - 1), at - low.to(kind), inside


@tc_triton.jit
def roi_align(
    images,
    regions,
    result,
    batch,
    height,
    width,
    rows,
    columns,
    CHANNELS: tl.constexpr,
    SCALE: tl.constexpr,
    RATIO: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
):
    """Each program fills one block of the channels of one bin."""
    position = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    region = regions + position // (rows * columns) * 5
    y_start, y_size, y_samples = axis_of(region + 2, rows, SCALE, RATIO, ALIGNED)
    x_start, x_size, x_samples = axis_of(region + 1, columns, SCALE, RATIO, ALIGNED)
    number = tl.minimum(tl.maximum(tl.load(region).to(tl.int64), 0), batch - 1)
    image = images + number * height * width * CHANNELS
    if CHANNELS_LAST:
        pixels = image + channels
        step = tl.full((), CHANNELS, tl.int64)
    else:
        pixels = image + channels * height * width
        step = tl.full((), 1, tl.int64)
    sums = tl.zeros([BLOCK], y_start.dtype)
    for i in range(0, y_samples):
        top, bottom, down, y_inside = locate(y_start, y_size, y_samples, position // columns % rows, i, height)
        upper, lower = pixels + top * width * step, pixels + bottom * width * step
        for j in range(0, x_samples):
            left, right, across, x_inside = locate(x_start, x_size, x_samples, position % columns, j, width)
            wanted = tl.where(y_inside & x_inside, CHANNELS, 0) > channels
            sums += (1 - down) * (1 - across) * tl.load(upper + left * step, wanted, 0.0)
            sums += (1 - down) * across * tl.load(upper + right * step, wanted, 0.0)
            sums += down * (1 - across) * tl.load(lower + left * step, wanted, 0.0)
            sums += down * across * tl.load(lower + right * step, wanted, 0.0)
    count = tl.maximum(y_samples * x_samples, 1).to(sums.dtype)
    tl.store(result + position * CHANNELS + channels, sums / count, channels < CHANNELS)

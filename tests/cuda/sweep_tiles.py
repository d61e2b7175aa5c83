"""Times the reference models' products and attentions under many schedules on this GPU, to ground `tiling.py`.

    python -m tests.cuda.sweep_tiles results.jsonl [--samples N] [--seconds S] [--only TEXT]

Each line of the output is one schedule, with its microseconds per launch in a CUDA graph; the weights are cold in L2.
"""

import argparse
import itertools
import json
import math
import multiprocessing
import os
import random
import time
from dataclasses import asdict, replace
from functools import partial

import torch

from tests.cuda.graphs import graph_of
from tests.cuda.launchers import OnGpu, plan_for
from toolchain.compiler.codegen.triton.backend import request_for
from toolchain.compiler.codegen.triton.cubins import compile_cubins
from toolchain.compiler.codegen.triton.emit import emit
from toolchain.compiler.codegen.triton.gpu import find_gpu
from toolchain.compiler.codegen.triton.heuristics import choose
from toolchain.compiler.codegen.triton.schedule import extent
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.loops import Kind, Role
from toolchain.compiler.options import no_progress

ENCODER = [(1152, 384, "bias"), (384, 384, "residual"), (1536, 384, "gelu"), (384, 1536, "residual")]
PRODUCTS = {
    128: ENCODER,
    257: ENCODER,
    1500: ENCODER,
    64: [
        (2304, 768, "bias"),
        (768, 768, "residual"),
        (3072, 768, "gelu"),
        (768, 3072, "residual"),
        (50257, 768, "bias"),
    ],
    32: [
        (960, 576, "bias"),
        (576, 576, "residual"),
        (1536, 576, "gated"),
        (576, 1536, "residual"),
        (49152, 576, "bias"),
    ],
    3136: [(256, 64, "residual"), (64, 256, "bias")],
    784: [(512, 128, "residual"), (128, 512, "bias")],
    196: [(1024, 256, "residual"), (256, 1024, "bias")],
    49: [(2048, 512, "residual"), (512, 2048, "bias")],
}
CONVOLUTIONS = [(56, 64, 64, 3, 1), (28, 128, 128, 3, 1), (14, 256, 256, 3, 1), (7, 512, 512, 3, 1), (224, 3, 64, 7, 2)]
ATTENTIONS = [(12, 128, 32, "bias"), (12, 64, 64, "causal"), (9, 32, 64, "causal"), (6, 257, 64, ""), (6, 1500, 64, "")]
TILES = [(16, 16), (16, 32), (16, 64), (32, 16), (32, 32), (32, 64), (32, 128), (64, 16), (64, 32), (64, 64), (64, 128)]
TILES += [(128, 32), (128, 64), (128, 128), (128, 256), (256, 64), (256, 128)]


def product(dtype, rows, columns, length, epilogue):
    def make(b, x, residual):
        def project():
            return b.matmul(x, b.permute(b.constant(torch.empty(columns, length, dtype=dtype)), (1, 0)))

        y = project()
        if epilogue == "gated":
            return b.cast(b.pointwise("mul", b.pointwise("mul", y, b.pointwise("sigmoid", y)), project()), x.dtype)
        y = b.pointwise("add", y, b.cast(b.constant(torch.empty(columns, dtype=dtype)), y.dtype))
        if epilogue == "gelu":
            y = b.pointwise("mul", y, b.pointwise("add", b.pointwise("erf", b.pointwise("mul", y, 0.7)), 1.0))
        return b.cast(b.pointwise("add", y, b.cast(residual, y.dtype)) if epilogue == "residual" else y, x.dtype)

    return graph_of(make, [torch.empty(0, dtype=dtype)] * 2, [(rows, length), (rows, columns)])


def convolution(dtype, batch, side, channels, columns, window, stride):
    def make(b, x):
        weight = b.permute(b.constant(torch.empty(columns, window, window, channels, dtype=dtype)), (0, 3, 1, 2))
        op = g.Conv((stride,) * 2, (window // 2,) * 2, (1, 1), 1)
        y = b.conv(b.permute(x, (0, 3, 1, 2)), weight, op, (side // stride,) * 2)
        return b.permute(b.cast(b.pointwise("maximum", y, 0.0), x.dtype), (0, 2, 3, 1))

    return graph_of(make, [torch.empty(0, dtype=dtype)], [(batch, side, side, channels)])


def attention(dtype, batch, heads, length, depth, mask):
    def make(b, qkv, bias):
        q, k, v = (b.permute(b.slice(qkv, 2, i * heads, heads), (0, 2, 1, 3)) for i in range(3))
        y = b.attention(q, k, v, bias if mask == "bias" else None, depth**-0.5, mask == "causal")
        return b.permute(b.cast(y, q.dtype), (0, 2, 1, 3))

    inputs = [torch.empty(0, dtype=dtype), torch.empty(0)]
    return graph_of(make, inputs, [(batch, length, 3 * heads, depth), (batch, 1, 1, length)])


def problems():
    for dtype, batch in itertools.product((torch.bfloat16, torch.float32), (1, 32)):
        listed = [partial(product, dtype, batch * rows, *rest) for rows in PRODUCTS for rest in PRODUCTS[rows]]
        listed += [partial(convolution, dtype, batch, *rest) for rest in CONVOLUTIONS]
        listed += [partial(attention, dtype, batch, *rest) for rest in ATTENTIONS]
        for problem in listed if dtype.itemsize == 2 else listed[3::10] + listed[-1:]:
            yield " ".join([problem.func.__name__, *map(str, problem.args)]), problem


def candidates(kernel, chosen, gpu):
    """Schedules that could plausibly win."""
    batch, rows, columns, length, _ = (extent(kernel.with_role(role)) for role in Role)
    size = kernel.params[0].dtype.size
    precisions = ("tf32x3",) if size == 4 else ("ieee",)
    if kernel.kind is Kind.ATTENTION:
        for m, n, warps, stages, precision in itertools.product(
            (16, 32, 64, 128), (32, 64, 128), (1, 2, 4, 8), (2, 3), precisions
        ):
            useful = (
                m < 2 * rows and n < 2 * length and (m >= 64 or batch * rows < 32768) and (stages == 3 or n < length)
            )
            if useful and warps in (m // 16, 4) and (size == 2 or n < 128):
                yield replace(chosen, rows=m, reduce=n, warps=warps, stages=stages, precision=precision)
        return
    for (m, n), k, stages, split in itertools.product(
        TILES, (32, 64, 128, 256), (2, 3, 4, 6, 8), (1, 2, 3, 4, 6, 8, 9)
    ):
        tiles, steps, k = math.ceil(rows / m) * math.ceil(columns / n), math.ceil(length * size / 2 / k), k * 2 // size
        crowded = tiles * split > (2 if m * n < 4096 or split > 1 else math.inf) * gpu.processors
        idle = tiles * split < gpu.processors // 3 or m >= 2 * rows or n > columns or k > length
        fits = (m + n) * k * size * stages <= gpu.shared_bytes and m * n * size <= 65536
        paced = steps % split == 0 and stages <= steps // split + 2 and k * split * 2 <= max(length, 128)
        deep = (m + n) * k * size * stages >= 16 * 1024 or k * stages >= length
        tuned = (k * size <= 128 and stages <= 4) if tiles > 2 * gpu.processors else (k * size >= 128 and stages >= 3)
        if fits and paced and deep and tuned and not crowded and not idle:
            for warps in {256: (2, 4), 512: (2, 4), 8192: (4, 8), 16384: (4, 8), 32768: (8,)}.get(m * n, (4,)):
                tiled = replace(chosen, rows=m, columns=n, reduce=k, stages=stages, split=split, warps=warps)
                yield from (replace(tiled, early_epilogue=m * n <= 1024 * warps, precision=p) for p in precisions)


def compile_some(task):
    name, arch, samples, part, parts = task
    gpu = find_gpu(arch)
    os.sched_getaffinity = lambda _: {0}  # one compiler to each process of the pool
    step = plan_for(dict(problems())[name](), gpu).steps[-1]
    chosen = replace(choose(step.kernel, gpu, False)[0].schedule, overlap=False)
    others = [schedule for schedule in candidates(step.kernel, chosen, gpu) if schedule != chosen]
    random.Random(name).shuffle(others)
    schedules = [chosen, *others[:samples]][part::parts]
    sources = [emit(step.kernel, schedule) for schedule in schedules]
    cubins = compile_cubins([request_for(s, "kernel", c, gpu) for s, c in zip(sources, schedules)], no_progress)
    buffers = [
        (math.prod(b.shape), b.dtype.torch, p.constant, p.written) for b, p in zip(step.buffers, step.kernel.params)
    ]
    return name, buffers, [(s, s == chosen, source.grid, c) for s, source, c in zip(schedules, sources, cubins)]


def microseconds(launch, count, flush):
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for i in range(count):
        launch(i)
    graph.capture_end()
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(4)]
    for start, stop in pairs:
        flush.max()
        start.record()
        graph.replay()
        stop.record()
    torch.cuda.synchronize()
    return 1e3 * min(start.elapsed_time(stop) for start, stop in pairs) / count


def measure(launcher, name, buffers, compiled, flush, workspace):
    count = 4 if max(size for size, *_ in buffers) > 1 << 23 else 16
    tensors = [
        [torch.randn(size, dtype=dtype, device="cuda") for _ in range(count if constant else 1)]
        for size, dtype, constant, _ in buffers
    ]
    (output,) = (copies[0] for copies, (*_, written) in zip(tensors, buffers) if written)
    first = None
    for schedule, chosen, grid, cubin in compiled:
        if cubin.shared_bytes > launcher.gpu.shared_bytes:
            continue

        def launch(i, kernel=launcher.load(cubin), grid=grid, extra=[workspace] * (schedule.split > 1)):  # noqa: B008
            launcher.launch(kernel, grid, [copies[i % len(copies)] for copies in tensors] + extra)

        output.fill_(math.nan)
        elapsed = microseconds(launch, count, flush)
        result = output[-(1 << 20) :].float().clone()
        first = result if first is None else first
        figures = {"us": round(elapsed, 2), "difference": ((result - first).norm() / first.norm()).item()}
        used = {"registers": cubin.registers, "spilled": cubin.spilled_bytes, "shared": cubin.shared_bytes}
        yield {"problem": name, "chosen": chosen, "grid": grid} | figures | used | asdict(schedule)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("output")
    parser.add_argument("--arch", default="sm_90")
    parser.add_argument("--samples", type=int, default=48, help="schedules to try on each problem")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--only", default="", help="only the problems whose name holds this text")
    options = parser.parse_args()
    names, parts = [name for name, _ in problems() if options.only in name], math.ceil(options.samples / 16)
    tasks = [(name, options.arch, options.samples, part, parts) for part in range(parts) for name in names]
    deadline = time.monotonic() + options.seconds
    with multiprocessing.get_context("fork").Pool(max(1, os.cpu_count() - 1)) as pool, open(options.output, "w") as out:
        finished = pool.imap_unordered(compile_some, tasks)
        launcher = OnGpu()
        with torch.cuda.stream(torch.cuda.Stream()):
            flush, workspace = (torch.zeros(n, dtype=torch.int32, device="cuda") for n in (1 << 26, 1 << 24))
            for task in finished:
                out.writelines(json.dumps(line) + "\n" for line in measure(launcher, *task, flush, workspace))
                out.flush()
                if time.monotonic() > deadline:
                    break


if __name__ == "__main__":
    main()

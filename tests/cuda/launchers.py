"""Runs single kernels under any schedule, with no wrapper: in the interpreter, or as cubins on a real GPU."""

from dataclasses import replace

import torch

from tests.cuda.interpreter import Interpreter
from toolchain.compiler.codegen.triton.compile.cubins import compile_cubins
from toolchain.compiler.codegen.triton.compile.variants import request_for
from toolchain.compiler.codegen.triton.emit.dependent_launch import Start
from toolchain.compiler.codegen.triton.emit.kernel import emit
from toolchain.compiler.codegen.triton.scheduling.gpu import find_gpu
from toolchain.compiler.codegen.triton.scheduling.heuristics import choose, varying_rows
from toolchain.compiler.codegen.triton.tune.launcher import Launcher
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.evaluation import data_value
from toolchain.compiler.ir.plan import Launch, Space
from toolchain.compiler.options import no_progress
from toolchain.compiler.pipeline import STAGES, Compilation, Level, run_pipeline
from toolchain.compiler.target import Target


class Interpreted:
    device = "cpu"

    def __init__(self):
        self.gpu = find_gpu("sm_90")
        self._interpreter = Interpreter()

    def prepare(self, jobs):
        return jobs

    def launch(self, job, grid, arguments):
        source, schedule = job
        regions = [(a.data_ptr(), -(-a.nbytes // 4) * 4) for a in arguments if isinstance(a, torch.Tensor)]
        self._interpreter.run(
            source.module("kernel"), "kernel", source.signature, grid, _numbers(arguments), regions, schedule.warps
        )


class OnGpu:
    device = "cuda"

    def __init__(self):
        self.gpu, self._launcher = find_gpu(None), Launcher()
        self._scratch = torch.zeros(1 << 20, dtype=torch.uint8, device="cuda")

    def prepare(self, jobs):
        return compile_cubins([request_for(source, "kernel", s, self.gpu) for source, s in jobs], no_progress)

    def launch(self, cubin, grid, arguments):
        self._launcher.kernel(cubin, "kernel", grid, _numbers([*arguments, self._scratch]), Start.AFTER)()


def _numbers(arguments):
    return [a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments]


def plan_for(graph, gpu):
    target = Target("cuda", gpu.arch, 0, gpu.processors, 16384, joins_neighbours=True, uses_gluon=True)
    return run_pipeline(Compilation(graph, target), [stage for stage in STAGES if stage.level is not Level.GRAPH]).plan


def run_graph(launcher, graph, inputs, sizes=None, kind=None, **changes):
    """The outputs of a graph with no control flow, and its error record.

    `changes` are made to every schedule, or to those of one `kind` of kernel.
    """

    def number(e):
        return sym.substitute(e, sizes or {})

    def storage(buffer):
        if buffer.space is Space.WEIGHT:
            return data_value(buffer.data).contiguous().to(launcher.device)
        length = number(shapes.span(buffer.shape, buffer.strides)) * buffer.dtype.size
        return torch.full((length,), 255, dtype=torch.uint8, device=launcher.device).view(buffer.dtype.torch)

    def view(buffer):
        return memory[buffer].as_strided([number(e) for e in buffer.shape], [number(e) for e in buffer.strides])

    plan = plan_for(graph, launcher.gpu)
    launches = [step for step in plan.steps if isinstance(step, Launch) and number(step.guard)]
    memory = {b: storage(b) for b in (*plan.inputs, *plan.outputs, *(b for step in launches for b in step.buffers))}
    for buffer, tensor in zip(plan.inputs, inputs):
        view(buffer).copy_(tensor)
    workspace, latch, error = (torch.zeros(n, dtype=torch.int64, device=launcher.device) for n in (1 << 21, 1, 3))
    jobs, arguments = [], []
    for step in launches:
        values = {f"n{i}": number(size) for i, size in enumerate(step.sizes)}
        rows = sym.substitute(varying_rows(step.kernel), values)
        choice = next(c for c in choose(step.kernel, launcher.gpu, False) if rows <= c.most_rows)
        is_changed = changes and kind in (None, step.kernel.kind)
        schedule = replace(choice.general or choice.schedule, **changes) if is_changed else choice.schedule
        source = emit(step.kernel, schedule)
        named = values | {"workspace": workspace, "latch": latch, "error": error, "handle": step.handle}
        named |= {"ahead": 0, "ahead_bytes": 0}
        rest = [named[name] for name, _ in source.signature[len(step.buffers) :]]
        jobs.append((source, schedule))
        arguments.append((sym.substitute(source.grid, values), [*(memory[b] for b in step.buffers), *rest]))
    for kernel, (grid, passed) in zip(launcher.prepare(jobs), arguments):
        launcher.launch(kernel, grid, passed)
    assert not workspace[:512].any(), "a split product must leave its counters at zero"
    return [view(buffer).cpu() for buffer in plan.outputs], error.tolist()

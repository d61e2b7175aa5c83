"""Quantised products built straight from codes, each with its exact result, and a way to run them on any CPU target."""

import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from toolchain.compiler.codegen.build import native
from toolchain.compiler.codegen.cpp.bundles import bundle_job, bundles
from toolchain.compiler.codegen.cpp.source import kernel_source, library_jobs
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.data import stored_bytes, tensor_bytes
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.encoding import Shift
from toolchain.compiler.ir.evaluation import constant_value
from toolchain.compiler.ir.plan import Launch, Space
from toolchain.compiler.passes.matrices import as_matrices
from toolchain.compiler.passes.quantization import rounding
from toolchain.compiler.passes.quantization.operands import QuantizedInput, QuantizedWeight
from toolchain.compiler.passes.quantization.products import QuantizedLayers
from toolchain.compiler.passes.rewriting import prune
from toolchain.compiler.pipeline import plan_graph


def constant(tensor):
    return Builder().constant(tensor)


def codes(low, high, *shape, dtype=torch.int8):
    """Random codes, of which the first two rows and the first two columns are the extremes."""
    values = torch.randint(low, high + 1, shape)
    values[..., :1, :], values[..., 1:2, :] = high, low
    values[..., :1], values[..., 1:2] = high, low
    return values.to(dtype)


@dataclass
class Cases:
    """One graph with an input and an output for each case."""

    target: object

    def __post_init__(self):
        self.b, self.layers = Builder(), QuantizedLayers(self.target)
        self.b.origins = ("case",)
        self.inputs, self.outputs, self.expected = {}, [], {}

    def input(self, x):
        node = self.b.input(f"x{len(self.inputs)}", DType.of(x.dtype), x.shape, x.stride())
        self.inputs[node] = x
        return node

    def add(self, name, op, left, weight_shape, weight, expected):
        x = left.codes if isinstance(left, QuantizedInput) else left
        original = Builder().add(op, (x, constant(torch.empty(weight_shape))), DType.F32, expected.shape)
        result = self.layers.product(self.b, original, left, weight)
        self.outputs.append(g.Output(result, shapes.dense_strides(result.shape)))
        self.expected[name] = expected

    def bytes_by_bytes(self, rows, depth, columns, short):
        x = codes(0, 255, rows, depth, dtype=torch.uint8)
        x[0] = 255
        weight = QuantizedWeight(constant(codes(-128, 127, 1, depth, columns)))
        if rows > 50:  # most words are then safe from saturation, and a few are just not
            small = torch.randint(-64, 65, (1, depth, columns), dtype=torch.int8)
            small[0, 8:10, 5], small[0, 18:20, 69] = torch.tensor([65, 64]), torch.tensor([-1, -128])
            weight = QuantizedWeight(constant(small))
        if short:
            floats = torch.randn(1, depth, columns)
            floats[..., 0], floats[..., 1] = 1, -1
            weight = replace(rounding.to_int8(constant(floats), depth), column_scales=None)
        expected = (x.long() - 3) @ constant_value(weight.codes)[0].long()
        left = QuantizedInput(self.input(x), None, 3)
        self.add(f"bytes {rows, depth, columns, short}", g.Matmul(), left, (depth, columns), weight, expected.int())

    def convolution(self, channels, groups, zero):
        x, w = torch.randint(-128, 128, (2, channels, 9, 8)), torch.randint(-128, 128, (40, channels // groups, 3, 3))
        op = g.Conv((2, 1), (1, 1), (1, 1), groups)
        weight = QuantizedWeight(as_matrices(Builder(), op, constant(w.to(torch.int8))))
        expected = F.conv2d((x - zero).double(), w.double(), None, op.stride, op.padding, 1, groups).int()
        left = QuantizedInput(self.input(x.to(torch.int8)), None, zero)
        self.add(f"convolution {channels, groups, zero}", op, left, w.shape, weight, expected)

    def groups(self, rows, depth, columns, bits, group, dtype, shift=Shift.NONE, rounds_left=False):
        """Inputs are whole numbers that reach 127 in every group, so rounding them to 8 bits changes nothing."""
        x = torch.randint(-127, 128, (rows, depth)).float()
        x[:, ::8], x[0] = 127, -127
        x = x if rounds_left else x % 7 - 3  # so that float32 holds every partial sum
        stored, count = codes(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, 1, depth, columns), -(-depth // group)
        stored[..., 0], stored[..., 1] = stored.max(), stored.min()
        scales, shifts = codes(-127, 127, 1, count, columns, dtype=dtype), codes(-8, 7, 1, count, columns, dtype=dtype)
        scale, moved = (t.double().repeat_interleave(group, 1)[:, :depth] for t in (scales, shifts))
        values = {
            Shift.NONE: stored * scale,
            Shift.ZERO: (stored - moved) * scale,
            Shift.OFFSET: stored * scale + moved,
        }
        given = None if shift is Shift.NONE else constant(shifts)
        weight = QuantizedWeight(constant(stored), bits, None, group, constant(scales), shift, given, rounds_left)
        name = f"groups {rows, depth, columns, bits, group, dtype, shift, rounds_left}"
        self.add(name, g.Matmul(), self.input(x), (depth, columns), weight, (x.double() @ values[shift][0]).float())

    def plan(self):
        return plan_graph(prune(self.b.finish(list(self.inputs), self.outputs)), self.target)


def integer_cases(target):
    """Every height of tile, sums of several parts and with a ragged end, and a partial panel."""
    cases = Cases(target)
    for short in (False, True) if target.unsigned_codes else (False,):
        for rows, depth, columns in ((1, 70, 33), (2, 4, 7), (7, 1130, 70), (11, 64, 130), (53, 1130, 70)):
            cases.bytes_by_bytes(rows, depth, columns, short)
    for channels, groups, zero in ((3, 1, 5), (36, 1, -128), (12, 2, 0)):
        cases.convolution(channels, groups, zero)
    for rows, depth, columns in ((1, 96, 70), (2, 20, 9), (3, 64, 16), (4, 33, 65), (5, 64, 20), (17, 1100, 70)):
        cases.groups(rows, depth, columns, 4, 32, torch.int8, rounds_left=True)
    return cases


def float_cases(target):
    cases = Cases(target)
    for rows, depth in ((1, 304), (1, 77), (8, 300)):
        cases.groups(rows, depth, 70, 4, 24, torch.bfloat16, Shift.OFFSET)
        cases.groups(rows, depth, 9, 4, 128, torch.float16)
        cases.groups(rows, depth, 33, 8, 16, torch.float32, Shift.ZERO)
    cases.groups(3, 40, 20, 4, 512, torch.int8, Shift.ZERO)
    cases.groups(3, 40, 20, 4, 4, torch.float32)
    return cases


_MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include "cpu/kernel.h"
{declarations}
alignas(4096) static char memory[{size}], scratch[TC_SCRATCH_BYTES];
static void in_turn(tc_cpu*, int64_t count, tc_task* task, const void* context) {{
  *(int64_t*)scratch = 0;
  for (int64_t k = 0; k < count; ++k) task(context, k, scratch);
}}
int main() {{
  auto on = [](tc_cpu* cpu, int64_t, int64_t count, tc_task* task, const void* context) {{
    in_turn(cpu, count, task, context);
  }};
  tc_cpu cpu{{3, in_turn, [](tc_cpu*, int, int64_t) {{ abort(); }}, on}};
  if (!fread(memory, sizeof memory, 1, stdin)) return 1;
  {calls}
  fwrite(memory, sizeof memory, 1, stdout);
}}
"""


class Program:
    """A plan's kernels in an executable, which an emulator can run."""

    def __init__(self, cases, machine, folder):
        self.cases, plan = cases, cases.plan()
        launches = [step for step in plan.steps if isinstance(step, Launch)]
        self.places, self.memory = {}, bytearray()
        for buffer in dict.fromkeys(buffer for launch in launches for buffer in launch.buffers):
            self.places[buffer] = len(self.memory)
            if buffer.space is Space.INPUT:
                self.memory += tensor_bytes(list(cases.inputs.values())[buffer.position])
            else:
                count = shapes.span(buffer.shape, buffer.strides) * buffer.dtype.size
                self.memory += stored_bytes(buffer.data) if buffer.data else b"\xa5" * count
            self.memory += b"\xff" * (-len(self.memory) % 64)
        sources = {name: kernel_source(kernel, machine) for name, kernel in plan.kernels.items()}
        calls = [
            f"{{ void* own[] = {{{', '.join(f'memory + {self.places[b]}' for b in x.buffers)}}};"
            f" int64_t sizes[] = {{{', '.join(map(str, [*x.sizes, 0]))}}}; {x.name}(&cpu, own, sizes); }}"
            for x in launches
        ]
        declarations = "\n".join(source.declaration(name) for name, source in sources.items())
        main = _MAIN.format(declarations=declarations, size=len(self.memory), calls="\n".join(calls))
        jobs = [job for kernel in plan.kernels.values() for job in library_jobs(kernel, machine)]
        jobs += [*map(bundle_job, bundles(sources.values())), native.Job(main, machine=machine.foreign)]
        self.path, objects = Path(folder, "program"), dict.fromkeys(native.compile_objects(jobs))
        subprocess.run([*native.find_compiler(machine.foreign), *objects, "-o", self.path], check=True)

    def check(self, *emulator):
        after = subprocess.run([*emulator, self.path], input=self.memory, capture_output=True, check=True).stdout
        outputs = {buffer.position: place for buffer, place in self.places.items() if buffer.space is Space.OUTPUT}
        for position, (name, expected) in enumerate(self.cases.expected.items()):
            found = np.frombuffer(after, expected.numpy().dtype, expected.numel(), outputs[position])
            allowed = 2e-6 * expected.abs().max().item() if expected.is_floating_point() else 0
            np.testing.assert_allclose(found.reshape(expected.shape), expected, rtol=0, atol=allowed, err_msg=name)

"""Plans and kernels written by hand, so that the runtime is tested without the compiler's earlier stages."""

from dataclasses import replace

import torch

from toolchain.compiler.codegen.backend import KernelCode
from toolchain.compiler.codegen.build import native
from toolchain.compiler.codegen.host.wrapper import PlannedFunction
from toolchain.compiler.codegen.sizes import analyse_sizes
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Data, Graph
from toolchain.compiler.ir.loops import Kernel, Kind, Param
from toolchain.compiler.ir.plan import Buffer, Callback, Launch, Plan, Space, walk
from toolchain.compiler.ir.program import Port, Program, Signature
from toolchain.compiler.options import Options
from toolchain.compiler.package import package
from toolchain.compiler.target import Target
from toolchain.trace.record.origins import Fate, Frame, PreGradNode
from toolchain.trace.record.record import LaunchRecord, PostGradNode, Provenance

SOURCE = """
#include <string.h>
#include <time.h>
#include "cpu/kernel.h"

#define KERNEL(name) extern "C" void name(tc_cpu* cpu, void* const* b, const int64_t* n)
#define AT(type, k) static_cast<type*>(b[k])

KERNEL(copy_bytes) { memcpy(b[1], b[0], n[0]); }

KERNEL(add_floats) {
  auto task = [](const void* context, int64_t i, void*) {
    auto b = static_cast<void* const*>(context);
    AT(float, 2)[i] = AT(float, 0)[i] + AT(float, 1)[i];
  };
  cpu->parallel(cpu, n[0], task, b);
}

KERNEL(require_below) {
  for (int64_t i = 0; i < n[0]; ++i) {
    if (AT(float, 0)[i] >= n[1]) cpu->fail(cpu, 0, AT(float, 0)[i]);
    if (AT(float, 0)[i] < 0) cpu->fail(cpu, 1, 0);
  }
}

KERNEL(lack_memory) { cpu->fail(cpu, -1, 12345); }

KERNEL(first_below) { *AT(bool, 1) = *AT(float, 0) < n[0]; }

KERNEL(keep_positive) {
  int64_t kept = 0;
  for (int64_t i = 0; i < n[0]; ++i) {
    if (AT(float, 0)[i] > 0) AT(float, 1)[kept++] = AT(float, 0)[i];
  }
  *AT(int64_t, 2) = kept;
}

// Many small parallel calls. Each task counts itself, so one that is lost or repeated shows.
KERNEL(count_tasks) {
  memset(b[0], 0, n[1] * 8);
  auto task = [](const void* counts, int64_t i, void*) { ++((int64_t*)counts)[i]; };
  for (int64_t round = 0; round < n[0]; ++round) cpu->parallel(cpu, round % (n[1] + 1), task, b[0]);
}

// Raises one flag, and notes whether the other goes up within ten seconds.
KERNEL(await_answer) {
  volatile int32_t* flags = AT(int32_t, 0);
  timespec nap = {0, 1000000};
  flags[0] = 1;
  for (int tries = 0; tries < 10000 && !flags[1]; ++tries) nanosleep(&nap, nullptr);
  *AT(bool, 1) = flags[1];
}

// Tasks that end only when all of them have started, which takes that many threads. Each notes its scratch memory.
KERNEL(meet) {
  struct Meeting { int64_t arrived, expected, *seen; } meeting = {0, n[0], AT(int64_t, 0)};
  auto task = [](const void* context, int64_t i, void* scratch) {
    Meeting& meeting = *(Meeting*)context;
    __atomic_fetch_add(&meeting.arrived, 1, __ATOMIC_SEQ_CST);
    timespec nap = {0, 1000000};
    auto complete = [&] { return __atomic_load_n(&meeting.arrived, __ATOMIC_SEQ_CST) == meeting.expected; };
    for (int tries = 0; tries < 10000 && !complete(); ++tries) nanosleep(&nap, nullptr);
    memset(scratch, 1, TC_SCRATCH_BYTES);
    meeting.seen[i] = (int64_t)scratch;
  };
  cpu->parallel(cpu, n[0], task, &meeting);
}

// Slow tasks that all add to one number, with no synchronisation.
KERNEL(race) {
  auto task = [](const void* total, int64_t, void*) {
    timespec nap = {0, 1000000};
    nanosleep(&nap, nullptr);
    ++*(int64_t*)total;
  };
  cpu->parallel(cpu, 16, task, b[0]);
}

// Halves each float on a thread of its own.
KERNEL(halve_apart) {
  struct Work { int64_t arrived, expected; void* const* b; } work = {0, n[0], b};
  auto task = [](const void* context, int64_t i, void*) {
    Work& work = *(Work*)context;
    __atomic_fetch_add(&work.arrived, 1, __ATOMIC_SEQ_CST);
    timespec nap = {0, 1000000};
    auto complete = [&] { return __atomic_load_n(&work.arrived, __ATOMIC_SEQ_CST) == work.expected; };
    for (int tries = 0; tries < 10000 && !complete(); ++tries) nanosleep(&nap, nullptr);
    auto b = work.b;
    AT(float, 1)[i] = AT(float, 0)[i] * 0.5f;
  };
  cpu->parallel(cpu, n[0], task, &work);
}
"""


class HandBackend:
    def __init__(self, arch):
        self.target = Target("cpu", arch, 0, 1, 1)

    def compile(self, kernels, progress=None):
        objects = (native.compile_object(SOURCE, ["-O1"]),)
        return {name: KernelCode("cpp", f"// {name}", f'extern "C" tc_cpu_kernel {name};', objects) for name in kernels}

    def grid(self, launch):
        return ()

    def integers(self, launch):
        return launch.sizes


def tensor_tree(index):
    return {"kind": "tensor", "index": index}


class Handmade:
    """Collects buffers and steps. Handle h computes the node `node_h`, from line 100 + h of model.py."""

    def __init__(self):
        self.ports = {Space.INPUT: [], Space.OUTPUT: []}
        self.buffers = {space: [] for space in Space}
        self.capacities, self.offsets, self.handles = [], {}, 0
        self.ends = dict.fromkeys(Space, 0)

    def _buffer(self, space, name, shape, dtype, strides=None, data=None, mutated=False):
        strides = shapes.dense_strides(shape) if strides is None else strides
        if space in self.ports:
            self.ports[space].append(Port(name, dtype, shape, strides, mutated))
        if dtype == "complex64":
            dtype, shape, strides = "float32", (*shape, 2), (*(2 * s for s in strides), 1)
        buffer = Buffer(name, space, DType(dtype), shape, strides, len(self.buffers[space]), data)
        self.buffers[space].append(buffer)
        if space not in self.ports:
            self.offsets[buffer] = sym.ceildiv(self.ends[space], 256) * 256
            self.ends[space] = self.offsets[buffer] + sym.product(shape) * buffer.dtype.size
        return buffer

    def input(self, name, shape, dtype="float32", strides=None, mutated=False):
        return self._buffer(Space.INPUT, name, shape, dtype, strides, mutated=mutated)

    def output(self, name, shape, dtype="float32", strides=None, capacity=None):
        buffer = self._buffer(Space.OUTPUT, name, shape, dtype, strides)
        self.capacities.append(shapes.span(buffer.shape, buffer.strides) if capacity is None else capacity)
        return buffer

    def weight(self, data, space=Space.WEIGHT):
        return self._buffer(
            space, "weight", tuple(data.shape), DType.of(data.dtype).value, data=None if data is None else Data(data)
        )

    def temporary(self, shape, dtype="float32"):
        return self._buffer(Space.ARENA, "temporary", shape, dtype)

    def _site(self):
        self.handles += 1
        return {"handle": self.handles, "costs": ((f"node_{self.handles}", 1),)}

    def launch(self, name, buffers, sizes, **more):
        """The last buffer counts as the one that is written."""
        params = tuple(Param(buffer.dtype, k == len(buffers) - 1) for k, buffer in enumerate(buffers))
        kernel = replace(Kernel(Kind.POINTWISE, (), (), (), (), ()), params=params)
        return Launch(name=name, kernel=kernel, buffers=tuple(buffers), sizes=tuple(sizes), **self._site(), **more)

    def add(self, a, b, out):
        count = sym.product(out.shape)
        return self.launch("add_floats", (a, b, out), (count,), flops=count, guard=sym.lt(0, count))

    def copy(self, source, target):
        return self.launch("copy_bytes", (source, target), (sym.product(source.shape) * source.dtype.size,))

    def callback(self, call, inputs, outputs):
        return Callback(name="fallback", call=call, inputs=tuple(inputs), outputs=tuple(outputs), **self._site())

    def build(self, path, steps, examples=None, arch="generic", provenance=1, **trees):
        kernels = {step.name: step.kernel for step in walk(steps) if isinstance(step, Launch)}
        plan = Plan(
            steps=tuple(steps),
            kernels=kernels,
            inputs=tuple(self.buffers[Space.INPUT]),
            outputs=tuple(self.buffers[Space.OUTPUT]),
            capacities=tuple(self.capacities),
            offsets=self.offsets,
            arena_bytes=self.ends[Space.ARENA],
            weight_bytes=self.ends[Space.WEIGHT],
            state_bytes=self.ends[Space.STATE],
        )
        inputs, outputs = tuple(self.ports[Space.INPUT]), tuple(self.ports[Space.OUTPUT])
        results = [tensor_tree(k) for k in range(len(outputs))]
        positional = tuple((port.name, tensor_tree(k)) for k, port in enumerate(inputs))
        result = results[0] if len(results) == 1 else {"kind": "tuple", "items": results}
        signature = replace(Signature(inputs, outputs, positional, (), result), **trees)
        program = Program(Graph((), (), ()), signature, (), {}, examples, "cpu")
        backend = HandBackend(arch)
        functions = [PlannedFunction(program, plan, analyse_sizes(program, plan))]
        package(path, functions, (), backend, backend.compile(kernels), _record(plan), Options(provenance=provenance))
        return path


def _record(plan):
    lines = {f"node_{site.handle}": 100 + site.handle for site in plan.sites()} | {"check": 7}
    return Provenance(
        pre_grad={
            name: PreGradNode(name, "aten.op", "", "", (Frame("model.py", line, "forward", "secret()"),), "hidden", "M")
            for name, line in lines.items()
        },
        fates=dict.fromkeys(lines, Fate.COMPUTED),
        post_grad={name: PostGradNode(name, "pointwise", (name,)) for name in lines},
        pre_grad_text="\n".join(f"{name} = op()" for name in lines),
        post_grad_text="\n".join(f"{name} = op()" for name in lines),
        launches=tuple(LaunchRecord(site.name, site.handle, site.costs) for site in plan.sites()),
    )


def shifter(path, shift, **options):
    """x -> x + shift + shift, through the arena."""
    m = Handmade()
    shape = tuple(shift.shape)
    x, w, t, y = m.input("x", shape), m.weight(shift), m.temporary(shape), m.output("y", shape)
    return m.build(path, [m.add(x, w, t), m.add(t, w, y)], examples=(torch.ones(shape),), **options)


def accumulator(path, **options):
    """(x[3], y[n]) -> (state + x + [10, 20, 30], 2*y), where the state starts as [1, 2, 3] and gains x."""
    m, n = Handmade(), sym.size("n", 1, 100)
    x, y = m.input("x", (3,)), m.input("y", (n,))
    state, w = m.weight(torch.tensor([1.0, 2, 3]), Space.STATE), m.weight(torch.tensor([10.0, 20, 30]))
    steps = [m.add(state, x, state), m.add(state, w, m.output("total", (3,))), m.add(y, y, m.output("double", (n,)))]
    return m.build(path, steps, examples=(torch.ones(3), torch.ones(5)), **options)


def echo(path, dtype, shape, strides=None, **options):
    """x -> a copy of x, with the same strides."""
    m = Handmade()
    x, y = m.input("x", shape, dtype, strides), m.output("y", shape, dtype, strides)
    return m.build(path, [m.copy(x, y)], **options)

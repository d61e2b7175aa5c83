"""Shared by the tests: build a function, run it, and compare with eager."""

import tempfile
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import toolchain
from toolchain.compiler.codegen.cpp.backend import CppBackend
from toolchain.compiler.driver import plan_program
from toolchain.compiler.export.export import export_program
from toolchain.compiler.frontend.importer import import_program
from toolchain.compiler.options import Options

ROOT = Path(__file__).parents[1]
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-4, torch.float64: 1e-10}


class Function(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args):
        return self.fn(*args)


def export(model, args, dynamic=None):
    """`dynamic` has one entry for each argument."""
    if isinstance(model, torch.nn.Module):
        return export_program((model.eval(), args), dynamic)
    return export_program((Function(model), args), dynamic and (tuple(dynamic),))


def planned(model, *args, dynamic=None, target=None):
    """The post-grad graph and the plan, made with no C++ compiler."""
    return plan_program(import_program(export(model, args, dynamic), False), target or CppBackend(Options()).target)


def compiled(model, *args, dynamic=None, threads=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        return toolchain.load(toolchain.build(export(model, args, dynamic), Path(folder, "m.tc"), **options), threads)


def all_source(loaded):
    return "".join(loaded.artifact.kernel_source(kernel.name) for kernel in loaded.manifest.kernels)


def assert_same(got, want, tolerance=None):
    got, want = pytree.tree_leaves(got), pytree.tree_leaves(want)
    assert len(got) == len(want)
    for number, (ours, theirs) in enumerate(zip(got, want)):
        allowed = TOLERANCES.get(theirs.dtype, 0) if tolerance is None else tolerance
        torch.testing.assert_close(
            ours, theirs, rtol=allowed, atol=allowed, equal_nan=True, msg=lambda text, k=number: f"output {k}: {text}"
        )


def check(model, *args, more=(), tolerance=None, **options):
    """Builds on `args`, and compares with eager on them and on each of `more`. Returns the loaded model."""
    loaded = compiled(model, *args, **options)
    with torch.no_grad():
        for inputs in (args, *more):
            ours, theirs = ([x.clone() for x in inputs] for _ in range(2))
            assert_same(loaded(*ours), model(*theirs), tolerance)
            assert_same(ours, theirs, tolerance)
    return loaded

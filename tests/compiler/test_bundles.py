"""Kernels that share a translation unit, and compiling ahead of the plan."""

import threading

import torch
from torch import nn

from tests.support import check, export, planned
from toolchain.compiler.codegen.build.ahead import Ahead
from toolchain.compiler.codegen.build.native import Job, compile_object
from toolchain.compiler.codegen.build.processors import available_processors
from toolchain.compiler.codegen.cpp.backend import CppBackend
from toolchain.compiler.codegen.cpp.forecast import likely_files
from toolchain.compiler.codegen.cpp.source import library_job, library_jobs
from toolchain.compiler.frontend.importer import import_program
from toolchain.compiler.options import Options, no_progress


def test_kernels_share_objects_and_keep_their_own_lines():
    def sums(x):
        return [(x[: 30 + 3 * k] * k).exp().sum(0) for k in range(2, 5)], x.sort().values, x.sin().cumsum(0), x @ x.T

    x = torch.randn(50, 21)
    check(sums, x)
    code = CppBackend(Options()).compile(planned(sums, x).plan, no_progress)
    assert len({kernel.objects[0] for kernel in code.values()}) < len(code) / 2
    for kernel in code.values():
        assert any(statement is not None for statement in kernel.machine_lines.statements)


def test_the_forecast_names_the_drivers_that_the_plan_calls():
    machine, x = CppBackend(Options()).machine, torch.randn(1, 64, 8, 8)
    attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    for model in (nn.Conv2d(64, 32, 3, 1, 1), nn.Conv2d(64, 32, 3, 2), nn.Sequential(nn.Flatten(0, 1), attention)):
        guessed = likely_files(import_program(export(model, (x,)), False).graph)
        needed = {job for kernel in planned(model, x).plan.kernels.values() for job in library_jobs(kernel, machine)}
        assert {library_job(file, "TC_REAL=float", machine) for file in guessed} == needed


def test_a_job_that_has_not_begun_ahead_is_taken_over():
    job, release = Job("int taken_over;"), threading.Event()
    with Ahead() as ahead:
        for _ in range(available_processors()):
            ahead.submit(release.wait, 30)
        ahead.start([job])
        found = ahead.objects([job], no_progress, "Compiling")
        is_still_busy = not ahead.submit(int).done()
        release.set()
    assert is_still_busy and found == {job: compile_object(*job)}

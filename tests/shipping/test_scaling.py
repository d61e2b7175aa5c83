"""A build's work grows no faster than the model. Work is counted in calls, so the test needs no clock."""

import cProfile
import pstats

import pytest
import torch
from torch import nn

import toolchain
from benchmarks import long_programs
from samples.transformer import Layer
from tests.support import export
from toolchain.artifact.reader import Artifact
from toolchain.compiler.codegen.cpp.backend import CppBackend
from toolchain.compiler.driver import plan_program
from toolchain.compiler.frontend.importer import import_program
from toolchain.compiler.options import Options
from toolchain.compiler.planning import arena


def build(layers, output):
    program = export(nn.Sequential(*(Layer(16, 2) for _ in range(layers))), (torch.randn(1, 4, 16),))
    with cProfile.Profile() as profile:
        toolchain.build(program, output)
    calls = {place: entry[1] for place, entry in pstats.Stats(profile).stats.items()}
    with Artifact(output) as artifact:
        return calls, len(artifact.manifest.kernels)


def test_ten_times_the_layers(tmp_path):
    build(1, tmp_path / "m.tc")  # what is done once in a process would flatter the ratio
    (few, kernels), (many, more_kernels) = build(3, tmp_path / "m.tc"), build(30, tmp_path / "m.tc")
    assert more_kernels <= kernels
    assert sum(many.values()) <= 10 * sum(few.values())
    # A quadratic step would be lost in that sum at these sizes, but not among its own calls.
    assert {place: count for place, count in many.items() if count > 2000 + 20 * few.get(place, 0)} == {}


@pytest.mark.parametrize("name", ["unrolled", "filled", "joined"])
def test_planning_ten_times_the_steps(name, monkeypatch):
    monkeypatch.setattr(arena, "MOST_SEARCHED", 4)  # the limit on a search is reached at these small lengths too

    def work(steps):
        module, args = long_programs.PROGRAMS[name](steps)
        program = import_program(export(module, args), False)
        with cProfile.Profile() as profile:
            kernels = plan_program(program, CppBackend(Options()).target).plan.kernels
        return {place: entry[1] for place, entry in pstats.Stats(profile).stats.items()}, len(kernels)

    (few, _), (many, kernels) = work(12), work(120)
    assert kernels <= long_programs.MOST_KERNELS
    assert {place: count for place, count in many.items() if count > 2000 + 20 * few.get(place, 0)} == {}

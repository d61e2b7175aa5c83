"""`diff` blames the line that was planted, from the builds alone, and not the harmless ones beside it."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.planted import PLANTED
from tests.explain.conftest import Function
from tests.support import export
from toolchain.compiler.codegen.cpp.backend import CppBackend
from toolchain.compiler.driver import plan_program
from toolchain.compiler.frontend.importer import import_program
from toolchain.compiler.options import Options
from toolchain.compiler.target import Target
from toolchain.trace.profile.comparison import ComparedTimes
from toolchain.trace.profile.saved import LaunchTimes
from toolchain.trace.query.build_view import Build
from toolchain.trace.query.diff import BuildComparison
from toolchain.trace.record.launch import LaunchSummary

pytestmark = pytest.mark.filterwarnings("ignore::toolchain.errors.SlowOperatorWarning")

GPU = Target("cuda", "sm_90", panel=0, min_rows=132, split_length=16384, joins_neighbours=True)
REASONS = {
    "stray_double": "makes `gelu` float64",
    "transposed_store": "forces a transposed store",
    "running_sum": "breaks a fusion; it adds a launch",
    "early_upsampling": "4 times as large",
    "capped_attention": "breaks a fusion",
}


def planned(model, args, target=None):
    """A build that has a record and no code."""
    record = plan_program(import_program(export(model, args), True), target or CppBackend(Options()).target).provenance
    launches = {
        one.key: LaunchSummary(one.key, one.name, one.handle, "", (), 0, 0, (), (), (), None, record.line(one), {})
        for one in record.launches
    }
    return Build("tc", launches, record, {}, lambda name: None)


def causes(old, new):
    return BuildComparison(old, new).causes()


@pytest.mark.parametrize("name", PLANTED)
def test_the_planted_line_is_the_only_cause(name):
    quick, slow = (planned(*PLANTED[name](slow)) for slow in (False, True))
    (cause,) = causes(quick, slow)
    assert cause.line.text.endswith("# CAUSE") and REASONS.get(name, "this line") in cause.reason
    assert cause.slowdown > 0.1 and cause.lost_us is None and set(cause.keys) <= slow.launches.keys()
    assert causes(quick, quick) == [] and causes(slow, quick) == []


def test_a_wait_for_the_host_is_a_cause_on_a_gpu():
    (cause,) = causes(*(planned(*PLANTED["masked_mean"](slow), GPU) for slow in (False, True)))
    assert "makes the host wait" in cause.reason and "torch.where" in cause.advice


def pair(old, new):
    layers, x = (nn.Linear(64, 1024), nn.Linear(1024, 64)), torch.randn(1024, 64)
    return [planned(Function(function, *layers), (x,)) for function in (old, new)]


def plain(x, up, down):
    y = up(x).relu()
    return down(y)


def test_harmless_edits_are_no_cause():
    def edited(x, up, down):
        hidden = up(x.view(-1, 64))
        hidden = hidden.t().t().clamp(0, 6) * 0.5
        return down(hidden.contiguous()) + x

    assert causes(*pair(plain, edited)) == []


def test_a_step_that_replaces_a_like_one_is_no_cause():
    def first(x, up, down):
        return down(torch.layer_norm(up(x), [1024]))

    def second(x, up, down):
        return down(torch.rms_norm(up(x), [1024]))

    assert causes(*pair(first, second)) == []


def test_causes_come_costliest_first():
    def edited(x, up, down):
        y = up(x).relu()
        y = y.cumsum(1)
        y = y.sort().values
        return down(y)

    assert [cause.line.text for cause in causes(*pair(plain, edited))] == ["y = y.sort().values", "y = y.cumsum(1)"]


def test_a_result_that_is_now_returned():
    def returned(x, up, down):
        y = up(x)
        return down(y.relu()), y

    (cause,) = causes(*pair(plain, returned))
    assert "is now stored" in cause.reason


def test_a_baseline_with_no_line_tables():
    old, new = (planned(*PLANTED["stray_double"](slow)) for slow in (False, True))
    bare = tuple(replace(launch, statements=(), statement_nodes=()) for launch in old.record.launches)
    (cause,) = causes(replace(old, record=replace(old.record, launches=bare)), new)
    assert cause.line.text.endswith("# CAUSE") and "float64" in cause.reason


def test_a_reshape_that_makes_attention_slower():
    def attention(x, heads):
        y = x.view(1, 256, 3, heads, -1)
        q, k, v = y.permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v)

    x = torch.randn(256, 192)
    (cause,) = causes(
        planned(Function(lambda x: attention(x, 1)), (x,)), planned(Function(lambda x: attention(x, 16)), (x,))
    )
    assert "x.view" in cause.line.text and "f32[1, 1, 256, 64] -> f32[1, 16, 256, 4]" in cause.reason


@pytest.mark.parametrize("channels", [32, 64])
def test_other_arguments_are_blamed_and_not_the_edit_beside_them(channels):
    def dense(x, layer):
        return F.conv2d(x, layer.weight, padding=1)

    def dilated(x, layer):
        x = (x - 0.5).tanh()
        return F.conv2d(x, layer.weight, padding=2, dilation=2)

    layer, x = nn.Conv2d(channels, channels, 3), torch.randn(1, channels, 32, 32)
    old, new = (planned(Function(function, layer), (x,)) for function in (dense, dilated))
    times = [
        LaunchTimes(dict(zip(build.launches, (10, slowest), strict=True)), 10 + slowest, None)
        for build, slowest in ((old, 200), (new, 300))
    ]
    (cause,) = BuildComparison(old, new, ComparedTimes(*times, 0.1)).causes()
    assert "dilation=2" in cause.line.text and "other arguments" in cause.reason and cause.lost_us > 80
    if channels == 64:  # it loses Winograd's method, which the builds alone show
        assert causes(old, new)[0].line == cause.line

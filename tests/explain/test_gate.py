"""The gate on time. Profiles are real, and their times are then set, so that no test depends on a clock."""

import pytest
import torch
from msgspec.structs import replace

import toolchain
from benchmarks.planted import PLANTED
from tests.explain.conftest import Function
from tests.program import Tc
from toolchain.tools.timing import steady_turns
from toolchain.trace.profile.document import IN_TURNS
from toolchain.trace.record.json_io import encode


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gate")
    paths = [toolchain.build(PLANTED["stray_double"](slow, 0.25), folder / f"{slow}.tc") for slow in (False, True)]
    return [(path, toolchain.profile(path, runs=5)) for path in paths]


def timed(profile, *times, spread=0.02):
    launches = [
        replace(launch, time_us=time, median_us=time, spread_us=spread * time, fastest=0.95)
        for launch, time in zip(profile.launches, times, strict=True)
    ]
    latency = replace(profile.latency_ms, median=sum(times) / 1e3)
    return replace(profile, launches=launches, total_us=sum(times), latency_ms=latency, profiled_runs=25)


def gate(path, before, after, **options):
    return toolchain.check(path, profiles=(before, after), max_slowdown=10, no_config=True, **options)


@pytest.mark.filterwarnings("ignore:the gate on time is inconclusive")
@pytest.mark.parametrize("drift", [0.5, 1, 1.8])
def test_a_slowdown_fails_with_its_cause_whatever_the_drift(builds, drift):
    (old, before), (new, after) = builds
    result = gate(new, timed(before, 100, 100), timed(after, 160 * drift, 100 * drift), baseline=old, max_growth=100)
    (cause,) = result.causes
    assert not result.passed and cause.line.text.endswith("# CAUSE") and cause.lost_us == pytest.approx(60, rel=0.1)
    assert "+30.0%" in result.checks[-1].detail and "y.double()" in result.checks[-1].detail
    assert gate(new, timed(before, 100, 100), timed(after, 115 * drift, 100 * drift)).passed


def test_a_loss_within_the_spread_passes(builds):
    (_, before), (new, after) = builds
    with pytest.warns(UserWarning, match="inconclusive"):
        assert gate(new, timed(before, 100, 100, spread=1), timed(after, 130, 100, spread=1)).passed


@pytest.mark.parametrize("times", [(170, 170), (140, 90), (400, 100)])
def test_a_build_passes_against_itself_and_shows_no_change(builds, times):
    path, profile = builds[0]
    pair = timed(profile, 100, 100), timed(profile, *times)
    result = toolchain.diff(path, path, profiles=pair)
    checked = gate(path, *pair)
    assert checked.passed and not checked.checks[-1].inconclusive
    assert not (result.causes or result.launches or result.lines or result.modules)


def test_the_same_code_on_other_data_can_be_slower(builds):
    path, profile = builds[0]
    assert not gate(path, timed(profile, 100, 100), replace(timed(profile, 900, 100), inputs_file="tiny.npz")).passed


def test_the_cause_is_named_without_the_old_artifact(builds):
    (_, before), (new, after) = builds
    result = gate(new, replace(timed(before, 100, 100), artifact="gone.tc"), timed(after, 160, 100))
    assert not result.passed and "y.double()" in result.checks[-1].detail


@pytest.mark.parametrize(
    ("change", "words"),
    [({"machine": "another, 96 processors"}, "different machines"), ({"threads": 64}, "different numbers of threads")],
)
def test_profiles_that_cannot_be_compared_are_refused(builds, change, words):
    path, profile = builds[0]
    with pytest.raises(toolchain.ToolchainError, match=words):
        gate(path, replace(profile, **change), profile)


def test_options_that_need_one_another(builds):
    (old, before), (new, after) = builds
    for options, words in [
        ({"max_slowdown": 10}, "needs --profiles"),
        ({"profiles": (before, after)}, "need --max-slowdown"),
        ({"max_slowdown": 10, "measure": True}, "needs --baseline"),
        ({"max_slowdown": 10, "measure": True, "baseline": old, "profiles": (before, after)}, "exclude each other"),
        ({"max_slowdown": 10, "profiles": (after, before)}, "another build"),
    ]:
        with pytest.raises(toolchain.ToolchainError, match=words):
            toolchain.check(new, no_config=True, **options)


def test_the_command_takes_its_limit_from_pyproject(builds, tmp_path):
    (_, before), (new, after) = builds
    (tmp_path / "old.json").write_bytes(encode(timed(before, 100, 100)))
    (tmp_path / "new.json").write_bytes(encode(timed(after, 160, 100)))
    config = tmp_path / "pyproject.toml"
    config.write_text('[tool.tc]\nmax-slowdown = 10\nprofiles = ["old.json", "new.json"]\n')
    tc = Tc()
    assert "Remove the cast" in tc("check", new, "--config", config, status=1).stdout
    assert "**Causes**" in tc("check", new, "--config", config, "--markdown", status=1).stdout
    tc("check", new, "--config", config, "--max-slowdown", 50)


def test_two_artifacts_are_timed_in_turns(builds):
    (old, _), (new, _) = builds
    result = toolchain.check(new, baseline=old, measure=True, max_growth=100, max_slowdown=1e6, no_config=True)
    assert result.passed and result.checks[-1].name == "slowdown"


@pytest.mark.parametrize(("latency", "slowest", "passes"), [(205, 190, True), (260, 100, False)])
def test_latencies_that_were_timed_in_turns_decide(builds, latency, slowest, passes):
    (_, before), (new, after) = builds
    after = replace(timed(after, slowest, 100), latency_ms=replace(after.latency_ms, median=latency / 1e3))
    result = gate(new, *(replace(one, timing_method=IN_TURNS) for one in (timed(before, 100, 100), after)))
    assert result.passed == passes and "drift" not in result.checks[-1].detail


def test_turns_between_which_the_machine_changed_its_speed_are_left_out():
    old, new = steady_turns([100] * 4 + [100] + [200] * 4, [101] * 4 + [202] + [202] * 4)
    assert [after / before for before, after in zip(old, new)] == [1.01] * 5


def test_profiles_that_contradict_the_builds_are_inconclusive(builds):
    (_, before), (new, after) = builds
    with pytest.warns(UserWarning, match="inconclusive.*--measure"):
        result = gate(new, timed(before, 200, 5), timed(after, 150, 5))
    assert result.passed and result.checks[-1].inconclusive and "the builds alone" in result.checks[-1].detail


def test_a_short_control_that_ran_much_faster_is_inconclusive(builds):
    (_, before), (new, after) = builds
    with pytest.warns(UserWarning, match="inconclusive"):
        result = gate(new, replace(timed(before, 200, 10), artifact="gone.tc"), timed(after, 150, 5))
    assert "2.0 times as fast" in result.checks[-1].detail


def test_a_function_that_was_not_timed_is_not_passed_over(tmp_path):
    first, second = torch.nn.Linear(16, 64), torch.nn.Linear(64, 16)

    def widened(y):
        return second(y.double().erf().float())

    paths = []
    for decode in (lambda y: second(y), widened):
        functions = {"encode": (first, (torch.randn(256, 16),)), "decode": (Function(decode), (torch.randn(256, 64),))}
        paths.append(toolchain.build(functions, tmp_path / f"{len(paths)}.tc"))
    profiles = [toolchain.profile(path, runs=3, save=path.with_suffix(".json")) for path in paths]
    result = toolchain.diff(*paths, profiles=profiles)
    (cause,) = result.causes
    assert result.time.function == "encode" and "float64" in cause.reason and cause.lost_us is None
    text = Tc()("diff", *paths, "--profiles", *(path.with_suffix(".json") for path in paths)).stdout
    assert "function encode" in text and "not run" in text and "0.00 us" not in text
    with pytest.warns(UserWarning, match="of encode alone, and decode"):
        checked = gate(paths[1], *profiles).checks[-1]
    assert checked.passed and checked.detail.startswith("encode: ")

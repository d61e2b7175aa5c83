"""The tools as Python functions. The commands' own tests cover what they find."""

import inspect
import json
import runpy
import subprocess
import sys
import zipfile

import click
import msgspec
import pytest
import torch

import toolchain
from tests.schemas import validate
from toolchain.cli.main import main
from toolchain.compiler.pipeline import STAGES

# Options that only shape the printed text, and those that Python spells another way.
PRESENTATION = {"json", "markdown", "verbose", "quiet", "top", "memory", "run profile", "diff by", "diff all"}
SPELLINGS = {"no_verify": "verify", "input": "inputs"}


def as_json(result):
    return json.loads(msgspec.json.encode(result))


@pytest.mark.parametrize("name", ["build", "run", "inspect", "provenance", "diff", "check", "verify", "report"])
def test_a_function_takes_every_option_of_its_command(name):
    options = [param for param in main.get_command(None, name).params if isinstance(param, click.Option)]
    flags = {option.opts[0].removeprefix("--").replace("-", "_") for option in options}
    wanted = {SPELLINGS.get(flag, flag) for flag in flags if PRESENTATION.isdisjoint([flag, f"{name} {flag}"])}
    assert wanted <= inspect.signature(getattr(toolchain, "profile" if name == "run" else name)).parameters.keys()


def test_results_have_the_fields_of_the_json_documents(tc, net, edited):
    assert as_json(toolchain.inspect(str(net))) == tc.json("inspect", net)
    assert as_json(toolchain.provenance(net, 1, source=True)) == tc.json("provenance", 1, net, "--source")
    assert as_json(toolchain.diff(net, edited)) == tc.json("diff", net, edited)
    failed = toolchain.check(net, max_launches=1, max_size="1GiB")
    assert as_json(failed) == tc.json("check", net, "--max-launches", 1, "--max-size", "1GiB", status=1)
    assert not failed.passed and toolchain.check(net, max_launches=60).passed
    assert "self.second(" in toolchain.provenance(net, "2").launches[0].line.text


def test_pass_descriptions_come_from_the_pipeline_through_the_record(net):
    described = {stage.name: stage.description for stage in STAGES}
    rewrites = [one for node in toolchain.provenance(net, "pre:*").nodes for one in node.history]
    assert "pack_weights" in {one.name for one in rewrites}
    assert all(one.meaning == described[one.name] for one in rewrites if one.name != "decompose")
    with zipfile.ZipFile(net) as archive:
        stored = json.loads(archive.read("provenance.json"))["pass_descriptions"]
    assert stored["pack_weights"] == described["pack_weights"]


def test_a_profile_serves_the_other_tools_without_a_file(net, tmp_path):
    profile = toolchain.profile(net, inputs={"x": torch.ones(3, 8)}, runs=3, by="line", save=tmp_path / "p.json")
    assert validate("run", as_json(profile)) == json.loads((tmp_path / "p.json").read_text())
    assert profile.runs == 3 and sum(group.time_us for group in profile.groups) == pytest.approx(profile.total_us)
    assert toolchain.provenance(net, 1, profile=profile).launches[0].time_us == profile.launches[0].time_us > 0
    time = toolchain.diff(net, net, profiles=(profile, tmp_path / "p.json")).time
    assert time.launches_us.old == time.launches_us.new == profile.total_us
    assert toolchain.report(net, str(tmp_path / "r.html"), profile=profile) == tmp_path / "r.html"
    assert '"timed":true' in (tmp_path / "r.html").read_text()


def test_a_file_of_times_alone_serves_as_a_profile(net, tmp_path):
    launches = [{"key": launch.key, "time_us": 5} for launch in toolchain.inspect(net).launches]
    (tmp_path / "p.json").write_text(json.dumps({"launches": launches}))
    assert toolchain.diff(net, net, profiles=[tmp_path / "p.json"] * 2).time.latency_us.new == 10
    assert '"timed":true' in toolchain.report(net, tmp_path / "r.html", profile=tmp_path / "p.json").read_text()


def test_verify_takes_what_build_takes(source, net):
    models = runpy.run_path(str(source))
    assert toolchain.verify(source, net, trials=1).passed
    assert toolchain.verify(torch.export.export(*models["model"]()), net, trials=0).passed
    wrong = toolchain.verify(models["reseeded"](), net, trials=0)
    assert not wrong.passed and (wrong.source, wrong.culprit.module) == ("Net", "first")
    validate("verify", as_json(wrong))


def test_verify_leaves_the_state_of_the_callers_module_alone(source, tmp_path):
    module, args = runpy.run_path(str(source))["counter"]()
    assert toolchain.verify((module, args), toolchain.build((module, args), tmp_path / "m.tc")).passed
    assert module.calls.item() == 0 and args[0].tolist() == [1] * 4


def test_build_takes_a_source_with_its_options(source, tmp_path):
    options = {"inputs": ["x=5x8"], "dynamic": "x:0=n:1..9", "dtype": torch.float64}
    built = toolchain.inspect(toolchain.build(f"{source}:bare", tmp_path / "m.tc", **options))
    assert (built.inputs[0].dtype, built.inputs[0].shape, built.symbols[0].example) == ("float64", ("n", 8), 5)
    with pytest.raises(toolchain.BuildError, match="would be lost"):
        toolchain.build(source, source)
    with pytest.raises(toolchain.BuildError, match="go with a SOURCE"):
        toolchain.build((torch.nn.ReLU(), (torch.ones(1),)), tmp_path / "m.tc", dtype="float16")
    with pytest.raises(toolchain.BuildError, match="dynamic_shapes goes with"):
        toolchain.build(source, tmp_path / "m.tc", dynamic_shapes={})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda net: toolchain.inspect("absent.tc"), toolchain.ArtifactError, "No such file"),
        (lambda net: toolchain.inspect(None), toolchain.OptionError, "path is a path"),
        (lambda net: toolchain.inspect(net, graph=0), toolchain.OptionError, "graph is a whole number"),
        (lambda net: toolchain.provenance(net, "nothing"), toolchain.QueryError, "matches 'nothing'"),
        (lambda net: toolchain.provenance(net, 1, profile="absent"), toolchain.ToolchainError, "absent: No such"),
        (lambda net: toolchain.profile(net, runs=0), toolchain.OptionError, "runs is a whole number"),
        (lambda net: toolchain.profile(net, by="file"), toolchain.OptionError, "by is 'kernel' or"),
        (lambda net: toolchain.profile(net, inputs={"y": [1]}), toolchain.InputError, "lack 'x'"),
        (lambda net: toolchain.diff(net, net, profiles="p.json"), toolchain.OptionError, "is a pair"),
        (lambda net: toolchain.check(net, max_launches=-1), toolchain.OptionError, "not a count"),
        (lambda net: toolchain.check(net, max_growth=5), toolchain.OptionError, "needs --baseline"),
        (lambda net: toolchain.verify("m.py", net, tolerance=float("nan")), toolchain.OptionError, "tolerance is"),
        (lambda net: toolchain.report(net, net), toolchain.OptionError, "would be lost"),
    ],
)
def test_mistakes_raise_tcs_errors(net, call, error, message):
    with pytest.raises(error, match=message):
        call(net)


def test_reading_imports_nothing_that_it_does_not_need(net, tmp_path):
    script = """if True:
        import sys, toolchain
        assert "msgspec" not in sys.modules
        path = sys.argv[1]
        toolchain.inspect(path), toolchain.provenance(path, "1"), toolchain.diff(path, path), toolchain.report(path)
        assert toolchain.check(path).passed
        print(*sys.modules.keys() & {"torch", "numpy", "click", "rich", "ctypes"})
    """
    done = subprocess.run([sys.executable, "-c", script, net], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "\n"), done.stderr

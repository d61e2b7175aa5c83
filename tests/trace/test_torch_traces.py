"""`torch.profiler` traces as profiles. foreign/make_profiles.py made those of Inductor, and tc's on a GPU."""

import gzip
import json
import statistics
from pathlib import Path

import pytest
import torch

import toolchain
from tests.program import Tc
from tests.support import export
from toolchain.trace.inductor.compiled_graph import CompiledGraph
from toolchain.trace.inductor.to_record import to_record
from toolchain.trace.profile.saved import load_times
from toolchain.trace.profile.times import by_origin
from toolchain.trace.query.annotated_source import annotate_sources

FOLDER = Path(__file__).parent / "foreign" / "profiled"
tc = Tc()


def build(name):
    return next(file for file in FOLDER.glob(f"{name}.*") if file.suffix != ".gz")


def stored(name):
    return FOLDER / f"{name}.json.gz"


def events(name):
    everything = json.loads(gzip.decompress(stored(name).read_bytes()))["traceEvents"]
    return sorted((event for event in everything if event["ph"] == "X"), key=lambda event: event["ts"])


@pytest.fixture
def written(tmp_path):
    def write(found, name="trace.json"):
        (tmp_path / name).write_text(json.dumps({"traceEvents": found}))
        return tmp_path / name

    return write


def timed(name, trace):
    """Each launch's time by handle, and how the trace was matched."""
    result = tc.json("provenance", "kernel:*", build(name), "--profile", trace)
    return {launch["handle"]: launch["time_us"] for launch in result["launches"]}, result["trace"]


def refusal(name, trace):
    return tc("provenance", 1, build(name), "--profile", trace, status=1).stderr


def durations(found, name):
    return [event["dur"] for event in found if event["name"] == name]


def first_run(name):
    found = events(name)
    return [event for event in found if event["ts"] < next(one["ts"] for one in found if one["name"] == "aten::cumsum")]


@pytest.mark.parametrize(("name", "product"), [("jit", "aten::addmm"), ("aot", "aoti_torch_cpu_addmm_out")])
def test_each_site_gets_its_own_events(name, product, written):
    found = first_run(name)
    times, trace = timed(name, written(found))
    assert [times[handle] for handle in (4, 6, 8)] == pytest.approx(durations(found, product), abs=0.01)
    tanhs = [event["dur"] for event in found if "tanh" in event["name"]]
    assert [times[5], times[7]] == pytest.approx(tanhs, abs=0.01)
    assert (trace["runs"], trace["clock"], trace["unmatched"], trace["untimed"]) == (1, "host", [], [])


@pytest.mark.parametrize("name", ["jit", "aot", "jit_cuda"])
def test_lines_sum_to_the_launches_and_other_work_is_reported(name):
    result = toolchain.provenance(build(name), "net.py", profile=stored(name))
    lines = {line.line: line.own_time_us for line in result.sources[0].lines if line.launches}
    assert list(lines) == [12, 13, 14, 15, 16] and sum(lines.values()) == pytest.approx(result.trace.matched_us)
    assert lines[13] > lines[16] > 0
    assert result.trace.runs == 3 and [one.name for one in result.trace.unmatched] == ["aten::cumsum"]
    printed = tc("provenance", 4, build(name), "--source", "--profile", stored(name)).stdout
    assert "matches no launch: aten::cumsum" in " ".join(printed.split()) and "% " in printed


def test_eager_calls_and_runs_that_are_cut_off_go_to_no_launch(written):
    found = events("aot")
    start = next(event["ts"] for event in found if "relu" in event["name"])
    eager = {**found[-1], "cat": "cpu_op", "name": "aten::addmm", "ts": found[-1]["ts"] + 1e4, "dur": 5e4}
    _, trace = timed("aot", written([*(event for event in found if event["ts"] >= start), eager]))
    left = {one["name"]: one["time_us"] for one in trace["unmatched"]}
    assert trace["runs"] == 2 and left["aten::addmm"] == 5e4 / 2
    assert left["aoti_torch_cpu_addmm_out"] == pytest.approx(sum(durations(found, "aoti_torch_cpu_addmm_out")[:3]) / 2)


@pytest.mark.parametrize(("name", "product"), [("jit_flow", "aten::addmm"), ("aot_flow", "aoti_torch_cpu_addmm_out")])
def test_branches_and_loops(name, product, written):
    times, trace = timed(name, written(found := first_run(name)))
    taken, *trips = durations(found, product)
    assert len(trips) == 4 and [times[2], times[4], times[8]] == pytest.approx([0, taken, sum(trips)], abs=0.01)
    assert [key.rpartition(":")[2] for key in trace["untimed"]] == ["2", "3"]
    assert timed(name, stored(name))[1]["runs"] == 3


def test_a_branch_that_is_seldom_taken_keeps_its_share(written):
    found = events("jit_flow")
    branch = next(event for event in found if "cos" in event["name"])
    branch["name"] = "cpp_fused_lt_sin_1"
    assert timed("jit_flow", written(found))[0][2] == pytest.approx(durations(found, "aten::addmm")[0] / 3, abs=0.01)


def test_a_gpu_launch_has_the_time_of_all_its_kernels(written):
    found = events("jit_cuda")
    kernels = [event for event in found if event["cat"] == "kernel"]
    for position, kernel in enumerate(kernels):  # a run has 13, of which the last is eager's
        kernel["dur"] = 1 + position % 13 / 100
    times, trace = timed("jit_cuda", written(found))
    assert [times[handle] for handle in (3, 5, 6, 7, 8, 9)] == pytest.approx([1.02, 2.09, 1.06, 2.15, 1.09, 1.1], 1e-3)
    assert trace["clock"] == "device" and trace["unmatched_us"] == pytest.approx(1.12, 1e-3)

    # With no operators, as when only the GPU is recorded, a library's kernels are known by their place.
    bare = [event for event in found if event["cat"] != "cpu_op"]
    assert timed("jit_cuda", written(bare))[0] == pytest.approx(times)
    # In a CUDA graph, one call of the driver queues them all.
    for position, kernel in enumerate(kernels):
        kernel["args"] = {"correlation": position // 13}
    calls = [
        {**kernel, "cat": "cuda_runtime", "name": "cudaGraphLaunch", "ts": kernel["ts"] - 5} for kernel in kernels[::13]
    ]
    assert timed("jit_cuda", written(calls + kernels))[0] == pytest.approx(times)


@pytest.mark.parametrize(
    ("name", "trace", "message"),
    [
        ("jit", "jit_plain", "cpp.enable_kernel_profile"),
        ("aot", "aot_plain", "cpp.enable_kernel_profile"),
        ("jit", "aot", "another build: it runs cpp_fused_tanh_3"),
        ("aot", "jit_flow", "another build"),
        ("jit_cuda", "jit", "another build"),
        ("jit", "tc_cuda", "those of a tc artifact"),
    ],
)
def test_a_trace_without_the_builds_kernels_is_refused(name, trace, message):
    assert message in refusal(name, stored(trace))


def test_a_trace_with_the_same_names_may_be_of_another_build(written):
    recompiled = [event | {"name": event["name"].replace("0/0", "0/1")} for event in events("jit")]
    assert "compile id 0/1, and this graph has 0/0" in refusal("jit", written(recompiled))
    shallower = first_run("jit")
    shallower.remove(next(event for event in shallower if "tanh" in event["name"]))
    assert "order" in refusal("jit", written(shallower))
    last = (longer := first_run("aot"))[-1]
    longer.append(last | {"name": "graph_0_cpp_fused_exp_5", "ts": last["ts"] + 50})
    assert "it runs cpp_fused_exp_5" in refusal("aot", written(longer))
    on_host = [event for event in events("jit_cuda") if event["cat"] == "cpu_op"]
    assert "ProfilerActivity.CUDA" in refusal("jit_cuda", written(on_host))


@pytest.mark.parametrize("data", [b'{"traceEvents": 3}', b'{"traceEvents": [{"ts": "x"}]}', b"\x1f\x8b cut off"])
def test_a_damaged_trace_is_an_error(data, tmp_path):
    (tmp_path / "t.json").write_bytes(data)
    assert "nor a trace of `torch.profiler`" in refusal("jit", tmp_path / "t.json")


def test_diff_and_report_take_traces(written, tmp_path):
    slower = first_run("jit")
    last = slower[-1]
    assert "softmax" in last["name"]
    for event in slower:
        event["dur"] += 900 * (event["ts"] + event["dur"] > last["ts"])
    profiles = written(first_run("jit"), "old.json"), written(slower)
    result = toolchain.diff(build("jit"), build("jit"), profiles=profiles)
    assert [change.new for change in result.launches] == ["cpp_fused__softmax_3:9"]
    assert result.time.launches_us.new - result.time.launches_us.old == pytest.approx(900, abs=0.1)
    done = tc("diff", build("jit"), build("aot"), "--profiles", stored("jit"), stored("aot"))
    assert done.stderr.count("matches no launch: aten::cumsum") == 2

    tc("report", build("aot"), "--profile", profiles[0].with_name("missing"), status=1)
    assert "--profile" in tc("report", build("aot"), "-o", tmp_path / "page.html", status=1).stderr
    tc("report", build("aot"), "--profile", stored("aot"), "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert str(timed("aot", stored("aot"))[0][4]) in page and "in no launch" in page


def test_an_artifacts_own_trace(tmp_path):
    x = torch.randn(4, 8)
    ours = toolchain.build(export(lambda x: x.cumsum(1).softmax(0), (x,)), tmp_path / "ours.tc")
    other = toolchain.build(export(lambda x: x.sin(), (x,)), tmp_path / "other.tc")
    for name, paths in {"both": (ours, other), "one": (other,)}.items():
        models = [toolchain.load(path) for path in paths]
        with torch.profiler.profile() as profiler:
            for model in models * 3:
                model(x)
        profiler.export_chrome_trace(str(tmp_path / f"{name}.json"))
    result = toolchain.provenance(ours, "kernel:*", profile=tmp_path / "both.json")
    found = json.loads((tmp_path / "both.json").read_text())["traceEvents"]
    runs = zip(*(durations(found, launch.key) for launch in result.launches))
    assert result.trace.matched_us == pytest.approx(statistics.median(map(sum, runs)), abs=0.01)
    assert result.trace.runs == 3 and "cpp_fused_sin_0:1" in [one.name for one in result.trace.unmatched]
    with pytest.raises(toolchain.ToolchainError, match="another build: this one has no launch cpp_fused_sin_0:1"):
        toolchain.provenance(ours, 1, profile=tmp_path / "one.json")
    with pytest.raises(toolchain.ToolchainError, match="no launch of a tc artifact"):
        toolchain.provenance(ours, 1, profile=stored("jit"))


def test_an_artifacts_overlapping_kernels_count_once(written):
    found = events("tc_cuda")
    keys = list(
        dict.fromkeys(event["name"] for event in found if event["cat"] == "cpu_op" and "fused" in event["name"])
    )
    kernels = [event for event in found if event["cat"] == "kernel"]
    for position, kernel in enumerate(kernels):  # each starts 1 us before the one ahead of it ends
        kernel["ts"], kernel["dur"] = kernels[0]["ts"] + 2 * position, 3
    times = load_times(written(found), keys)
    assert list(times.times.values()) == pytest.approx([2] * 6) and times.trace.clock == "device"
    assert [one.name for one in times.trace.unmatched] == ["aten::cumsum"]


def test_a_library_calls_time_goes_to_its_operators_line_and_not_to_its_views():
    texts = ["q = F.linear(x, w).transpose(1, 2)", "return F.scaled_dot_product_attention(q, q, q)"]
    stacks = [f'File "net.py", line {line}, in forward\n    {text}' for line, text in enumerate(texts, 1)]
    keys = ["aoti_torch_cpu__scaled_dot_product_flash_attention_for_cpu:1", "cpp_fused_0:2"]
    record = to_record(CompiledGraph("model", {}, dict.fromkeys(keys, stacks)))
    times = dict(zip(keys, (100.0, 10.0)))
    (listing,) = annotate_sources(record, record.launches, times, [])
    assert [line.time_us for line in listing.lines] == [5, 105] and record.line(record.launches[0]).line == 2
    assert [group.time_us for group in by_origin(record, times, "line")] == [105, 5]

"""The trace folder against the real tlparse. It accepts wrong mappings, so its line maps are compared whole."""

import json
import re
import shutil
import subprocess
import sysconfig

import pytest

from toolchain.artifact.reader import Artifact
from toolchain.trace.record.folder import Trace
from toolchain.trace.record.origins import Fate, Frame, PreGradNode
from toolchain.trace.record.record import LaunchRecord, PostGradNode, Provenance


def line_maps(log, folder):
    program = shutil.which("tlparse", path=sysconfig.get_path("scripts")) or "tlparse"
    options = ["-o", folder, "--overwrite", "--inductor-provenance", "--strict", "--no-browser"]
    subprocess.run([program, log, *options], check=True, capture_output=True)
    page = (folder / "provenance_tracking_-_0_0_0.html").read_text()
    assert "AOTInductorModel::run_impl" in page
    maps = json.loads(re.search(r'<script id="lineMappings"[^>]*>(.*?)</script>', page, re.S)[1])
    return {name: {int(k): sorted(v) for k, v in lines.items() if v} for name, lines in maps.items()}


def payloads(log):
    records = re.split(r"^V\d{4} .*\n", log.read_text(), flags=re.M)[1:]
    return [[line.removeprefix("\t") for line in record.split("\n")[:-1]] for record in records]


def both_ways(pairs):
    forward, backward = {}, {}
    for a, b in sorted(set(pairs)):
        forward.setdefault(a, []).append(b)
        backward.setdefault(b, []).append(a)
    return forward, backward


def test_known_lines_survive_awkward_text(tmp_path):
    frame = Frame("modèle.py", 3, "forward", "return x < 1")
    record = Provenance(
        pre_grad={f"a{k}": PreGradNode(f"a{k}", "aten.lt", "x", "b8[1]", (frame,), "", "M") for k in range(12)},
        fates={f"a{k}": Fate.COMPUTED for k in range(12)},
        post_grad={f"b{k}": PostGradNode(f"b{k}", "pointwise", (f"a{k}",)) for k in range(12)},
        pre_grad_text="\n# é\r\n" + "".join(f"a{k} = lt(x)\r\n" for k in range(12)),
        post_grad_text="".join(f"b{k} = lt(x)\n\n" for k in range(12)),
        launches=tuple(LaunchRecord("kern", k + 1, ((f"b{k}", 1),)) for k in range(12)),
    )
    wrapper = "\n// AOTInductorModel::run_impl(\n" + "".join(f"// kern:{k + 1}\nkern(x);\n" for k in range(12))
    (tmp_path / "trace.log").write_bytes(Trace(record, wrapper, {}).files(None)["trace.log"])

    maps = line_maps(tmp_path / "trace.log", tmp_path / "out")
    assert maps["preToPost"] == {k + 2: [2 * k + 1] for k in range(12)}
    assert maps["cppCodeToPost"] == {2 * k + 3: [2 * k + 1] for k in range(12)}


@pytest.mark.parametrize("name", ["transformer", "cnn"])
def test_line_maps_of_a_build(sample, tmp_path, name):
    path, record = sample(name)
    log = path.with_suffix(".trace") / "trace.log"
    pre, post, wrapper, *_ = texts = payloads(log)
    assert all(text[0].strip() for text in texts)
    with Artifact(path) as artifact:
        assert wrapper == artifact.wrapper_source().strip("\n").split("\n")
    if name == "transformer":
        assert len(record.launches) > 10
    assert len({launch.name for launch in record.launches}) < len(record.launches) or name == "cnn"

    def line_of(text, node):
        (number,) = [k for k, line in enumerate(text, 1) if line.split()[:1] in ([node], [f"{node}:"])]
        return number

    # The n-th call in the wrapper is handle n, whatever the comments around it say.
    start = next(k for k, line in enumerate(wrapper) if "AOTInductorModel::run_impl(" in line)
    calls = [k for k, line in enumerate(wrapper, 1) if k > start and "cpp_" in line.partition("//")[0]]
    assert len(calls) == len(record.launches)

    maps = line_maps(log, tmp_path)
    origins = [(line_of(pre, o), line_of(post, n.name)) for n in record.post_grad.values() for o in n.origins]
    launched = [(call, line_of(post, node)) for call, one in zip(calls, record.launches) for node in one.nodes]
    assert (maps["preToPost"], maps["postToPre"]) == both_ways(origins)
    assert (maps["cppCodeToPost"], maps["postToCppCode"]) == both_ways(launched)


def test_the_json_files_agree_with_each_other(sample):
    path, record = sample("transformer")
    folder = path.with_suffix(".trace")
    mappings = json.loads((folder / "inductor_provenance_tracking_node_mappings.json").read_text())
    traces = json.loads((folder / "inductor_provenance_tracking_kernel_stack_traces.json").read_text())
    information = json.loads((folder / "kernel_information.json").read_text())

    assert list(information) == list(traces) == [launch.key for launch in record.launches]
    assert mappings["version"] == 2.0
    for key, entry in information.items():
        assert entry["post_grad_nodes"] == mappings["cppCodeToPost"][key]
        assert set(entry["pre_grad_nodes"]) == {o for n in entry["post_grad_nodes"] for o in mappings["postToPre"][n]}
        assert entry["stack_traces"] == traces[key]
        assert re.match(r'File ".*transformer.py", line \d+, in forward\n    \S', traces[key][0])

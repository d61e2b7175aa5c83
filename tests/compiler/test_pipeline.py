"""The one list of stages: it times each, dumps each, and names the one that goes wrong."""

from dataclasses import replace

import pytest

from tests.compiler.test_passes import Sketch
from toolchain.compiler.dump import Dump
from toolchain.compiler.pipeline import STAGES, Compilation, graph_pass, run_pipeline
from toolchain.compiler.target import Target
from toolchain.errors import InternalError

TARGET = Target("cpu", "generic", panel=8, min_rows=16, split_length=32768)


def compilation():
    b = Sketch(4)
    return Compilation(b.graph(b.at("b").pointwise("sin", b.at("a").pointwise("exp", b.x))), TARGET)


def with_second_stage(transform):
    return (STAGES[0], graph_pass("faulty", transform, ""), *STAGES[1:])


def test_every_stage_is_timed_and_dumped(tmp_path):
    done = run_pipeline(compilation(), dump=Dump(tmp_path))
    names = [stage.name for stage in STAGES]
    assert list(done.seconds) == names
    assert [path.stem[3:] for path in sorted(tmp_path.iterdir())] == ["imported", *names, "times"]


def test_a_pass_that_raises_is_named():
    with pytest.raises(InternalError, match="in the pass faulty: ZeroDivisionError"):
        run_pipeline(compilation(), with_second_stage(lambda graph, c: 1 / 0))


def test_a_pass_that_breaks_the_graph_is_named_though_a_later_one_fails():
    def reverse(graph, c):
        return replace(graph, nodes=graph.nodes[::-1])

    with pytest.raises(InternalError, match="in the pass faulty: "):
        run_pipeline(compilation(), with_second_stage(reverse))

"""The pages on the compiler are true: their listings are what tc prints, and their examples compile models."""

import re
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from tests import listings
from tests.support import ROOT, check, planned
from toolchain.compiler import driver, pipeline
from toolchain.compiler.frontend import operator_table, ops
from toolchain.compiler.ir.printing import op_label


def example(name):
    page = (ROOT / "docs" / "extending.md").read_text()
    return re.search(rf"<!-- example: {name} -->\n```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)[1]


def test_the_listings_are_what_a_build_prints():
    page = listings.PAGE.read_text()
    assert len(listings.LISTING.findall(page)) == page.count("<!-- listing") > 0
    assert listings.renewed(page) == page, "run python -m tests.listings"


def test_the_architecture_page_names_every_stage():
    page = listings.PAGE.read_text()
    assert [stage.name for stage in pipeline.STAGES if f"`{stage.name}`" not in page] == []


@pytest.mark.parametrize("name", ["DEVELOPERS.md", "docs/architecture.md", "docs/back-ends.md", "docs/extending.md"])
def test_the_files_that_a_page_names_exist(name):
    examples = {"ops/shrink.py", "passes/cancel_negations.py"}
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / name).read_text())) - examples
    paths = [str(path) for folder in ("toolchain", "tests") for path in (ROOT / folder).rglob("*")]
    missing = [x for x in named if not (ROOT / x).exists() and not any(p.endswith(f"/{x.rstrip('/')}") for p in paths)]
    assert missing == []


@pytest.fixture
def with_the_example_operators(tmp_path, monkeypatch):
    def forget_operators():
        operator_table.entries.cache_clear()
        operator_table._entries_of.cache_clear()

    (tmp_path / "shrink.py").write_text(example("shrink"))
    monkeypatch.setattr(ops, "__path__", [*ops.__path__, str(tmp_path)])
    forget_operators()
    yield
    forget_operators()
    sys.modules.pop(f"{ops.__name__}.shrink", None)


def test_the_example_operators_compile(with_the_example_operators):
    aten = torch.ops.aten
    assert [entry.function.__name__ for entry in operator_table.lowerings(aten.softshrink.default)] == ["softshrink"]
    assert operator_table.decompositions(aten.hardshrink.default)[0].__module__.endswith("ops.shrink")
    x = torch.tensor([-torch.inf, -2, -0.5, -0.1, 0, 0.3, 0.5, 0.7, torch.inf, torch.nan])
    check(lambda x: (F.softshrink(x), F.hardshrink(x, 0.2), F.softshrink(x.bfloat16(), 0.25)), x)


def test_the_example_pass_runs_in_the_pipeline(monkeypatch):
    names = {}
    exec(example("cancel_negations") + example("stage"), names)
    stages = (names["stage"], *pipeline.STAGES)
    monkeypatch.setattr(driver, "run_pipeline", partial(pipeline.run_pipeline, stages=stages))

    def function(x):
        return x.neg().neg().exp(), x.neg().neg()

    assert "neg" not in map(op_label, planned(function, torch.randn(4)).graph.nodes)
    check(function, torch.randn(4))

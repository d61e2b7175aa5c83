"""The pages of other kinds of build: with control flow, for a GPU, and with nothing to run."""

import pytest

import toolchain
from tests.report.driving import (
    MODELS,
    Built,
    click_launch,
    click_row,
    details,
    find_row,
    listed_keys,
    quantity,
    table,
    texts,
)
from tests.support import ROOT


@pytest.fixture(scope="module")
def gated(tmp_path_factory):
    return Built(f"{MODELS}:gated", tmp_path_factory.mktemp("report") / "gated.tc")


@pytest.mark.parametrize("has_only_times", [False, True])
def test_a_branch_that_was_not_taken_reads_not_run(page, gated, has_only_times):
    times = {"launches": [{"key": one["key"], "time_us": one["time_us"]} for one in gated.profile["launches"]]}
    page.goto(gated.with_profile("times", times) if has_only_times else gated.url)
    (key,) = gated.keys("skipped")
    row = table(page, "launches")[-1]
    assert (row["Launch"], row["Time"], row["Share"]) == (key, "not run", "")
    click_launch(page, key)
    assert details(page)["time"].startswith("not run")
    for choose in (lambda: click_row(page, "source", "self.skipped(x)"), lambda: page.click("#details button")):
        choose()
        assert listed_keys(page) == [key] and details(page)["launches"] == "not run"
        assert not any("0 µs" in text or "0.0%" in text for text in texts(page, "#count, #details, #source .selected"))
        click_launch(page, key)


def test_a_launch_in_a_loop_counts_its_calls(page, gated):
    (key,) = (key for key in gated.keys("step") if "linear" in key)
    page.goto(f"{gated.url}#{key}")
    assert {row["Launch"]: row["Calls"] for row in table(page, "launches")}[key] == "3"
    assert "in 3 calls" in details(page)["time"] and "in each call" in details(page)["work"]
    assert any("linear" in row for row in texts(page, "#pre .selected"))
    page.click("#show-wrapper")
    assert texts(page, "#code .selected")[0].endswith(key)
    click_row(page, "source", "torch.while_loop")
    assert key in listed_keys(page)


def test_a_cuda_artifact_shows_its_grid_and_its_triton(page, tmp_path):
    built = Built(f"{MODELS}:norm", tmp_path / "norm.tc", "--arch", "sm_90")
    page.goto(built.write("cuda"))
    (key,) = listed_keys(page)
    assert (
        "cuda (sm_90)" in page.text_content("#about")
        and page.text_content("#module-title") == "Estimated time by module"
    )
    assert "grid" in details(page)["resources"] and "registers" in details(page)["resources"]
    assert "tl.load(" in find_row(page, "code", "tl.load").text_content()
    page.click("#show-wrapper")
    assert texts(page, "#code .selected")[0].endswith(key)
    click_row(page, "pre", "layer_norm:")
    assert page.text_content("#scope") == "node layer_norm" and listed_keys(page) == [key]


def test_a_model_with_no_launch_has_a_page(page, tmp_path):
    page.goto(Built(f"{MODELS}:empty", tmp_path / "empty.tc").write("empty"))
    assert page.text_content("#launches .empty") == "The model has no launch."


@pytest.mark.parametrize("build", ["jit.log", "aot.pt2"])
def test_an_inductor_build_with_its_trace(page, tc, build, tmp_path):
    path = ROOT / "tests" / "trace" / "foreign" / "profiled" / build
    tc("report", path, "--profile", path.with_suffix(".json.gz"), "-o", tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    assert len(table(page, "launches")) == 9 and "This build states no FLOPs." in page.inner_text("body")
    assert "Work" not in table(page, "launches")[0] and "work" not in details(page)
    click_row(page, "source", "self.second(x)")
    assert sorted(key.rpartition(":")[2] for key in listed_keys(page)) == ["6", "7"]


def test_an_artifact_of_the_first_release_counts_work(page, tmp_path):
    page.goto(toolchain.report(ROOT / "tests" / "artifact" / "released" / "net.tc", tmp_path / "net.html").as_uri())
    assert page.text_content("#module-title") == "Work by module"
    assert sum(quantity(row["Share"]) for row in table(page, "launches")) == pytest.approx(1, abs=0.005)

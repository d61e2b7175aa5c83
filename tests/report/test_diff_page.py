"""The page for a diff."""

from pathlib import Path

import pytest
from msgspec.structs import replace

import toolchain
from tests.report.driving import click_launch, details, go_back, listed_keys, quantity, table, texts


@pytest.fixture(scope="module")
def result(narrow, wide):
    return toolchain.diff(narrow.path, wide.path, profiles=(narrow.estimates, wide.estimates))


def test_it_lists_what_the_diff_finds(page, diff_page, result):
    page.goto(diff_page)
    rows = {row["Launch"]: row for row in table(page, "launches")}
    assert {key: row["Was"] for key, row in rows.items()} == {one.new or one.old: one.change for one in result.launches}
    assert {one.change for one in result.launches} == {"added", "removed", "changed"}
    for change in result.launches:
        growth = (change.time_us.new or 0) - (change.time_us.old or 0)
        shown = rows[change.new or change.old]["Change"]
        assert quantity(shown) == pytest.approx(abs(growth), rel=0.006) and shown.startswith("+") == (growth > 0)
    assert {row["Line"].split("  ", 1)[1] for row in table(page, "lines")} == {one.line.text for one in result.lines}
    assert {row["Module"] for row in table(page, "modules")} == {one.module or "(root)" for one in result.modules}
    latency = page.locator("#figures div", has_text="latency").text_content().split("→")
    assert [*map(quantity, latency)] == pytest.approx(
        [result.time.latency_us.old, result.time.latency_us.new], rel=0.006
    )


@pytest.mark.parametrize("is_timed", [True, False])
def test_the_causes_come_first_and_lead_to_their_launches(page, diff_page, result, narrow, wide, is_timed):
    page.goto(diff_page if is_timed else wide.write("untimed-diff", "--baseline", narrow.path))
    causes = (result if is_timed else toolchain.diff(narrow.path, wide.path)).causes
    assert "y = y.double()" in [cause.line.text for cause in causes]
    assert texts(page, "#causes .what") == [cause.reason.replace("`", "") for cause in causes]
    assert texts(page, "#causes .advice") == [cause.advice.replace("`", "") for cause in causes if cause.advice]
    for position, cause in enumerate(causes):
        note = page.locator("#causes button").nth(position)
        cost = quantity(note.locator(".cost").text_content())
        assert cost == pytest.approx(cause.lost_us if is_timed else cause.slowdown, rel=0.006, abs=0.001)
        note.press("Enter")
        assert page.url.endswith(f"#cause:{position + 1}") and sorted(listed_keys(page)) == sorted(cause.keys)
        assert cause.line.text in details(page)["source"]


def test_a_cause_may_name_a_launch_that_did_not_change(page, narrow, wide, monkeypatch):
    result = toolchain.diff(narrow.path, wide.path)
    monkeypatch.setattr("toolchain.tools.report.diff", lambda *_, **__: replace(result, launches=[]))
    page.goto(wide.write("waits", "--baseline", narrow.path) + "#cause:1")
    rows = table(page, "launches")
    assert [(row["Launch"], row["Was"]) for row in rows] == [(key, "unchanged") for key in result.causes[0].keys]
    assert "aten." in page.text_content("#operators") and page.locator(".added, .removed").count() == 0


def test_a_line_leads_to_the_operators_and_the_code_that_changed(page, diff_page, wide):
    page.goto(diff_page)
    everything = listed_keys(page)
    page.locator("#lines .row", has_text="y.double()").click()
    (key,) = listed_keys(page)
    assert key in wide.keys("up")
    click_launch(page, key)
    assert any("gelu" in row and "f32" in row for row in texts(page, "#operators .removed"))
    assert any("gelu" in row and "f64" in row for row in texts(page, "#operators .added"))
    page.fill("#find-code", "double")
    assert page.locator("#code .cursor.added").count() == 1
    go_back(page)
    go_back(page)
    assert listed_keys(page) == everything


def test_a_removed_launch_has_an_address_of_its_own(page, diff_page, narrow):
    page.goto(diff_page)
    (key,) = narrow.keys("norm")
    page.locator("#modules .row", has_text="norm").click()
    click_launch(page, key)
    page.reload()
    assert page.url.endswith(f"#module:norm&old:{key}") and details(page)["was"] == "removed"
    assert texts(page, "#code .removed") and not texts(page, "#code .added")
    page.click("#clear")
    page.fill("#filter", "cumsum")
    assert [row["Was"] for row in table(page, "launches") if "cumsum" in row["Launch"]] == ["added"]


def test_equal_builds_say_so(page, narrow):
    page.goto(narrow.write("same", "--baseline", narrow.path))
    assert page.text_content("#verdict") == "The builds are identical." and listed_keys(page) == []


def test_the_builds_may_be_of_other_formats(page, narrow, tmp_path):
    foreign = Path(__file__).parents[1] / "trace" / "foreign"
    for old, new in ((foreign / "aot.pt2", narrow.path), (narrow.path.with_suffix(".trace"), foreign / "jit.log")):
        page.goto(toolchain.report(new, tmp_path / f"{old.name}.html", baseline=old).as_uri())
        assert len(listed_keys(page)) == len(toolchain.diff(old, new).launches) > 0
        assert "lacks" in page.text_content("#other") and "tc's own builds" in page.text_content("#verdict")

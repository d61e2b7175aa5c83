"""Findings, and the lines that are charged for a launch."""

import pytest

import toolchain
from tests.report.driving import MODELS, Built, address, click_launch, click_row, details, listed_keys, quantity, texts


def test_a_finding_has_its_cost_and_advice_and_leads_to_its_line(page, wide):
    page.goto(wide.url)
    findings = wide.profile["findings"]
    assert texts(page, "#findings .what") == [finding["message"].replace("`", "") for finding in findings]
    assert texts(page, "#findings .advice") == [finding["advice"].replace("`", "") for finding in findings]
    costs = [quantity(text) for text in texts(page, "#findings .cost")]
    assert costs == pytest.approx([finding["time_us"] for finding in findings], rel=0.006)

    position, finding = next((k, one) for k, one in enumerate(findings, 1) if one["kind"] == "float64")
    page.locator("#findings button", has_text="y.double()").first.press("Enter")
    assert address(page) == f"finding:{position}" and sorted(listed_keys(page)) == sorted(finding["keys"])
    assert ["y.double()" in row for row in texts(page, "#source .selected")] == [True]
    for choose in (lambda: click_launch(page, finding["keys"][0]), lambda: click_row(page, "source", "y.double()")):
        choose()
        assert finding["message"].replace("`", "") in texts(page, "#details button")


def test_without_a_profile_findings_are_estimates(page, wide, transformer):
    page.goto(wide.write("untimed"))
    shares = [finding.share for finding in toolchain.inspect(wide.path).findings]
    costs = texts(page, "#findings .cost")
    assert costs[0].startswith("about") and [*map(quantity, costs)] == pytest.approx(shares, abs=0.001)
    page.goto(transformer.write("untimed"))
    assert page.is_hidden("#findings-panel")


def test_a_transpose_pays_for_the_store_of_a_product(page, tmp_path):
    built = Built(f"{MODELS}:transposed", tmp_path / "transposed.tc")
    page.goto(built.url)
    group = next(group for group in built.profile["groups"] if ".t()" in group["line"]["text"])
    click_row(page, "source", "y.t()")
    assert listed_keys(page) == group["keys"] and "linear" in group["keys"][0]
    assert quantity(details(page)["own"]) == pytest.approx(group["time_us"], rel=0.006) and group["time_us"] > 0


@pytest.mark.parametrize("attribution", ["measured", "estimated"])
def test_the_page_says_how_it_splits_a_launch(page, wide, attribution):
    profile = wide.profile
    (launch,) = (one for one in profile["launches"] if one["key"] in wide.keys("up"))
    count = len(wide.record.launch(launch["handle"]).statements)
    for one in profile["launches"]:
        one["split"] = None
    if attribution == "measured":
        launch["split"] = [1 / count] * count
    page.goto(f"{wide.with_profile(attribution, profile)}#{launch['key']}")
    assert details(page)["lines"].endswith(attribution) and page.text_content("#module-note").endswith(attribution)
    assert sum(quantity(row.split()[-1]) for row in texts(page, "#details .part")) == pytest.approx(1, abs=0.003)
    click_row(page, "source", "self.up(x)")
    assert details(page)["own"].endswith(attribution)

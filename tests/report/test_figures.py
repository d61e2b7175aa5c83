"""The page's times agree with the profile and with each other."""

import re

import pytest

from tests.report.driving import click_row, details, find_row, quantity, table


def shown(value):
    """Three digits."""
    return pytest.approx(value, rel=0.006)


def test_a_rows_figures_agree_on_a_noisy_profile(page, transformer):
    profile = transformer.profile
    for launch in profile["launches"]:  # interruptions made the runs much longer than the launches' medians add up to
        launch.update(time_us=4 * launch["floor_us"], median_us=launch["floor_us"], ceiling_share=1.0, gain_us=0.0)
    page.goto(transformer.with_profile("noisy", profile))
    floors = {launch["key"]: launch["floor_us"] for launch in profile["launches"]}
    rows = table(page, "launches")
    assert len(rows) == len(floors)
    for row in rows:
        assert quantity(row["Time"]) == shown(4 * floors[row["Launch"]])
        assert quantity(row["To gain"]) == shown(3 * floors[row["Launch"]]) and row["Of ceiling"].startswith("25%")
    assert details(page)["ceiling"].startswith("25%")


def test_a_line_costs_what_the_profile_says(page, transformer):
    page.goto(transformer.url)
    for group in transformer.profile["groups"]:
        click_row(page, "source", group["line"]["text"])
        assert quantity(details(page)["own"]) == shown(group["time_us"])
        margin = page.text_content("#source .selected .margin")
        assert quantity(margin) == pytest.approx(group["share"], abs=0.001)
        assert set(group["keys"]) <= {row["Launch"] for row in table(page, "launches")}


def test_each_of_a_lines_costs_says_what_it_is(page, transformer):
    page.goto(transformer.url)
    click_row(page, "source", "x + self.attention(")
    fields, rows = details(page), table(page, "launches")
    own, total, whole = (quantity(fields[name]) for name in ("own", "total", "launches"))
    assert own < total and total <= 1.01 * whole
    assert "this line's part" in fields["own"] and "lines that it calls" in fields["total"]
    assert "whole launches" in fields["launches"]
    assert sum(quantity(row["Its part"]) for row in rows) == pytest.approx(total, rel=0.012)
    assert sum(quantity(row["Time"]) for row in rows) == pytest.approx(whole, rel=0.012)
    assert page.text_content("#margin-title").split() == ["own", "total"]
    assert len(find_row(page, "source", "x + self.attention(").locator(".margin").text_content().split()) == 3


def test_the_roofline_has_every_launch_that_computes(page, transformer):
    page.goto(transformer.url)
    page.wait_for_selector("#roofline circle")
    hidden = sum(int(count) for count in re.findall(r"and (\d+) more", page.text_content("#roofline")))
    computing = sum(launch["flops"] > 0 for launch in transformer.profile["launches"])
    assert page.locator("#roofline circle").count() + hidden == computing
    assert page.locator("#roofline .ceiling").count() == 3

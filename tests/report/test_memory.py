"""The memory panel says what makes the peak."""

from pathlib import Path

import numpy as np
import pytest

from tests.report.driving import MODELS, Built, listed_keys, quantity, selected_keys, table, texts


def test_the_peak_is_marked_and_its_buffers_are_listed(page, transformer):
    page.goto(transformer.url)
    memory = transformer.profile["memory"]
    marker = page.wait_for_selector("#memory polygon.peak").bounding_box()
    bar = page.locator("#memory rect", has_text=memory["peak_key"] + "\n").bounding_box()
    assert bar["x"] < marker["x"] + marker["width"] / 2 < bar["x"] + bar["width"] and marker["y"] < bar["y"]

    rows = table(page, "buffers")
    held = {Path(line["name"]).name for line in memory["lines"] if line["line"] and line["live_bytes"]}
    assert {row["Line"] for row in rows} == held
    assert sum(quantity(row["Size"]) for row in rows) == memory["live_bytes"]
    assert (rows[0]["Size"], rows[0]["Shape"]) == ("512 KiB", "float32[2, 64, 1024]")

    page.locator("#buffers .row").first.click()
    assert any("gelu" in row for row in texts(page, "#source .selected")) and table(page, "buffers") == rows
    assert ["gelu" in key for key in listed_keys(page)] == [True]


def test_any_launch_lists_its_live_buffers(page, transformer):
    page.goto(transformer.url)
    launches, memory = transformer.profile["launches"], transformer.profile["memory"]
    page.wait_for_selector("#memory .peak")
    bars = page.eval_on_selector_all("#memory rect", "all => all.map(r => [r.x, r.height].map(v => v.baseVal.value))")
    heights = [height for _, height in sorted(bars)]
    assert [h / max(heights) for h in heights] == pytest.approx(
        [count / memory["live_bytes"] for count in memory["timeline"]], abs=1e-4
    )
    page.locator("#memory rect", has_text=launches[3]["key"]).click()
    assert selected_keys(page) == [launches[3]["key"]] and "During launch 4" in page.text_content("#buffers-title")
    assert sum(quantity(row["Size"]) for row in table(page, "buffers")) == memory["timeline"][3]
    first = page.locator("#memory rect", has_text=launches[0]["key"]).bounding_box()  # it has no height
    page.mouse.click(first["x"] + first["width"] / 2, first["y"] - 40)
    assert selected_keys(page) == [launches[0]["key"]] and table(page, "buffers") == []
    page.click("#peak")
    assert selected_keys(page) == [memory["peak_key"]] and "At the peak" in page.text_content("#buffers-title")


def test_shapes_are_those_of_the_profiled_call(tc, page, tmp_path):
    built = Built(f"{MODELS}:markup", tmp_path / "m.tc", "--dynamic", "x:0=rows")
    np.savez(tmp_path / "x.npz", x=np.ones((64, 64), np.float32))
    tc("run", built.path, "--inputs", tmp_path / "x.npz", "--runs", 1, "--threads", 1, "--save", tmp_path / "p.json")
    page.goto(built.write("rows", "--profile", tmp_path / "p.json"))
    assert [(row["Size"], row["Shape"]) for row in table(page, "buffers")] == [("1 KiB", "float32[64, 4]")]

"""Everything can be reached, searched and chosen with the keyboard alone."""

import pytest

from tests.report.driving import address, line_number, listed_keys, selected_keys, texts
from tests.support import ROOT


def tab_to(page, name):
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.id") == name:
            return
    pytest.fail(f"Tab never reaches {name}")


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


@pytest.mark.parametrize(("pane", "kind"), [("source", "line"), ("pre", "pre"), ("post", "post")])
def test_the_arrows_reach_lines_and_nodes(page, transformer, ups, pane, kind):
    page.goto(f"{transformer.url}#{ups[0]['key']}")
    tab_to(page, pane)
    seen = []
    for keys in ([], ["ArrowDown"], ["ArrowUp"]):
        press(page, *keys, "Enter")
        assert address(page).startswith(f"{kind}:") and page.locator(f"#{pane} .cursor.selected").count() == 1
        seen.append(address(page))
    assert seen[0] == seen[2] != seen[1]
    press(page, "Escape")
    assert page.text_content("#scope") == ""


def test_the_arrows_pass_over_lines_that_lead_nowhere(page, transformer):
    line = line_number(ROOT / "samples" / "transformer.py", "torch.rsqrt")
    page.goto(f"{transformer.url}#line:transformer.py:{line}")
    tab_to(page, "source")
    press(page, "ArrowDown", "Enter")
    assert "self.query(x)" in page.text_content("#details")


def test_the_arrows_reach_modules(page, transformer):
    page.goto(transformer.url)
    tab_to(page, "modules")
    press(page, "ArrowDown")  # the embedding is too thin to be drawn on some profiles
    assert page.text_content("#module-note").startswith("embedding Embedding")
    press(page, "ArrowRight", "ArrowDown", "ArrowRight", "Enter")
    assert address(page) == "module:layers.1" and sorted(listed_keys(page)) == transformer.keys("layers.1")
    press(page, "ArrowLeft", "ArrowDown", "Enter")
    assert address(page) == "module:layers.0.attention"


def test_the_arrows_reach_launches_and_buffers(page, transformer):
    page.goto(transformer.url)
    tab_to(page, "memory")
    press(page, "Home", "ArrowRight")
    assert selected_keys(page) == [transformer.profile["launches"][1]["key"]]
    tab_to(page, "buffers")
    press(page, "Enter")
    assert address(page).startswith("post:")
    press(page, "Escape", "/")
    page.keyboard.type("layers.1")
    press(page, "ArrowDown", "ArrowDown")
    assert selected_keys(page) == [listed_keys(page)[1]] and sorted(listed_keys(page)) == transformer.keys("layers.1")
    tab_to(page, "details")
    press(page, "Tab", "Enter")
    assert address(page).startswith("module:layers.1") and page.evaluate("document.activeElement.id") == "details"


def test_a_graph_can_be_searched_beyond_the_rows_in_view(page, transformer):
    page.goto(f"{transformer.url}#1")
    assert not any("erf" in row for row in texts(page, "#post .row"))
    tab_to(page, "post")
    press(page, "Control+f")
    page.keyboard.type("= ERF(")
    count = page.locator("section:has(#post) .matches")
    found = []
    for keys in ([], ["Enter"], ["Enter"], ["Shift+Enter"]):
        press(page, *keys)
        found.append((count.text_content(), page.text_content("#post .cursor").split(":")[0]))
    assert found == [("1 of 2", "erf_p0"), ("2 of 2", "erf_p1")] * 2
    mark, pane = (page.locator(selector).bounding_box() for selector in ("#post .cursor mark", "#post"))
    assert all(pane[at] <= mark[at] <= pane[at] + pane[to] - mark[to] for at, to in (("x", "width"), ("y", "height")))
    press(page, "ArrowDown", "Enter")
    assert address(page) == "post:erf_p1"
    press(page, "/")
    page.keyboard.type("no such node")
    assert count.text_content() == "none found"

"""No pane, column or control is cut off, at any width."""

import pytest

# Program text scrolls within its pane, and a module's path or a line's text gives way, with all of it in a tooltip.
CUT_OFF = """async () => {
  for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
  const isOutside = (inner, outer) => inner.left < outer.left - 1 || inner.right > outer.right + 1;
  const parts = "h2 *, .cell, .scroll, .plot, .note, nav button, dd";
  const cut = [...document.querySelectorAll(parts)].filter((part) => {
    const box = part.getBoundingClientRect();
    if (!box.width) return false;
    if (isOutside(box, (part.closest("section") ?? document.body).getBoundingClientRect())) return true;
    return part.scrollWidth > part.clientWidth + 1 && part.clientWidth && !part.matches(".text, .path, .rest, [title]");
  });
  const small = [...document.querySelectorAll(".text, #launches")].filter((pane) =>
    pane.clientWidth < (innerWidth > 1400 ? 280 : 360) || pane.clientHeight < 150);
  const overlapping = [...document.querySelectorAll(".table")].filter((table) =>
    [...table.querySelectorAll(".row")].some((row) => row.offsetHeight !== table.firstChild.offsetHeight));
  const page = document.documentElement;
  if (page.scrollWidth > page.clientWidth) cut.push(page);
  return [...cut, ...small, ...overlapping].map((part) => part.outerHTML.slice(0, 120));
}"""


@pytest.mark.parametrize("shown", ["line", "findings", "diff"])
def test_nothing_is_cut_off(page, transformer, ups, wide, diff_page, shown):
    line = f"{transformer.url}#line:transformer.py:{ups[0]['line']['line']}"
    page.goto({"line": line, "findings": wide.url, "diff": diff_page}[shown])
    columns = page.locator("#launches .head .cell:visible").count()
    for width in (1600, 1401, 1200, 1001, 900, 600, 420):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(CUT_OFF) == [], width
        assert page.locator("#launches .head .cell:visible").count() == columns


def test_the_selection_stays_in_sight_on_a_long_page(page, transformer):
    page.set_viewport_size({"width": 600, "height": 800})
    page.goto(f"{transformer.url}#pre:gelu")
    page.locator("#code").scroll_into_view_if_needed()
    assert page.evaluate("scrollY") > 800 and 0 <= page.locator("#clear").bounding_box()["y"] < 50

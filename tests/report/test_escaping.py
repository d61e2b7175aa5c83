"""A user's source lines, module names and paths stay text, in the page and in its address."""

import shutil

import pytest

from tests.report.driving import MODELS, Built, details, listed_keys
from tests.report.models import NAME


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    source = shutil.copy(MODELS, folder / "<b>&é #.py")
    return Built(f"{source}:markup", folder / "<u>.tc"), Built(f"{source}:wide_markup", folder / "<i>.tc")


def test_in_the_report(page, builds):
    page.goto(builds[1].write("report") + "#1")
    assert page.title() == page.text_content("h1") == "<i>.tc" and f"parts.{NAME}" in page.text_content("#launches")
    assert "# <!--<script> </SCRIPT><b>&amp; [bold] */ \\" in page.text_content("#source")
    for name, scope in ((f"parts.{NAME}", "module"), ("<b>&é #.py:", "line")):
        page.locator("#details button", has_text=name).first.click()
        page.reload()
        assert page.text_content("#scope").startswith(f"{scope} {name}") and page.locator("img, b, i").count() == 0
        page.locator("#launches .row").first.click()
    page.goto(builds[1].write("report") + "#<img src=x>")
    page.wait_for_selector("#notice:has-text('<img src=x>')")
    assert page.locator("img").count() == 0


def test_in_a_diff(page, builds):
    page.goto(builds[1].write("diff", "--baseline", builds[0].path))
    assert page.title() == "<u>.tc → <i>.tc" and details(page)["module"] == f"parts.{NAME}"
    assert "<i onclick=alert(2)>" in page.text_content("#operators")
    page.locator("#lines .row", has_text="<i onclick=alert(2)>").click()
    page.reload()
    assert len(listed_keys(page)) == 1 and page.locator("img, b, i, u").count() == 0

"""The report and tlparse's highlighter, driven in headless Chromium. TC_SCREENSHOTS names a folder for pictures."""

import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import pytest

MARKUP = """
import torch

NAME = "<img src=x onerror=alert(1)></script>"


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleDict({NAME: torch.nn.Linear(4, 4)})

    def forward(self, x):
        return self.parts[NAME](x).relu()  # <!--<script> </SCRIPT><b>&amp; [bold] */ \\


def model():
    return Net().eval(), (torch.randn(2, 4),)
"""


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("needs Debian's chromium")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, request):
    """A page that may fetch nothing, and raise nothing."""
    page, problems = browser.new_page(viewport={"width": 1500, "height": 920}, offline=True), []
    page.on("pageerror", problems.append)
    page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("request", lambda sent: sent.is_navigation_request() or problems.append(sent.url))
    yield page
    if folder := os.environ.get("TC_SCREENSHOTS"):
        page.wait_for_timeout(1000)  # tlparse scrolls smoothly
        page.screenshot(path=Path(folder, f"{request.node.name}.png"))
    page.close()
    assert problems == []


@pytest.fixture(scope="module")
def report(tc, transformer, tmp_path_factory):
    """The page's address, and the profile in it."""
    folder = tmp_path_factory.mktemp("report")
    profile = tc.json("run", transformer, "--runs", 3, "--threads", 1, "--save", folder / "p.json")
    tc("report", transformer, "--profile", folder / "p.json", "-o", folder / "report.html")
    return (folder / "report.html").as_uri(), profile


@pytest.fixture(scope="module")
def ups(tc, transformer):
    return tc.json("provenance", "layers.*.up", transformer)["launches"]


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def names(rows):
    return [re.match(r"\s*(\w+)", row)[1] for row in rows]


def selected_keys(page):
    return sorted(texts(page, "#launches .selected .key"))


def test_a_launch_marks_its_lines_nodes_and_code(page, report, ups):
    page.goto(report[0])
    launch = ups[1]
    page.locator("#launches").get_by_text(launch["key"], exact=True).click()
    assert selected_keys(page) == [launch["key"]] and page.url.endswith(f"#{launch['key']}")
    assert names(texts(page, "#pre .selected")) == launch["pre_grad_nodes"]
    assert sorted(names(texts(page, "#post .selected"))) == sorted(launch["post_grad_nodes"])
    assert any(launch["line"]["text"] in row for row in texts(page, "#source .selected"))
    assert texts(page, "#code .heading") == [launch["name"]]
    assert "layers.1.up" in page.text_content("#details") and "not fused" in page.text_content("#details")
    assert page.locator("#roofline .selected").count() == page.locator("#memory .selected").count() == 1
    page.click("#show-wrapper")
    comment, call = texts(page, "#code .selected")
    assert comment.endswith(launch["key"]) and launch["name"] in call


@pytest.mark.parametrize(("pane", "word"), [("pre", "gelu"), ("post", "erf"), ("source", "gelu"), ("code", "gelu")])
def test_every_pane_leads_to_the_launches_that_a_query_finds(tc, transformer, page, report, ups, pane, word):
    page.goto(f"{report[0]}#{ups[0]['key']}")
    page.locator(f"#{pane} .link", has_text=word).first.click(position={"x": 20, "y": 9})
    query = page.text_content("#selection")
    line = f"transformer.py:{ups[0]['line']['line']}"
    assert query == {"pre": "gelu", "post": "erf_p0", "source": line, "code": ups[0]["name"]}[pane]
    assert selected_keys(page) == sorted(one["key"] for one in tc.json("provenance", query, transformer)["launches"])


def test_the_table_sorts_and_filters(page, report):
    page.goto(report[0])
    launches = report[1]["launches"]

    def keys(order):
        return [launch["key"] for launch in sorted(launches, key=order)]

    assert texts(page, "#launches .key") == keys(lambda launch: -launch["time_us"])
    for sign in (-1, 1):
        page.get_by_role("button", name="Moved").click()
        assert texts(page, "#launches .key") == keys(lambda launch, sign=sign: sign * launch["bytes"])
    page.get_by_role("button", name="Launch").click()
    page.fill("#filter", "Layers.1.ATTENTION")
    shown = [one["key"] for one in launches if any("layers.1.attention" in path for path in one["modules"])]
    assert texts(page, "#launches tr:visible .key") == shown
    page.locator("#launches tr:visible").first.click()
    page.keyboard.press("ArrowDown")
    assert selected_keys(page) == [shown[1]]


def test_the_charts_draw_the_profile(tc, transformer, page, report):
    page.goto(report[0])
    launches, timeline = report[1]["launches"], report[1]["memory"]["timeline"]
    page.wait_for_selector("#roofline circle")
    assert page.locator("#roofline circle").count() == sum(launch["flops"] > 0 for launch in launches)
    assert page.locator("#roofline .ceiling").count() == 3
    bars = page.eval_on_selector_all("#memory rect", "all => all.map(r => [r.x, r.height].map(v => v.baseVal.value))")
    heights = [height for _, height in sorted(bars)]
    assert [h / max(heights) for h in heights] == pytest.approx([n / max(timeline) for n in timeline], abs=1e-4)
    page.locator("#memory rect", has_text=launches[3]["key"]).click()
    assert selected_keys(page) == [launches[3]["key"]]

    layer = page.locator('.module[title^="layers.1 "]')
    narrow = layer.bounding_box()["width"]
    layer.click()
    assert layer.bounding_box()["width"] > 1.5 * narrow and page.text_content("#selection") == "layers.1"
    assert selected_keys(page) == sorted(
        one["key"] for one in tc.json("provenance", "layers.1", transformer)["launches"]
    )


def test_names_and_source_stay_text(tc, page, tmp_path):
    (tmp_path / "net.py").write_text(MARKUP)
    path = tmp_path / "<i>.tc"
    tc("build", tmp_path / "net.py", "-o", path)
    tc("report", path, "-o", tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert page.title() == page.text_content("h1") == "<i>.tc" and page.locator("img, b, i").count() == 0
    assert "parts.<img src=x onerror=alert(1)></script>" in page.text_content("#launches")
    assert "# <!--<script> </SCRIPT><b>&amp; [bold] */ \\" in page.text_content("#source")
    assert page.text_content("#module-title") == "Work by module"


def test_the_report_profiles_on_request_and_destroys_nothing(tc, net, transformer, report, tmp_path):
    tc("report", net, "--run", "--threads", 1, "-o", tmp_path / "report.html")
    assert '"timed":true' in (tmp_path / "report.html").read_text()
    assert "would be lost" in tc("report", net, "-o", transformer, status=2).stderr
    tc("run", net, "--runs", 1, "--save", tmp_path / "p.json")
    assert "another build" in tc("report", transformer, "--profile", tmp_path / "p.json", status=1).stderr


def test_tlparse_highlights_a_launch_both_ways(page, transformer, ups, tmp_path):
    program = shutil.which("tlparse", path=sysconfig.get_path("scripts")) or "tlparse"
    options = ["-o", tmp_path, "--overwrite", "--inductor-provenance", "--strict", "--no-browser"]
    subprocess.run(
        [program, transformer.with_suffix(".trace") / "trace.log", *options], check=True, capture_output=True
    )
    page.goto(next(tmp_path.glob("provenance_tracking*.html")).as_uri())
    launch = ups[1]  # the second use of a kernel
    code = texts(page, "#generatedCode .line .line-content")
    call = next(k for k, line in enumerate(code) if line.endswith(f"] {launch['key']}")) + 1

    page.locator("#generatedCode .line").nth(call).dispatch_event("click")
    assert names(texts(page, "#preGradGraph .highlight .line-content")) == launch["pre_grad_nodes"]
    assert sorted(names(texts(page, "#postGradGraph .highlight .line-content"))) == sorted(launch["post_grad_nodes"])
    page.locator("#preGradGraph .line", has_text="gelu_1:").dispatch_event("click")
    assert texts(page, "#generatedCode .highlight .line-content") == [code[call]]

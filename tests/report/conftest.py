"""Pages driven in headless Chromium. TC_SCREENSHOTS names a folder for pictures."""

import os
import shutil
from pathlib import Path

import pytest

from tests.program import Tc
from tests.report.driving import MODELS, Built
from tests.support import ROOT


@pytest.fixture(scope="package")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium")):
        pytest.skip("needs Debian's chromium")
    with api.sync_playwright() as playwright:
        # Scroll bars take room, as they do for a user.
        yield playwright.chromium.launch(executable_path=program, ignore_default_args=["--hide-scrollbars"])


@pytest.fixture(scope="package")
def window(browser):
    return browser.new_context(offline=True).new_page()


@pytest.fixture
def page(window, request):
    """A page that may fetch nothing, and raise nothing."""
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "dialog": lambda dialog: (problems.append(dialog.message), dialog.dismiss()),
        "console": lambda message: message.type == "error" and problems.append(message.text),
        "request": lambda sent: sent.is_navigation_request() or problems.append(sent.url),
    }
    window.goto("about:blank")
    window.set_viewport_size({"width": 1600, "height": 950})
    for event, listener in listeners.items():
        window.on(event, listener)
    yield window
    if folder := os.environ.get("TC_SCREENSHOTS"):
        window.wait_for_timeout(1000)  # tlparse scrolls smoothly
        window.screenshot(path=Path(folder, f"{request.node.name.replace('/', '-')}.png"))
    for event, listener in listeners.items():
        window.remove_listener(event, listener)
    assert problems == []


@pytest.fixture(scope="session")
def tc():
    return Tc()


@pytest.fixture(scope="session")
def transformer(tmp_path_factory):
    return Built(ROOT / "samples" / "transformer.py", tmp_path_factory.mktemp("report") / "transformer.tc")


@pytest.fixture(scope="session")
def ups(tc, transformer):
    return tc.json("provenance", "layers.*.up", transformer.path)["launches"]


@pytest.fixture(scope="session")
def narrow(tmp_path_factory):
    return Built(f"{MODELS}:narrow", tmp_path_factory.mktemp("report") / "narrow.tc")


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    return Built(f"{MODELS}:wide", tmp_path_factory.mktemp("report") / "wide.tc")


@pytest.fixture(scope="session")
def diff_page(tc, narrow, wide):
    file = wide.path.with_name("diff.html")
    tc("report", wide.path, "--baseline", narrow.path, "--profiles", narrow.estimates, wide.estimates, "-o", file)
    return file.as_uri()

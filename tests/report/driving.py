"""Builds a model with its page, and reads and clicks that page."""

import json
import re
from functools import cached_property
from pathlib import Path

from tests.program import Tc
from toolchain.artifact.reader import Artifact

MODELS = Path(__file__).with_name("models.py")
UNITS = {"µs": 1, "ms": 1e3, "s": 1e6, "B": 1, "KiB": 2**10, "MiB": 2**20, "%": 0.01}


class Built:
    """An artifact. Its profile and its page are made when first asked for."""

    def __init__(self, source, path, *flags):
        self.path = path
        Tc()("build", source, "-o", path, *flags)

    @cached_property
    def saved(self):
        file = self.path.with_suffix(".json")
        Tc()("run", self.path, "--runs", 3, "--threads", 1, "--by", "line", "--save", file)
        return file

    @cached_property
    def record(self):
        with Artifact(self.path) as artifact:
            return artifact.provenance()

    @cached_property
    def estimates(self):
        """A profile with no noise."""
        file = self.path.with_suffix(".estimates.json")
        times = [{"key": launch.key, "time_us": launch.estimate_us} for launch in self.record.launches]
        file.write_text(json.dumps({"launches": times}))
        return file

    @property
    def profile(self):
        return json.loads(self.saved.read_text())

    @cached_property
    def url(self):
        return self.write("timed", "--profile", self.saved)

    def write(self, name, *flags):
        file = self.path.with_name(f"{name}.html")
        Tc()("report", self.path, "-o", file, *flags)
        return file.as_uri()

    def with_profile(self, name, profile):
        file = self.path.with_name(f"{name}.json")
        file.write_text(json.dumps(profile))
        return self.write(name, "--profile", file)

    def keys(self, query):
        return sorted(launch["key"] for launch in Tc().json("provenance", query, self.path)["launches"])


def texts(page, selector):
    return page.locator(selector).all_text_contents()


def names(rows):
    return [re.match(r"\s*(\w+)", row)[1] for row in rows]


def listed_keys(page):
    return texts(page, "#launches .row .key")


def selected_keys(page):
    return texts(page, "#launches .selected .key")


def table(page, name):
    """The rows of a table, each a dictionary by the columns' titles."""
    read = "rows => rows.map(row => [...row.querySelectorAll('.cell')].map(cell => cell.textContent))"
    titles, *rows = page.eval_on_selector_all(f"#{name} .cells", read)
    return [dict(zip(titles, row)) for row in rows]


def details(page):
    return dict(zip(texts(page, "#details dt"), texts(page, "#details dd")))


def quantity(text):
    """The first figure of a text, in microseconds, in bytes or as a fraction."""
    number, unit = re.search(r"([\d.]+) ?(µs|ms|s|B|KiB|MiB|%)", text).groups()
    return float(number) * UNITS[unit]


def address(page):
    return page.evaluate("decodeURIComponent(location.hash.slice(1))")


def find_row(page, pane, text):
    """Scrolls a pane to the first row that holds the text."""
    page.fill(f"#find-{pane}", text)
    return page.locator(f"#{pane} .cursor")


def click_row(page, pane, text):
    find_row(page, pane, text).locator("mark").click()


def click_launch(page, key):
    page.locator("#launches").get_by_text(key, exact=True).click()


def go_back(page):
    """Returns once the page has followed the address."""
    page.evaluate("new Promise(done => { addEventListener('hashchange', () => done(), {once: true}); history.back() })")


def line_number(source, text):
    return next(number for number, line in enumerate(Path(source).read_text().split("\n"), 1) if text in line)

"""The manual is true: its commands run, its links lead somewhere, and it names every option."""

import inspect
import re
import subprocess
import sys

import click
import pytest

import toolchain
from tests.manual import blocks
from tests.support import ROOT
from toolchain.cli.main import COMMANDS, main

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run(page):
    command = [sys.executable, "-m", "tests.manual", page]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page)], ids=lambda page: page.name)
def test_the_commands_run(page):
    done = run(page)
    assert done.returncode == 0, done.stdout[-5000:]


@pytest.mark.parametrize("broken", ["```sh\ntc no-such-command\ntrue\n```", "```python\nassert x == 2\n```"])
def test_a_wrong_page_fails(tmp_path, broken):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n<!-- not run: it fails -->\n```sh\nfalse\n```\n```text\nfalse\n```\n")
    assert run(page).returncode == 0
    page.write_text(page.read_text() + broken)
    assert run(page).returncode == 1


def without_code(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, ROOT / "DEVELOPERS.md"]:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", without_code(page)):
            target = page.parent / (file or page.name)
            headings = re.findall(r"^#+ (.*)", without_code(target), re.MULTILINE) if anchor and target.exists() else []
            anchors = ["", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)]
            if not target.exists() or anchor not in anchors:
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_names_every_option(name):
    general, *sections = re.split(r"^## ", (ROOT / "docs" / "cli.md").read_text(), flags=re.MULTILINE)
    own = next(section for section in sections if section.startswith(f"{name}\n"))
    options = [param for param in main.get_command(None, name).params if isinstance(param, click.Option)]
    named = set(re.findall(r"(?<![\w-])--?[\w-]+", general + own))
    assert [option.opts for option in options if not option.hidden and named.isdisjoint(option.opts)] == []


def test_the_reference_names_every_argument_and_variable():
    api = (ROOT / "docs" / "python-api.md").read_text()
    arguments = [*inspect.signature(toolchain.build).parameters, *inspect.signature(toolchain.load).parameters]
    assert [name for name in arguments if not re.search(rf"[`( ]{name}[`,=]", api)] == []
    sources = "".join(path.read_text() for kind in ("py", "cpp") for path in ROOT.glob(f"toolchain/**/*.{kind}"))
    variables = set(re.findall(r'(?:environ\.get\(|getenv\(|envvar=|_words\()"(TC_\w+)"', sources))
    assert "TC_CACHE_DIR" in variables
    assert [name for name in variables if name not in (ROOT / "docs" / "cli.md").read_text()] == []

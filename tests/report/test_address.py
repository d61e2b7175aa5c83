"""The address names what is selected, and the browser's history walks the choices."""

from urllib.parse import quote

import pytest

from tests.report.driving import address, click_launch, click_row, go_back, listed_keys, selected_keys, texts


def state(page):
    shown = texts(page, "#selection, #scope, #count, #source .selected")
    return address(page), shown, listed_keys(page), selected_keys(page), page.input_value("#filter")


def test_the_address_follows_every_choice_and_back_undoes_it(page, transformer, ups):
    page.goto(transformer.url)
    line = ups[0]["line"]
    steps = [
        (lambda: click_launch(page, ups[0]["key"]), ups[0]["key"]),
        (lambda: click_row(page, "source", "gelu"), f"line:{line['file']}:{line['line']}"),
        (lambda: click_row(page, "pre", "gelu_1:"), "pre:gelu_1"),
        (lambda: click_row(page, "post", "erf_p0:"), "post:erf_p0"),
        (lambda: page.click("#code .heading"), f"kernel:{ups[0]['name']}"),
        (lambda: page.click('.module[title^="layers.1 "]'), "module:layers.1"),
        (lambda: click_launch(page, ups[1]["key"]), f"module:layers.1&{ups[1]['key']}"),
        (lambda: page.fill("#filter", "gelu"), f"module:layers.1&{ups[1]['key']}&filter:gelu"),
        (lambda: page.click("#clear"), ups[1]["key"]),
    ]
    states = [state(page)]
    for act, wanted in steps:
        act()
        assert address(page) == wanted
        states.append(state(page))
    for earlier in reversed(states[:-1]):
        go_back(page)
        assert state(page) == earlier
    for sent in states[2::3]:
        page.goto("about:blank")
        page.goto(f"{transformer.url}#{sent[0]}")
        assert state(page) == sent


def test_a_run_of_arrow_keys_is_one_step_back(page, transformer):
    page.goto(transformer.url)
    keys = listed_keys(page)
    click_launch(page, keys[1])
    for _ in range(3):
        page.keyboard.press("ArrowDown")
    page.wait_for_url(f"**#{keys[4]}")
    go_back(page)
    assert selected_keys(page) == [keys[1]]


def test_a_key_may_be_encoded_or_be_a_handle(page, transformer, ups):
    for launch, name in zip(ups, (quote(ups[0]["key"]), ups[1]["handle"])):
        page.goto("about:blank")
        page.goto(f"{transformer.url}#{name}")
        assert selected_keys(page) == [launch["key"]] and page.text_content("#notice") == ""


@pytest.mark.parametrize(
    "name", ["cpp_gone_9:999", "%E0%A4%A", "line:transformer.py:1", "module:layer", "pre:constructor"]
)
def test_a_stale_address_selects_nothing_and_says_so(page, transformer, name):
    page.goto(f"{transformer.url}#{name}")
    assert page.locator(".selected").count() == 0 and page.text_content("#selection") == "Nothing is selected"
    assert "This page has no" in page.text_content("#notice") and name.split(":", 1)[-1] in page.text_content("#notice")
    page.click("#clear")
    assert page.text_content("#notice") == address(page) == ""


def test_a_stale_key_offers_the_launch_with_its_handle(page, transformer, ups):
    page.goto(f"{transformer.url}#cpp_gone_9:{ups[1]['handle']}")
    page.click("#notice button")
    assert selected_keys(page) == [ups[1]["key"]] == [address(page)]

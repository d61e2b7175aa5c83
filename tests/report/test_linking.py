"""A choice in any panel shows in all the others, and narrows the table."""

import pytest

from tests.report.driving import (
    click_launch,
    click_row,
    details,
    find_row,
    listed_keys,
    names,
    selected_keys,
    texts,
)


def test_a_launch_marks_its_lines_nodes_and_code(page, transformer, ups):
    page.goto(transformer.url)
    launch = ups[1]
    click_launch(page, launch["key"])
    assert selected_keys(page) == [launch["key"]] and len(listed_keys(page)) == len(transformer.profile["launches"])
    assert names(texts(page, "#pre .selected")) == launch["pre_grad_nodes"]
    assert sorted(names(texts(page, "#post .selected"))) == sorted(launch["post_grad_nodes"])
    assert any(launch["line"]["text"] in row for row in texts(page, "#source .selected"))
    assert texts(page, "#code .heading") == [launch["name"]]
    assert details(page)["module"] == "layers.1.up" and "not fused" in details(page)
    assert page.locator("#roofline .selected").count() == page.locator("#memory .selected").count() == 1
    page.click("#show-wrapper")
    comment, call = texts(page, "#code .selected")
    assert comment.endswith(launch["key"]) and launch["name"] in call


@pytest.mark.parametrize(
    ("pane", "text"),
    [("pre", "gelu:"), ("post", "erf_p0:"), ("source", "gelu"), ("source", "layer(x)"), ("code", "gelu")],
)
def test_a_choice_narrows_the_table_to_what_a_query_finds(page, transformer, ups, pane, text):
    page.goto(f"{transformer.url}#{ups[0]['key']}")
    page.fill("#filter", "head")  # it would hide them all
    click_row(page, pane, text)
    keys, count = transformer.keys(page.text_content("#selection")), len(transformer.profile["launches"])
    assert ups[0]["key"] in keys and sorted(listed_keys(page)) == keys and page.input_value("#filter") == ""
    assert page.text_content("#count").startswith(f"{len(keys)} of {count} launches")
    page.click("#clear")
    assert len(listed_keys(page)) == count and page.text_content("#count") == f"{count} launches"
    assert page.is_hidden("#clear")


def test_a_module_narrows_the_table_and_zooms_the_chart(page, transformer):
    page.goto(transformer.url)
    layer = page.locator('.module[title^="layers.1 "]')
    whole = max(module.bounding_box()["width"] for module in page.locator(".module").all())
    narrow = layer.bounding_box()["width"]
    assert narrow < whole - 1
    layer.click()
    assert layer.bounding_box()["width"] == pytest.approx(whole, abs=1)
    assert page.text_content("#scope") == "module layers.1"
    assert sorted(listed_keys(page)) == transformer.keys("layers.1")
    page.click("#clear")
    assert layer.bounding_box()["width"] == narrow


def test_a_launch_keeps_the_narrowing_only_if_it_is_within_it(page, transformer, ups):
    page.goto(f"{transformer.url}#module:layers.1")
    click_launch(page, ups[1]["key"])
    assert page.text_content("#scope") == "module layers.1" and selected_keys(page) == [ups[1]["key"]]
    page.fill("#filter", "gelu")
    first = transformer.profile["launches"][1]["key"]
    page.locator("#memory rect", has_text=first).click()
    assert page.text_content("#scope") == page.input_value("#filter") == "" and selected_keys(page) == [first]


def test_a_node_with_no_launch_says_why(page, narrow):
    page.goto(narrow.write("untimed"))
    click_row(page, "pre", "tan:")
    assert listed_keys(page) == [] and "no output depends on it" in page.text_content("#launches .empty")


def test_a_double_click_in_the_code_selects_a_word_and_keeps_the_launch(page, transformer, ups):
    page.goto(f"{transformer.url}#{ups[1]['key']}")
    find_row(page, "code", "namespace").locator("mark").dblclick()
    assert page.evaluate("getSelection().toString().trim()") == "namespace"
    assert selected_keys(page) == [ups[1]["key"]] and page.text_content("#scope") == ""
    click_launch(page, ups[0]["key"])  # the selected word is in no other click's way
    assert selected_keys(page) == [ups[0]["key"]]

"""The table of launches: its order, its filter and its length."""

from tests.report.driving import MODELS, Built, listed_keys, selected_keys


def test_a_heading_sorts(page, transformer):
    page.goto(transformer.url)

    def keys(order):
        return [launch["key"] for launch in sorted(transformer.profile["launches"], key=order)]

    assert listed_keys(page) == keys(lambda launch: -launch["time_us"])
    for sign in (-1, 1):
        page.get_by_role("button", name="Moved").click()
        assert listed_keys(page) == keys(lambda launch, sign=sign: sign * launch["bytes"])
    page.get_by_role("button", name="Launch", exact=True).click()
    assert listed_keys(page) == keys(lambda launch: launch["handle"])


def test_the_filter_matches_every_line_of_a_launch(tc, page, transformer):
    page.goto(transformer.url)
    (listing,) = tc.json("provenance", "transformer.py", transformer.path, "--source")["sources"]
    lines = [line for line in listing["lines"] if line["launches"]]
    assert len(lines) > len({launch["line"]["line"] for launch in transformer.profile["launches"]})
    for line in lines:
        for text in (f"transformer.py:{line['line']}", line["text"]):
            page.fill("#filter", text)
            assert set(listed_keys(page)) >= set(line["launches"]), text
        assert page.text_content("#count").startswith(f"{len(listed_keys(page))} of")


def test_the_filter_matches_modules_nodes_and_whole_numbers(page, transformer):
    page.goto(transformer.url)
    launches = transformer.profile["launches"]
    wanted = {
        "Layers.1.ATTENTION": sorted(
            one["key"] for one in launches if "layers.1.attention" in " ".join(one["modules"])
        ),
        "erf_p1": transformer.keys("erf_p1"),
        launches[0]["key"]: [launches[0]["key"]],
        "transformer.py:4": [],  # not lines 44 to 46
        "[(*": [],
    }
    for text, keys in wanted.items():
        page.fill("#filter", text)
        assert sorted(listed_keys(page)) == keys, text
    assert page.text_content("#launches .empty") == "No launch matches the filter."


def test_a_long_table_holds_only_the_rows_in_view(page, tmp_path):
    built = Built(f"{MODELS}:long", tmp_path / "long.tc")
    page.goto(f"{built.write('long')}#90")
    assert page.text_content("#count") == "100 launches" and len(listed_keys(page)) < 50
    row, panel = (page.locator(selector).bounding_box() for selector in ("#launches .selected", "#launches"))
    assert selected_keys(page)[0].endswith(":90") and panel["y"] < row["y"] < panel["y"] + panel["height"]
    page.press("#launches", "Home")
    assert selected_keys(page)[0].endswith(":1")

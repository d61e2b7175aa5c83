"""`tc report`'s options, which need no browser."""

import pytest

import toolchain


def test_it_profiles_on_request(tc, narrow, wide, tmp_path):
    page = tmp_path / "report.html"
    tc("report", narrow.path, "--run", "--threads", 1, "-o", page)
    assert '"timed":true' in page.read_text()
    assert "--profiles OLD NEW adds them" in tc("report", wide.path, "--baseline", narrow.path, "-o", page).stdout
    assert '"time":null' in page.read_text()
    tc("report", wide.path, "--baseline", narrow.path, "--run", "--threads", 1, "-o", page)
    assert '"time":{"latency_us"' in page.read_text()


def test_it_destroys_nothing(tc, narrow, wide):
    both = ["--baseline", narrow.path, "--profiles", narrow.estimates, wide.estimates]
    for file in (narrow.path, wide.path, narrow.estimates, wide.estimates):
        assert "would be lost" in tc("report", wide.path, *both, "-o", file, status=2).stderr
    assert "would be lost" in tc("report", narrow.path, "-o", wide.path, status=2).stderr


def test_it_refuses_options_that_do_not_fit(tc, narrow, wide, tmp_path):
    old, profiles = ["--baseline", narrow.path], ["--profiles", narrow.estimates, wide.estimates]
    refusals = [
        (["--profile", narrow.estimates], 1, "another build"),
        ([*old, "--profiles", wide.estimates, narrow.estimates], 1, "another build"),
        (profiles, 2, "needs --baseline"),
        ([*old, "--profile", wide.estimates], 2, "--profiles OLD NEW"),
        ([*old, *profiles, "--run"], 2, "exclude each other"),
        (["--baseline", tmp_path / "none.tc"], 1, "none.tc"),
    ]
    for flags, status, words in refusals:
        assert words in tc("report", wide.path, *flags, "-o", tmp_path / "page.html", status=status).stderr
    with pytest.raises(toolchain.OptionError, match="a pair"):
        toolchain.report(wide.path, tmp_path / "page.html", baseline=narrow.path, profiles=wide.estimates)
    assert list(tmp_path.iterdir()) == []

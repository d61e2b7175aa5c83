"""`tc diff`."""

import json

MODEL = """{above}
import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = {stem}
        self.layers = torch.nn.ModuleDict({{"a|`b` <i>": torch.nn.Linear(8, 8)}})

    def forward(self, x):
        hidden = self.layers["a|`b` <i>"](self.stem(x))
        hidden = {between}
        return hidden.tanh()


def model():
    return Net().eval(), (torch.randn(4, 8),)
"""


def built(tc, folder, above="", stem="torch.nn.Identity()", between="hidden"):
    folder.mkdir()
    (folder / "net.py").write_text(MODEL.format(above=above, stem=stem, between=between))
    tc("build", folder / "net.py", "-o", folder / "m.tc")
    return folder / "m.tc"


def test_diff_lines_launches_up_by_module(tc, net, edited):
    assert "identical" in tc("diff", net, net).stdout
    document = tc.json("diff", net, edited)
    assert document["totals"]["launches"] == {"old": 2, "new": 3}
    changed, *_, added = document["launches"]
    assert changed["old"].endswith(":1") and changed["new"].endswith(":1")
    assert changed["notes"][:2] == ["now computes aten.tanh.default", "no longer computes aten.relu.default"]
    assert (added["change"], added["module"]) == ("added", "extra")
    assert "1 removed" in tc("diff", edited, net).stdout


def test_shifted_handles_and_line_numbers_are_no_change(tc, tmp_path):
    old = built(tc, tmp_path / "old")
    new = built(tc, tmp_path / "new", above="\n\n", stem="torch.nn.Softmax(0)")
    document = tc.json("diff", old, new)
    assert [(one["change"], one["module"]) for one in document["launches"]] == [("added", "stem")]
    assert document["unchanged_launches"] == 1 and document["fusions"] == []
    assert document["totals"]["arena_bytes"]["new"] > document["totals"]["arena_bytes"]["old"]


def test_a_lost_fusion_is_named_with_its_reason(tc, tmp_path):
    old, new = built(tc, tmp_path / "old"), built(tc, tmp_path / "new", between="hidden.cumsum(0)")
    (fusion,) = tc.json("diff", old, new)["fusions"]
    assert (fusion["change"], len(fusion["old"]), len(fusion["new"])) == ("split", 1, 2) and fusion["reasons"]
    assert tc.json("diff", new, old)["fusions"][0]["change"] == "fused"
    text = tc("diff", old, new, "--markdown").stdout
    assert "| `` layers.a\\|`b` <i>  net.py:12 `` |" in text


def test_times_that_changed(tc, net, transformer, tmp_path):
    profile = tc.json("run", net, "--profile", "--runs", 1)
    for name, times in (("old", (100, 100)), ("new", (105, 150))):
        for launch, time in zip(profile["launches"], times):
            launch["time_us"] = time
        (tmp_path / name).write_text(json.dumps(profile))
    profiles = ("--profiles", tmp_path / "old", tmp_path / "new")
    document = tc.json("diff", net, net, *profiles)
    assert [(one["module"], one["time_us"]) for one in document["launches"]] == [("second", {"old": 100, "new": 150})]
    assert len(tc.json("diff", net, net, *profiles, "--threshold", "2%")["launches"]) == 2
    assert "time 100 us -> 150 us" in tc("diff", net, net, *profiles).stdout
    assert "another build" in tc("diff", net, transformer, *profiles, status=1).stderr

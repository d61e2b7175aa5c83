"""SOURCE and the options that shape it."""

import re
import zipfile

import pytest
import torch

from tests.frontend.reference import Evaluated
from tests.frontend.sources import load_model, load_source
from toolchain.errors import BuildError

MODEL = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 3)

    def forward(self, x, extra=None):
        return self.layer(x if extra is None else x + extra)

def model():
    torch.manual_seed(0)
    return Net(), (torch.randn(1, 4),)

def with_keywords():
    return Net(), (torch.randn(2, 4),), {"extra": torch.randn(2, 4)}

def exported():
    return torch.export.export(*model())

def bare():
    return Net()

def broken():
    return 1 / 0

def wrong():
    return torch.randn(3), 4
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "net.py").write_text(MODEL)
    return str(tmp_path / "net.py")


def ports(exported):
    return [(p.name, p.dtype, str(list(p.shape))) for p in Evaluated(exported).program.signature.inputs]


@pytest.mark.parametrize(
    ("suffix", "options", "expected"),
    [
        ("", {}, [("x", "float32", "[1, 4]")]),
        (":exported", {}, [("x", "float32", "[1, 4]")]),
        (":with_keywords", {"dtype": "bf16"}, [("x", "bfloat16", "[2, 4]"), ("extra", "bfloat16", "[2, 4]")]),
        (":bare", {"inputs": ["x=5x4:float32"]}, [("x", "float32", "[5, 4]")]),
        ("", {"inputs": ["x = 7, 4", "extra=4"]}, [("x", "float32", "[7, 4]"), ("extra", "float32", "[4]")]),
        (
            ":with_keywords",
            {"dynamic": ["x:0=rows:1..9", "extra:-2=rows"]},
            [("x", "float32", "[rows, 4]"), ("extra", "float32", "[rows, 4]")],
        ),
    ],
)
def test_a_python_file_gives_the_inputs_asked_for(file, suffix, options, expected):
    assert ports(load_source(file + suffix, **options)) == expected


def test_a_dynamic_size_of_one_is_widened_for_export_only(file):
    model = Evaluated(load_source(file, dynamic=["x:0=batch:1..8"]))
    assert model.program.examples[0].shape == (1, 4)
    eager = load_model(file)[0]
    for rows in (1, 8):
        x = torch.randn(rows, 4)
        torch.testing.assert_close(model(x)[0], eager(x))


def test_a_saved_program_keeps_its_ranges_and_takes_other_examples(file, tmp_path):
    torch.export.save(load_source(file, ["x=3x4"], ["x:0=batch:1..8"]), tmp_path / "net.pt2")
    program = Evaluated(load_source(str(tmp_path / "net.pt2"), ["x=6x4"])).program
    rows = program.signature.inputs[0].shape[0]
    assert (rows.lo, rows.hi, program.examples[0].shape) == (1, 8, (6, 4))
    with pytest.raises(BuildError, match="export it again"):
        load_source(str(tmp_path / "net.pt2"), ["x=6x5"])
    with pytest.raises(BuildError, match="at most 8, not 9"):
        load_source(str(tmp_path / "net.pt2"), ["x=9x4"])
    assert load_source(str(tmp_path / "net.pt2"), ["x=1x4"]).example_inputs[0][0].shape == (1, 4)


@pytest.mark.parametrize(
    ("suffix", "options", "message"),
    [
        (":nothing", {}, "no function named nothing; name one of model"),
        (":broken", {}, r"net.py:\d+ \(return 1 / 0\) raised ZeroDivisionError"),
        (":wrong", {}, r"but got \(Tensor, int\)"),
        (":bare", {}, "add --input"),
        ("", {"inputs": ["x=1x5"]}, r"could not trace the model at .*net.py:\d+"),
        ("", {"inputs": ["extr=4"]}, "did you mean extra"),
        ("", {"inputs": ["x:1x4"]}, "expected NAME=SHAPE"),
        ("", {"inputs": ["x=1x4:float33"]}, "not a dtype"),
        ("", {"dynamic": ["x:2=n"]}, "no dimension 2"),
        ("", {"dynamic": ["x:0=n:9..2"]}, "must exceed"),
        ("", {"dynamic": ["x:1=n:1..9"]}, "specialized"),
        (":with_keywords", {"dynamic": ["x:0=n:1..9", "extra:0=n:1..5"]}, "different ranges"),
        (":exported", {"dynamic": ["x:0=n"]}, "already exported"),
        (":exported", {"dtype": "float16"}, "already exported"),
        ("", {"dtype": "int8"}, "choose float32"),
    ],
)
def test_mistakes_are_named(file, suffix, options, message):
    with pytest.raises(BuildError, match=message):
        load_source(file + suffix, **options)


def test_files_of_other_kinds_are_refused(tmp_path):
    (tmp_path / "cut.pt2").write_bytes(b"PK\x03\x04")
    (tmp_path / "notes.txt").write_text("hello")
    torch.save({"weight": torch.ones(2)}, tmp_path / "weights.pt")
    expected = {
        "cut.pt2": "cut short",
        "notes.txt": "no kind",
        "weights.pt": "is from torch.save",
        "none.py": "not exist",
    }
    for name, message in expected.items():
        with pytest.raises(BuildError, match=message):
            load_source(str(tmp_path / name))
    with pytest.raises(BuildError, match="write hf:org/name"):
        load_source("org/name")


def test_a_hugging_face_model_gets_inputs_that_suit_it(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    eager = transformers.BertForSequenceClassification(config).eval()
    eager.save_pretrained(tmp_path)
    dynamic = ["input_ids:0=batch:1..8", "input_ids:1=seq:1..512"]
    model = Evaluated(load_source(f"hf:{tmp_path}", ["input_ids=1x9"], dynamic))
    signature = model.program.signature
    assert [(p.name, str(p.shape)) for p in signature.inputs] == [
        ("input_ids", "(batch, seq)"),
        ("attention_mask", "(batch, seq)"),
    ]
    assert [p.name for p in signature.outputs] == ["logits"]
    assert "bert.encoder.layer.0.output.dense" in {node.module for node in model.program.pre_grad}
    for shape in ((1, 1), (3, 1), (1, 512), (8, 7)):
        ids, mask = torch.randint(0, 999, shape), torch.ones(shape, dtype=torch.int64)
        mask[:, 5:] = 0
        torch.testing.assert_close(model(ids, mask)[0], eager(ids, mask).logits)


def test_a_hugging_face_folder_is_found_under_home_or_reported(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setenv("HOME", str(tmp_path))
    with pytest.raises(BuildError, match="is not a folder with a config"):
        load_model("hf:~/bert")
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=0, num_attention_heads=2, vocab_size=64)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    assert load_model("hf:~/bert")[0].model.config.vocab_size == 64


@pytest.mark.parametrize("version", ["5.1", "8.2"])
def test_a_program_saved_in_an_older_format_must_be_exported_again(tmp_path, version):
    with zipfile.ZipFile(tmp_path / "old.pt2", "w") as archive:
        archive.writestr("version", version)
        for name in ("exported_program.json", "state_dict.pt", "constants.pt", "example_inputs.pt"):
            archive.writestr(f"serialized_{name}", "{}")
    with pytest.raises(BuildError, match=r"(?s)saved by PyTorch 2.7 or earlier.*Export and save the model again"):
        load_source(str(tmp_path / "old.pt2"))


def test_a_program_saved_under_another_schema_must_be_exported_again(tmp_path):
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)), tmp_path / "new.pt2")
    with zipfile.ZipFile(tmp_path / "new.pt2") as new, zipfile.ZipFile(tmp_path / "old.pt2", "w") as old:
        for name in new.namelist():
            old.writestr(name, re.sub(rb'"major": ?\d+', b'"major": 3', new.read(name)))
    with pytest.raises(BuildError, match=r"(?s)saved by another release of PyTorch.*Export and save the model again"):
        load_source(str(tmp_path / "old.pt2"))

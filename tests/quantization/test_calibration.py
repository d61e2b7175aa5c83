"""`--calibrate`: the statistics equal those that hooks see in eager, from data in any form."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import toolchain
from tests.frontend.architectures import small_model
from tests.generation.conftest import tokenizer  # noqa: F401
from toolchain.artifact import members
from toolchain.compiler.accuracy.choice import Choice, Subject
from toolchain.compiler.accuracy.statistics import decode_statistics, encode_statistics
from toolchain.compiler.driver import choose_backend
from toolchain.compiler.export.functions import export_functions
from toolchain.compiler.frontend.functions import import_functions
from toolchain.compiler.options import no_progress, options_from
from toolchain.compiler.sources.generation.export import export_generation
from toolchain.compiler.sources.generation.load import load_language_model
from toolchain.compiler.sources.generation.tokenizer_files import source_tokenizer
from toolchain.compiler.sources.load import load_functions
from toolchain.errors import BuildError

TEXT = "A compiler turns a model into code.\nIt runs ahead of time.\n\nA profiler says where the time went."


def programs_of(source, dynamic=None, allow_fallback=False):
    return import_functions(export_functions(source, dynamic, no_progress), allow_fallback, False).programs


def calibrated(programs, data, generation=None, tokenizer_json=None):
    """Returns the statistics by weight, with nothing compiled."""
    options = options_from(None, quantize="w8a8", calibrate=data)
    target, subject = choose_backend("cpu", options).target, Subject(lambda: tokenizer_json)
    statistics = Choice(programs, target, options, generation, subject, no_progress).request.statistics
    return {weight: one for (weight, _), one in statistics.items()}


def seen_in_eager(module, run, prefix=""):
    """Returns the rows that reach each layer."""
    rows = {}

    def record(name, layer, args):
        x = args[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else args[0]
        rows.setdefault(f"{prefix}{name}.weight", []).append(x.flatten(0, -2).float())

    layers = [(name, one) for name, one in module.named_modules() if isinstance(one, nn.Linear | nn.Conv2d)]
    hooks = [one.register_forward_pre_hook(lambda *given, name=name: record(name, *given)) for name, one in layers]
    with torch.no_grad():
        run()
    for hook in hooks:
        hook.remove()
    return {name: torch.cat(parts) for name, parts in rows.items()}


def assert_statistics(statistics, rows):
    assert statistics.keys() == rows.keys()
    for name, x in rows.items():
        got = statistics[name]
        wanted = x.amin(0), x.amax(0), x.square().mean(0)
        torch.testing.assert_close((got.least, got.greatest, got.mean_square), wanted, rtol=1e-4, atol=1e-5)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x, gain):
        return self.second(self.first(x).relu() * gain)


@pytest.fixture(scope="module")
def pair():
    torch.manual_seed(0)
    net, x, gain = Pair().eval(), torch.randn(12, 64), torch.rand(12, 1)
    return programs_of((net, (x[:4], gain[:4]))), x, gain, seen_in_eager(net, lambda: net(x, gain))


def saved(save):
    def write(folder, x, gain):
        save(path := folder / "data", x, gain)
        return next(folder.glob(f"{path.name}*"))

    return write


def batches(x, gain):
    return list(zip(x.split(4), gain.split(4)))


FORMS = {
    "npz of rows": saved(lambda path, x, gain: np.savez(path, gain=gain, x=x)),
    "npz by position": saved(lambda path, x, gain: np.savez_compressed(path, x, gain)),
    "npz in float64 and Fortran order": saved(
        lambda path, x, gain: np.savez(path, x=np.asfortranarray(x.double()), gain=gain.numpy().astype(">f8"))
    ),
    "npz of stacked calls": saved(lambda path, x, gain: np.savez(path, x=x.view(3, 4, 64), gain=gain.view(3, 4, 1))),
    "stacked calls of a larger batch": lambda _, x, gain: {"x": x[None], "gain": gain[None]},
    "safetensors": saved(lambda path, x, gain: safetensors.torch.save_file({"x": x, "gain": gain}, path)),
    "a saved list of tuples": saved(lambda path, x, gain: torch.save(batches(x, gain), path)),
    "a saved list of args and kwargs": saved(
        lambda path, x, gain: torch.save([((a,), {"gain": b}) for a, b in batches(x, gain)], path)
    ),
    "JSON calls": saved(
        lambda path, x, gain: path.write_text(
            json.dumps([{"x": a.tolist(), "gain": b.tolist()} for a, b in batches(x, gain)])
        )
    ),
    "a generator": lambda _, x, gain: ({"x": a, "gain": b} for a, b in batches(x, gain)),
    "a data loader": lambda _, x, gain: torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, gain), 4),
    "a data set": lambda _, x, gain: torch.utils.data.TensorDataset(x, gain),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_eagers_statistics(pair, form, tmp_path):
    programs, x, gain, rows = pair
    assert_statistics(calibrated(programs, FORMS[form](tmp_path, x, gain)), rows)


def test_a_short_last_batch_is_filled_with_real_rows(pair):
    programs, x, gain, _ = pair
    statistics = calibrated(programs, {"x": x[:6] + 10, "gain": gain[:6]})
    torch.testing.assert_close(statistics["first.weight"].least, x[:6].amin(0) + 10)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": np.zeros((8, 63)), "gain": np.zeros((8, 1))}, r"x\[8, 63\].*takes x\[4, 64\].*first dimension"),
        ({"x": np.zeros((8, 64)), "gain": np.zeros((7, 1))}, r"gain\[7, 1\]"),
        ({"x": np.zeros((0, 64)), "gain": np.zeros((0, 1))}, r"x\[0, 64\]"),
        ({"x": np.zeros((4, 64))}, "lack 'gain'"),
        ({"x": np.zeros((4, 64)), "gain": np.zeros((4, 1)), "labels": np.zeros(4)}, "unknown 'labels'"),
        ({"x": np.full((4, 64), np.nan), "gain": np.zeros((4, 1))}, r"'x' has nan at \[0, 0\]"),
        ({"x": np.full((4, 64), 1j), "gain": np.zeros((4, 1))}, "does not fit float32"),
        ({"x": np.full((4, 64), "a"), "gain": np.zeros((4, 1))}, "not numbers"),
        (
            {"x": np.full((4, 64), 3e30), "gain": np.full((4, 1), 3e30)},
            r"infinity reaches .*second.weight.*self.second",
        ),
        ([(np.zeros((4, 64)), np.zeros((4, 1))), (np.zeros((4, 64)),), ()], "call 2 of 3.*lack 'gain'"),
        ([], "no calls"),
        (["some text"], "no tokenizer"),
        ("missing.npz", "missing.npz does not exist"),
        (".", "is a folder"),
        (3, "a file, or an iterable"),
    ],
)
def test_bad_data_is_refused(pair, data, message):
    with pytest.raises(BuildError, match=message):
        calibrated(pair[0], data)


@pytest.mark.parametrize(("name", "data", "message"), [("a.npz", b"PK\3\4cut", "a.npz"), ("a.txt", b"", "is empty")])
def test_bad_files_are_refused(pair, tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(BuildError, match=f"--calibrate.*{message}"):
        calibrated(pair[0], tmp_path / name)


def test_images_of_several_sizes_reach_a_convolution_with_a_folded_norm():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3)).eval()
    net[1].running_var.uniform_(0.5, 2)
    images = [torch.randn(3, 8, width) for width in (7, 9, 12)]
    programs = programs_of((net, (images[0][None],)), ({3: torch.export.Dim("width", min=6, max=16)},))
    rows = seen_in_eager(net, lambda: [net(image[None]) for image in images])
    assert_statistics(calibrated(programs, images), rows)
    with pytest.raises(BuildError, match=r"width .*6.*16"):
        calibrated(programs, [torch.randn(3, 8, 17)])


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.taken, self.never, self.looped = (nn.Linear(64, 64) for _ in range(3))
        self.register_buffer("total", torch.zeros(2, 64))

    def forward(self, x):
        self.total.add_(x)
        x = torch.cond(x.abs().sum() >= 0, lambda x: self.taken(x), lambda x: self.never(x), (self.total.clone(),))
        start = torch.zeros((), dtype=torch.int64)
        return torch.while_loop(lambda k, x: k < 3, lambda k, x: (k + 1, self.looped(x)), (start, x))[1]


def test_branches_loops_and_state_are_followed():
    torch.manual_seed(0)
    net, xs = Flow().eval().requires_grad_(False), torch.randn(3, 2, 64)
    with pytest.warns(UserWarning, match="does not reach never"):
        statistics = calibrated(programs_of((net, (xs[0],))), xs)

    def run():
        for total in xs.cumsum(0):
            net.looped(net.looped(net.looped(net.taken(total))))

    assert_statistics(statistics, seen_in_eager(net, run))


def test_each_function_takes_its_own_data(pair):
    net, x = Pair().eval(), pair[1]
    programs = programs_of({"one": (lambda x: net.first(x), (x[:4],)), "two": (lambda y: net.second(y), (x[:2],))})
    rows = seen_in_eager(net, lambda: (net.first(x), net.second(2 * x)), "net.")
    for data in ({"one": iter(x.split(4)), "two": 2 * x}, {"one.x": x, "two.y": 2 * x}):
        statistics = calibrated(programs, data)
        assert_statistics({f"net.{name.removeprefix('net.')}": one for name, one in statistics.items()}, rows)
    with pytest.raises(BuildError, match="'three' names none of the functions"):
        calibrated(programs, {"one": x, "three": x})


def test_statistics_survive_the_artifact(pair):
    statistics = {(name, 64): one for name, one in calibrated(pair[0], {"x": pair[1], "gain": pair[2]}).items()}
    statistics["twin", 64] = statistics["first.weight", 64]
    stored = decode_statistics(encode_statistics(statistics))
    assert_statistics({name: one for (name, _), one in stored.items()}, pair[3] | {"twin": pair[3]["first.weight"]})


def test_text_calibrates_an_encoder(tmp_path):
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "model", "time", "."]
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    eager = transformers.BertModel(transformers.BertConfig(vocab_size=len(words), **sizes)).eval()
    eager.save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    (tmp_path / "text.txt").write_text(TEXT.replace("\n", "\r\n"), "utf-8-sig")
    source = f"hf:{tmp_path}"
    programs = programs_of(load_functions(source, ["input_ids=1x24:int64"]))
    encode = transformers.AutoTokenizer.from_pretrained(tmp_path)
    batch = encode(TEXT.split("\n\n"), padding="max_length", max_length=24, return_tensors="pt")
    rows = seen_in_eager(eager, lambda: eager(**batch))
    assert_statistics(calibrated(programs, tmp_path / "text.txt", None, source_tokenizer(source)), rows)
    assert_statistics(calibrated(programs, batch), rows)


def test_text_or_tokens_calibrate_generation(tokenizer, tmp_path):  # noqa: F811
    eager = small_model("LlamaForCausalLM", {"vocab_size": 258, "num_hidden_layers": 1})
    loaded = load_language_model(toolchain.generation.LanguageModel(eager, tokenizer=tokenizer), 128, 1, None)
    exported = export_generation(loaded.model, 128, 1, None)
    programs, ids = programs_of(exported.programs), tokenizer(TEXT, return_tensors="pt").input_ids
    (tmp_path / "text").write_text(TEXT)
    rows = seen_in_eager(eager, lambda: eager(ids))
    del rows["lm_head.weight"]  # it sees only the last token of each call
    for data in (tmp_path / "text", {"input_ids": ids}, ids.tolist()):
        statistics = calibrated(programs, data, exported.description, exported.files[members.TOKENIZER])
        del statistics["lm_head.weight"]
        assert_statistics(statistics, rows)
    with pytest.raises(BuildError, match="258 is no token"):
        calibrated(programs, [[1, 258]], exported.description)

"""`hf:` sources, on tiny models in local folders."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import toolchain
from tests.frontend.sources import load_model, load_source
from toolchain.compiler.sources.huggingface import checkpoint
from toolchain.compiler.sources.huggingface.images import image_size
from toolchain.compiler.sources.huggingface.repository import Repository
from toolchain.errors import BuildError

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 32}
DYNAMIC = ["input_ids:0=batch:1..8", "input_ids:1=seq:1..64"]
IDS = torch.tensor([[5, 6, 7, 8, 9], [10, 11, 12, 13, 14], [15, 16, 17, 18, 19]])
MASK = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
TYPES = torch.tensor([[0, 0, 1, 1, 1]] * 3)


def saved(folder, kind, tokenizer=False, **settings):
    torch.manual_seed(0)
    model = kind(kind.config_class(**SMALL, initializer_range=0.5, **settings)).eval()
    model.save_pretrained(folder)
    if tokenizer:
        (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"]))
        write(folder / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer"})
    return model


def write(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def configure(folder, **settings):
    write(folder / "config.json", json.loads((folder / "config.json").read_text()) | settings)


def drop_weights(folder, part):
    weights = load_file(folder / "model.safetensors")
    save_file({name: x for name, x in weights.items() if part not in name}, folder / "model.safetensors")


def add_steps(folder, *steps):
    """Each step is (type, settings, weights)."""
    entries = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, settings, weights in steps:
        path = f"{len(entries)}_{kind}"
        entries.append({"path": path, "type": f"sentence_transformers.models.{kind}"})
        if settings:
            write(folder / path / "config.json", settings)
        if weights:
            save_file(weights, folder / path / "model.safetensors")
    write(folder / "modules.json", entries)


def eager(folder):
    return load_model(f"hf:{folder}")[0]


@pytest.mark.parametrize(("kind", "default"), [("BertForSequenceClassification", 0), ("GPT2LMHeadModel", -1)])
def test_token_types_come_last_and_may_be_left_out(tmp_path, kind, default):
    original = saved(tmp_path, getattr(transformers, kind), tokenizer=True)
    model = toolchain.load(toolchain.build(load_source(f"hf:{tmp_path}", [], DYNAMIC), tmp_path / "m.tc"))
    assert [(port.name, port.optional, port.default) for port in model.manifest.inputs] == [
        ("input_ids", False, 0),
        ("attention_mask", False, 0),
        ("token_type_ids", True, default),
    ]
    for more in ({}, {"token_type_ids": TYPES}):
        expected = original(IDS, attention_mask=MASK, **more).logits
        torch.testing.assert_close(model(IDS, MASK, **more)["logits"][:2], expected[:2], atol=1e-4, rtol=1e-4)


def test_an_input_that_the_model_ignores_is_taken_too(tmp_path):
    original = saved(tmp_path, transformers.DistilBertModel, tokenizer=True, hidden_dim=8)
    outputs = eager(tmp_path)(input_ids=IDS, attention_mask=MASK, token_type_ids=TYPES)
    torch.testing.assert_close(outputs["last_hidden_state"], original(IDS, MASK).last_hidden_state)


def test_every_pooling_mode(tmp_path):
    rows = [row[kept == 1] for row, kept in zip(saved(tmp_path, transformers.BertModel)(IDS, MASK)[0], MASK)]

    def weighted(x):
        weights = torch.arange(1.0, len(x) + 1)
        return weights @ x / weights.sum()

    modes = {
        "cls_token": lambda x: x[0],
        "max_tokens": lambda x: x.amax(0),
        "mean_tokens": lambda x: x.mean(0),
        "mean_sqrt_len_tokens": lambda x: x.sum(0) / len(x) ** 0.5,
        "weightedmean_tokens": weighted,
        "lasttoken": lambda x: x[-1],
    }
    add_steps(tmp_path, ("Pooling", {f"pooling_mode_{mode}": True for mode in reversed(modes)}, None))
    expected = torch.stack([torch.cat([pool(row) for pool in modes.values()]) for row in rows])
    model = toolchain.load(toolchain.build(load_source(f"hf:{tmp_path}", [], DYNAMIC), tmp_path / "m.tc"))
    ports = [(port.name, port.optional) for port in model.manifest.outputs]
    assert ports == [("last_hidden_state", False), ("pooler_output", False), ("sentence_embedding", True)]
    torch.testing.assert_close(model(IDS, MASK)["sentence_embedding"], expected, atol=1e-4, rtol=1e-4)


def test_the_steps_after_pooling(tmp_path):
    first = saved(tmp_path, transformers.BertModel)(IDS[:2], MASK[:2])[0][:, 0]
    weight, bias, scale = torch.randn(6, 8), torch.randn(6), torch.randn(6)
    dense = {"in_features": 8, "out_features": 6, "activation_function": "torch.nn.modules.activation.GELU"}
    add_steps(
        tmp_path,
        ("Pooling", {"pooling_mode": "cls"}, None),
        ("Dense", dense, {"linear.weight": weight, "linear.bias": bias}),
        ("Dropout", {"dropout": 0.5}, None),
        ("LayerNorm", {"dimension": 6}, {"norm.weight": scale, "norm.bias": bias.clone()}),
        ("Normalize", None, None),
    )
    write(tmp_path / "config_sentence_transformers.json", {"truncate_dim": 4})
    expected = F.normalize(F.layer_norm(F.gelu(F.linear(first, weight, bias)), [6], scale, bias))[:, :4]
    torch.testing.assert_close(eager(tmp_path)(IDS[:2], MASK[:2])["sentence_embedding"], expected)


def test_a_sentence_model_keeps_a_head_that_it_holds(tmp_path):
    original = saved(tmp_path, transformers.BertForMaskedLM)
    add_steps(tmp_path, ("Pooling", {"pooling_mode": "cls"}, None))
    outputs = eager(tmp_path)(IDS[:2], MASK[:2])
    assert list(outputs) == ["logits", "sentence_embedding"]
    torch.testing.assert_close(outputs["sentence_embedding"], original.bert(IDS[:2], MASK[:2])[0][:, 0])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (("LSTM", {"hidden_dim": 4}, None), "has the module sentence_transformers.models.LSTM"),
        (("Pooling", {"pooling_mode": "median"}, None), "pooling mode 'median'"),
        (("Pooling", None, None), "lacks 2_Pooling/config.json"),
        (("Dense", {"in_features": 8, "out_features": 2}, None), "has no 2_Dense/model.safetensors"),
        (("Dense", {"in_features": 8, "out_features": 2}, {"linear.weight": torch.ones(2, 8)}), "linear.bias"),
        (("Dense", {"in_features": 8, "out_features": 2, "activation_function": "mine.Act"}, None), "mine.Act"),
    ],
)
def test_a_step_that_cannot_be_followed_is_refused(tmp_path, step, message):
    saved(tmp_path, transformers.BertModel)
    add_steps(tmp_path, ("Pooling", {"pooling_mode": "mean"}, None), step)
    with pytest.raises(BuildError, match=message):
        eager(tmp_path)


def test_a_head_or_pooler_that_the_checkpoint_lacks_is_left_out(tmp_path):
    original = saved(tmp_path, transformers.BertModel)
    configure(tmp_path, architectures=["BertForMaskedLM"])
    with pytest.warns(UserWarning, match="Building the BertModel that it holds"):
        torch.testing.assert_close(eager(tmp_path)(IDS, MASK), dict(original(IDS, MASK)))
    configure(tmp_path, architectures=["BertModel"])
    drop_weights(tmp_path, "pooler")
    assert list(eager(tmp_path)(IDS, MASK)) == ["last_hidden_state"]


@pytest.mark.parametrize("part", ["classifier.bias", "pooler.dense.weight", "layer.0.output.dense.weight"])
def test_any_other_missing_weight_is_refused(tmp_path, part):
    saved(tmp_path, transformers.BertForSequenceClassification)
    drop_weights(tmp_path, part)
    with pytest.raises(BuildError, match=f"would be random: .*{part}"):
        load_source(f"hf:{tmp_path}")


def test_a_missing_weight_that_reaches_no_output_is_harmless(tmp_path):
    layers = {"conv_dim": [8], "conv_stride": [5], "conv_kernel": [10], "num_conv_pos_embedding_groups": 2}
    saved(tmp_path, transformers.Wav2Vec2Model, **layers)
    drop_weights(tmp_path, "masked_spec_embed")
    assert load_source(f"hf:{tmp_path}", ["input_values=1x100"]).example_inputs[0][0].shape == (1, 100)


@pytest.mark.parametrize("kind", ["BertForSequenceClassification", "GPT2LMHeadModel"])
def test_a_head_is_never_dropped_for_want_of_its_name(tmp_path, kind):
    saved(tmp_path, getattr(transformers, kind))
    configure(tmp_path, architectures=None)
    with pytest.raises(BuildError, match=f"has no `architectures`.*{kind}"):
        eager(tmp_path)
    configure(tmp_path, architectures=["MyOwnModel"])
    with pytest.raises(BuildError, match="is a MyOwnModel, which transformers"):
        eager(tmp_path)


@pytest.mark.parametrize(("labels", "kind"), [(1000, "TimmWrapperForImageClassification"), (0, "TimmWrapperModel")])
def test_a_timm_model_keeps_its_head_though_it_names_no_class(monkeypatch, labels, kind):
    """The configuration is made up and nothing is loaded, since both would need the timm package."""
    config = SimpleNamespace(model_type="timm_wrapper", architectures=None, num_labels=labels)
    monkeypatch.setattr(checkpoint, "_config", lambda repository: config)
    monkeypatch.setattr(checkpoint, "_load", lambda model_class, repository, dtype: model_class.__name__)
    assert checkpoint.load_published(Repository("timm/any"), torch.float32) == kind


def test_a_base_model_needs_no_name_and_gets_no_kernel_from_elsewhere(tmp_path):
    original = saved(tmp_path, transformers.BertModel)
    configure(tmp_path, architectures=None, attn_implementation="flash_attention_2")
    torch.testing.assert_close(eager(tmp_path)(IDS, MASK), dict(original(IDS, MASK)))


def test_a_release_that_can_run_a_models_code_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.__version__", "5.2.0")
    with pytest.raises(BuildError, match=r"pip install 'transformers>=5\.5'"):
        eager(tmp_path)


def test_damage_is_the_checkpoints_fault(tmp_path):
    saved(tmp_path / "whole", transformers.BertModel)
    weights = (tmp_path / "whole" / "model.safetensors").read_bytes()
    damages = [
        ("model.safetensors", weights[:-100]),
        ("model.safetensors", b"version https://git-lfs"),
        ("pytorch_model.bin", b"not a pickle"),
        ("config.json", b"[]"),
        ("config.json", b'{"model_type": "bert", "hidden_size": 12, "num_hidden_layers": 0, "vocab_size": 32}'),
        ("modules.json", b"[{"),
    ]
    for k, (name, data) in enumerate(damages):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(k))
        if name.endswith(".bin"):
            (folder / "model.safetensors").unlink()
        (folder / name).write_bytes(data)
        with pytest.raises(BuildError, match=r"could not be loaded|does not agree with its config|not valid JSON"):
            eager(folder)


def test_revisions(tmp_path):
    assert Repository.parse("org/name@refs/pr/1") == Repository("org/name", "refs/pr/1")
    write(tmp_path / "a@b" / "config.json", {})
    assert Repository.parse(f"{tmp_path}/a@b") == Repository(f"{tmp_path}/a@b")
    for text, message in ((f"{tmp_path}@main", "only a model on the hub"), ("org/name@", "expected NAME@REVISION")):
        with pytest.raises(BuildError, match=message):
            Repository.parse(text)


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({"size": 48}, (48, 48)),
        ({"size": {"shortest_edge": 40, "longest_edge": 64}}, (40, 40)),
        ({"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 36}}, (32, 36)),
        ({"size": {"height": 8, "width": 9}, "crop_size": 4, "do_center_crop": False}, (8, 9)),
        ({"size": {"longest_edge": 40}, "do_pad": True, "pad_size": {"height": 64, "width": 64}}, (64, 64)),
        ({"size": 48, "do_resize": False}, None),
    ],
)
def test_image_sizes(settings, size):
    assert image_size(settings) == size


def test_the_image_size_is_read_from_processor_config(tmp_path):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1])
    transformers.ResNetModel(config).save_pretrained(tmp_path)
    write(tmp_path / "processor_config.json", {"image_processor": {"size": {"shortest_edge": 40}}})
    assert load_model(f"hf:{tmp_path}")[1][0].shape == (1, 3, 40, 40)

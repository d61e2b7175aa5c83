"""`Model.generate`, `tc generate` and the C sample, on one small Llama with a tokenizer."""

import json
import subprocess
import sys
import zipfile
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

import toolchain
from tests.frontend.architectures import small_model
from tests.generation.architectures import ARCHITECTURES, greedy_tokens
from tests.generation.conftest import CONTEXT
from tests.runtime.test_c_interface import compile_c, output_of
from tests.support import ROOT, compiled
from toolchain.artifact.reader import Artifact
from toolchain.artifact.writer import ArtifactWriter
from toolchain.errors import BuildError, InputError, RunError
from toolchain.runtime.generation.text import TextStream

PROMPT = [7, 99, 120, 5]


def ids(length):
    return torch.randint(50, 250, (length,), generator=torch.Generator().manual_seed(length)).tolist()


def test_each_prompt_of_a_batch_gives_what_it_gives_alone(model, eager):
    prompts = [ids(length) for length in (3, 530, 1, 64, 513, 17)]
    wanted = [greedy_tokens(eager, prompt, 40) for prompt in prompts]
    assert len(set(map(len, wanted))) > 2  # they stop at different steps
    done = model.generate(prompts, 40)
    assert done.tokens == wanted == [model.generate(prompt, 40).tokens[0] for prompt in prompts]
    assert done.ended_by == ["stop_token" if own[-1] in (1, *range(40, 50)) else "max_new_tokens" for own in wanted]
    assert done.prompt_tokens == list(map(len, prompts))


def test_a_full_context_ends_only_its_own_text(model, eager):
    prompts = [ids(CONTEXT - 2), ids(CONTEXT), PROMPT]
    done = model.generate(prompts, 9, ignore_eos=True)
    assert done.ended_by == ["context", "context", "max_new_tokens"]
    assert done.tokens == [greedy_tokens(eager, own, n, eos_token_id=None) for own, n in zip(prompts, (3, 1, 9))]


@pytest.mark.parametrize("form", [tuple, np.array, torch.tensor, lambda x: torch.tensor([x]), lambda x: [np.array(x)]])
def test_ids_come_in_any_form(model, form):
    assert model.generate(form(PROMPT)).tokens == model.generate(PROMPT).tokens


def test_text_is_streamed_in_whole_characters(model, eager, tokenizer):
    texts, pieces = ["naïve café ☕", "x"], [[], []]
    done = model.generate(texts, 120, 1.0, True, on_text=lambda row, piece: pieces[row].append(piece))
    assert done.text == tokenizer.batch_decode(done.tokens, skip_special_tokens=True) == list(map("".join, pieces))
    assert len(pieces[0]) > 20
    assert model.generate(texts[0]).tokens == [greedy_tokens(eager, tokenizer(texts[0]).input_ids, 20)]


def test_a_long_run_of_byte_tokens_is_streamed_whole():
    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "▁a"]
    tokenizer = transformers.LlamaTokenizer(vocab={name: k for k, name in enumerate(names)}, merges=[("▁", "a")])
    stream, text = TextStream(tokenizer), "a 你好世界你好世界  a 😀é"
    assert "".join(map(stream.add, tokenizer(text, add_special_tokens=False).input_ids)) + stream.rest() == text


def test_a_text_cannot_start_inside_another(model):
    with pytest.raises(RunError, match="new_instance"):
        model.generate("abc", 40, on_text=lambda row, piece: model.generate(PROMPT))
    assert model.generate(PROMPT, 1).tokens


def test_a_chat_is_rendered_as_transformers_does(model, tokenizer):
    messages = [{"role": "user", "content": 'é "{{ 7 * 7 }}" <b>'}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    for done in (model.generate(messages), model.generate(messages[0]["content"], chat=True)):
        assert (done.prompt_tokens, done.tokens) == ([len(prompt)], model.generate(prompt).tokens)
    with pytest.raises(InputError, match="no tools here"):
        model.generate([{"role": "tool", "content": ""}])


def test_a_chat_template_cannot_reach_python(path, tmp_path):
    template = {"template": "{{ raise_exception.__globals__.keys() }}", "special_tokens": {}}
    with Artifact(path) as artifact, ArtifactWriter(tmp_path / "m.tc") as writer:
        writer.add_aligned("weights.bin", [artifact.read("weights.bin")])
        for name in artifact.members.keys() - {"weights.bin", "checksums.json"}:
            writer.add(name, json.dumps(template).encode() if name == "chat_template.json" else artifact.read(name))
    with pytest.raises(InputError, match="unsafe"):
        toolchain.load(tmp_path / "m.tc").generate("a", chat=True)


@pytest.mark.parametrize("options", [{}, {"top_k": 5}, {"top_p": 0.6}, {"top_k": 20, "top_p": 0.5}])
def test_draws_follow_the_distribution_that_transformers_gives(model, eager, options):
    scores = eager(torch.tensor([PROMPT])).logits[:, -1].detach() / 0.7
    scores = transformers.TopKLogitsWarper(options.get("top_k", 1000))(None, scores)
    wanted = transformers.TopPLogitsWarper(options.get("top_p", 1.0))(None, scores).softmax(-1)[0]
    counts = Counter(own[0] for own in model.generate([PROMPT] * 2000, 1, 0.7, seed=3, **options).tokens)
    seen = torch.tensor([counts[token] for token in range(len(wanted))])
    assert not seen[wanted == 0].any()
    assert ((seen - 2000 * wanted).abs() <= 4.5 * (2000 * wanted).sqrt() + 2).all()


def test_a_seed_repeats_a_text(model):
    first, second, other = (model.generate(PROMPT, 30, 1.0, True, seed=seed).tokens for seed in (1, 1, 2))
    assert first == second != other
    greedy = model.generate(PROMPT).tokens
    assert model.generate(PROMPT, temperature=1e-45).tokens == model.generate(PROMPT, 20, 5.0, top_k=1).tokens == greedy


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (ids(CONTEXT + 1), {}, "601 tokens, but the context holds 600.*--context"),
        pytest.param("word " * 4_000_000, {}, "20000000 characters", id="huge"),
        ([], {}, "empty"),
        ([3, 258], {}, "258 is no token"),
        ([3, -1], {}, "-1 is no token"),
        ([1.5], {}, "holds 1.5"),
        (b"bytes", {}, "not a bytes"),
        pytest.param("a\udcff", {}, "not valid Unicode", id="surrogate"),
        (PROMPT, {"chat": True}, "not token ids"),
        (PROMPT, {"audio": "a.wav"}, "not sound"),
        (PROMPT, {"temperature": float("nan")}, "temperature"),
        (PROMPT, {"top_p": 0}, "top_p"),
        (PROMPT, {"max_new_tokens": -1}, "max_new_tokens"),
    ],
)
def test_bad_input_is_refused(model, prompt, options, message):
    with pytest.raises(InputError, match=message):
        model.generate(prompt, **options)
    assert model.generate(PROMPT, 0).tokens == [[]]


def test_other_artifacts_and_options_say_what_generation_needs(tmp_path, eager):
    with pytest.raises(RunError, match="--task generate"):
        compiled(torch.neg, torch.ones(1)).generate("a")
    with pytest.raises(BuildError, match="go with --task generate"):
        toolchain.build("m.py", tmp_path / "m.tc", context=8)
    with pytest.raises(BuildError, match="no example inputs"):
        toolchain.build((eager, ()), tmp_path / "m.tc", task="generate")


def test_the_command_streams_with_no_pytorch(path, model):
    script = "import sys; sys.modules.update(torch=None, transformers=None)\n"
    script += "from toolchain.cli.main import main; main()"
    command = [sys.executable, "-c", script, "generate", "-", path, "--chat", "--max-tokens", "9"]
    printed = subprocess.run(command, input="\ufeffhé".encode(), capture_output=True, check=True).stdout
    assert printed.decode() == model.generate("hé", 9, chat=True).text[0] + "\n"


def test_a_reader_that_stops_early_causes_no_message(path):
    command = [sys.executable, "-m", "toolchain", "generate", "abc", path, "--max-tokens", "40", "--ignore-eos"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_the_profile_covers_each_function_of_a_real_generation(tc, path, model):
    arguments = ("generate", "7, 99,120 5", path, "--ids", "--max-tokens", "6", "--ignore-eos", "--profile")
    result = tc.json(*arguments)
    assert result["tokens"] == model.generate(PROMPT, 6, ignore_eos=True).tokens
    assert min(result[name] for name in ("tokens_per_second", "prompt_tokens_per_second", "first_token_seconds")) > 0
    assert {one["name"]: one["calls"] for one in result["functions"]} == {"prefill": 1, "decode": 5, "greedy": 6}
    for function in result["functions"]:
        assert {launch["calls"] for launch in function["launches"]} == {function["calls"]}
        assert sum(line["time_us"] for line in function["lines"]) == pytest.approx(function["time_us"])
    printed = tc(*arguments).stdout
    assert "modeling_llama.py:" in printed and "first token" in printed


def test_the_other_commands_take_the_artifact(tc, path, tmp_path):
    assert tc.json("provenance", "model.layers.1.mlp", path)["launches"]
    assert tc.json("run", path, "--function", "decode", "--profile", "--runs", "3")["launches"]
    assert tc.json("diff", path, path)["causes"] == []
    assert tc.json("inspect", path)["findings"] == []
    assert toolchain.report(path, tmp_path / "report.html").stat().st_size


def test_verify_compares_the_logits(tc, source, path):
    assert len(tc.json("verify", source, path)["trials"]) == 4
    other = small_model("LlamaForCausalLM", {"vocab_size": 258, "rope_theta": 500.0})
    result = toolchain.verify(other, path, trials=0)
    assert not result.passed
    assert [output.name.partition(", logits")[0] for output in result.trials[0].outputs] == ["row 0", "row 1"]


def test_the_c_sample(path, model, tmp_path):
    with zipfile.ZipFile(path) as archive:
        archive.extractall(tmp_path)
    printed = output_of(compile_c(ROOT / "samples/generate.c", tmp_path), tmp_path / "weights.bin", 100, *PROMPT)
    wanted = model.generate(PROMPT, 100).tokens[0]
    assert list(map(int, printed.split())) == wanted and len(wanted) < 100


def test_the_c_sample_refuses_a_model_with_an_encoder(tmp_path):
    eager = small_model("T5ForConditionalGeneration", ARCHITECTURES["T5ForConditionalGeneration"])
    with zipfile.ZipFile(toolchain.build(eager, tmp_path / "m.tc", task="generate", context=32)) as archive:
        archive.extractall(tmp_path)
    program = compile_c(ROOT / "samples/generate.c", tmp_path)
    refused = subprocess.run([program, tmp_path / "weights.bin", "3", "7"], capture_output=True, text=True)
    assert (refused.returncode, refused.stdout) == (2, "") and "no encoder" in refused.stderr

"""Whisper from a WAV file, and the files that people have."""

import struct
from types import SimpleNamespace

import numpy as np
import pytest
import transformers

import toolchain
from tests.frontend.architectures import small_model
from toolchain.artifact.manifest import Speech
from toolchain.errors import InputError
from toolchain.runtime.generation.prompts import PromptReader
from toolchain.runtime.generation.wav import read_wav

RATE = 16000


def tone(rate, seconds=0.5):
    time = np.arange(int(rate * seconds)) / rate
    return 0.5 * np.sin(2 * np.pi * 440 * time) * np.sin(np.pi * time / seconds)


def wav(samples, rate=RATE, kind=1, width=2, channels=1, extensible=False, size=None):
    frames = np.repeat(samples, channels)
    if kind == 3:
        data = frames.astype(f"<f{width}").tobytes()
    else:
        words = (frames * 2**31).astype("<i4").view(np.uint8).reshape(-1, 4)[:, 4 - width :]
        data = (words ^ 128 if width == 1 else words).tobytes()
    frame = channels * width
    header = struct.pack("<HHIIHH", 0xFFFE if extensible else kind, channels, rate, rate * frame, frame, 8 * width)
    header += struct.pack("<HHIH14x", 22, 8 * width, 0, kind) if extensible else b""
    chunks = b"LIST\x03\0\0\0abc\0fmt " + struct.pack("<I", len(header)) + header
    return b"RIFF\0\0\0\0WAVE" + chunks + b"data" + struct.pack("<I", len(data) if size is None else size) + data


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"width": 1},
        {"width": 3, "extensible": True, "channels": 6},
        {"width": 4},
        {"kind": 3, "width": 4, "extensible": True},
        {"kind": 3, "width": 8},
        {"rate": 44100, "channels": 2},
        {"rate": 8000},
        {"size": 0},
        {"size": 0xFFFFFFFF},
    ],
    ids=str,
)
def test_any_plain_wav_file_gives_the_same_sound(tmp_path, options):
    (tmp_path / "a.wav").write_bytes(wav(tone(options.get("rate", RATE)), **options))
    error = np.abs(read_wav(tmp_path / "a.wav", RATE, RATE) - tone(RATE)).max()
    assert error < (1e-2 if options.get("width") == 1 else 2e-4)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not a WAV file"),
        (b"ID3" + bytes(100), "not a WAV file.*ffmpeg"),
        (wav(tone(RATE))[:40], "cut short"),
        (wav(tone(RATE), kind=7, width=1), "compressed"),
        (wav(tone(RATE), channels=0), "damaged"),
        (wav(tone(RATE), rate=0), "0 samples a second"),
        (wav(np.zeros(0)), "no sound"),
        (wav(tone(RATE, 1.5)), "lasts 1.50 s.*at most 1 s"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_refused(tmp_path, data, message):
    (tmp_path / "a.wav").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_wav(tmp_path / "a.wav", RATE, RATE)


def test_whisper_detects_the_language_and_transcribes(tc, device, tmp_path):
    sizes = {
        "max_source_positions": 30,
        "num_mel_bins": 16,
        "begin_suppress_tokens": [7],
        "decoder_start_token_id": 190,
    }
    eager = small_model("WhisperForConditionalGeneration", sizes)
    languages = {"<|en|>": 191, "<|de|>": 192, "<|fr|>": 193}
    settings = {"lang_to_id": languages, "no_timestamps_token_id": 199, "forced_decoder_ids": [[1, None], [2, 195]]}
    vars(eager.generation_config).update(settings, is_multilingual=True, _from_model_config=False)
    path = toolchain.build(eager, tmp_path / "m.tc", task="generate", context=40, batch=2, device=device)
    extractor, sounds = (
        transformers.WhisperFeatureExtractor(16),
        [tone(RATE), np.random.default_rng(0).normal(0, 0.1, 7000)],
    )

    def transcribed(sound):
        features = extractor(sound, sampling_rate=RATE, max_length=9600, return_tensors="pt").input_features
        return eager.generate(features, max_new_tokens=12, return_dict_in_generate=True).sequences[0, 4:].tolist()

    wanted = list(map(transcribed, sounds))
    with toolchain.load(path) as model:
        assert model.generate(audio=sounds, max_new_tokens=12).tokens == wanted
        with pytest.raises(InputError, match="--audio"):
            model.generate([1])
    (tmp_path / "a.wav").write_bytes(wav(sounds[0], kind=3, width=4))
    assert tc.json("generate", "--audio", tmp_path / "a.wav", path, "--max-tokens", 12)["tokens"] == wanted[:1]
    assert toolchain.verify(eager, path, trials=0).passed


def test_earlier_text_starts_with_one_space():
    generation = SimpleNamespace(context=40, start_tokens=(1,), speech=Speech(RATE, 100, (), 2))
    text = SimpleNamespace(encode=lambda text, add_special_tokens: list(text.encode()))
    reader = PromptReader(SimpleNamespace(functions=()), generation, text)
    for given in ("Hi", " Hi\n"):
        assert reader.read(given, False, np.zeros(9))[0].tokens == [2, *b" Hi", 1]
    with pytest.raises(InputError, match="no samples"):
        reader.read(None, False, [])

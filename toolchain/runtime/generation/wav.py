"""Reads a WAV file as one channel at a given rate. Python's `wave` reads neither floats nor, in 3.11, 24-bit files."""

import struct
from pathlib import Path

import numpy as np

from toolchain.errors import InputError

_INTEGER, _FLOAT, _EXTENSIBLE = 1, 3, 0xFFFE
_MOST_CHUNKS = 1000
_RATES = range(1000, 768_001)


def read_wav(path: Path, rate: int, most_samples: int) -> np.ndarray:
    def refusal(problem: str) -> InputError:
        return InputError(f"{path} {problem}. Convert it with: ffmpeg -i FILE -ar {rate} -ac 1 -c:a pcm_s16le OUT.wav")

    try:
        data = np.memmap(path, np.uint8, "r") if path.stat().st_size else np.empty(0, np.uint8)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if data[:4].tobytes() not in (b"RIFF", b"RF64") or data[8:12].tobytes() != b"WAVE":
        raise refusal("is not a WAV file")
    chunks = _chunks(data)
    if len(header := chunks.get(b"fmt ", data[:0]).tobytes()) < 16 or b"data" not in chunks:
        raise refusal("is cut short or damaged: it lacks its format or its samples")
    kind, channels, own_rate, _, frame_bytes, _ = struct.unpack_from("<HHIIHH", header)
    kind = int.from_bytes(header[24:26], "little") if kind == _EXTENSIBLE else kind
    width = frame_bytes // channels if channels and frame_bytes % channels == 0 else 0
    if (kind, width) not in ((_FLOAT, 4), (_FLOAT, 8), *((_INTEGER, n) for n in (1, 2, 3, 4))):
        raise refusal(f"is compressed or damaged (format {kind}), and tc reads integer and floating-point samples")
    if own_rate not in _RATES:
        raise refusal(f"has {own_rate} samples a second")
    frames = len(chunks[b"data"]) // frame_bytes
    if not frames:
        raise InputError(f"{path} holds no sound")
    check_length(str(path), frames * rate // own_rate, rate, most_samples)
    samples = _samples(chunks[b"data"][: frames * frame_bytes], kind, width).reshape(frames, channels).mean(1)
    return _resampled(samples, own_rate, rate)[:most_samples].astype(np.float32)


def check_length(name: str, samples: int, rate: int, most: int) -> None:
    if samples > most:
        raise InputError(
            f"{name} lasts {samples / rate:.2f} s, and the model hears at most {most / rate:g} s: split it"
        )


def _chunks(data: np.ndarray) -> dict[bytes, np.ndarray]:
    chunks: dict[bytes, np.ndarray] = {}
    start = 12
    for _ in range(_MOST_CHUNKS):
        if start + 8 > len(data):
            break
        name, size = struct.unpack("<4sI", data[start : start + 8].tobytes())
        if name == b"data" and not size:  # a writer that streams leaves the size open
            size = len(data)
        chunks.setdefault(name, data[start + 8 : start + 8 + size])
        start += 8 + size + size % 2
    return chunks


def _samples(raw: np.ndarray, kind: int, width: int) -> np.ndarray:
    if kind == _FLOAT:
        return np.frombuffer(raw.tobytes(), f"<f{width}").astype(np.float64)
    if width == 1:
        return (raw.astype(np.float64) - 128) / 128
    words = np.zeros((len(raw) // width, 4), np.uint8)
    words[:, 4 - width :] = raw.reshape(-1, width)
    return words.view("<i4")[:, 0] / 2**31


def _resampled(samples: np.ndarray, rate: int, new_rate: int) -> np.ndarray:
    """Keeps the frequencies that both rates hold. Padding to whole seconds makes the ratio exact."""
    if rate == new_rate:
        return samples
    seconds = len(samples) // rate + 2
    spectrum = np.fft.rfft(samples, seconds * rate)
    return np.fft.irfft(spectrum, seconds * new_rate)[: max(len(samples) * new_rate // rate, 1)] * new_rate / rate

"""Whisper's log-mel spectrogram, so that an artifact takes the sound itself."""

from typing import Any

import torch
from torch import Tensor, nn

_DECADES = 8.0  # the range that is kept below the loudest value


class LogMel(nn.Module):
    """Computes what a `WhisperFeatureExtractor` does, from float32[1, samples]."""

    window: Tensor
    filters: Tensor

    def __init__(self, extractor: Any, frames: int) -> None:
        super().__init__()
        self.hop, self.samples = extractor.hop_length, frames * extractor.hop_length
        self.rate = extractor.sampling_rate
        self.register_buffer("window", torch.hann_window(extractor.n_fft), persistent=False)
        self.register_buffer("filters", torch.from_numpy(extractor.mel_filters).float(), persistent=False)

    def forward(self, sound: Tensor) -> Tensor:
        spectrum = torch.stft(sound, len(self.window), self.hop, window=self.window, return_complex=True)[..., :-1]
        power = spectrum.real.square() + spectrum.imag.square()
        level = (power.mT @ self.filters).mT.clamp(min=1e-10).log10()
        return (level.maximum(level.amax((1, 2), keepdim=True) - _DECADES) + 4) / 4

"""Fourier transforms, at lengths that reach each of their algorithms."""

import pytest
import torch
from torch import fft
from torch.export import Dim

from tests.support import check


def every_form(x):
    length, z = x.shape[-1], torch.complex(x, x.flip(0) + 1)
    results = (
        fft.fft(z),
        fft.ifft(z),
        fft.rfft(x),
        fft.fft(x),
        fft.ihfft(x),
        fft.irfft(z[..., : length // 2 + 1], length),
    )
    return [result / length**0.5 if k in (0, 2, 3) else result * length**0.5 for k, result in enumerate(results)]


@pytest.mark.parametrize("length", [2, 8, 30, 77, 512, 257, 600])
def test_short_signals(target, length):
    check(every_form, torch.randn(9, length), tolerance=1e-4, **target)


@pytest.mark.parametrize("length", [1031, 16384, 3 * 5**5])
def test_long_signals(target, length):
    check(every_form, torch.randn(1, length), tolerance=1e-4, **target)


def test_columns_and_float64(target):
    def filtered(x):
        return fft.rfft2(x).abs(), fft.irfft2(fft.rfft2(x) * x[..., :33], (32, 64))

    check(filtered, torch.randn(2, 32, 64).double(), **target)


def test_a_transform_is_one_launch_with_its_window_and_its_power(target):
    model = check(
        lambda x, window: fft.rfft(x * window).abs(), torch.randn(20, 64), torch.rand(64), tolerance=1e-4, **target
    )
    assert [launch.kind for launch in model.manifest.launches] == ["fourier"]


def test_a_signal_that_is_not_finite_spoils_no_other(target):
    x = torch.randn(10, 16)
    x[4] = torch.nan
    check(lambda x: fft.rfft(x).real, x, tolerance=1e-4, **target)


def test_dynamic_sizes(target):
    def both_ways(x):
        return fft.rfft(x), fft.fft(x, dim=0)

    check(
        both_ways,
        torch.randn(5, 32),
        more=[(torch.randn(70, 32),)],
        dynamic=[{0: Dim("n", max=99)}],
        tolerance=1e-4,
        **target,
    )

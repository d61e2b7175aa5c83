"""How near a tensor is to the one that eager gives."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float | None  # relative L2, or the fraction of unequal elements; None if the two cannot be compared
    tolerance: float
    passed: bool
    note: str = ""
    nans: int = 0  # in the artifact's tensor


def compare(name: str, got: torch.Tensor, want: Any, tolerance: float) -> Comparison:
    if isinstance(want, bool | int | float):
        want = torch.tensor(want, dtype=got.dtype)
    if not isinstance(want, torch.Tensor):
        return Comparison(name, None, tolerance, False, f"eager gives a {type(want).__name__}")
    got, want = got.cpu(), want.cpu()
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        ours, theirs = (f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in (got, want))
        return Comparison(name, None, tolerance, False, f"it is {ours}, and eager's is {theirs}")
    if not (want.is_floating_point() or want.is_complex()):
        unequal = int((got != want).sum())
        note = f"{unequal} of {want.numel()} elements differ" if unequal else ""
        return Comparison(name, unequal / max(want.numel(), 1), 0.0, not unequal, note)

    got, want = (torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in (got, want))
    got, want = got.double(), want.double()
    nans = int(got.isnan().sum())
    finite = got.isfinite() & want.isfinite()
    if misplaced := int((~finite & (got != want) & ~(got.isnan() & want.isnan())).sum()):
        note = f"NaN or infinity differs from eager's in {misplaced} elements"
        return Comparison(name, None, tolerance, False, note, nans)
    got, want = got[finite], want[finite]
    scale = float(want.abs().max()) if want.numel() else 0.0  # keeps the squares of huge values finite
    error = float(((got - want) / scale).norm() / (want / scale).norm()) if scale else float(got.norm())
    return Comparison(name, error, tolerance, error <= tolerance, f"{nans} NaN, as in eager" if nans else "", nans)

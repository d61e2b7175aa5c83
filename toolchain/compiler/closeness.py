"""How near a tensor is to the one that it should equal. PyTorch is imported only when two are compared."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

if TYPE_CHECKING:
    import torch


class Comparison(msgspec.Struct, frozen=True):
    name: str
    error: float | None  # relative L2, or the fraction of unequal integers; null if the two cannot be compared
    tolerance: float
    passed: bool
    note: str
    nans: int  # in the tensor under test


def compare(got: torch.Tensor, want: object, tolerance: float, name: str = "", per_element: bool = False) -> Comparison:
    """Compares a tensor with eager's value. Integers must be equal, and so must the places of NaN and infinity.

    The error is the relative L2 error. With `per_element` it is the largest error of any element, relative to the
    element's magnitude plus the median magnitude, which finds one wrong element among many.
    """
    import torch

    if isinstance(want, bool | int | float):
        want = torch.tensor(want, dtype=got.dtype)
    if not isinstance(want, torch.Tensor):
        return Comparison(name, None, tolerance, False, f"eager gives a {type(want).__name__}", 0)
    got, want = got.detach(), want.detach().to(got.device)
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return Comparison(name, None, tolerance, False, f"it is {_describe(got)}, and eager's is {_describe(want)}", 0)
    if not (want.is_floating_point() or want.is_complex()):
        unequal = int((got != want).sum())
        note = f"{unequal} of {want.numel()} elements differ" if unequal else ""
        return Comparison(name, unequal / max(want.numel(), 1), 0.0, not unequal, note, 0)

    # A last dimension holds each element's parts: two for a complex number, and one for a real one.
    got, want = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x.unsqueeze(-1) for x in (got, want))
    got, want = got.double(), want.double()
    nans = int(got.isnan().sum())
    finite = got.isfinite() & want.isfinite()
    same = (got == want) | (got.isnan() & want.isnan())
    if misplaced := int((~finite & ~same).sum()):
        note = f"NaN or infinity differs from eager's in {misplaced} elements"
        return Comparison(name, None, tolerance, False, note, nans)
    measure = _largest_error if per_element else _relative_l2
    error = measure(got.where(finite, 0), want.where(finite, 0)) if want.numel() else 0.0
    return Comparison(name, error, tolerance, error <= tolerance, f"{nans} NaN, as in eager" if nans else "", nans)


def _relative_l2(got: torch.Tensor, want: torch.Tensor) -> float:
    scale = float(want.abs().max())  # dividing by it keeps the squares of huge values finite
    if not scale:
        return float(got.norm())
    return float(((got - want) / scale).norm() / (want / scale).norm())


def _largest_error(got: torch.Tensor, want: torch.Tensor) -> float:
    distance, magnitude = _magnitude(got - want), _magnitude(want)
    return float((distance / (magnitude + magnitude.median())).where(distance != 0, 0).max())


def _magnitude(parts: torch.Tensor) -> torch.Tensor:
    return parts[..., 0].hypot(parts[..., 1]) if parts.shape[-1] == 2 else parts[..., 0].abs()


def _describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

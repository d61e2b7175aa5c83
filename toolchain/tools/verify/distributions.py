"""Compares an output of a model that draws random numbers. tc's numbers are not PyTorch's, but their laws are."""

import math

import torch

from toolchain.compiler.closeness import Comparison, compare

SEEDS = 32
_MOST_STANDARD_ERRORS = 6.0
_QUANTILES = (0.1, 0.5, 0.9)


def _summary(x: torch.Tensor) -> torch.Tensor:
    """Returns the number of elements, the share of NaN, and the mean and some quantiles on a logarithmic scale."""
    values = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).flatten().double().cpu()
    # The scale keeps heavy tails from hiding a difference.
    ordered = values.nan_to_num().asinh().sort().values if values.numel() else values.new_zeros(1)
    quantiles = (float(ordered[int(q * len(ordered))]) for q in _QUANTILES)
    return torch.tensor([len(values), float(values.isnan().sum()) / len(ordered), float(ordered.mean()), *quantiles])


class Samples:
    """One output of the artifact and of eager, over many seeds."""

    def __init__(self) -> None:
        self._first: tuple[torch.Tensor, object] | None = None
        self._varies = False
        self._ours: list[torch.Tensor] = []
        self._theirs: list[torch.Tensor] = []

    def add(self, ours: torch.Tensor, theirs: object) -> None:
        theirs = torch.tensor(theirs, dtype=ours.dtype) if isinstance(theirs, bool | int | float) else theirs
        self._first = self._first or (ours, theirs.clone() if isinstance(theirs, torch.Tensor) else theirs)
        if isinstance(theirs, torch.Tensor) and (theirs.dtype, theirs.dim()) == (ours.dtype, ours.dim()):
            self._varies |= not all(compare(x, first, 1e-6).passed for x, first in zip((ours, theirs), self._first))
            self._ours.append(_summary(ours))
            self._theirs.append(_summary(theirs))

    def compare(self, tolerance: float, name: str) -> Comparison:
        """An output that no seed changes is compared by its values, like any other."""
        assert self._first is not None
        if not self._varies:
            return compare(*self._first, tolerance, name)
        ours, theirs = torch.stack(self._ours), torch.stack(self._theirs)
        if bool(theirs.std(0).any()) and not ours.std(0).any() and len(theirs.unique(dim=0)) > SEEDS // 2:
            return Comparison(name, None, _MOST_STANDARD_ERRORS, False, "it is random in eager, but not here", 0)
        noise = ((ours.var(0) + theirs.var(0)) / len(ours)).sqrt() + tolerance * theirs.mean(0).abs()
        error = float(((ours.mean(0) - theirs.mean(0)).abs() / noise).nan_to_num(0, math.inf).max())
        note = f"random: standard errors between the distributions, over {len(ours)} seeds"
        return Comparison(name, error, _MOST_STANDARD_ERRORS, error <= _MOST_STANDARD_ERRORS, note, 0)

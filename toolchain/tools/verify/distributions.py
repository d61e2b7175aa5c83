"""Compares an output of a model that draws random numbers. tc's numbers are not PyTorch's, but their laws are."""

import math

import torch

from toolchain.compiler.closeness import Comparison, compare

SEEDS = 32
_MOST_STANDARD_ERRORS = 6.0
_QUANTILES = (0.1, 0.5, 0.9)


def _values(x: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).flatten().double().cpu()


def _scaled(values: torch.Tensor) -> torch.Tensor:
    """The logarithmic scale keeps heavy tails from hiding a difference."""
    return values.nan_to_num().asinh()


def _summary(values: torch.Tensor) -> torch.Tensor:
    """Returns the number of elements, the share of NaN, and the mean and some quantiles of all elements together."""
    ordered = _scaled(values).sort().values if values.numel() else values.new_zeros(1)
    quantiles = (float(ordered[int(q * len(ordered))]) for q in _QUANTILES)
    return torch.tensor([len(values), float(values.isnan().sum()) / len(ordered), float(ordered.mean()), *quantiles])


def _standard_errors(ours: torch.Tensor, theirs: torch.Tensor, rounding: torch.Tensor | float) -> float:
    """Returns the largest distance between the means of two tables, which have a row for each seed."""
    noise = ((ours.var(0) + theirs.var(0)) / len(ours)).sqrt() + rounding
    return float(((ours.mean(0) - theirs.mean(0)).abs() / noise).nan_to_num(0, math.inf).max())


class _Placement:
    """Whether each element has the same mean on both sides.

    Half the seeds find the direction in which the sides differ most, and the other half measure along it. That holds
    however the elements are correlated.
    """

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._direction = torch.zeros(())
        self._along: list[torch.Tensor] = []  # ours, theirs, and the length of theirs

    def add(self, ours: torch.Tensor, theirs: torch.Tensor) -> None:
        self._sizes += [ours.numel(), theirs.numel()]
        if len(set(self._sizes)) > 1:  # a random size, so that elements do not correspond
            self._along.clear()
            return
        a, b = _scaled(ours), _scaled(theirs)
        if len(self._sizes) <= SEEDS:
            self._direction = self._direction + (a - b)
        else:
            self._along.append(torch.stack([a @ self._direction, b @ self._direction, b.norm()]))

    def standard_errors(self, tolerance: float) -> float:
        if len(self._along) < 2:
            return 0.0
        ours, theirs, lengths = torch.stack(self._along).T
        return _standard_errors(ours, theirs, tolerance * lengths.mean() * self._direction.norm())


class Samples:
    """One output of the artifact and of eager, over many seeds."""

    def __init__(self) -> None:
        self._first: tuple[torch.Tensor, object] | None = None
        self._varies = False
        self._ours: list[torch.Tensor] = []
        self._theirs: list[torch.Tensor] = []
        self._placement = _Placement()

    def add(self, ours: torch.Tensor, theirs: object) -> None:
        theirs = torch.tensor(theirs, dtype=ours.dtype) if isinstance(theirs, bool | int | float) else theirs
        self._first = self._first or (ours, theirs.clone() if isinstance(theirs, torch.Tensor) else theirs)
        if isinstance(theirs, torch.Tensor) and (theirs.dtype, theirs.dim()) == (ours.dtype, ours.dim()):
            self._varies |= not all(compare(x, first, 1e-6).passed for x, first in zip((ours, theirs), self._first))
            our_values, their_values = _values(ours), _values(theirs)
            self._ours.append(_summary(our_values))
            self._theirs.append(_summary(their_values))
            self._placement.add(our_values, their_values)

    def compare(self, tolerance: float, name: str) -> Comparison:
        """An output that no seed changes is compared by its values, like any other."""
        assert self._first is not None
        if not self._varies:
            return compare(*self._first, tolerance, name)
        ours, theirs = torch.stack(self._ours), torch.stack(self._theirs)
        if bool(theirs.std(0).any()) and not ours.std(0).any() and len(theirs.unique(dim=0)) > SEEDS // 2:
            return Comparison(name, None, _MOST_STANDARD_ERRORS, False, "it is random in eager, but not here", 0)
        pooled = _standard_errors(ours, theirs, tolerance * theirs.mean(0).abs())
        error = max(pooled, self._placement.standard_errors(tolerance))
        note = f"random: standard errors between the distributions, over {len(ours)} seeds"
        return Comparison(name, error, _MOST_STANDARD_ERRORS, error <= _MOST_STANDARD_ERRORS, note, 0)

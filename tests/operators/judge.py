"""Decides whether a compiled sample's results are eager's."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.operators.samples import GradientSample
from tests.support import TOLERANCES

UNINITIALISED = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided".split()  # noqa: SIM905


def _picked(x, dim, positions):
    """The elements at `positions`: among equal elements, any position is right."""
    if x.dim() == 0 or positions.numel() == 0:
        return positions
    return x.gather(dim, positions if positions.dim() == x.dim() else positions.unsqueeze(dim))


def _one_of_equals(results, x, dim=-1, keepdim=False):
    return results if len(results) == 1 else [results[0], _picked(x, dim, results[1])]


def _top(results, x, k, dim=-1, largest=True, sorted=True):
    return [part if sorted else part.sort(dim).values for part in _one_of_equals(results, x, dim)]


def _most_frequent(results, x, dim=-1, keepdim=False):
    """On a GPU, eager returns any of the values that are equally frequent. On the CPU it returns the least."""
    values, picked = _one_of_equals(results, x, dim)
    if not x.is_cuda or x.dim() == 0 or x.numel() == 0:
        return [values, picked]
    values = values.reshape(picked.shape)
    return [(x == values).sum(dim), picked == values]


def _sorted(results, x, dim=-1, descending=False, stable=False):
    return results if stable else [*results[:-1], _picked(x, dim, results[-1])]


# Each keeps what PyTorch defines of an operator's results. It gets the results, and then the operator's arguments.
DEFINED_PART = {
    "topk": _top,
    "kthvalue": lambda results, x, k, *rest, **named: _one_of_equals(results, x, *rest, **named),
    **dict.fromkeys(("median", "nanmedian"), _one_of_equals),
    "mode": _most_frequent,
    **dict.fromkeys(("sort", "argsort"), _sorted),
    **dict.fromkeys(("resize_", "resize_as_"), lambda results, x, *_, **__: [results[0].flatten()[: x.numel()]]),
    **dict.fromkeys(UNINITIALISED, lambda results, *_, **__: []),
}


def _widest(x):
    return x.to(torch.complex128) if x.is_complex() else x.double() if x.is_floating_point() else x


def _close(got, want, dtype):
    allowed = TOLERANCES.get(dtype.to_real(), 0)
    return torch.isclose(_widest(got), _widest(want), allowed, allowed, equal_nan=True) if allowed else got == want


def _precise(sample):
    """The sample's results when it is computed in float64, or None if eager cannot."""
    try:
        return _defined(sample, sample([_widest(x) for x in sample.tensors()]))
    except Exception:
        return None


def _defined(sample, results):
    keep = None if isinstance(sample, GradientSample) else DEFINED_PART.get(sample.op.name)
    return keep(results, *sample.args, **sample.kwargs) if keep else results


def _nearer_the_truth(got, want, precise):
    """Whether every element that is off is no further from the float64 result than eager's worst element."""
    if precise.shape != want.shape:
        return False
    worst = (_widest(want) - precise).abs().nan_to_num(0, 0, 0).max()
    near = _close(got, precise.to(want.dtype), want.dtype) | ((_widest(got) - precise).abs() <= worst)
    return bool((_close(got, want, want.dtype) | near).all())


def _type_difference(got, want):
    if not isinstance(want, torch.Tensor):
        same = type(got) is type(want) and (got == want or (got != got and want != want))
        return None if same else f"{got!r} for {want!r}"
    if not isinstance(got, torch.Tensor):
        return f"{got!r} for a tensor"
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return f"{got.dtype}{list(got.shape)} for {want.dtype}{list(want.shape)}"
    return None


class _DrawDetector(TorchDispatchMode):
    found = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def generators():
            return torch.cat([torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if on_gpu else ())])

        on_gpu = torch.cuda.is_initialized()
        before = generators() if torch.Tag.nondeterministic_seeded in func.tags else None
        result = func(*args, **(kwargs or {}))
        self.found |= before is not None and not torch.equal(before, generators())
        return result


def draws_random_numbers(sample):
    with _DrawDetector() as detector:
        sample(sample.tensors())
    return detector.found


def difference(sample, got, want):
    """How the values, types or shapes differ, or None. Random values are judged in test_random.py."""
    if len(got) != len(want):
        return f"{len(got)} results for {len(want)}"
    for k, pair in enumerate(zip(got, want)):
        if problem := _type_difference(*pair):
            return f"result {k}: {problem}"
    for k, (ours, theirs) in enumerate(zip(_defined(sample, got), _defined(sample, want))):
        if not isinstance(theirs, torch.Tensor) or (close := _close(ours, theirs, theirs.dtype)).all():
            continue
        if draws_random_numbers(sample):
            return None
        precise = _precise(sample) if theirs.is_floating_point() or theirs.is_complex() else None
        if precise is None or not _nearer_the_truth(ours, theirs, precise[k]):
            first = f"{ours[~close][0].item()} for {theirs[~close][0].item()}"
            return f"result {k}: {int((~close).sum())} of {close.numel()} elements differ, first {first}"
    return None


def input_difference(got, want):
    """How the inputs differ after the call, or None."""
    for k, (ours, theirs) in enumerate(zip(got, want)):
        if ours.shape != theirs.shape or not _close(ours, theirs, theirs.dtype).all():
            return f"input {k} is not as eager leaves it"
    return None


def stride_difference(got, want):
    """The stride of a dimension of size 1, or of an empty tensor, means nothing."""
    for k, (ours, theirs) in enumerate(zip(got, want)):
        dims = range(theirs.dim()) if isinstance(theirs, torch.Tensor) and theirs.numel() else ()
        if any(theirs.shape[d] > 1 and ours.stride(d) != theirs.stride(d) for d in dims):
            return f"result {k}: strides {ours.stride()} for {theirs.stride()}"
    return None

"""PyTorch's operator samples, as programs that can be exported."""

import re
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

# Errors that depend on the values in a tensor. Export has seen to those that depend on shapes and types.
RUN_TIME_ERROR = re.compile(r"index .*out of (bounds|range)|out of DATA bounds|ZeroDivisionError|invalid max index")


@cache
def operators():
    return {".".join(filter(None, (op.name, op.variant_test_name))): op for op in op_db}


def names_for(dtype, device):
    return [name for name, op in operators().items() if op.supports_dtype(dtype, device)]


def copied(x):
    """A copy with the same strides and offset, in a storage of its own."""
    if x.layout is not torch.strided or x.is_conj() or x.is_neg():
        return x.clone()
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


@dataclass(eq=False)
class Sample:
    op: Any
    number: int
    args: tuple
    kwargs: dict

    def __str__(self):
        shown = pytree.tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}"[6:], (self.args, self.kwargs))
        return f"sample {self.number} {shown}"

    def tensors(self):
        return [copied(x) for x in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(x, torch.Tensor)]

    def __call__(self, tensors):
        args, kwargs = _with_tensors((self.args, self.kwargs), iter(tensors))
        result = self.op(*args, **kwargs)
        return [x for x in pytree.tree_leaves(list(result) if isinstance(result, tuple) else result) if x is not None]


class GradientSample(Sample):
    """Gives the gradients of the sample's float inputs, for a fixed weighting of its results."""

    def __call__(self, tensors):
        with torch.enable_grad():
            tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
            results = [y for y in super().__call__(tensors) if isinstance(y, torch.Tensor) and y.requires_grad]
            results = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in results]
            weights = [(torch.arange(y.numel(), device=y.device) % 5 - 1.5).to(y.dtype).view(y.shape) for y in results]
            found = torch.autograd.grad(results, [x for x in tensors if x.requires_grad], weights, allow_unused=True)
        return [gradient.detach().contiguous() for gradient in found if gradient is not None]


def _with_tensors(tree, tensors):
    """Unlike a pytree map, this keeps a `torch.Size` what it is."""
    if isinstance(tree, torch.Tensor):
        return next(tensors)
    if type(tree) in (list, tuple):
        return type(tree)(_with_tensors(item, tensors) for item in tree)
    return {key: _with_tensors(item, tensors) for key, item in tree.items()} if isinstance(tree, dict) else tree


class Program(torch.nn.Module):
    """Several samples side by side, so that one build serves them all."""

    def __init__(self, samples):
        super().__init__()
        self.samples = samples

    def forward(self, inputs):
        return [sample(tensors) for sample, tensors in zip(self.samples, inputs)]


def _wrapped(op, found):
    return [Sample(op, k, (s.input, *s.args), dict(s.kwargs)) for k, s in enumerate(found)]


def chosen_samples(op, dtype, device, count, seed):
    """One sample from each of `count` equal stretches of the operator's list."""
    torch.manual_seed(seed)
    found = _wrapped(op, op.sample_inputs(device, dtype))
    if len(found) <= count:
        return found
    edges = [k * len(found) // count for k in range(count + 1)]
    generator = torch.Generator().manual_seed(seed + len(found))
    return [found[torch.randint(a, b, (), generator=generator)] for a, b in pairwise(edges)]


def failing_samples(op, device):
    """The operator's bad inputs that only a run can find."""
    errors = op.error_inputs(device) if op.error_inputs_func else ()
    return [sample for sample in _wrapped(op, (error.sample_input for error in errors)) if fails_at_run_time(sample)]


def fails_at_run_time(sample):
    try:
        sample(sample.tensors())
    except Exception as error:
        return bool(RUN_TIME_ERROR.search(str(error)))
    return False


def divides_by_zero_unnoticed(sample):
    """On a GPU, eager gives an arbitrary integer where on the CPU it raises. tc raises on both."""
    tensors = sample.tensors()
    if not any(x.is_cuda for x in tensors) or any(x.is_floating_point() for x in tensors):
        return False
    try:
        sample([x.cpu() for x in tensors])
    except Exception as error:
        return "ZeroDivisionError" in str(error)
    return False

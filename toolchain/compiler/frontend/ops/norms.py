"""Softmax and the normalisation layers."""

from collections.abc import Callable, Sequence
from types import NotImplementedType

import torch

from toolchain.compiler.frontend.core.op_builder import OpCall, static, wrap_dim
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Sym

ops = Table()


def _softmax(log: bool) -> Callable[..., Node]:
    def lower(c: OpCall, x: Node, dim: int, *_: object) -> Node:
        rows = c.reshape(c.widen(x), x.shape or (1,))
        return x if 0 in x.shape else c.reshape(c.softmax(rows, wrap_dim(dim, len(x.shape)), log), x.shape)

    return lower


ops.lower("softmax _softmax")(_softmax(log=False))
ops.lower("log_softmax _log_softmax")(_softmax(log=True))


def _float(c: OpCall, x: Node) -> Node:
    """Casts to the compute type. A parameter that is wider than a 16-bit result is not rounded to that first."""
    return c.cast(x, c.dtype.compute)


def _affine(c: OpCall, x: Node, weight: Node | None, bias: Node | None, channel: int | None = None) -> Node:
    for parameter, apply in ((weight, c.times), (bias, c.plus)):
        if parameter is not None:
            parameter = _float(c, parameter)
            x = apply(x, parameter if channel is None else c.along(parameter, channel, len(x.shape)))
    return x


def _normalized(c: OpCall, x: Node, count: int, eps: float, centered: bool = True) -> Node:
    """Normalises `x` over its last `count` dimensions."""
    dims = range(len(x.shape) - count, len(x.shape))
    return _float(c, x) if 0 in x.shape else c.norm(_float(c, x), dims, static(eps)[0], centered)


def _statistics(c: OpCall, x: Node, count: int, eps: float) -> list[Node]:
    """Returns the mean and the reciprocal standard deviation, which the `native_` variants return too."""
    x, dims = _float(c, x), range(len(x.shape) - count, len(x.shape))
    center = c.mean(x, dims)
    offset = c.minus(x, center)
    spread = c.pointwise("rsqrt", c.plus(c.mean(c.times(offset, offset), dims), eps))
    center = c.full(0, x.dtype, center.shape) if 0 in x.shape else center
    return [c.reshape(value, c.metas[1].shape) for value in (center, spread)]


@ops.lower("layer_norm")
def layer_norm(
    c: OpCall, x: Node, shape: Sequence[Sym], weight: Node | None, bias: Node | None, eps: float, *_: object
) -> Node:
    return _affine(c, _normalized(c, x, len(shape), eps), weight, bias)


@ops.lower("native_layer_norm")
def native_layer_norm(
    c: OpCall, x: Node, shape: Sequence[Sym], weight: Node | None, bias: Node | None, eps: float
) -> list[Node]:
    return [layer_norm(c, x, shape, weight, bias, eps), *_statistics(c, x, len(shape), eps)]


@ops.lower("rms_norm")
def rms_norm(c: OpCall, x: Node, shape: Sequence[Sym], weight: Node | None, eps: float | None) -> Node:
    eps = torch.finfo(x.dtype.compute.torch).eps if eps is None else eps
    return _affine(c, _normalized(c, x, len(shape), eps, centered=False), weight, None)


def _grouped(c: OpCall, x: Node, groups: Sym) -> Node:
    return c.reshape(x, (x.shape[0], groups, x.shape[1] // groups, sym.product(x.shape[2:])))


@ops.lower("group_norm")
def group_norm(c: OpCall, x: Node, groups: Sym, weight: Node | None, bias: Node | None, eps: float, *_: object) -> Node:
    return _affine(c, c.reshape(_normalized(c, _grouped(c, x, groups), 2, eps), x.shape), weight, bias, channel=1)


@ops.lower("native_group_norm")
def native_group_norm(
    c: OpCall,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    batch: Sym,
    channels: Sym,
    area: Sym,
    groups: Sym,
    eps: float,
) -> list[Node]:
    return [group_norm(c, x, groups, weight, bias, eps), *_statistics(c, _grouped(c, x, groups), 2, eps)]


def _with_running_statistics(
    c: OpCall, x: Node, weight: Node | None, bias: Node | None, mean: Node, variance: Node, eps: float
) -> Node:
    """Applies one scale and one shift per channel. They are constants, which a pass folds into a convolution."""
    scale = _affine(c, c.over(1, c.pointwise("sqrt", c.plus(_float(c, variance), eps))), weight, None)
    shift = _affine(c, c.pointwise("neg", c.times(_float(c, mean), scale)), None, bias)
    return _affine(c, _float(c, x), scale, shift, channel=1)


@ops.lower("batch_norm")
def batch_norm(
    c: OpCall,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    mean: Node | None,
    variance: Node | None,
    training: bool,
    momentum: float,
    eps: float,
    use_cudnn: bool,
) -> Node | NotImplementedType:
    if not training:
        assert mean is not None and variance is not None
        return _with_running_statistics(c, x, weight, bias, mean, variance, eps)
    if mean is not None:  # it updates the running statistics, which PyTorch's decomposition does
        return NotImplemented
    dims = [d for d in range(len(x.shape)) if d != 1]
    return _affine(c, c.norm(_float(c, x), dims, eps, True), weight, bias, channel=1)


@ops.lower("_native_batch_norm_legit_no_training")
def batch_norm_no_training(
    c: OpCall, x: Node, weight: Node | None, bias: Node | None, mean: Node, variance: Node, momentum: float, eps: float
) -> list[Node]:
    """A GPU also returns the mean and the reciprocal standard deviation. On the CPU those results are empty."""
    saved = [_float(c, mean), c.pointwise("rsqrt", c.plus(_float(c, variance), eps))]
    saved = [c.full(0, meta.dtype, meta.shape) if 0 in meta.shape else one for one, meta in zip(saved, c.metas[1:])]
    return [_with_running_statistics(c, x, weight, bias, mean, variance, eps), *saved]


@ops.lower("instance_norm")
def instance_norm(
    c: OpCall,
    x: Node,
    weight: Node | None,
    bias: Node | None,
    mean: Node | None,
    variance: Node | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    use_cudnn: bool,
) -> Node | NotImplementedType:
    if not use_input_stats:
        assert mean is not None and variance is not None
        return _with_running_statistics(c, x, weight, bias, mean, variance, eps)
    if mean is not None:  # as in `batch_norm`
        return NotImplemented
    return _affine(c, _normalized(c, x, len(x.shape) - 2, eps), weight, bias, channel=1)

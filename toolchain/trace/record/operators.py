"""What kind of ATen operator a pre-grad node calls, as far as explanations need to know."""

import re
from functools import lru_cache

_REORDERS = re.compile(r"t|mT|mH|numpy_T|transpose|permute|swap\w+|move\w+|flip\w*|roll|rot90|\w*shuffle")
_SKIPS = frozenset({"slice", "select", "unbind", "diagonal", "unfold", "as_strided", "narrow"})
_GATHERS = frozenset({"index", "index_select", "gather", "take", "take_along_dim"})
_JOINS = frozenset({"cat", "concat", "concatenate", "stack", "hstack", "vstack"})
_RESHAPES = frozenset({"view", "reshape", "flatten", "unflatten", "contiguous", "clone", "chunk", "split", "getitem"})
_REPEATS = frozenset({"expand", "expand_as", "broadcast_to", "repeat", "repeat_interleave", "tile"})


@lru_cache(maxsize=4096)
def operator_name(op: str) -> str:
    """Returns `linear` for `aten.linear.default`, and also for `torch.nn.functional.linear`."""
    parts = op.split(".")
    has_overload = len(parts) == 3 and parts[0] != "torch"
    return (parts[1] if has_overload else parts[-1]).strip("_")


def reorders(op: str) -> bool:
    """Whether the operator changes the order of elements, as `view` and `unsqueeze` do not."""
    return _REORDERS.fullmatch(operator_name(op)) is not None


def skips(op: str) -> bool:
    return operator_name(op) in _SKIPS


def gathers(op: str) -> bool:
    return operator_name(op) in _GATHERS


def joins(op: str) -> bool:
    return operator_name(op) in _JOINS


def repeats(op: str) -> bool:
    return operator_name(op) in _REPEATS


def moves(op: str) -> bool:
    """Whether the operator only picks, arranges or copies elements."""
    return any(test(op) for test in (reorders, skips, gathers, joins, repeats)) or operator_name(op) in _RESHAPES

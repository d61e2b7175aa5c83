"""The rules for using PyTorch's private parts: one tracer at a time, and a missing name is an error.

A private attribute is read plainly, or with `private` where the failure deserves an explanation. It is never read with
a default, because a renamed attribute would then turn a check off without a word.
"""

import threading
from typing import Any

import torch

from toolchain.errors import BuildError
from toolchain.version import TESTED_TORCH

# PyTorch keeps the state of a trace in module globals, and tc patches PyTorch during an export. Whatever traces, loads
# or decomposes a program holds this lock.
TRACING_LOCK = threading.RLock()


class UntestedTorchError(BuildError):
    """The installed PyTorch lacks a private name that tc relies on."""

    def __init__(self, name: str) -> None:
        tested = ", ".join(f"{major}.{minor}" for major, minor in TESTED_TORCH)
        super().__init__(
            f"tc relies on {name}, which PyTorch {torch.__version__} does not have. "
            f"Install a release that tc is tested with: {tested}"
        )


def private(owner: object, name: str) -> Any:
    """Returns a private attribute of one of PyTorch's modules, classes or objects."""
    if not hasattr(owner, name):
        raise UntestedTorchError(f"{getattr(owner, '__name__', type(owner).__name__)}.{name}")
    return getattr(owner, name)


def set_private(owner: object, name: str, value: object) -> None:
    """Replaces a private attribute. A plain assignment would succeed even if PyTorch no longer read that name."""
    private(owner, name)
    setattr(owner, name, value)

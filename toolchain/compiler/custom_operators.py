"""How a user says what an operator means: `toolchain.build(operators=...)`, or `tc_operators` in a model file."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from toolchain.errors import BuildOptionError

DECLARED_AS = "tc_operators"
SUFFIXES = (".c", ".cc", ".cpp", ".cxx")


@dataclass(frozen=True)
class NativeOperator:
    """An operator's implementation in C or C++, written against tc_operator.h and compiled into the artifact.

    source: the file. In a model file's `tc_operators`, a relative path starts at that file's folder.
    function: the name of the function in it; by default the operator's own.
    workspace: bytes of scratch memory for each call, or a function of the operator's arguments that gives them.
    strided: the function reads the strides of its inputs, which then need not be contiguous.
    device: "cpu", or "cuda" for host code that takes device pointers and queues its work on the stream.
    capturable: on CUDA, it does nothing but queue work, which a CUDA graph may record and replay.
    flags, include_dirs, link_flags: for the compiler and for the linker.
    """

    source: str | os.PathLike[str]
    function: str | None = None
    _: KW_ONLY
    workspace: int | Callable[..., Any] = 0
    strided: bool = False
    device: str = "cpu"
    capturable: bool = False
    flags: Sequence[str] = ()
    include_dirs: Sequence[str | os.PathLike[str]] = ()
    link_flags: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.source, str | os.PathLike) or Path(self.source).suffix not in SUFFIXES:
            raise BuildOptionError(f"an operator's source is a {', '.join(SUFFIXES)} file, not {self.source!r:.80}")
        if self.function is not None and not (isinstance(self.function, str) and self.function.isidentifier()):
            raise BuildOptionError(f"function is the name of a C function, not {self.function!r}")
        if not (callable(self.workspace) or (isinstance(self.workspace, int) and self.workspace >= 0)):
            raise BuildOptionError(f"workspace is a number of bytes or a function, not {self.workspace!r}")
        if self.device not in ("cpu", "cuda"):
            raise BuildOptionError(f"an operator's device is 'cpu' or 'cuda', not {self.device!r}")
        for name in ("flags", "include_dirs", "link_flags"):
            items = getattr(self, name)
            if not (isinstance(items, list | tuple) and all(isinstance(item, str | os.PathLike) for item in items)):
                raise BuildOptionError(f"{name} is a list of strings, not {items!r}")


Definition: TypeAlias = Callable[..., Any] | NativeOperator
Operators: TypeAlias = Mapping[Any, Definition]  # by "namespace::name", `torch.ops` entry or `custom_op` function


def checked_operators(given: object, folder: Path, name: str = "operators") -> Operators:
    """Returns the table, with its relative paths taken from `folder`."""
    if not isinstance(given, Mapping):
        raise BuildOptionError(f"{name} is a dict from operators to their definitions, not {given!r:.80}")

    def checked(key: object, definition: object) -> Definition:
        if isinstance(definition, NativeOperator):
            source = (folder / definition.source).resolve()
            if not source.is_file():
                raise BuildOptionError(f"{source}, the source of the operator {key}, does not exist")
            folders = [(folder / one).resolve() for one in definition.include_dirs]
            return replace(definition, source=source, include_dirs=folders)
        if not callable(definition):
            raise BuildOptionError(
                f"{name} defines {key} as {definition!r:.80}; give a function of tensors, or a toolchain.NativeOperator"
            )
        return definition

    return {key: checked(key, definition) for key, definition in given.items()}

"""The targets of an opaque launch: code that tc orders, times and gives memory to, but cannot look into."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from toolchain.compiler.ir.sym import Shape


class _Named:
    """Printed IR shows only the name, and so holds no path."""

    name: str

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"


@dataclass(frozen=True, repr=False)
class NativeCode(_Named):
    """A function of a C or C++ file, written against tc_operator.h. It gets the launch's call and all its buffers."""

    kind: ClassVar[str] = "native"
    name: str
    source: Path
    flags: tuple[str, ...] = ()
    include_dirs: tuple[Path, ...] = ()
    link_flags: tuple[str, ...] = ()
    capturable: bool = False  # on CUDA it only queues work on the stream, so a graph can record it
    strided: bool = False  # it reads its inputs in whatever layout they have
    device: str = "cpu"  # whose memory it expects


@dataclass(frozen=True)
class TritonConfig:
    """One way to launch a Triton kernel."""

    constants: tuple[tuple[str, str], ...]  # further arguments by name, as source text
    grid: Shape  # three formulas of `n0`, `n1` and so on
    warps: int = 4
    stages: int = 3
    most_registers: int | None = None


@dataclass(frozen=True, repr=False)
class TritonCode(_Named):
    """A Triton kernel and its arguments.

    An argument is source text that reads the launch's inputs `in0`, `in1`, its outputs `out0`, `out1` and its sizes
    `n0`, `n1`, and so on.
    """

    kind: ClassVar[str] = "triton"
    device: ClassVar[str] = "cuda"
    capturable: ClassVar[bool] = True
    name: str
    module: str  # defines the kernel under that name, and all that it uses
    arguments: tuple[tuple[str, str], ...]
    size_types: tuple[str, ...]  # "i32" or "i64" for each size
    configs: tuple[TritonConfig, ...]
    fuses_multiply_add: bool = True


@dataclass(frozen=True, repr=False)
class Collective(_Named):
    """An exchange within the caller's process group. `toolchain.runtime.collectives` defines the launch's call."""

    kind: ClassVar[str] = "collective"
    capturable: ClassVar[bool] = False
    name: str


@dataclass(frozen=True)
class PerDevice:
    """An operator of tc's own that has a kernel for each back end. Planning picks one."""

    cpu: NativeCode
    cuda: TritonCode


Code = NativeCode | TritonCode | Collective

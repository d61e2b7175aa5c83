"""What the wrapper and the packager need from a back end."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from toolchain.compiler.ir.loops import Kernel
from toolchain.compiler.ir.plan import Launch
from toolchain.compiler.ir.sym import Shape
from toolchain.compiler.options import Progress
from toolchain.compiler.target import Target


@dataclass(frozen=True)
class KernelCode:
    """One distinct kernel, compiled."""

    language: str  # "cpp" or "triton"
    source: str  # what a user is shown
    declaration: str  # C++ for the top of the wrapper that declares the kernel's name as its device's `launch` wants it
    objects: tuple[Path, ...]  # to link into the library
    details: Mapping[str, int | str] = field(default_factory=dict)  # for the manifest: block, registers, ...


class Backend(Protocol):
    @property
    def target(self) -> Target: ...

    def compile(self, kernels: Mapping[str, Kernel], progress: Progress) -> dict[str, KernelCode]:
        """Generate and compile the kernels, in parallel and through the build cache."""

    def integers(self, launch: Launch) -> Shape:
        """What the wrapper passes to the device's `launch`: the launch's sizes, and a grid if it has one."""

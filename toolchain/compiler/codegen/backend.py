"""What the wrapper and the packager need from a back end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from toolchain.artifact.instructions import CubinTable
from toolchain.artifact.recipes import Recipe
from toolchain.compiler.codegen.sizes import SizeBindings
from toolchain.compiler.codegen.tuning.staging import Weights
from toolchain.compiler.ir.plan import Launch, Opaque, Plan
from toolchain.compiler.ir.sym import Shape
from toolchain.compiler.options import Progress
from toolchain.compiler.target import Target
from toolchain.trace.record.record import Provenance


@dataclass(frozen=True)
class MachineLines:
    """A CPU kernel's machine code, in runs of bytes that belong to one statement."""

    entry: str  # the symbol of the function that a launch calls
    offsets: Sequence[int]  # from the entry: where each run starts, and last where the code ends
    statements: Sequence[int | None]  # of each run: a position in `Kernel.items`, or None for loops and set-up


class CubinLines(NamedTuple):
    image: bytes
    table: CubinTable  # as if the cubin were the whole library


@dataclass(frozen=True)
class KernelCode:
    """One distinct kernel, compiled."""

    language: str  # "cpp" or "triton"
    source: str  # what a user is shown
    declaration: str  # C++ for the top of the wrapper that declares the kernel's name as its device's `launch` wants it
    objects: tuple[Path, ...]  # to link into the library
    details: Mapping[str, int | str] = field(default_factory=dict)  # for the manifest: block, registers, ...
    flags: tuple[str, ...] = ()  # that the declaration needs, if it holds the kernel's code
    include_dirs: tuple[Path, ...] = ()
    tools: Mapping[str, str] = field(default_factory=dict)  # for the manifest: the versions of what compiled it
    machine_lines: MachineLines | None = None
    cubin_lines: tuple[CubinLines, ...] = ()
    link_flags: tuple[str, ...] = ()
    recipe: Recipe | None = None  # how to compile it alone


class Backend(Protocol):
    @property
    def target(self) -> Target: ...

    def tune(self, plan: Plan, sizes: SizeBindings, weights: Weights, progress: Progress) -> None:
        """Time candidate schedules at the example's sizes, and keep the winners for `compile`."""

    def compile(self, plan: Plan, progress: Progress, record: Provenance | None = None) -> dict[str, KernelCode]:
        """Generate and compile the plan's kernels, in parallel and through the build cache.

        Cubins get the lines of `record`. A CPU library gets them after the link.
        """

    def integers(self, launch: Launch) -> Shape:
        """What the kernel takes after its buffers. The launch's sizes come first."""

    def grid(self, launch: Launch | Opaque) -> Shape:
        """What the wrapper passes to the device's `launch` after those; nothing on the CPU."""

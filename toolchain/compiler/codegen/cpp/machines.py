"""The processors that the CPU back end builds for."""

import platform
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from toolchain.errors import BuildError


@dataclass(frozen=True)
class Machine:
    name: str
    family: str | None  # as `platform.machine` gives it; None is any
    features: tuple[str, ...]  # as /proc/cpuinfo and the compiler's -m flags name them
    lanes: int  # float32 elements in a register
    panel: int  # columns of the register tile, which has six rows
    depth: int  # steps of a panel that fit the first-level cache

    @property
    def foreign(self) -> str | None:
        """The family, if building for it here takes a cross compiler."""
        return None if self.family == platform.machine() else self.family

    @property
    def flags(self) -> tuple[str, ...]:
        sizes = {"LANES": self.lanes, "PANEL": self.panel, "DEPTH": self.depth}
        wide = ("-mprefer-vector-width=512",) if self.lanes == 16 else ()
        return (*(f"-m{feature}" for feature in self.features), *wide, *(f"-DTC_{k}={v}" for k, v in sizes.items()))


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
MACHINES = MappingProxyType(
    {
        machine.name: machine
        for machine in (
            Machine("avx512", "x86_64", (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl"), 16, 64, 128),
            Machine("avx2", "x86_64", _AVX2, 8, 16, 256),
            Machine("neon", "aarch64", (), 4, 16, 256),
            Machine("generic", None, (), 4, 8, 256),
        )
    }
)


def _host_features() -> set[str]:
    try:
        lines = Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines()
    except OSError:
        return set()
    return set(next((line for line in lines if line.startswith("flags")), "").split())


def find_machine(arch: str | None) -> Machine:
    """Returns the machine of that name. With None or "native", it is the best that this processor supports."""
    if arch is None or arch == "native":
        features = _host_features()
        return next(m for m in MACHINES.values() if not m.foreign and features.issuperset(m.features))
    if arch not in MACHINES:
        hint = "; a GPU architecture needs --device cuda" if arch.startswith("sm_") else ""
        raise BuildError(f"cannot build for the CPU architecture {arch!r}: choose one of {', '.join(MACHINES)}{hint}")
    return MACHINES[arch]

"""What this machine can build and run, and what to install for the rest."""

import msgspec

from toolchain.compiler.diagnosis import MachineCheck, Status, diagnose


class DoctorResult(msgspec.Struct, frozen=True):
    passed: bool  # what is optional and absent, such as a GPU, is no problem
    checks: list[MachineCheck]


def doctor() -> DoctorResult:
    checks = diagnose()
    return DoctorResult(all(one.status is not Status.PROBLEM for one in checks), checks)

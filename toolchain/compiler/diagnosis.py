"""Looks at the machine as a build and a run would, for `tc doctor`. It works without PyTorch."""

import importlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from enum import StrEnum
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec.structs import replace

from toolchain.compiler.codegen.build import cache, native
from toolchain.compiler.codegen.build.processors import available_processors
from toolchain.compiler.codegen.cpp.machines import find_machine
from toolchain.compiler.codegen.triton.compile.versions import needed_driver, ptxas_version
from toolchain.compiler.codegen.triton.scheduling.gpu import find_gpu
from toolchain.errors import BuildError, RunError
from toolchain.runtime.cuda_driver import OLDEST_DRIVER, Driver
from toolchain.version import TESTED_TORCH, TESTED_TRITON, VERSION

_OLDEST_TORCH = min(TESTED_TORCH)
_LEAST_FREE_BYTES = 256 << 20


class Status(StrEnum):
    OK = "ok"
    ABSENT = "absent"  # optional, and not installed
    WARNING = "warning"
    PROBLEM = "problem"


class MachineCheck(msgspec.Struct, frozen=True):
    """What was found about one part of the machine, and what to do about it."""

    name: str
    status: Status
    detail: str
    advice: str  # empty if there is nothing to do


def diagnose() -> list[MachineCheck]:
    torch = _torch()
    for_builds = [_compiler(), _cache()]
    if torch.status is Status.ABSENT:  # a light installation builds nothing
        for_builds = [replace(one, status=Status.ABSENT) if one.status is Status.PROBLEM else one for one in for_builds]
    return [
        _program(),
        torch,
        *for_builds,
        _processor(),
        *_gpus(),
        _triton(),
        _library("transformers", "hf: sources"),
        _library("tlparse", "viewing a trace folder"),
    ]


def _program() -> MachineCheck:
    detail = f"{VERSION} on Python {platform.python_version()}, in {Path(__file__).parents[1]}"
    first = shutil.which("tc")
    if first and Path(first).parent.name == "sbin":
        advice = f"`tc` on the PATH is {first}, which is iproute2's. Run `{sys.executable} -m toolchain` instead."
        return MachineCheck("tc", Status.WARNING, detail, advice)
    return MachineCheck("tc", Status.OK, detail, "")


def _torch() -> MachineCheck:
    if find_spec("torch") is None:
        return MachineCheck(
            "torch", Status.ABSENT, "not installed: tc runs and inspects", "To build: pip install torch"
        )
    try:
        version = str(importlib.import_module("torch").__version__)
    except Exception as error:
        return MachineCheck("torch", Status.PROBLEM, "cannot be imported", f"{type(error).__name__}: {error}")
    if _release(version) < _OLDEST_TORCH:
        advice = "tc needs a newer one: pip install 'torch>={}.{}'".format(*_OLDEST_TORCH)
        return MachineCheck("torch", Status.PROBLEM, version, advice)
    return _compare_with_tested("torch", version, TESTED_TORCH)


def _compiler() -> MachineCheck:
    try:
        native.check_compiler()
    except BuildError as error:
        return MachineCheck("compiler", Status.PROBLEM, "no working C++ compiler", str(error))
    command = native.find_compiler()
    banner = subprocess.run([*command, "--version"], capture_output=True, encoding="utf-8", errors="replace").stdout
    return MachineCheck("compiler", Status.OK, f"{shlex.join(command)}: " + banner.partition("\n")[0], "")


def _cache() -> MachineCheck:
    try:
        folder = cache.cache_folder()
    except BuildError as error:
        return MachineCheck("cache", Status.PROBLEM, "no folder", str(error))
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    advice = "Set TC_CACHE_DIR to another folder."
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return MachineCheck("cache", Status.PROBLEM, f"{folder} cannot be written: {error.strerror}", advice)
    if (free := shutil.disk_usage(existing).free) < _LEAST_FREE_BYTES:
        return MachineCheck("cache", Status.WARNING, f"{folder} has only {free >> 20} MiB free", advice)
    return MachineCheck("cache", Status.OK, str(folder), "")


def _processor() -> MachineCheck:
    try:
        model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace"), re.MULTILINE)
    except OSError:
        model = None
    arch = find_machine(None).name
    detail = f"{model[1] if model else platform.machine()}: --arch {arch}, threads: {available_processors()}"
    if arch == "generic":
        return MachineCheck(
            "processor", Status.WARNING, detail, "Models run several times slower without AVX2 or NEON."
        )
    return MachineCheck("processor", Status.OK, detail, "")


def _gpus() -> list[MachineCheck]:
    """Asks the driver, as an artifact does. PyTorch may be a CPU build on a machine whose GPU tc can use."""
    try:
        driver = Driver()
    except RunError:
        advice = "`tc build --device cuda --arch sm_90` builds for a GPU without one."
        return [MachineCheck("gpu", Status.ABSENT, "no NVIDIA driver", advice)]
    try:
        driver.call("cuInit", 0)
        found = [_gpu(driver, index) for index in range(driver.get("cuDeviceGetCount"))]
    except RunError as error:
        return [MachineCheck("gpu", Status.ABSENT, f"the NVIDIA driver finds no GPU ({error})", "")]
    return found or [MachineCheck("gpu", Status.ABSENT, "the NVIDIA driver finds no GPU", "")]


def _gpu(driver: Driver, index: int) -> MachineCheck:
    name, gpu, release = f"gpu {index}", driver.get("cuDeviceGet", index), driver.release()
    capability = driver.capability(gpu)
    try:
        find_gpu(f"sm_{capability}")
    except BuildError as error:
        return MachineCheck(name, Status.WARNING, f"{driver.name(gpu)}: driver for CUDA {release}", str(error))
    detail = f"{driver.name(gpu)}: --arch sm_{capability}, driver for CUDA {release}"
    if release < OLDEST_DRIVER:
        return MachineCheck(
            name, Status.WARNING, detail, f"Every artifact needs a driver for {OLDEST_DRIVER.described()}."
        )
    if find_spec("triton") is None:
        return MachineCheck(name, Status.OK, detail, "")
    try:
        ptxas = ptxas_version(capability)
    except (ImportError, RuntimeError) as error:
        return MachineCheck(name, Status.WARNING, detail, f"Triton's ptxas does not work: {error}")
    if release < needed_driver(ptxas):
        advice = (
            f"Triton builds for this GPU with ptxas {ptxas}, whose code needs a driver for "
            f"{needed_driver(ptxas).described()}. Upgrade the driver, or install an older Triton."
        )
        return MachineCheck(name, Status.WARNING, detail, advice)
    return MachineCheck(name, Status.OK, detail, "")


def _triton() -> MachineCheck:
    found = _library("triton", "builds for CUDA")
    return _compare_with_tested("triton", found.detail, TESTED_TRITON) if found.status is Status.OK else found


def _compare_with_tested(name: str, version: str, tested: Sequence[tuple[int, int]]) -> MachineCheck:
    if _release(version) <= max(tested):
        return MachineCheck(name, Status.OK, version, "")
    releases = ", ".join(f"{major}.{minor}" for major, minor in tested)
    advice = f"This is newer than the releases that tc was tested with ({releases}). Check builds with `tc verify`."
    return MachineCheck(name, Status.WARNING, version, advice)


def _release(version: str) -> tuple[int, ...]:
    """Returns the major and minor numbers of a version."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _library(name: str, purpose: str) -> MachineCheck:
    for distribution in (name, f"pytorch-{name}"):
        try:
            return MachineCheck(name, Status.OK, metadata.version(distribution), "")
        except metadata.PackageNotFoundError:
            continue
    return MachineCheck(name, Status.ABSENT, "not installed", f"For {purpose}: pip install {name}")

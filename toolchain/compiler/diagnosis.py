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
from typing import NamedTuple

from toolchain.compiler.codegen.build import cache, native
from toolchain.compiler.codegen.build.processors import available_processors
from toolchain.compiler.codegen.cpp.machines import find_machine
from toolchain.compiler.codegen.triton.compile.versions import needed_driver, ptxas_version
from toolchain.compiler.codegen.triton.scheduling.gpu import find_gpu
from toolchain.errors import BuildError, RunError
from toolchain.runtime.cuda_driver import OLDEST_DRIVER, Driver
from toolchain.version import TESTED_TORCH, TESTED_TRITON, VERSION

_OLDEST_TORCH = min(TESTED_TORCH)
_LITTLE_SPACE = 256 << 20


class Status(StrEnum):
    OK = "ok"
    ABSENT = "absent"  # and optional
    WARNING = "warning"
    PROBLEM = "problem"


class Finding(NamedTuple):
    name: str
    status: Status
    detail: str
    advice: str = ""


def diagnose() -> list[Finding]:
    torch = _torch()
    for_builds = [_compiler(), _cache()]
    if torch.status is Status.ABSENT:  # a light installation builds nothing
        for_builds = [f._replace(status=Status.ABSENT) if f.status is Status.PROBLEM else f for f in for_builds]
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


def _program() -> Finding:
    detail = f"{VERSION} on Python {platform.python_version()}, in {Path(__file__).parents[1]}"
    first = shutil.which("tc")
    if first and Path(first).parent.name == "sbin":
        advice = f"`tc` on the PATH is {first}, which is iproute2's. Run `{sys.executable} -m toolchain` instead."
        return Finding("tc", Status.WARNING, detail, advice)
    return Finding("tc", Status.OK, detail)


def _torch() -> Finding:
    if find_spec("torch") is None:
        return Finding("torch", Status.ABSENT, "not installed: tc runs and inspects", "To build: pip install torch")
    try:
        version = str(importlib.import_module("torch").__version__)
    except Exception as error:
        return Finding("torch", Status.PROBLEM, "cannot be imported", f"{type(error).__name__}: {error}")
    if _release(version) < _OLDEST_TORCH:
        advice = "tc needs a newer one: pip install 'torch>={}.{}'".format(*_OLDEST_TORCH)
        return Finding("torch", Status.PROBLEM, version, advice)
    return _against_tested("torch", version, TESTED_TORCH)


def _compiler() -> Finding:
    try:
        native.check_compiler()
    except BuildError as error:
        return Finding("compiler", Status.PROBLEM, "no working C++ compiler", str(error))
    command = native.find_compiler()
    said = subprocess.run([*command, "--version"], capture_output=True, encoding="utf-8", errors="replace").stdout
    return Finding("compiler", Status.OK, f"{shlex.join(command)}: " + said.partition("\n")[0])


def _cache() -> Finding:
    try:
        folder = cache.cache_folder()
    except BuildError as error:
        return Finding("cache", Status.PROBLEM, "no folder", str(error))
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    advice = "Set TC_CACHE_DIR to another folder."
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return Finding("cache", Status.PROBLEM, f"{folder} cannot be written: {error.strerror}", advice)
    if (free := shutil.disk_usage(existing).free) < _LITTLE_SPACE:
        return Finding("cache", Status.WARNING, f"{folder} has only {free >> 20} MiB free", advice)
    return Finding("cache", Status.OK, str(folder))


def _processor() -> Finding:
    try:
        model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace"), re.MULTILINE)
    except OSError:
        model = None
    arch = find_machine(None).name
    detail = f"{model[1] if model else platform.machine()}: --arch {arch}, threads: {available_processors()}"
    if arch == "generic":
        return Finding("processor", Status.WARNING, detail, "Models run several times slower without AVX2 or NEON.")
    return Finding("processor", Status.OK, detail)


def _gpus() -> list[Finding]:
    """Asks the driver, as an artifact does. PyTorch may be a CPU build on a machine whose GPU tc can use."""
    try:
        driver = Driver()
    except RunError:
        advice = "`tc build --device cuda --arch sm_90` builds for a GPU without one."
        return [Finding("gpu", Status.ABSENT, "no NVIDIA driver", advice)]
    try:
        driver.call("cuInit", 0)
        found = [_gpu(driver, index) for index in range(driver.get("cuDeviceGetCount"))]
    except RunError as error:
        return [Finding("gpu", Status.ABSENT, f"the NVIDIA driver finds no GPU ({error})")]
    return found or [Finding("gpu", Status.ABSENT, "the NVIDIA driver finds no GPU")]


def _gpu(driver: Driver, index: int) -> Finding:
    name, gpu, release = f"gpu {index}", driver.get("cuDeviceGet", index), driver.release()
    capability = driver.capability(gpu)
    try:
        find_gpu(f"sm_{capability}")
    except BuildError as error:
        return Finding(name, Status.WARNING, f"{driver.name(gpu)}: driver for CUDA {release}", str(error))
    detail = f"{driver.name(gpu)}: --arch sm_{capability}, driver for CUDA {release}"
    if release < OLDEST_DRIVER:
        return Finding(name, Status.WARNING, detail, f"Every artifact needs a driver for {OLDEST_DRIVER.described()}.")
    if find_spec("triton") is None:
        return Finding(name, Status.OK, detail)
    try:
        ptxas = ptxas_version(capability)
    except (ImportError, RuntimeError) as error:
        return Finding(name, Status.WARNING, detail, f"Triton's ptxas does not work: {error}")
    if release < needed_driver(ptxas):
        advice = (
            f"Triton builds for this GPU with ptxas {ptxas}, whose code needs a driver for "
            f"{needed_driver(ptxas).described()}. Upgrade the driver, or install an older Triton."
        )
        return Finding(name, Status.WARNING, detail, advice)
    return Finding(name, Status.OK, detail)


def _triton() -> Finding:
    found = _library("triton", "builds for CUDA")
    return _against_tested("triton", found.detail, TESTED_TRITON) if found.status is Status.OK else found


def _against_tested(name: str, version: str, tested: Sequence[tuple[int, int]]) -> Finding:
    if _release(version) <= max(tested):
        return Finding(name, Status.OK, version)
    releases = ", ".join(f"{major}.{minor}" for major, minor in tested)
    advice = f"This is newer than the releases that tc was tested with ({releases}). Check builds with `tc verify`."
    return Finding(name, Status.WARNING, version, advice)


def _release(version: str) -> tuple[int, ...]:
    """The major and minor numbers."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _library(name: str, purpose: str) -> Finding:
    for distribution in (name, f"pytorch-{name}"):
        try:
            return Finding(name, Status.OK, metadata.version(distribution))
        except metadata.PackageNotFoundError:
            continue
    return Finding(name, Status.ABSENT, "not installed", f"For {purpose}: pip install {name}")

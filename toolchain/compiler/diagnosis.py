"""Looks at the machine as a build and a run would, for `tc doctor`. It works without PyTorch."""

import ctypes
import importlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from enum import StrEnum
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from toolchain.compiler.codegen.build import cache, native
from toolchain.compiler.codegen.cpp.machines import find_machine
from toolchain.compiler.codegen.triton.scheduling.gpu import find_gpu
from toolchain.errors import BuildError
from toolchain.version import VERSION

_OLDEST_TORCH = (2, 11)
_OLDEST_DRIVER = 12030  # CUDA 12.3, as cuDriverGetVersion counts
_CAPABILITY_ATTRIBUTES = (75, 76)  # major and minor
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
        _library("triton", "builds for CUDA"),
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
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TORCH:
        advice = "tc needs a newer one: pip install 'torch>={}.{}'".format(*_OLDEST_TORCH)
        return Finding("torch", Status.PROBLEM, version, advice)
    return Finding("torch", Status.OK, version)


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
    detail = f"{model[1] if model else platform.machine()}: --arch {arch}, threads: {native.worker_count()}"
    if arch == "generic":
        return Finding("processor", Status.WARNING, detail, "Models run several times slower without AVX2 or NEON.")
    return Finding("processor", Status.OK, detail)


def _gpus() -> list[Finding]:
    """Asks the driver, as an artifact does. PyTorch may be a CPU build on a machine whose GPU tc can use."""
    try:
        driver = ctypes.CDLL(os.environ.get("TC_CUDA_DRIVER") or "libcuda.so.1")
    except OSError:
        advice = "`tc build --device cuda --arch sm_90` builds for a GPU without one."
        return [Finding("gpu", Status.ABSENT, "no NVIDIA driver", advice)]
    count, version = ctypes.c_int(), ctypes.c_int()
    if (error := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))) or not count.value:
        return [Finding("gpu", Status.ABSENT, f"the NVIDIA driver finds no GPU (CUDA status {error})")]
    driver.cuDriverGetVersion(ctypes.byref(version))
    return [_gpu(driver, index, version.value) for index in range(count.value)]


def _gpu(driver: ctypes.CDLL, index: int, version: int) -> Finding:
    device, name, capability = ctypes.c_int(), ctypes.create_string_buffer(256), (ctypes.c_int(), ctypes.c_int())
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetName(name, len(name), device)
    for part, attribute in zip(capability, _CAPABILITY_ATTRIBUTES):
        driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, device)
    arch = f"sm_{capability[0].value}{capability[1].value}"
    detail = f"{name.value.decode(errors='replace')}: --arch {arch}, driver for CUDA {_cuda_release(version)}"
    try:
        find_gpu(arch)
    except BuildError as error:
        return Finding(f"gpu {index}", Status.WARNING, detail, str(error))
    if version < _OLDEST_DRIVER:
        advice = f"Artifacts need a driver for CUDA {_cuda_release(_OLDEST_DRIVER)} or newer."
        return Finding(f"gpu {index}", Status.WARNING, detail, advice)
    return Finding(f"gpu {index}", Status.OK, detail)


def _cuda_release(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _library(name: str, purpose: str) -> Finding:
    for distribution in (name, f"pytorch-{name}"):
        try:
            return Finding(name, Status.OK, metadata.version(distribution))
        except metadata.PackageNotFoundError:
            continue
    return Finding(name, Status.ABSENT, "not installed", f"For {purpose}: pip install {name}")

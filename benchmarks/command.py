"""What the benchmark commands share: options, the folder of packages, and the files of results."""

import argparse
import json
import os
import platform
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import torch


def add_common_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--random-weights", action="store_true", help="download nothing")
    add("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for every contender")
    add("--keep", type=Path, metavar="DIR", help="keep packages here, and reuse the peers' with their build times")
    add("--output", type=Path, default=Path("build/benchmark"), metavar="DIR", help="for the results")


@contextmanager
def package_folder(arguments: argparse.Namespace) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="tc-benchmark-") as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        yield folder


def describe_setup(
    arguments: argparse.Namespace, device: str = "cpu", dtype: str = "float32", arch: str = "native"
) -> dict[str, Any]:
    setup: dict[str, Any] = {
        "hardware": torch.cuda.get_device_name() if device == "cuda" else _processor(),
        "threads": arguments.threads,
        "dtype": dtype,
        "weights": "random" if arguments.random_weights else "published",
        "torch": torch.__version__,
    }
    if device == "cpu":
        setup["arch"] = arch
        for peer in ("onnxruntime", "openvino"):
            with suppress(metadata.PackageNotFoundError):
                setup[peer] = metadata.version(peer)
    return setup


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return found[1] if found else platform.machine()


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def save(stem: Path, results: dict[str, Any], text: str) -> None:
    """Called after every model, so that a run which is cut short leaves what it has."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{stem}.json").write_text(json.dumps(results, indent=2))
    Path(f"{stem}.md").write_text(text)

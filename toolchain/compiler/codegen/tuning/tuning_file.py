"""The tuning file: for each kernel that was timed on some machine, the schedule that won.

It is JSON: `{"format": "tc-tuning", "version": 1, "winners": {KEY: {"schedule": {...}, "time_us": ...}}}`. A key is a
hash of the target and of the kernel's computation, so one file serves any number of models and machines.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import orjson

from toolchain.artifact.atomic import replacing
from toolchain.errors import BuildError

FORMAT, VERSION = "tc-tuning", 1
_LOCK = "/tmp/tc-tuning.lock"  # not under TMPDIR, which differs between jobs


@dataclass(frozen=True)
class Winner:
    schedule: Mapping[str, Any]  # the fields of the back end's schedule record
    time_us: float
    default_us: float  # the time under the schedule that an untuned build picks
    kernel: str  # for people: the kernel's name in the build that timed it
    hardware: str


def unsuitable(key: str, winner: Winner) -> BuildError:
    return BuildError(
        f"the tuning file's schedule for {winner.kernel} does not suit that kernel. "
        f"Remove the entry {key}, and --tune will time the kernel again."
    )


@contextlib.contextmanager
def only_timer() -> Iterator[None]:
    """Waits until no other build on this machine is timing candidates, so that neither spoils the other's figures."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # without the lock, timings are only noisier
            lock = os.open(_LOCK, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW, 0o444)
            stack.callback(os.close, lock)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def read_winners(path: Path | None, may_be_missing: bool = False) -> dict[str, Winner]:
    if path is None or (may_be_missing and not path.exists()):
        return {}
    try:
        document = orjson.loads(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
        if document["format"] != FORMAT:
            raise ValueError(document["format"])
        if document["version"] > VERSION:
            raise BuildError(f"the tuning file {path} has version {document['version']}, which needs a newer tc")
        fields = Winner.__annotations__
        return {key: Winner(**{name: entry[name] for name in fields}) for key, entry in document["winners"].items()}
    except OSError as error:
        raise BuildError(f"cannot read the tuning file {path}: {error.strerror}. --tune writes one.") from error
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise BuildError(f"{path} is not a tuning file that `tc build --tune` wrote") from error


def add_winners(path: Path, winners: Mapping[str, Winner]) -> None:
    """Keeps what the file holds, even if another build added to it a moment ago."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            merged = {key: asdict(winner) for key, winner in {**read_winners(path, True), **winners}.items()}
            document = {"format": FORMAT, "version": VERSION, "winners": merged}
            with replacing(path) as file:
                file.write(orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_SORT_KEYS))
        finally:
            os.close(folder)
    except OSError as error:
        raise BuildError(f"cannot write the tuning file {path}: {error.strerror}") from error

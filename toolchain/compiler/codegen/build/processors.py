"""How many processors a build may keep busy. The runtime has the same rule in C++, for its own threads."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def available_processors(root: Path = Path("/")) -> int:
    """Counts the processors of the affinity mask, up to a control group's quota. /proc and /sys lie in `root`."""
    return min([len(os.sched_getaffinity(0)), *_quotas(root)])


def _quotas(root: Path) -> Iterator[int]:
    """Yields the quotas of this process's control groups and of their ancestors, in whole processors."""
    try:
        lines = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 names no controllers, and keeps the quota and its period in one file.
        mount = root / ("sys/fs/cgroup/cpu" if controllers else "sys/fs/cgroup")
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        path = PurePosixPath(group.lstrip("/"))
        for folder in (path, *path.parents):
            with suppress(OSError, ValueError):  # the group is not visible from here, or its quota is "max"
                quota, period = map(int, " ".join((mount / folder / file).read_text() for file in files).split())
                if quota > 0 and period > 0:
                    yield math.ceil(quota / period)

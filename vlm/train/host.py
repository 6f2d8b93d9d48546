"""How much of the host's memory this process may use."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIP, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def host_memory() -> int:
    """In bytes. A container or a Slurm job sees all of the machine's, but is killed at its control group's limit."""
    limits = [psutil.virtual_memory().total]
    for file in _limit_files():
        with suppress(OSError, ValueError):  # a group without a limit says `max`
            limits.append(int(file.read_text()))
    return min(limits)


def _limit_files() -> Iterator[Path]:
    """Of this process's group and of those above it, in both versions of control groups."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                yield GROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield GROUPS / "memory" / folder / "memory.limit_in_bytes"

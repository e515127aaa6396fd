"""The CPU time that a container may use, which may be far less than the cores that it sees."""

import math
import os
from collections.abc import Iterator

UNLIMITED = 2**30  # This exceeds any CPU count, and fits a C int.

# Version 2 of control groups has the quota and the period in the first file, and version 1 has
# them in the other two.
QUOTA_FILES = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
# A container may see its own group as the root, whatever path its membership file gives.
ROOT_MEMBERSHIPS = ("0::/", "0:cpu:/")


def _read_text(*path_parts: str) -> str:
    """Return the text of a file, or "" if it cannot be read."""
    try:
        with open(os.path.join(*path_parts), encoding="utf-8", errors="surrogateescape") as file:
            return file.read()
    except OSError:
        return ""


def _iterate_group_directories(root: str, membership_path: str) -> Iterator[str]:
    """Yield the possible directories of this process's CPU control groups and their ancestors."""
    for line in [*ROOT_MEMBERSHIPS, *_read_text(membership_path).splitlines()]:
        _, controllers, group = line.split(":", 2)
        if not controllers:  # Only version 2 lists no controllers.
            mounts = {"", "unified"}
        elif "cpu" in controllers.split(","):
            mounts = {controllers, "cpu", "cpu,cpuacct"}
        else:
            continue
        parts = group.strip("/").split("/")
        for mount in mounts:
            for depth in range(len(parts) + 1):
                yield os.path.join(root, mount, *parts[:depth])


def read_cpu_quota(root: str = "/sys/fs/cgroup", membership_path: str = "/proc/self/cgroup") -> int:
    """Return the smallest quota, rounded up to whole CPUs, or UNLIMITED if there is none."""
    cpu_count = UNLIMITED
    for directory in set(_iterate_group_directories(root, membership_path)):
        fields = " ".join(_read_text(directory, name) for name in QUOTA_FILES).split()
        if len(fields) == 2 and fields[0].isdigit():  # No quota is written as "max" or "-1".
            quota, period = map(int, fields)
            cpu_count = min(cpu_count, math.ceil(quota / period))
    return cpu_count

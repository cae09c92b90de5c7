"""Counts the cores that this process may use."""

import math
import os
from pathlib import Path


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """The cores that this process may run on, or fewer where its container has a quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # v2, v1
        if (cgroups / names[0]).exists():
            quota, period = " ".join((cgroups / name).read_text() for name in names).split()
            if quota.isdigit():
                return min(cores, math.ceil(int(quota) / int(period)))
    return cores

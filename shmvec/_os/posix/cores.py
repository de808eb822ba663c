"""Which cores there are, and which one a thread runs on."""

from __future__ import annotations

import ctypes
import math
import os
import sys
from collections.abc import Callable, Collection

from shmvec._os.posix.libc import PORTABLE, cgroups, kernel_file

yield_core = os.sched_yield

# Every step asks for the current core, so this is a direct call into C.
current_core: Callable[[], int] = (lambda: 0) if PORTABLE else ctypes.PyDLL(None).sched_getcpu


def affinity() -> list[int]:
    """Return the cores that this thread may run on, or [] if the system doesn't say."""
    if sys.platform == "linux" and not PORTABLE:
        return sorted(os.sched_getaffinity(0))
    return []


def set_affinity(cores: Collection[int]) -> None:
    try:
        if sys.platform == "linux" and cores:
            os.sched_setaffinity(0, cores)
    except OSError:  # The job is no longer allowed to use those cores.
        pass


def usable_cores() -> int:
    """Return how many cores this process can use, given its affinity and its CPU quota."""
    cores = len(affinity()) or os.cpu_count() or 1
    for group in cgroups("cpu"):
        old = kernel_file(group / "cpu.cfs_quota_us") + kernel_file(group / "cpu.cfs_period_us")
        quota = (kernel_file(group / "cpu.max") or old).split()
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores

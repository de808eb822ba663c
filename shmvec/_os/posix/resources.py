"""The cores and the memory that this process may use."""

from __future__ import annotations

import ctypes
import math
import os
import resource
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import psutil

from shmvec._os.posix import openmp
from shmvec._os.posix.libc import PORTABLE, kernel_file

yield_core = os.sched_yield

# Every step asks for the current core, so this is a direct call into C.
current_core: Callable[[], int] = (lambda: 0) if PORTABLE else ctypes.PyDLL(None).sched_getcpu


def affinity() -> list[int]:
    """Return the cores that this thread may run on, or [] if the system doesn't say."""
    if sys.platform == "linux" and not PORTABLE:
        cores, places = os.sched_getaffinity(0), openmp.places()
        # With OMP_PROC_BIND, OpenMP binds the main thread to its first place as it is loaded.
        return sorted(set().union(*places) if [cores] == places[:1] else cores)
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
    for group in _cgroups("cpu"):
        old = kernel_file(group / "cpu.cfs_quota_us") + kernel_file(group / "cpu.cfs_period_us")
        quota = (kernel_file(group / "cpu.max") or old).split()
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def available_memory() -> int:
    """Return the free bytes, capped by the limits of the control group and the address space."""
    room = int(psutil.virtual_memory().available)
    for group in _cgroups("memory"):
        limit = kernel_file(group / "memory.max") or kernel_file(group / "memory.limit_in_bytes")
        if limit.strip().isdigit():
            room = min(room, int(limit))
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    return room if address_space == resource.RLIM_INFINITY else min(room, address_space)


def out_of_memory_kills() -> int | None:
    """Return how many processes the kernel has killed for lack of memory, or None if unknown."""
    count = kernel_file("/proc/vmstat").partition("\noom_kill ")[2]
    return int(count.split()[0]) if count else None


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and those above it, in version 1 or 2."""
    for line in kernel_file("/proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (Path("/sys/fs/cgroup", controllers, up) for up in (group, *group.parents))

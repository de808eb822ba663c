"""How much memory there is, and whether it has run out."""

from __future__ import annotations

import resource

import psutil

from shmvec._os.posix.libc import cgroups, kernel_file


def available_memory() -> int:
    """Return the free bytes, capped by the limits of the control group and the address space."""
    room = int(psutil.virtual_memory().available)
    for group in cgroups("memory"):
        limit = kernel_file(group / "memory.max") or kernel_file(group / "memory.limit_in_bytes")
        if limit.strip().isdigit():
            room = min(room, int(limit))
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    return room if address_space == resource.RLIM_INFINITY else min(room, address_space)


def out_of_memory_kills() -> int | None:
    """Return how many processes the kernel has killed for lack of memory, or None if unknown."""
    count = kernel_file("/proc/vmstat").partition("\noom_kill ")[2]
    return int(count.split()[0]) if count else None

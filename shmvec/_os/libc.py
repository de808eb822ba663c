"""The C library and the kernel's files, for what Python doesn't offer."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

PORTABLE = sys.platform != "linux" or os.environ.get("SHMVEC_PORTABLE") == "1"

libc = ctypes.CDLL(None, use_errno=True)


def last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))


def kernel_file(path: str | Path) -> str:
    """Empty where there is no such file."""
    try:
        return "" if PORTABLE else Path(path).read_text()
    except OSError:
        return ""


def cgroups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in either cgroup version."""
    for line in kernel_file("/proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (Path("/sys/fs/cgroup", controllers, up) for up in (group, *group.parents))

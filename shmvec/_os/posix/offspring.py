"""Finds and kills every process that a dead worker had started, to free its ports and devices.

A simulator may leave the worker's process group and session, get another parent, and have a clean
environment. But it keeps its resource limits, and Linux lets other processes read those. So each
worker marks itself with a unique number in the limit on file locks, which Linux has ignored since
2.4.25.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import resource
import sys

from shmvec._os.common import poll
from shmvec._os.posix import signals
from shmvec._os.posix.libc import PORTABLE

_RLIMIT_LOCKS = 10
_SECONDS_TO_END = 5  # A process that is stuck in a driver may never end.


def mark(token: str) -> None:
    """Mark this process. Every process that it starts inherits the mark."""
    if not PORTABLE:
        with contextlib.suppress(OSError, ValueError):  # A hard limit may forbid it.
            _, hard = resource.getrlimit(_RLIMIT_LOCKS)
            resource.setrlimit(_RLIMIT_LOCKS, (_number(token), hard))


def end(token: str) -> None:
    """Kill the processes that have this mark, and wait until their files are closed."""
    number = _number(token)

    def none_is_left() -> bool:
        pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
        marked = (pid for pid in pids if _mark_of(pid) == number)
        left = [pid for pid in marked if not _has_closed_its_files(pid)]
        for pid in left:
            signals.kill_tree(pid)
        return not left

    if not PORTABLE:
        with contextlib.suppress(OSError):
            # This process may have no free descriptor to read /proc with.
            poll(none_is_left, _SECONDS_TO_END)


def _number(token: str) -> int:
    return 1 << 60 | int.from_bytes(hashlib.sha256(token.encode()).digest()[:7], "little")


def _mark_of(pid: int) -> int | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # The process has ended, or belongs to another user.
            return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    return None


def _has_closed_its_files(pid: int) -> bool:
    """Whether all threads have ended. A process counts as a zombie once its first thread has."""
    try:
        return signals.has_ended(pid) and len(os.listdir(f"/proc/{pid}/task")) <= 1
    except OSError:
        return True

"""Finding and ending all that a dead worker had started, so that its ports and devices are free.

A simulator may leave the worker's process group and session, get another parent, and have a clean
environment. But it keeps its resource limits, and Linux lets other processes read those. So each
worker puts a number of its own into the limit on file locks, which Linux has ignored since 2.4.25.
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
    """Mark this process, and so all that it will start."""
    if not PORTABLE:
        with contextlib.suppress(OSError, ValueError):  # A hard limit may forbid it.
            _, hard = resource.getrlimit(_RLIMIT_LOCKS)
            resource.setrlimit(_RLIMIT_LOCKS, (_number(token), hard))


def end(token: str) -> None:
    """Kill the processes that have this mark, and wait until their files are closed."""
    number = _number(token)

    def none_is_left() -> bool:
        pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
        left = [pid for pid in pids if _mark_of(pid) == number and not _has_let_go(pid)]
        for pid in left:
            signals.kill_tree(pid)
        return not left

    if not PORTABLE:
        with contextlib.suppress(OSError):  # There may be no descriptor left to look with.
            poll(none_is_left, _SECONDS_TO_END)


def _number(token: str) -> int:
    return 1 << 60 | int.from_bytes(hashlib.sha256(token.encode()).digest()[:7], "little")


def _mark_of(pid: int) -> int | None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # It has ended, or is another user's.
            return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    return None


def _has_let_go(pid: int) -> bool:
    """A process shows as ended once its first thread has, but the others still hold its files."""
    try:
        return signals.has_ended(pid) and len(os.listdir(f"/proc/{pid}/task")) <= 1
    except OSError:
        return True

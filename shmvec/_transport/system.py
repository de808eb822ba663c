"""Everything that differs between operating systems.

Linux has timed semaphore waits, anonymous memory files, /proc and prctl. The portable path needs
none of them: it polls, uses unlinked temporary files and asks `ps`. SHMVEC_PORTABLE=1 forces it.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import math
import mmap
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import posix_ipc

PORTABLE = sys.platform != "linux" or os.environ.get("SHMVEC_PORTABLE") == "1"
NUDGE = signal.SIGURG  # Ignored by default, and left alone by Julia, which takes SIGUSR1 and 2.
PEAK_MEMORY_UNIT = 1 if sys.platform == "darwin" else 1024

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_Timespec = ctypes.c_long * 2
_libc = ctypes.CDLL(None, use_errno=True)
_libc.sem_open.restype = ctypes.c_void_p
_HAS_CLOCKWAIT = hasattr(_libc, "sem_clockwait")


def poll(condition: Callable[[], object], timeout: float) -> bool:
    """Wait for a condition that nothing signals. The pauses grow with the time already waited."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited >= timeout:
            return False
        time.sleep(min(waited / 8, 0.005))
    return True


def _timed_wait(semaphore: ctypes.c_void_p, timeout: float) -> bool:
    # Through libc, because posix_ipc's wait discards what a signal handler raises.
    now = time.monotonic_ns() if _HAS_CLOCKWAIT else time.time_ns()
    deadline = _Timespec(*divmod(now + int(timeout * 1e9), 1_000_000_000))
    if _HAS_CLOCKWAIT:
        return not _libc.sem_clockwait(semaphore, time.CLOCK_MONOTONIC, deadline)
    return not _libc.sem_timedwait(semaphore, deadline)


class Semaphore:
    """A named semaphore. It is closed when dropped, so never under a thread that waits on it."""

    _handle: ctypes.c_void_p | None = None
    _named: posix_ipc.Semaphore | None = None

    def __init__(self, name: str, *, create: bool) -> None:
        try:
            self._named = posix_ipc.Semaphore(name, posix_ipc.O_CREX if create else 0)
        except (posix_ipc.Error, OSError) as error:
            if "files" in str(error):
                raise OSError(errno.EMFILE, str(error)) from None
            raise OSError(
                f"can't open a semaphore ({error}). shmvec needs a writable /dev/shm with 8 kB "
                "free for each worker; in Docker, raise --shm-size."
            ) from None
        self.post: Callable[[], None] = self._named.release
        self._acquire = self._named.acquire
        if create and not PORTABLE and (address := _libc.sem_open(name.encode(), 0)):
            self._handle = ctypes.c_void_p(address)

    def take(self) -> bool:
        try:
            self._acquire(0)
        except posix_ipc.BusyError:
            return False
        return True

    def wait(self, timeout: float) -> bool:
        """Take the semaphore if it comes in time. A signal may end the wait early."""
        if self._handle is None:
            return poll(self.take, timeout)
        return _timed_wait(self._handle, timeout)

    def block(self) -> None:
        """Sleep until a post or a signal. For workers, whom the template ends if none can come."""
        try:  # noqa: SIM105 (suppress() is slow)
            self._acquire()
        except posix_ipc.SignalError:
            pass

    def __del__(self, close: Callable[..., int] = _libc.sem_close) -> None:
        if self._handle is not None:
            close(self._handle)
        if self._named is not None:
            self._named.close()


def unlink_semaphore(name: str) -> None:
    with contextlib.suppress(posix_ipc.Error, OSError):
        posix_ipc.unlink_semaphore(name)


class Bell:
    """Wakes a trainer that waits for any worker. It is a hint, and publishes nothing.

    It lies in shared memory and has no name, so a restarted worker can ring it too.
    """

    SIZE = 128

    def __init__(self, memory: mmap.mmap, *, create: bool) -> None:
        self._memory = ctypes.c_char.from_buffer(memory)
        self._handle = ctypes.c_void_p(ctypes.addressof(self._memory))
        if create and not PORTABLE:
            _libc.sem_init(self._handle, 1, 0)

    def ring(self) -> None:
        if not PORTABLE:
            _libc.sem_post(self._handle)

    def wait(self, condition: Callable[[], object], timeout: float) -> None:
        if PORTABLE:
            poll(condition, timeout)
            return
        while not _libc.sem_trywait(self._handle):
            pass
        if not condition():
            _timed_wait(self._handle, timeout)


def anonymous_file() -> int:
    """A file with no name, which goes when the last descriptor and mapping of it do."""
    if not PORTABLE and hasattr(_libc, "memfd_create"):
        fd: int = _libc.memfd_create(b"shmvec", 1)  # MFD_CLOEXEC
        if fd >= 0:
            return fd
        if ctypes.get_errno() == errno.EMFILE:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def reserve(fd: int, size: int) -> None:
    """Size a file for mapping. A full disk must show now, not later as SIGBUS."""
    os.ftruncate(fd, size)
    if os.fstatvfs(fd).f_blocks and hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(fd, 0, size)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise MemoryError(
                    f"shmvec needs {size:,} bytes in {tempfile.gettempdir()}, which is too full. "
                    "Point TMPDIR at a larger folder."
                ) from None


def _read(path: str | Path) -> str:
    try:
        return "" if PORTABLE else Path(path).read_text()
    except OSError:
        return ""


def _field(path: str, name: str) -> int | None:
    rows = (line.split() for line in _read(path).splitlines())
    return next((int(row[1]) for row in rows if row[0] == name), None)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in either cgroup version."""
    for line in _read("/proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (Path("/sys/fs/cgroup", controllers, up) for up in (group, *group.parents))


def affinity() -> list[int]:
    """The cores that this thread may run on; empty where the system doesn't say."""
    return [] if PORTABLE else sorted(os.sched_getaffinity(0))


def set_affinity(cores: list[int]) -> None:
    if cores and not PORTABLE:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, cores)


def usable_cores() -> int:
    cores = len(affinity()) or os.cpu_count() or 1
    for group in _cgroups("cpu"):
        old_style = _read(group / "cpu.cfs_quota_us") + _read(group / "cpu.cfs_period_us")
        quota = (_read(group / "cpu.max") or old_style).split()
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def available_memory() -> int:
    free = _field("/proc/meminfo", "MemAvailable:")
    room = free * 1024 if free else os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    for group in _cgroups("memory"):
        limit = (_read(group / "memory.max") or _read(group / "memory.limit_in_bytes")).strip()
        if limit.isdigit():
            room = min(room, int(limit))
    return room


def _ps(pid: int, column: str) -> str:
    command = ["ps", "-o", f"{column}=", "-p", str(pid)]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=5).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""


def memory_of(pid: int) -> int:
    """Resident bytes, or 0 if the process is gone."""
    if PORTABLE:
        return int(_ps(pid, "rss") or 0) * 1024
    return int((_read(f"/proc/{pid}/statm") or "0 0").split()[1]) * mmap.PAGESIZE


def is_stopped(pid: int) -> bool:
    state = _ps(pid, "state") if PORTABLE else _read(f"/proc/{pid}/stat").rpartition(") ")[2]
    return state.startswith("T")


def out_of_memory_kills() -> int | None:
    return _field("/proc/vmstat", "oom_kill")


def children_of(pid: int) -> list[int]:
    lists = () if PORTABLE else Path(f"/proc/{pid}/task").glob("*/children")
    try:
        return [int(child) for path in lists for child in _read(path).split()]
    except OSError:
        return []


def send_signal(pid: int, number: int) -> None:
    """Signal a process, or a group if `pid` is negative, that may have ended already."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def kill_tree(pid: int) -> None:
    """Kill a process, its group, and the descendants that have left the group."""
    family = [pid]
    for member in family:
        family += children_of(member)
    for member in (-pid, *family):
        send_signal(member, signal.SIGKILL)


def kill_children() -> None:
    for child in children_of(os.getpid()):
        kill_tree(child)


def remove_openmp_file(pid: int) -> None:
    """LLVM's and Intel's OpenMP, which conda's torch uses, keep a file for each process and each
    fork of one. They remove it in an exit handler, which a worker never runs.
    """
    with contextlib.suppress(OSError):
        os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")


def die_with_parent() -> None:
    if not PORTABLE:
        _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def adopt_orphans() -> None:
    if not PORTABLE:
        _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))

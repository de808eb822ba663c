"""Waking another process, and waiting to be woken."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import secrets
import time
from collections.abc import Callable

import posix_ipc

from shmvec._os.common import poll
from shmvec._os.posix.libc import PORTABLE, Owned, libc
from shmvec._types import Array

Busy: type[Exception] = posix_ipc.BusyError
Interrupted: type[Exception] = posix_ipc.SignalError

_Timespec = ctypes.c_long * 2
_HAS_CLOCKWAIT = hasattr(libc, "sem_clockwait")
# These two take a lock of libc's. They keep the GIL, so that no other thread forks meanwhile, as
# that lock would then stay taken in the fork.
_with_gil = ctypes.PyDLL(None)
_with_gil.sem_open.restype = ctypes.c_void_p
_with_gil.sem_close.argtypes = [ctypes.c_void_p]


def _timed_wait(semaphore: ctypes.c_void_p, timeout: float) -> bool:
    # This calls libc directly, because posix_ipc's wait discards what a signal handler raises.
    now = time.monotonic_ns() if _HAS_CLOCKWAIT else time.time_ns()
    deadline = _Timespec(*divmod(now + int(timeout * 1e9), 1_000_000_000))
    if _HAS_CLOCKWAIT:
        return not libc.sem_clockwait(semaphore, time.CLOCK_MONOTONIC, deadline)
    return not libc.sem_timedwait(semaphore, deadline)


class Semaphore:
    """A named semaphore. It is closed only when dropped, so never while a thread waits on it."""

    _handle: ctypes.c_void_p | None = None

    def __init__(self, name: str, *, create: bool) -> None:
        try:
            flags = posix_ipc.O_CREX if create else 0
            self._named = Owned(posix_ipc.Semaphore.close, posix_ipc.Semaphore, name, flags)
        except (posix_ipc.Error, OSError) as error:
            if "files" in str(error):
                raise OSError(errno.EMFILE, str(error)) from None
            raise OSError(
                f"can't open a semaphore ({error}). shmvec needs a writable /dev/shm with 12 kB "
                "free for each worker; in Docker, raise --shm-size."
            ) from None
        self.post: Callable[[], None] = self._named.value.release
        self.acquire: Callable[..., None] = self._named.value.acquire
        """`acquire(0)` raises `Busy` instead of waiting. `acquire()` waits without a limit, or
        raises `Interrupted`. Only workers wait like that, as the template kills them if the trainer
        is gone.
        """
        if create and not PORTABLE:
            self._in_libc = Owned(_with_gil.sem_close, _with_gil.sem_open, name.encode(), 0)
            self._handle = self._in_libc.value and ctypes.c_void_p(self._in_libc.value)

    def take(self) -> bool:
        """Take the semaphore without waiting, and return whether that succeeded."""
        try:
            self.acquire(0)
        except Busy:
            return False
        return True

    def wait(self, timeout: float) -> bool:
        """Return whether the semaphore was taken in time. A signal may end the wait early."""
        if self._handle is None:
            return poll(self.take, timeout)
        return _timed_wait(self._handle, timeout)


class Semaphores:
    """The three semaphores of one worker, which unlinks their names once it has opened them."""

    def __init__(self, token: str | None = None) -> None:
        self.token = token or secrets.token_hex(5)
        self._names = [f"/sv{self.token}{letter}" for letter in "qrs"]  # BSDs allow 14 characters.

    def open(self, *, create: bool) -> None:
        self.requests, self.replies, self.stack_requests = (
            Semaphore(name, create=create) for name in self._names
        )

    def unlink(self) -> None:
        for name in self._names:
            with contextlib.suppress(posix_ipc.Error, OSError):
                posix_ipc.unlink_semaphore(name)


class Bell:
    """Wakes a trainer that waits for any worker. The trainer must still check who has replied.

    The bell lies in shared memory and has no name, so a restarted worker can ring it too.
    """

    SIZE = 128

    def __init__(self, memory: Array, *, create: bool) -> None:
        self._memory = memory
        self._handle = ctypes.c_void_p(memory.ctypes.data)
        if create and not PORTABLE:
            libc.sem_init(self._handle, 1, 0)

    def ring(self) -> None:
        if not PORTABLE:
            libc.sem_post(self._handle)

    def wait(self, condition: Callable[[], object], timeout: float) -> None:
        if PORTABLE:
            poll(condition, timeout)
            return
        while not libc.sem_trywait(self._handle):
            pass
        if not condition():
            _timed_wait(self._handle, timeout)

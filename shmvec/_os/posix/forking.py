"""Forking the trainer: whether that is safe, and what the copy has to let go of.

A fork has only the thread that made it. Python's own locks are made anew in it, and so are those of
open files here. But nothing can mend a native library that was in the middle of something.
"""

from __future__ import annotations

import _imp
import _thread
import contextlib
import faulthandler
import fcntl
import functools
import gc
import importlib._bootstrap
import io
import itertools
import os
import signal
import stat
import sys
import threading
import warnings
from collections.abc import Collection, Iterator
from typing import Any

from shmvec._os.common import poll
from shmvec._os.posix import openmp
from shmvec._os.posix.libc import PORTABLE, kernel_file, libc

# Parts of the names of loaded libraries that are known not to survive a fork, with or without
# threads. Drivers for OpenGL are loaded with the first context.
_UNSAFE = {
    "libjulia": "Julia",
    "jaxlib/": "JAX",
    "libtensorflow": "TensorFlow",
    "libjvm": "Java",
    **dict.fromkeys(["_dri.so", "libgallium", "glcore.so", "libEGL_", "libGLX_"], "OpenGL"),
    "/dev/nvidia": "CUDA",
}
_HARMLESS_THREADS = ("ZMQbg/", "jemalloc_bg_thd", "SDLTimer")  # Of Jupyter, pyarrow and pygame.
_FILES = frozenset([io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom])
_kept: list[Any] = []


def why_not_fork() -> str | None:
    if PORTABLE:
        return "only on Linux is a fork known to be safe"
    if os.environ.get("SHMVEC_FRESH_WORKERS") == "1":
        return "SHMVEC_FRESH_WORKERS is set"
    display = sys.modules.get("pygame.display")
    if display and display.get_init() and display.get_driver() not in ("dummy", "offscreen"):
        return "pygame has connected the trainer to a display"
    maps = kernel_file("/proc/self/maps")
    return next((f"the trainer has {x}" for part, x in _UNSAFE.items() if part in maps), None)


def native_threads() -> set[str]:
    """Return the ids of the threads that `threading` has not started, and nothing is known of."""
    listed = [] if PORTABLE else os.listdir("/proc/self/task")
    # In a fork, `threading` may still have the parent's id for the main thread.
    ids = set(listed) - {str(os.getpid()), *(str(x.native_id) for x in _started_by_threading())}
    names = {x: _name_of(x) for x in ids}
    return {x for x, name in names.items() if name and not name.startswith(_HARMLESS_THREADS)}


def _started_by_threading() -> list[threading.Thread]:
    return [x for x in threading.enumerate() if type(x).__name__ != "_DummyThread" and x.native_id]


def _name_of(thread: str) -> str:
    return kernel_file(f"/proc/self/task/{thread}/comm").strip()


def why_fork_was_unsafe(before: set[str]) -> str | None:
    """`before` is from `native_threads`. A library that expects forks has ended its threads."""
    # Threads that `_thread` has started are Python's too, but only their number is known.
    unlisted = max(_thread._count() + 1 - len(_started_by_threading()), 0)
    if poll(lambda: len(before & native_threads()) <= unlisted, 0.05):
        return None
    return (
        f"the trainer has native threads ({', '.join(sorted(set(map(_name_of, before)) - {''}))})"
    )


def fork(kept: Collection[int] | None) -> int:
    """Fork, and return as `os.fork` does. In the copy, only the pipes and sockets in `kept` work.

    With None, they all do. The trainer must wait until the copy has taken its files' positions.
    """
    files = _open_files()
    openmp.end_idle_threads()
    libc.fflush(None)
    # Python 3.12 warns of a fork beside any thread.
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning, __name__)
    with _no_import_under_way():
        pid = os.fork()
    if pid:
        return pid
    try:
        gc.freeze()  # A collection would copy every page, and finalize the trainer's objects.
        sys.settrace(None)
        sys.setprofile(None)
        if pools := sys.modules.get("concurrent.futures.thread"):
            pools._threads_queues.clear()  # At its exit, a fork by such a thread would join itself.
        _let_go_of_signals()
        _let_go_of_streams(files)
        for fd in _descriptors():
            if kept is not None and fd > 2 and fd not in kept and _is_connection(fd):
                _disconnect(fd)
        take_own_positions()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    return 0


def _open_files() -> list[io.IOBase]:
    """Search all objects within one call of C code, so that no other thread runs meanwhile.

    Their list has tuples that other threads are still filling, which fails while it holds them.
    """
    is_stream = functools.partial(type.__subclasscheck__, io.IOBase.__mro__[1])
    twice = list(itertools.tee(itertools.chain.from_iterable(map(gc.get_objects, [None]))))
    with contextlib.ExitStack() as undo:
        if gc.isenabled():  # A collection could run finalizers.
            undo.callback(gc.enable)
            gc.disable()
        streams = list(itertools.compress(twice.pop(), map(is_stream, map(type, twice.pop()))))
    return [x for x in streams if type(x) in _FILES]


@contextlib.contextmanager
def _no_import_under_way() -> Iterator[None]:
    """Another thread's import would never finish in the fork. No new one begins under this lock."""

    def is_calm() -> bool:
        _imp.acquire_lock()
        locks = [x() for x in list(vars(importlib._bootstrap)["_module_locks"].values())]
        if all(x is None or x.owner in (None, threading.get_ident()) for x in locks):
            return True
        _imp.release_lock()
        return False

    is_locked = poll(is_calm, 10)
    try:
        yield
    finally:
        if is_locked:
            with contextlib.suppress(RuntimeError):  # Some Pythons release it in a fork.
                _imp.release_lock()


def _let_go_of_signals() -> None:
    signal.set_wakeup_fd(-1)
    faulthandler.disable()
    crashes = signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE  # pygame's handler would hide them.
    for number in signal.valid_signals():
        if number in crashes or callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)


def _let_go_of_streams(files: list[io.IOBase]) -> None:
    """Drop what the trainer has yet to write, so that it isn't written twice."""
    null = os.open(os.devnull, os.O_RDWR)
    for file in sorted(files, key=lambda x: type(x) is io.TextIOWrapper):
        with contextlib.suppress(OSError, ValueError):  # It is closed, or is no real file.
            if _is_real(file) and file.writable():
                _discard(file, null)
    _kept.clear()
    _kept.extend([files, sys.stdin, sys.stdout, sys.stderr])
    os.dup2(null, 0)
    sys.stdin = open(null)  # noqa: SIM115
    for name, fd in (("stdout", 1), ("stderr", 2)):
        stream = getattr(sys, name)
        # A notebook's stream needs the trainer's threads, and a StringIO would reach nobody.
        if isinstance(stream, io.TextIOBase) and not isinstance(stream, io.TextIOWrapper):
            setattr(sys, name, open(fd, "w", 1, errors="backslashreplace", closefd=False))  # noqa: SIM115


def _buffer_of(file: object) -> Any:
    return file.buffer if type(file) is io.TextIOWrapper else file


def _is_real(file: object) -> bool:
    return type(_buffer_of(file)) in _FILES and type(_buffer_of(file).raw) is io.FileIO


def _discard(file: Any, null: int) -> None:
    fd = file.fileno()
    real, is_inheritable = os.dup(fd), os.get_inheritable(fd)
    try:
        if type(file) is io.TextIOWrapper:
            os.dup2(null, fd)
            file.flush()
    finally:
        os.dup2(real, fd, is_inheritable)
        os.close(real)
    # Initializing a buffer again empties it, and gives it a new lock.
    _buffer_of(file).__init__(_buffer_of(file).raw)


def inherited_files() -> list[io.IOBase]:
    """Return the trainer's files. An env may write to them, so a worker flushes them as it ends."""
    return [x for x in _kept[0] if _is_open(x)] if _kept else []


def _is_open(file: Any) -> bool:
    with contextlib.suppress(ValueError):
        return _is_real(file) and not file.closed
    return False


def _descriptors() -> list[int]:
    return [] if PORTABLE else [int(name) for name in os.listdir("/proc/self/fd")]


def _is_connection(fd: int) -> bool:
    """Whether it would hide an end of file, or hold a port or another vector env's memory."""
    with contextlib.suppress(OSError):
        mode = os.fstat(fd).st_mode
        is_shmvecs = os.readlink(f"/proc/self/fd/{fd}").startswith("/memfd:shmvec")
        return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or is_shmvecs
    return False


def _disconnect(fd: int) -> None:
    """Keep the number taken, by something that can be neither read nor written."""
    useless = os.open(os.devnull, vars(os)["O_PATH"])
    os.dup2(useless, fd, inheritable=False)
    os.close(useless)


def take_own_positions(but: Collection[int] = ()) -> None:
    """Open again the files that are read or locked, as forks share a file's position and locks.

    Files that are only written keep the shared position, so that no line overwrites another.
    """
    for fd in set(_descriptors()) - {1, 2, *but}:
        with contextlib.suppress(OSError):
            flags, status = fcntl.fcntl(fd, fcntl.F_GETFL), os.fstat(fd)
            is_locked = "\nlock:" in kernel_file(f"/proc/self/fdinfo/{fd}")
            if stat.S_ISREG(status.st_mode) and (is_locked or not flags & os.O_WRONLY):
                own = os.open(
                    f"/proc/self/fd/{fd}", flags & (os.O_RDWR | os.O_WRONLY | os.O_APPEND)
                )
                os.lseek(own, os.lseek(fd, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, fd, os.get_inheritable(fd))
                os.close(own)

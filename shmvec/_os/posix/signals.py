"""A worker's signal handlers, and the functions that inspect, signal and kill processes."""

from __future__ import annotations

import _thread
import contextlib
import faulthandler
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterator

import psutil

from shmvec._os.posix.files import SharedFile
from shmvec._os.posix.libc import PORTABLE, kernel_file
from shmvec._types import Function

# On macOS setproctitle calls CoreFoundation, from its import on, which can crash after a fork.
if sys.platform != "darwin":
    import setproctitle

# The signal that asks a worker for its stack. SIGURG is ignored by default, and Julia leaves it
# alone, whereas it takes SIGUSR1 and SIGUSR2.
NUDGE = signal.SIGURG
WARNINGS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
"""The signals that job schedulers send to every process of a job, some time before they end it."""
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
_ENDED = (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def ignore(*_: object) -> None:
    """A handler that does nothing. Unlike SIG_IGN, it isn't inherited by other programs."""


def prepare_worker(stacks: SharedFile, on_nudge: Callable[..., None]) -> int:
    """Install a worker's signal handlers, and return the descriptor that stacks are written to."""
    if sys.platform != "darwin":
        # setproctitle locates the command line through the environment, so its first call must come
        # before the worker changes the environment.
        setproctitle.getproctitle()
    signal.signal(signal.SIGINT, ignore)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    signal.signal(NUDGE, on_nudge)
    _in_forks[ignore] = dict.fromkeys(WARNINGS, signal.SIG_DFL)
    # Both handlers write from C, so they work while an env holds the GIL. They must be installed
    # before any env is built, because changing them once Julia has started crashes it.
    faulthandler.enable(stacks.fd)
    faulthandler.register(NUDGE, stacks.fd, all_threads=False, chain=True)
    return stacks.fd


def killer_of(exit_code: int) -> str | None:
    """Return the name of the signal that ended a process, or None if the process exited."""
    if exit_code >= 0:
        return None
    try:
        return signal.Signals(-exit_code).name
    except ValueError:
        return f"signal {-exit_code}"


def start_deaf_thread(function: Callable[[], None]) -> None:
    """Start a thread that `threading` doesn't list, and that never receives a signal."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    _thread.start_new_thread(function, ())
    signal.pthread_sigmask(signal.SIG_SETMASK, before)


def set_title(envs: range) -> None:
    """Set the title that `ps` shows for this worker."""
    if sys.platform != "darwin":
        held = f"env {envs[0]}" if len(envs) == 1 else f"envs {envs[0]}-{envs[-1]}"
        setproctitle.setproctitle(f"shmvec {held}")


around_forks = os.register_at_fork
_in_forks: dict[object, dict[int, Function | int]] = {}
"""For each handler that a fork must not keep: what it gets instead, by the signal's number."""
_masks: dict[int, set[int | signal.Signals]] = {}  # These are by thread.


@contextlib.contextmanager
def not_in_forks(handler: object, instead: dict[int, Function | int]) -> Iterator[None]:
    """Meanwhile, a child that is forked doesn't inherit this handler, and so can be terminated."""
    _in_forks[handler] = instead
    try:
        yield
    finally:
        _in_forks.pop(handler, None)


def _before_fork() -> None:
    """A signal that comes before the child has its handlers has to wait."""
    if numbers := {number for instead in _in_forks.values() for number in instead}:
        _masks[_thread.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def _after_fork() -> None:
    if (mask := _masks.pop(_thread.get_ident(), None)) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _in_fork() -> None:
    for handler, instead in _in_forks.items():
        for number, other in instead.items():
            if signal.getsignal(number) == handler:
                signal.signal(number, other)
    _in_forks.clear()
    _after_fork()


around_forks(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_fork)


def times_slept() -> int:
    """Return how often this process has given up its core to wait for something."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def children_of(pid: int) -> list[int]:
    # psutil would read every process on the machine, for each worker that ends.
    try:
        threads = [] if PORTABLE else os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    lists = (kernel_file(f"/proc/{pid}/task/{thread}/children") for thread in threads)
    return [int(child) for children in lists for child in children.split()]


def _state_of(pid: int) -> str:
    try:
        return str(psutil.Process(pid).status())
    except psutil.Error:
        return str(psutil.STATUS_DEAD)
    except OSError:  # This process has no free descriptor to read /proc with.
        return str(psutil.STATUS_RUNNING)


def is_stopped(pid: int) -> bool:
    return _state_of(pid) in _STOPPED


def has_ended(pid: int) -> bool:
    return _state_of(pid) in _ENDED


def is_running(pid: int) -> bool:
    return _state_of(pid) not in _STOPPED + _ENDED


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


def end_children() -> None:
    for child in children_of(os.getpid()):
        kill_tree(child)


def remove_openmp_file(pid: int) -> None:
    """Remove the file in /dev/shm that OpenMP may have made for a process that has ended.

    LLVM's and Intel's OpenMP, which conda's torch uses, keep a file for each process and each fork.
    They remove it in an exit handler, which a worker never runs.
    """
    with contextlib.suppress(OSError):
        os.unlink(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}")

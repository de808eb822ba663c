"""A worker process's status, and the first and last things that it does in any start method."""

from __future__ import annotations

import gc
import multiprocessing
import multiprocessing.reduction
import os
import signal
from multiprocessing import resource_tracker
from typing import Any

from shmvec._os.common import STATUS_BYTES, Main, finish_threads_and_finalizers
from shmvec._os.fresh import IS_FROZEN
from shmvec._os.posix import offspring
from shmvec._os.posix.files import SharedFile, move_high
from shmvec._os.posix.semaphores import Semaphores
from shmvec._os.posix.signals import end_children

# A worker's status is a few words at the start of its first file. The worker, the template and the
# trainer all map them. These are their indices.
PID, EXIT_CODE, PEAK_MEMORY, EXITED, PAUSE_START_NS, PAUSE_END_NS = range(6)
DISOWNED = 6
"""The trainer sets this word to have the worker killed, as it may not know the pid yet."""


def status_words(file: SharedFile) -> memoryview:
    return file.map(STATUS_BYTES).data.cast("q")


def run(main: Main, token: str, descriptors: list[Any], inherited: object = None) -> None:
    """Set up a worker process, run `main`, and clean up. It is a `multiprocessing` target."""
    gc.freeze()  # A fork must not finalize the objects that it has inherited from the trainer.
    # In its own process group the worker gets no Ctrl-C, and one signal can kill all that its envs
    # start.
    os.setpgid(0, 0)
    offspring.mark(token)
    signal.set_wakeup_fd(-1)
    # A daemon may not start children, but envs need to.
    multiprocessing.current_process().daemon = False
    files = [SharedFile(move_high(descriptor.detach())) for descriptor in descriptors]
    status = status_words(files[0])
    status[PID] = os.getpid()
    if status[DISOWNED]:
        return
    semaphores = Semaphores(token)
    semaphores.open(create=False)
    semaphores.unlink()
    main(semaphores, files, inherited)
    finish_threads_and_finalizers()
    end_children()
    _kept.append(files)  # faulthandler needs one of these files until the process ends.


_kept: list[object] = []


class Descriptor:
    """A descriptor among a multiprocessing child's arguments. `detach()` gives the child's copy."""

    def __init__(self, fd: int, *, borrowed: bool) -> None:
        """`borrowed` means that another object will close `fd`, so a fork must duplicate it."""
        self._fd = fd
        self._borrowed = borrowed

    def detach(self) -> int:
        return os.dup(self._fd) if self._borrowed else self._fd

    def __reduce__(self) -> tuple[object, ...]:
        return _same, (multiprocessing.reduction.DupFd(self._fd),)


def _same(value: object) -> object:
    return value


def tracker_descriptors() -> list[int]:
    """Return the descriptor of multiprocessing's resource tracker, in a list that may be empty.

    The tracker removes shared memory that a program leaves behind, and workers share the trainer's.
    A frozen app has none, as starting it would run the app again.
    """
    return [] if IS_FROZEN else list(filter(None, [resource_tracker.getfd()]))


def use_tracker(fd: int) -> None:
    """Make this worker use the trainer's resource tracker instead of starting its own."""
    resource_tracker._resource_tracker._fd = move_high(fd)  # type: ignore[attr-defined]

"""The first and last things that a worker process does, however it was started."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import multiprocessing.reduction
import os
import signal
import threading
from collections.abc import Callable
from multiprocessing import resource_tracker, util
from typing import Any

from shmvec._os.files import SharedFile, move_high
from shmvec._os.semaphores import Semaphores
from shmvec._os.signals import end_children
from shmvec._os.status import DISOWNED, PID, status_words

Main = Callable[..., None]
"""Takes the worker's semaphores, its files, and what a fork of the trainer inherits."""


def run(main: Main, token: str, descriptors: list[Any], inherited: Any = None) -> None:
    """The target of a `multiprocessing.Process`."""
    gc.freeze()  # What a fork has inherited is the trainer's to finalize.
    os.setpgid(0, 0)  # Out of reach of Ctrl-C, and one handle on all that the envs start.
    signal.set_wakeup_fd(-1)
    multiprocessing.current_process().daemon = False  # Envs may start children.
    files = [SharedFile(move_high(descriptor.detach())) for descriptor in descriptors]
    status = status_words(files[0])
    status[PID] = os.getpid()
    if status[DISOWNED]:
        return
    semaphores = Semaphores(token)
    semaphores.open(create=False)
    semaphores.unlink()
    main(semaphores, files, inherited)
    # multiprocessing does both of these later, but by then the envs' children would be gone.
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            _finish(thread)
    util._run_finalizers(0)  # type: ignore[attr-defined]
    end_children()
    _kept.append(files)  # faulthandler holds a descriptor to the end.


_kept: list[Any] = []


def _finish(thread: threading.Thread) -> None:
    for stop in threading._threading_atexits:  # type: ignore[attr-defined]
        with contextlib.suppress(Exception):  # An executor's threads wait to be told.
            stop()
    thread.join()


class Descriptor:
    """A descriptor among a multiprocessing child's arguments. `detach()` gives the child's copy."""

    def __init__(self, fd: int, *, borrowed: bool) -> None:
        """It is `borrowed` if an object that a fork inherits would close it."""
        self._fd = fd
        self._borrowed = borrowed

    def detach(self) -> int:
        return os.dup(self._fd) if self._borrowed else self._fd

    def __reduce__(self) -> Any:
        return _same, (multiprocessing.reduction.DupFd(self._fd),)


def _same(value: Any) -> Any:
    return value


def tracker_descriptor() -> int:
    """Of the process that removes shared memory which a program leaves. Children share one."""
    fd = resource_tracker.getfd()
    assert fd is not None
    return fd


def use_tracker(fd: int) -> None:
    resource_tracker._resource_tracker._fd = move_high(fd)  # type: ignore[attr-defined]

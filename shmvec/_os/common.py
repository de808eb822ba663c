"""What is the same on every system."""

from __future__ import annotations

import contextlib
import ctypes
import io
import os
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing import util

import psutil

STATUS_BYTES = 128
"""At the start of a worker's first file, for the system's own use."""

Main = Callable[..., None]
"""Takes the worker's semaphores, its files, and what a fork of the trainer inherits."""


def poll(condition: Callable[[], object], timeout: float) -> bool:
    """Wait for a condition that nothing signals. The pauses grow with the time already waited."""
    start = time.perf_counter()
    while not condition():
        waited = time.perf_counter() - start
        if waited >= timeout:
            return False
        time.sleep(min(waited / 8, 0.005))
    return True


def plug_standard_descriptors() -> None:
    """Give the null device the numbers of those that are closed."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def memory_of(pid: int) -> int:
    """Resident bytes, or 0 if the process is gone."""
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except (psutil.Error, OSError):
        return 0


def own_memory_of(pid: int) -> int:
    """The bytes that the process shares with no other, which is what one more like it costs."""
    try:
        return int(psutil.Process(pid).memory_full_info().uss)
    except psutil.AccessDenied:
        # macOS tells only root. Resident memory includes shared libraries, and too high a guess
        # would refuse workers that fit.
        return memory_of(pid) // 2
    except (psutil.Error, OSError):
        return 0


def memory_at(address: int, size: int) -> memoryview:
    """Return a writable view of this process's memory. The caller keeps that memory alive."""
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def flush_each_line() -> None:
    """A crash must not lose envs' output."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


def finish_threads_and_finalizers() -> None:
    """Python would do both later, but by then the envs' children would be gone."""
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            for stop in threading._threading_atexits:  # type: ignore[attr-defined]
                with contextlib.suppress(Exception):  # An executor's threads wait to be told.
                    stop()
            thread.join()
    util._run_finalizers(0)  # type: ignore[attr-defined]

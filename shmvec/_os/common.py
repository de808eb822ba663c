"""The helpers and types that are the same on every operating system."""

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
"""This many bytes at the start of a worker's first file are reserved for its process status."""

Main = Callable[..., None]
"""A worker's main function. It takes the semaphores, the files, and what a fork has inherited."""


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
    """Open the null device as stdin, stdout or stderr where those are closed.

    Otherwise a shared file could get one of their numbers, and a `print` would write into it.
    """
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)


def memory_of(pid: int) -> int:
    """Return the process's resident bytes, or 0 if the process is gone."""
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except (psutil.Error, OSError):
        return 0


def cpu_time_of(pid: int) -> float:
    """Return the seconds that the process has spent on a core, or 0 if it is gone."""
    try:
        return float(sum(psutil.Process(pid).cpu_times()[:2]))
    except (psutil.Error, OSError):
        return 0.0


def busy_time_of(pid: int) -> float:
    """Like `cpu_time_of`, but on Linux it includes the time spent waiting for a core."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/schedstat") as file:
        return cpu_time_of(pid) + int(file.read().split()[1]) / 1e9
    return cpu_time_of(pid)


def own_memory_of(pid: int) -> int:
    """Return the bytes that a process shares with no other, which is what one more would cost."""
    try:
        return int(psutil.Process(pid).memory_full_info().uss)
    except psutil.AccessDenied:
        # On macOS only root may ask. Half of the resident memory is a guess: all of it includes
        # shared libraries, and too high a guess would refuse workers that fit.
        return memory_of(pid) // 2
    except (psutil.Error, OSError):
        return 0


def memory_at(address: int, size: int) -> memoryview:
    """Return a writable view of this process's memory. The caller keeps that memory alive."""
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def flush_each_line() -> None:
    """Make stdout line-buffered, so that a crash doesn't lose what the envs have printed."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)


def finish_threads_and_finalizers() -> None:
    """Join the envs' threads and run multiprocessing's finalizers, as Python does at exit.

    A worker does this early, because both may need the child processes that it is about to kill.
    """
    for thread in threading.enumerate():
        if not thread.daemon and thread is not threading.current_thread():
            for stop in threading._threading_atexits:  # type: ignore[attr-defined]
                with contextlib.suppress(Exception):
                    # An executor's threads end only when these callbacks tell them to.
                    stop()
            thread.join()
    util._run_finalizers(0)  # type: ignore[attr-defined]

"""Putting torch's idle threads to sleep while the envs step.

After each operation that torch runs in parallel, its OpenMP threads spin for about 6 ms in case
another one follows, each on a core that a worker needs. GNU's runtime has no call that ends this.
But a thread reads how long to spin as it leaves a parallel region. So the trainer lowers that count
for a moment, and runs an empty region.

The region begins and ends within one call into C, so no Python code ever runs inside it: no signal
handler, no fork and no operation of torch. The count decides only how soon a thread sleeps, so no
number that torch computes depends on it, even if an interrupt or another thread catches it low.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shmvec._os.common import memory_at
from shmvec._os.posix.libc import kernel_file, libc

# The runtime's defaults, which lie close together in its memory. The variables are not exported.
_USUAL_SPINS, _THROTTLED_SPINS = 300_000, 100
_FEW_SPINS = 300  # Enough for the threads to meet at the end of the empty region.
_BRIEF_SPINS = 1000  # Of the counts from 30 up, this one let PPO overlap best on two cores.
_FORKED_WITHOUT_EXEC = 0x40  # A flag in /proc/self/stat.
_SOFT_PAUSE = 1
_WINDOW = 0.02  # Seconds between two looks at whether the threads are in use.
# Threads count as spinning if each uses this many seconds of CPU in a step. Waking a thread for an
# empty region costs less than that.
_LEAST_SPINNING = 30e-6
# A harmless C function, which is the body of the empty region.
_NOTHING = ctypes.cast(libc.getpid, ctypes.c_void_p)
_brief_spinners: set[int] = set()  # The threads that are inside `brief_spinning`.


class _Runtime(NamedTuple):
    """GNU's OpenMP library, as torch has loaded it."""

    library: ctypes.CDLL
    spins: Any
    """A view of the word that says how often an idle thread spins before it sleeps."""


class IdleThreads:
    """Parks (puts to sleep) the calling thread's OpenMP threads, while they are seen to spin."""

    def __init__(self) -> None:
        self._runtime: _Runtime | None = None  # None while there is nothing to park.
        self._thread = 0  # Each thread that runs torch has OpenMP threads of its own.
        self._look_due = 0.0
        self._pause = _WINDOW
        self._calls = 0
        self.cores_are_free = False
        """Whether this process's other threads leave the cores free, being idle or parked."""
        self._others_time = _time_of_other_threads()

    def park(self, now: float, then: Callable[..., None], *arguments: object) -> None:
        """Park the threads if they need it, and call `then(*arguments)` in any case.

        `then` wakes the workers. The spin count stays low meanwhile, so the threads have time to
        read it.
        """
        self._calls += 1
        if now > self._look_due:
            self._look(now)
        if self._runtime is None or self._thread != threading.get_ident():
            then(*arguments)
            return
        library, spins = self._runtime
        try:
            spins[0] = _FEW_SPINS
            library.GOMP_parallel(_NOTHING, None, 0, 0)
            then(*arguments)
        finally:
            spins[0] = _spins_now()

    def _look(self, now: float) -> None:
        """Decide whether to park from now on, by the CPU time that other threads have used."""
        was_parking = self._runtime is not None and self._thread == threading.get_ident()
        before = self._others_time
        self._others_time = _time_of_other_threads()
        spinning = (self._others_time - before) / self._calls
        self._runtime = None
        self._calls = 0
        self._look_due = now + _WINDOW
        self.cores_are_free = spinning < _LEAST_SPINNING
        if self.cores_are_free or "torch._C" not in sys.modules:
            return
        if (runtime := _find_runtime(os.getpid())) is None:
            return
        others = runtime.library.omp_get_max_threads() - 1
        if not others or spinning < others * _LEAST_SPINNING:
            return
        if was_parking or _has_threads(runtime.library):
            self._thread = threading.get_ident()
            self._runtime = runtime
            self.cores_are_free = True
        else:  # The time was spent in threads of another kind, so try more and more rarely.
            self._pause *= 2
            self._look_due = now + self._pause


@contextlib.contextmanager
def brief_spinning() -> Iterator[None]:
    """Let idle threads sleep soon after each operation, while torch and the workers both run."""
    runtime = _find_runtime(os.getpid()) if "torch._C" in sys.modules else None
    if runtime is None:
        yield
        return
    _brief_spinners.add(threading.get_ident())
    runtime.spins[0] = _spins_now()
    try:
        yield
    finally:
        _brief_spinners.discard(threading.get_ident())
        runtime.spins[0] = _spins_now()


def end_idle_threads() -> None:
    """End the calling thread's OpenMP threads, for which a fork would wait for ever."""
    if _is_fork():
        return
    for library in _libraries():
        with contextlib.suppress(AttributeError):
            library.omp_pause_resource_all(_SOFT_PAUSE)


def _libraries() -> list[ctypes.PyDLL]:
    """Return each copy of GNU's OpenMP that has been loaded."""
    paths = {line.split(maxsplit=5)[-1] for line in kernel_file("/proc/self/maps").splitlines()}
    found = []
    for path in sorted(x for x in paths if "libgomp" in os.path.basename(x)):
        with contextlib.suppress(OSError):
            found.append(ctypes.PyDLL(path))
    return found


def _is_fork() -> bool:
    """In a fork, the runtime may count on threads that only the parent has."""
    status = kernel_file("/proc/self/stat").rpartition(")")[2].split()
    return not status or bool(int(status[6]) & _FORKED_WITHOUT_EXEC)


def _spins_now() -> int:
    return _BRIEF_SPINS if _brief_spinners else _USUAL_SPINS


def _time_of_other_threads() -> float:
    return time.process_time() - time.thread_time()


def _has_threads(library: ctypes.CDLL) -> bool:
    """Whether the calling thread already has OpenMP threads, which an empty region shows.

    If the region has to start them, they are ended again, as they would make torch hang in a later
    fork of the trainer.
    """
    before = set(os.listdir("/proc/self/task"))
    try:
        library.GOMP_parallel(_NOTHING, None, 0, 0)
    finally:
        if started := set(os.listdir("/proc/self/task")) - before:
            library.omp_pause_resource_all(_SOFT_PAUSE)
    return not started


@functools.cache
def _find_runtime(_pid: int) -> _Runtime | None:
    """Return torch's runtime, if it is GNU's and the user has not set how long it spins.

    The pid is only the cache's key, so that a fork doesn't use its parent's result.
    """
    if _is_fork():
        return None
    library = ctypes.PyDLL(sys.modules["torch._C"].__file__)
    if not all(hasattr(library, name) for name in ("GOMP_parallel", "omp_pause_resource_all")):
        return None
    found = []
    for memory in _variables_of(ctypes.cast(library.GOMP_parallel, ctypes.c_void_p).value or 0):
        words = memory.tolist()
        for i in (i for i, word in enumerate(words) if word == _USUAL_SPINS):
            if _THROTTLED_SPINS in words[max(i - 4, 0) : i + 5]:
                found.append(memory[i : i + 1])
    return _Runtime(library, found[0]) if len(found) == 1 else None


def _variables_of(function: int) -> list[memoryview]:
    """Return the writable memory of the library that has this function, if that is GNU's OpenMP."""
    mappings = []
    for line in kernel_file("/proc/self/maps").splitlines():
        span, access, _, _, _, *path = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        mappings.append((start, end, access, "".join(path)))
    file = next((path for start, end, _, path in mappings if start <= function < end), "")
    if "libgomp" not in os.path.basename(file):
        return []
    own = (x for x in mappings if x[3] == file and x[2].startswith("rw"))
    return [memory_at(start, end - start).cast("Q") for start, end, _, _ in own]


def places() -> list[set[int]]:
    """Return the sets of cores that OpenMP binds its threads to, if the user has asked for that."""
    if not os.environ.keys() & {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"}:
        return []
    found = []
    for library in _libraries():
        for place in range(library.omp_get_num_places()):
            cores = (ctypes.c_int * library.omp_get_place_num_procs(place))()
            library.omp_get_place_proc_ids(place, cores)
            found.append(set(cores))
    return found

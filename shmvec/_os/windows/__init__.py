"""Windows. There is no fork, so each worker is a fresh interpreter, and nothing is pinned.

Whatever a worker shares with the trainer has a random name, by which the worker opens it. The
system removes each such thing with its last handle, however the processes end.
"""

from __future__ import annotations

import _thread
import contextlib
import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import psutil

from shmvec._os.windows.api import count_groups, count_processors, yield_core
from shmvec._os.windows.child import prepare_worker
from shmvec._os.windows.files import SharedFile, lock
from shmvec._os.windows.launch import Launcher, Process, copy_trainer, inherited_files
from shmvec._os.windows.semaphores import Bell, Busy, Semaphores
from shmvec._types import Function

PORTABLE = True
Interrupted = InterruptedError
_EXCEPTIONS = {
    0xC0000005: "access violation",
    0xC000001D: "illegal instruction",
    0xC0000094: "integer division by zero",
    0xC00000FD: "stack overflow",
    0xC0000374: "heap corruption",
    0xC0000409: "fail-fast, as from abort()",
}


@dataclasses.dataclass
class Inheritance:
    """Does nothing, since a worker is the trainer's own child here and inherits its settings."""

    cores: list[int]

    @classmethod
    def capture(cls) -> Inheritance:
        return cls([])

    def adopt(self) -> None:
        pass

    def note_handlers(self) -> None:
        pass

    def ignore_handled(self) -> None:
        pass


class Template:
    """There are no forks here, and so no template."""

    def retire(self) -> None:
        pass


class IdleThreads:
    """Parks nothing, since torch uses Intel's OpenMP here, whose threads are left alone."""

    cores_are_free = False

    def park(self, now: float, then: Callable[..., None], *arguments: object) -> None:
        then(*arguments)


def killer_of(exit_code: int) -> str | None:
    """Return the name of the exception that ended a process, or None if the process exited."""
    if not 0x80000000 <= exit_code < 0xFFFF0000:  # Higher codes come from calls like exit(-1).
        return None
    name = f" ({_EXCEPTIONS[exit_code]})" if exit_code in _EXCEPTIONS else ""
    return f"exception 0x{exit_code:08X}{name}"


def available_memory() -> int:
    return int(psutil.virtual_memory().available)


def usable_cores() -> int:
    """Return how many cores this process can use.

    An affinity mask covers one group of at most 64 CPUs, and is empty for a process that spans
    several. So only a mask that leaves out a part of its group is taken for a limit.
    """
    allowed = len(psutil.Process().cpu_affinity())
    groups: list[int] = [count_processors(group) for group in range(count_groups())]
    return max(sum(groups), 1) if allowed in (0, *groups) else allowed


def times_slept() -> int:
    return int(psutil.Process().num_ctx_switches().voluntary)


def start_deaf_thread(function: Callable[[], None]) -> None:
    _thread.start_new_thread(function, ())


def affinity() -> list[int]:
    return []


def current_core() -> int:
    return 0


def not_in_forks(
    handler: object, instead: dict[int, Function | int]
) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def _do_nothing(*_: object, **__: object) -> None:
    pass


around_forks = make_private = out_of_memory_kills = set_title = _do_nothing
make_room_for_descriptors = _do_nothing
brief_spinning = contextlib.nullcontext
set_affinity: Callable[[Collection[int]], None] = _do_nothing

"""The C library and the kernel's files, for what Python doesn't offer."""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

PORTABLE = sys.platform != "linux" or os.environ.get("SHMVEC_PORTABLE") == "1"

libc = ctypes.CDLL(None, use_errno=True)


class Owned:
    """What a C function has made, until it is released or dropped.

    No Python code runs between the making and the storing, nor in the release. A signal handler
    that raised there would leak the thing, or have its exception swallowed.
    """

    release: Callable[[], Any] = int  # Does nothing, if construction was cut short.
    __del__ = property(operator.attrgetter("release"))

    def __init__(
        self, release: Callable[..., Any], make: Callable[..., Any], *given: Any, more: Any = ()
    ) -> None:
        """`release` gets what was made, and the items of `more`."""
        self._held: list[Any] = []
        once = map(list.pop, filter(None, [self._held]))
        self.release = functools.partial(next, map(release, once, *([x] for x in more)), None)
        self._held.extend(itertools.starmap(make, [given]))

    @property
    def value(self) -> Any:
        """-1 once it is released, as for a call that failed."""
        return self._held[0] if self._held else -1


def last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))


def kernel_file(path: str | Path) -> str:
    """Empty where there is no such file."""
    try:
        return "" if PORTABLE else Path(path).read_text()
    except OSError:
        return ""


def cgroups(controller: str) -> Iterator[Path]:
    """This process's control group and those above it, in either cgroup version."""
    for line in kernel_file("/proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (Path("/sys/fs/cgroup", controllers, up) for up in (group, *group.parents))

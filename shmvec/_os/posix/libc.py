"""The C library and the kernel's files, for what Python doesn't offer."""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shmvec._types import Function

PORTABLE = sys.platform != "linux" or os.environ.get("SHMVEC_PORTABLE") == "1"

libc = ctypes.CDLL(None, use_errno=True)


class Owned:
    """Owns a resource that a C function has made, and releases it on request or when dropped.

    A signal handler can raise in any Python code. Between making the resource and storing it, that
    would leak the resource; in `__del__`, the exception would be swallowed. So both steps are
    composed of built-in functions, and run no Python code.
    """

    # This default does nothing. It is used if construction was interrupted.
    release: Callable[[], object] = int
    __del__ = property(operator.attrgetter("release"))

    def __init__(self, release: Function, make: Function, *given: object, more: Any = ()) -> None:
        """Call `make(*given)` now, and arrange for `release(result, *more)` to be called once."""
        self._held: list[object] = []
        once = map(list.pop, filter(None, [self._held]))
        self.release = functools.partial(next, map(release, once, *([x] for x in more)), None)
        self._held.extend(itertools.starmap(make, [given]))

    @property
    def value(self) -> Any:
        """The resource, or -1 after its release, which is also what a failed C call returns."""
        return self._held[0] if self._held else -1


def last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))


def kernel_file(path: str | Path) -> str:
    """Return the text of a file in /proc or /sys, or "" if there is no such file."""
    try:
        return "" if PORTABLE else Path(path).read_text()
    except OSError:
        return ""

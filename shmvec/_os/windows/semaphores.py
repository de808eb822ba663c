"""Waking another process, and waiting to be woken.

Every wait is for one handle, so Windows' limit of 64 handles doesn't limit the number of workers.
"""

from __future__ import annotations

import functools
import math
import secrets
from collections.abc import Callable

from shmvec._os.windows import api
from shmvec._types import Array

_NAME_BYTES = 32


class Busy(Exception):
    pass


class Semaphore:
    """A named semaphore. The first process that opens the name creates it."""

    def __init__(self, name: str, most: int = 2**31 - 1) -> None:
        self.handle = api.Handle(api.create_semaphore(None, 0, most, f"Local\\shmvec-{name}"))
        self.post = functools.partial(api.release_semaphore, self.handle, 1, None)

    def acquire(self, milliseconds: int = api.INFINITE) -> None:
        if api.wait(self.handle, milliseconds):
            raise Busy

    def take(self) -> bool:
        return self.wait(0)

    def wait(self, timeout: float) -> bool:
        return not api.wait(self.handle, math.ceil(timeout * 1000))


class Semaphores:
    """The three semaphores of one worker."""

    def __init__(self, token: str | None = None) -> None:
        self.token = token or secrets.token_hex(16)

    def open(self, *, create: bool) -> None:
        self.requests, self.replies, self.stack_requests = (
            Semaphore(self.token + letter) for letter in "qrs"
        )

    def unlink(self) -> None:
        pass


class Bell:
    """Wakes a trainer that waits for any worker. Its name lies in shared memory."""

    SIZE = 128

    def __init__(self, memory: Array, *, create: bool) -> None:
        name = memory[:_NAME_BYTES].data
        if create:
            name[:] = secrets.token_hex(_NAME_BYTES // 2).encode()
        self._semaphore = Semaphore(name.tobytes().decode(), most=1)
        self.ring = self._semaphore.post

    def wait(self, condition: Callable[[], object], timeout: float) -> None:
        self._semaphore.take()
        if not condition():
            self._semaphore.wait(timeout)

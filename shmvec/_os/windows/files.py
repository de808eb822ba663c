"""Temporary files for processes to share. Unlike sections of the paging file, they can grow."""

from __future__ import annotations

import _winapi
import contextlib
import ctypes
import itertools
import mmap
import msvcrt
import os
import secrets
import tempfile
import threading

import numpy as np
from numpy.typing import NDArray

from shmvec._os.windows import api

_NEW = os.O_RDWR | os.O_CREAT | os.O_EXCL | os.O_BINARY | os.O_TEMPORARY | os.O_SHORT_LIVED
_SHARE_ALL = 7
_DISK_FULL = 112
# A worker's descriptors lie far above the trainer's, so that a number that came along in a factory
# refers to none of shmvec's files.
_high_numbers = itertools.count(4096)


def lock(fd: int) -> None:
    """Lock a file until this process closes it, or raise OSError."""
    msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)


def open_shared(path: str, flags: int = 0) -> int:
    """Open one of the trainer's files in a worker, and return the descriptor.

    The file isn't opened as temporary, since closing it would then keep the next worker from
    opening it.
    """
    access = _winapi.GENERIC_READ | _winapi.GENERIC_WRITE
    # In older Pythons `_winapi.CreateFile` can't find a path with letters outside ASCII.
    handle = api.create_file(path, access, _SHARE_ALL, None, _winapi.OPEN_EXISTING, 0, None)
    if handle == api.INVALID_HANDLE:
        raise ctypes.WinError(ctypes.get_last_error())
    low = msvcrt.open_osfhandle(handle, flags | os.O_NOINHERIT)
    high = os.dup2(low, next(_high_numbers), inheritable=False)
    os.close(low)
    return high


class SharedFile:
    fd = -1

    def __init__(self, path: str | None = None) -> None:
        self._position = threading.RLock()
        self.path = path or os.path.join(tempfile.gettempdir(), f"shmvec-{secrets.token_hex(16)}")
        self.fd = open_shared(path) if path else os.open(self.path, _NEW)

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def resize(self, size: int) -> None:
        """Grow the file by mapping it at that size. This never makes the file smaller."""
        try:
            mmap.mmap(self.fd, size).close()
        except OSError as error:
            if error.winerror != _DISK_FULL:
                raise
            raise MemoryError(
                f"shmvec needs {size:,} bytes in {tempfile.gettempdir()}, which is too full. "
                "Point TMP at a larger folder."
            ) from None

    reserve = resize

    def shrink(self, size: int) -> None:
        with contextlib.suppress(OSError):  # Windows can't shrink a file while it is mapped.
            os.ftruncate(self.fd, size)

    def map(self, size: int, offset: int = 0) -> NDArray[np.uint8]:
        return np.frombuffer(mmap.mmap(self.fd, size, offset=offset), np.uint8)

    def write(self, data: bytes, offset: int) -> None:
        with self._position, open(self.fd, "wb", closefd=False) as file:
            file.seek(offset)
            file.write(data)

    def read(self, size: int, offset: int) -> bytes:
        with self._position, open(self.fd, "rb", closefd=False) as file:
            file.seek(offset)
            return file.read(size)

    def empty(self) -> None:
        with self._position:
            os.ftruncate(self.fd, 0)

    def close(self) -> None:
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    __del__ = close

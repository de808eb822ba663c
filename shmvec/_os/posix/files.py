"""Files without a name, for processes to share.

An env must never write to one of these files by accident. In the trainer none has descriptor 0, 1
or 2, since those are opened first. In a worker the descriptors are moved far above the numbers of
the trainer's files, so a number that came along in a factory refers to none of them. Mappings hold
no descriptor at all.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import resource
import tempfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shmvec._os.posix.libc import PORTABLE, Owned, last_error, libc

_MAP_FIXED, _MFD_CLOEXEC = 0x10, 1
_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_SPARE_DESCRIPTORS = 64
_FAILED = ctypes.c_void_p(-1).value
libc.mmap.restype = ctypes.c_void_p
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


def move_high(fd: int) -> int:
    """Move a descriptor to a high number, and return that number."""
    ceiling = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 4096)
    try:
        high: int = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, max(ceiling - 16, 3))
    except OSError:  # This is a fork of a trainer that has used up the high numbers.
        high = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
    os.close(fd)
    return high


def lock(fd: int) -> None:
    """Lock a file until this process closes it, or raise OSError. A fork doesn't hold the lock."""
    fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)


def make_room_for_descriptors() -> None:
    """Raise this process's soft limit on open files, if it has come close to that.

    macOS starts with a limit of 256, and there each semaphore takes a descriptor too.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft in (hard, resource.RLIM_INFINITY):
        return
    try:
        os.close(lowest_free := os.open(os.devnull, os.O_RDONLY))
    except OSError:
        lowest_free = soft
    if lowest_free + _SPARE_DESCRIPTORS > soft:
        wanted = soft + 4 * _SPARE_DESCRIPTORS
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        with contextlib.suppress(ValueError, OSError):  # macOS has a ceiling below the hard limit.
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))


class SharedFile:
    """An anonymous file, which exists until its last descriptor and mapping are gone.

    Dropping this object closes its descriptor.
    """

    def __init__(self, fd: int | None = None) -> None:
        self._descriptor = _anonymous_file() if fd is None else Owned(libc.close, int, fd)

    @property
    def fd(self) -> int:
        return int(self._descriptor.value)

    def resize(self, size: int) -> None:
        os.ftruncate(self.fd, size)

    shrink = resize
    """Gives memory back. It has its own name because Windows can't always shrink a file."""

    @property
    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def reserve(self, size: int) -> None:
        """Resize the file and allocate its space, so a full disk raises now, not SIGBUS later."""
        self.resize(size)
        if not (os.fstatvfs(self.fd).f_blocks and hasattr(os, "posix_fallocate")):
            return
        try:
            os.posix_fallocate(self.fd, 0, size)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise MemoryError(
                    f"shmvec needs {size:,} bytes in {tempfile.gettempdir()}, which is too full. "
                    "Point TMPDIR at a larger folder."
                ) from None

    def map(self, size: int, offset: int = 0) -> NDArray[np.uint8]:
        """Map the file. The mapping lasts as long as any view of it, which the user may hold."""
        arguments = None, size, _READ_WRITE, mmap.MAP_SHARED, self.fd, offset
        mapping = Owned(libc.munmap, libc.mmap, *arguments, more=[size])
        if mapping.value == _FAILED:
            raise last_error()
        memory: Any = (ctypes.c_char * size).from_address(mapping.value)
        memory.owner = mapping
        return np.frombuffer(memory, np.uint8)

    def write(self, data: bytes, offset: int) -> None:
        rest = memoryview(data)
        while rest:
            written = os.pwrite(self.fd, rest, offset + len(data) - len(rest))
            rest = rest[written:]

    def read(self, size: int, offset: int) -> bytes:
        """Return `size` bytes from `offset` on, or fewer if the file ends before that."""
        data = os.pread(self.fd, size, offset)
        while len(data) < size and (
            more := os.pread(self.fd, size - len(data), offset + len(data))
        ):
            data += more  # One read stops at 2 GB.
        return data

    def empty(self) -> None:
        """Truncate a file that is written as a stream, and rewind its shared position."""
        self.resize(0)
        os.lseek(self.fd, 0, os.SEEK_SET)

    def close(self) -> None:
        self._descriptor.release()


def make_private(mapping: NDArray[np.uint8]) -> None:
    """Replace a whole shared mapping with zeroed memory that only this process sees."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    if libc.mmap(mapping.ctypes.data, mapping.nbytes, _READ_WRITE, flags, -1, 0) == _FAILED:
        raise last_error()


def _anonymous_file() -> Owned:
    if not PORTABLE and hasattr(libc, "memfd_create"):
        descriptor = Owned(libc.close, libc.memfd_create, b"shmvec", _MFD_CLOEXEC)
        if descriptor.value >= 0:
            return descriptor
        if ctypes.get_errno() == errno.EMFILE:
            raise last_error()
    with tempfile.TemporaryFile() as file:
        return Owned(libc.close, os.dup, file.fileno())

"""Keeping shared words in order with the data that they announce, on CPUs that reorder memory.

A semaphore is a memory barrier only for the message that it was posted for. A process that spins on
a word may take a post that an earlier message has left over, so the word needs barriers of its own.
"""

from __future__ import annotations

import _thread
import os
import platform
import sys
import sysconfig
from typing import cast

# On Windows `platform.machine` is slow, as it asks WMI.
_MACHINE = sysconfig.get_platform() if sys.platform == "win32" else platform.machine()
_IS_X86 = _MACHINE.endswith(("x86_64", "amd64", "win32", "i386", "i686"))
_NEEDS_BARRIERS = not _IS_X86 or os.environ.get("SHMVEC_PORTABLE") == "1"


def ordered(words: memoryview) -> memoryview:
    """Return the words with a barrier before each write and after each read.

    x86 keeps both of those orders by itself, so there the view is returned as it is.
    """
    return cast(memoryview, _OrderedWords(words)) if _NEEDS_BARRIERS else words


def _barrier() -> None:
    """Act as a memory barrier, for which Python has no call.

    Earlier accesses can't move past the release of a lock, and later ones can't move ahead of its
    next acquisition. The release and the acquisition themselves stay in order.
    """
    lock = _thread.allocate_lock()
    lock.acquire()
    lock.release()
    lock.acquire()


class _OrderedWords:
    __slots__ = ("_words",)

    def __init__(self, words: memoryview) -> None:
        self._words = words

    def __getitem__(self, index: int) -> int:
        word = self._words[index]
        _barrier()
        return word

    def __setitem__(self, index: int, word: int) -> None:
        _barrier()
        self._words[index] = word

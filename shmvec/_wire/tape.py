"""A record of each env's current episode, in memory that outlives a crash of its worker."""

from __future__ import annotations

import pickle
import zlib

import numpy as np

from shmvec._os import SharedFile

TAPE_BYTES = 16 << 20  # This is the size of one env's tape. Only the pages in use take memory.
_HEADER = 16
_USED, _INCOMPLETE = range(2)  # The header's words: bytes in use, and whether entries were dropped.

# An entry is a pickled tuple that begins with one of these. Stored replay files hold the numbers,
# so they must not change.
RESET, STEP, ARRAY_STEP, CALL, OUTCOME = range(5)


class Tape:
    """The tape of a worker's env `k`, to which the worker appends entries."""

    def __init__(self, file: SharedFile, k: int) -> None:
        self._memory = file.map(TAPE_BYTES, k * TAPE_BYTES).data
        self._header = self._memory[:_HEADER].cast("q")
        self.rewind()

    def rewind(self) -> None:
        self._header[_USED] = self._header[_INCOMPLETE] = 0
        self._end = _HEADER

    def append(self, entry: tuple[object, ...]) -> None:
        data = pickle.dumps(entry, 4)
        end = self._end + len(data)
        if end > TAPE_BYTES:
            self.drop_the_rest()
            return
        self._memory[self._end : end] = data
        self._end = end
        self._header[_USED] = end - _HEADER

    def drop_the_rest(self) -> None:
        """Mark the tape as incomplete, and ignore all entries until it is rewound."""
        self._header[_INCOMPLETE] = 1
        self._end = TAPE_BYTES


def make_tapes(count: int) -> SharedFile:
    file = SharedFile()
    file.resize(TAPE_BYTES * count)
    return file


def read_tape(file: SharedFile | None, k: int) -> tuple[bytes, bool] | None:
    """Return the entries of env `k` and whether they are complete, or None if there is no tape."""
    if file is None:
        return None
    used, dropped = np.frombuffer(file.read(_HEADER, k * TAPE_BYTES), np.int64).tolist()
    return file.read(used, k * TAPE_BYTES + _HEADER), not dropped


def fingerprint(value: object, crc: int = 0) -> int:
    """Return a checksum of the numbers and text in a result. Other objects are ignored."""
    if isinstance(value, np.ndarray):
        return crc if value.dtype.hasobject else zlib.crc32(value.tobytes(), crc)
    if isinstance(value, float):
        return zlib.crc32(value.hex().encode(), crc)
    if isinstance(value, dict | tuple | list):
        for item in value.values() if isinstance(value, dict) else value:
            crc = fingerprint(item, crc)
    elif isinstance(value, int | str | np.generic):
        return zlib.crc32(str(value).encode(errors="replace"), crc)
    return crc

"""A circular buffer for what a worker's envs log. It is shared memory, so it survives a crash.

Only the worker advances the count of bytes written, and it does so after writing them. Only the
trainer advances the count of bytes read. So the two sides need no lock.
"""

from __future__ import annotations

import pickle
from typing import Any

from shmvec._os import ordered
from shmvec._types import Array
from shmvec._wire.serial import unpickle_each

JOURNAL_BYTES = 4 << 20  # Only the pages that are in use take memory.
# The indices of the two counts, which lie in different cache lines.
_WRITTEN, _READ = 0, 16
_HEADER = 256


class Journal:
    def __init__(self, memory: Array) -> None:
        self._counts = ordered(memory[:_HEADER].data.cast("q"))
        self._buffer = memory[_HEADER:].data

    @property
    def has_entries(self) -> bool:
        return self._counts[_WRITTEN] != self._counts[_READ]

    def append(self, entry: object) -> bool:
        """Add an entry in the worker. Return False if there is no room for it."""
        data = pickle.dumps(entry)
        written = self._counts[_WRITTEN]
        size = len(self._buffer)
        if written + len(data) - self._counts[_READ] > size:
            return False
        start = written % size
        first, rest = data[: size - start], data[size - start :]
        self._buffer[start : start + len(first)] = first
        self._buffer[: len(rest)] = rest
        self._counts[_WRITTEN] = written + len(data)
        return True

    def take(self) -> list[Any]:
        """Remove and return all entries, in the trainer."""
        read, written = self._counts[_READ], self._counts[_WRITTEN]
        start = read % len(self._buffer)
        data = self._buffer[start : start + written - read].tobytes()
        data += self._buffer[: written - read - len(data)]
        entries = list(unpickle_each(data))
        self._counts[_READ] = written
        return entries

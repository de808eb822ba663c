"""What a worker's envs log, in memory that outlives its crash. It is a circle of bytes.

The worker alone moves the count of bytes written, after it has written them, and the trainer alone
the count of bytes read.
"""

from __future__ import annotations

import io
import pickle
from typing import Any

from shmvec._memory.layout import Array
from shmvec._os import ordered

JOURNAL_BYTES = 4 << 20  # Only the pages in use take memory.
_WRITTEN, _READ = 0, 16
_HEADER = 256


class Journal:
    def __init__(self, memory: Array) -> None:
        self._counts = ordered(memory[:_HEADER].data.cast("q"))
        self._circle = memory[_HEADER:].data

    @property
    def has_entries(self) -> bool:
        return self._counts[_WRITTEN] != self._counts[_READ]

    def append(self, entry: Any) -> bool:
        """False if there is no room for it."""
        data = pickle.dumps(entry)
        written, size = self._counts[_WRITTEN], len(self._circle)
        if written + len(data) - self._counts[_READ] > size:
            return False
        start = written % size
        first, rest = data[: size - start], data[size - start :]
        self._circle[start : start + len(first)] = first
        self._circle[: len(rest)] = rest
        self._counts[_WRITTEN] = written + len(data)
        return True

    def take(self) -> list[Any]:
        read, written = self._counts[_READ], self._counts[_WRITTEN]
        start = read % len(self._circle)
        data = self._circle[start : start + written - read].tobytes()
        data += self._circle[: written - read - len(data)]
        file, entries = io.BytesIO(data), []
        while file.tell() < len(data):
            entries.append(pickle.load(file))
        self._counts[_READ] = written
        return entries

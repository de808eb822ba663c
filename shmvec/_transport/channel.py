"""The private line between the trainer and one worker: a page of words, and a mailbox behind it.

Requests and replies strictly alternate. The sender fills the ring and the mailbox, writes its word,
and posts a semaphore; the receiver takes the semaphore before it reads anything else. Each word
carries a sequence number, so a spare post is harmless and a late reply can't pass for a new one.

The mailbox is a file, not a pipe: a message of any size is written whole without a reader, so
neither side can block on the other, and a death or a Ctrl-C never leaves half a message to be read.
"""

from __future__ import annotations

import mmap
import os
import pickle
from typing import Any

import numpy as np

from shmvec._transport.messages import Phase

# Indices of 8-byte words. Each writer has cache lines of its own.
REQUEST, REQUEST_BYTES, CHOSEN_COUNT, CLOSING, CAPACITY = range(5)  # The trainer's.
REPLY, REPLY_BYTES = range(16, 18)  # The worker's.
PID, EXIT_CODE, PEAK_MEMORY, EXITED, PAUSE_START_NS, PAUSE_END_NS = range(32, 38)  # Its parent's.
_WORDS = 48

# A request word is the sequence number, a slot, flags and a Phase. A reply word has one flag.
PHASE_BITS, HAS_MESSAGE, SOME_ENVS, RING_BELL, WITH_MASKS = 7, 8, 16, 32, 64
BACK_SOON, STAY_HOME = 128, 256
SLOT_SHIFT, SLOT_BITS, SEQUENCE = 9, 7, 1 << 12

_LARGE_MESSAGE = 1 << 20


def semaphore_names(token: str) -> tuple[str, str]:
    """Of the request and reply semaphores. BSDs allow 14 characters."""
    return f"/sv{token}q", f"/sv{token}r"


class Channel:
    def __init__(self, fd: int, capacity: int | None = None) -> None:
        """Map a channel, after making it for `capacity` envs if that is given."""
        self.fd = fd
        create = capacity is not None
        if capacity is None:
            capacity = int(np.frombuffer(os.pread(fd, 8, CAPACITY * 8), np.int64)[0])
        row = (capacity // 16 + 1) * 128  # With room for one more than `capacity`.
        self._mailbox = _WORDS * 8 + 9 * row
        if create:
            os.pwrite(fd, bytes(self._mailbox), 0)
        memory = memoryview(mmap.mmap(fd, self._mailbox))
        self.words = memory[: _WORDS * 8].cast("q")
        if create:
            self.words[CAPACITY] = capacity
        rows = [memory[start : start + row] for start in range(_WORDS * 8, self._mailbox, row)]
        # One entry for each env of the block. The trainer writes `chosen`, the worker the rest.
        self.chosen, self.phases = rows[0].cast("q"), rows[1].cast("q")
        self.step_began = rows[2].cast("d")[: capacity + 1]
        """When each env's latest step began. One more entry is the worker's own."""
        self.call_began = rows[3].cast("d")[: capacity + 1]
        """Likewise for a call of the kind in `phases`. The last is when the worker fell idle."""
        self.steps, self.episodes, self.episode_began = (x.cast("q") for x in rows[4:7])
        self.step_time, self.reset_time = rows[7].cast("d"), rows[8].cast("d")
        self._counters = rows[4:]
        self._longest = 0

    def take_over_counters(self, old: Channel) -> None:
        for mine, theirs in zip(self._counters, old._counters, strict=True):
            mine[:] = theirs[: len(mine)]

    def activity(self) -> tuple[int, Phase, float] | None:
        """Which env of the block is in a call, of what kind, and since when."""
        steps, calls = self.step_began.tolist()[:-1], self.call_began.tolist()
        since = max(steps + calls)
        if since == calls[-1]:
            return None
        if since in calls:
            return (k := calls.index(since)), Phase(self.phases[k]), since
        return steps.index(since), Phase.STEP, since

    def write(self, length_word: int, message: Any) -> None:
        data = memoryview(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
        if self._longest > _LARGE_MESSAGE > len(data):
            os.ftruncate(self.fd, self._mailbox)
        self._longest = len(data)
        written = 0
        while written < len(data):
            written += os.pwrite(self.fd, data[written:], self._mailbox + written)
        self.words[length_word] = written

    def read(self, length_word: int) -> Any:
        length = self.words[length_word]
        data = os.pread(self.fd, length, self._mailbox)
        while len(data) < length:  # One read stops at 2 GB.
            data += os.pread(self.fd, length - len(data), self._mailbox + len(data))
        return pickle.loads(data)

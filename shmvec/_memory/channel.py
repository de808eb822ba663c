"""The private line between the trainer and one worker: a page of words, and a mailbox behind it.

Requests and replies strictly alternate. The sender fills the ring and the mailbox, writes its word,
and posts a semaphore; the receiver takes the semaphore before it reads anything else. Each word
carries its job's number, so a spare post is harmless and a late reply can't pass for a new one.

The mailbox is a file, not a pipe: a message of any size is written whole without a reader, so
neither side can block on the other, and a death or a Ctrl-C never leaves half a message to be read.
"""

from __future__ import annotations

import pickle
from typing import Any, NamedTuple

from shmvec._memory.journal import JOURNAL_BYTES, Journal
from shmvec._memory.messages import Phase
from shmvec._os import STATUS_BYTES, SharedFile

# Indices of 8-byte words. Each writer has cache lines of its own.
REQUEST, REQUEST_BYTES, CHOSEN_COUNT, CLOSING, CAPACITY = range(5)  # The trainer's.
REPLY, REPLY_BYTES = range(16, 18)  # The worker's.
_WORDS = 32

# A request word is a job's number, a slot, flags and a Phase. A reply word is the number and flags.
PHASE_BITS = 7
HAS_MESSAGE = 8
SOME_ENVS = 16
RING_BELL = 32
WITH_EXTRAS = 64
BACK_SOON = 128
STAY_HOME = 256
SLOT_SHIFT = 9
SLOT_BITS = 7
NUMBER = 1 << 12  # Jobs' numbers are multiples of this.

HAS_NOTES = 16  # In a reply: the journal has entries.

_COUNTERS = 5
_LARGE_MESSAGE = 1 << 20


class Activity(NamedTuple):
    k: int
    phase: Phase
    since: float


class Channel:
    """Its arrays have an entry for each env of the block, numbered `k` from 0."""

    def __init__(self, file: SharedFile, capacity: int | None = None) -> None:
        """Map a channel, after making it for `capacity` envs if that is given."""
        self.file = file
        create = capacity is not None
        if capacity is None:
            capacity = memoryview(file.read(8, STATUS_BYTES + CAPACITY * 8)).cast("q")[0]
        row = -(-capacity // 16) * 128
        first_row = STATUS_BYTES + _WORDS * 8 + 128
        journal = first_row + (1 + len(Phase) + _COUNTERS) * row
        self._mailbox = journal + JOURNAL_BYTES
        if create:
            file.write(bytes(journal), 0)
            file.resize(self._mailbox)
        array = file.map(self._mailbox)
        memory = array.data
        self.words = memory[STATUS_BYTES : first_row - 128].cast("q")
        self.words[CAPACITY] = capacity
        self.idle_since = memory[first_row - 128 : first_row - 120].cast("d")
        chosen, *rows = (memory[x : x + capacity * 8] for x in range(first_row, journal, row))
        self.chosen = chosen.cast("q")
        """The trainer's: the envs that a request is for, if not all. The rest are the worker's."""
        self.began = [row.cast("d") for row in rows[: len(Phase)]]
        """By phase: when each env's latest call of that kind began."""
        self._counters = rows[len(Phase) :]
        self.steps, self.episodes, self.episode_began = (x.cast("q") for x in self._counters[:3])
        self.step_time, self.reset_time = (x.cast("d") for x in self._counters[3:])
        self.journal = Journal(array[journal:])
        self._longest = 0

    def take_over_counters(self, old: Channel) -> None:
        for mine, theirs in zip(self._counters, old._counters, strict=True):
            mine[:] = theirs[: len(mine)]

    def activity(self) -> Activity | None:
        """Which env is in a call, of what kind, and since when: the newest stamp tells."""
        stamps = [row.tolist() for row in self.began]
        since, phase = max((max(row), phase) for row, phase in zip(stamps, Phase, strict=True))
        if since <= self.idle_since[0]:
            return None
        return Activity(stamps[phase].index(since), phase, since)

    def write(self, length_word: int, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        if self._longest > _LARGE_MESSAGE > len(data):
            self.file.resize(self._mailbox)
        self._longest = len(data)
        self.file.write(data, self._mailbox)
        self.words[length_word] = len(data)

    def read(self, length_word: int) -> Any:
        return pickle.loads(self.file.read(self.words[length_word], self._mailbox))

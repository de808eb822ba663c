"""The private line between the trainer and one worker: a page of words, and a mailbox behind it.

Requests and replies strictly alternate. The sender fills the ring and the mailbox, writes its word,
and posts a semaphore; the receiver takes the semaphore before it reads anything else. Each word
carries its job's number, so a spare post is harmless and a late reply can't pass for a new one.
A spare post is no memory barrier, though, so the words have their own where the CPU needs them.

The mailbox is a file, not a pipe: a message of any size is written whole without a reader, so
neither side can block on the other, and a death or a Ctrl-C never leaves half a message to be read.
"""

from __future__ import annotations

import pickle
from typing import Any

from shmvec._memory.counters import Counters
from shmvec._memory.journal import JOURNAL_BYTES, Journal
from shmvec._memory.ring import aligned
from shmvec._os import STATUS_BYTES, SharedFile, ordered

# Indices of 8-byte words. Each writer has cache lines of its own.
REQUEST, REQUEST_BYTES, CHOSEN_COUNT, CLOSING, CAPACITY, CORE = range(6)  # The trainer's.
CANCELLED = 6  # Also the trainer's: the number of a job whose result nobody wants any more.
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

_LARGE_MESSAGE = 1 << 20


class Channel:
    def __init__(self, file: SharedFile, capacity: int | None = None) -> None:
        """Map a channel, after making it for `capacity` envs if that is given."""
        self.file = file
        create = capacity is not None
        if capacity is None:
            capacity = memoryview(file.read(8, STATUS_BYTES + CAPACITY * 8)).cast("q")[0]
        chosen = STATUS_BYTES + _WORDS * 8
        counters = chosen + aligned(capacity * 8)
        journal = counters + aligned(Counters.size(capacity))
        self._mailbox = journal + JOURNAL_BYTES
        if create:
            file.write(bytes(journal), 0)
            file.resize(self._mailbox)
        memory = file.map(self._mailbox)
        self.words = ordered(memory[STATUS_BYTES:chosen].data.cast("q"))
        self.words[CAPACITY] = capacity
        self.chosen = memory[chosen:counters].data.cast("q")
        """The envs that a request is for, if not all."""
        self.counters = Counters(memory[counters:][: Counters.size(capacity)], capacity)
        self.journal = Journal(memory[journal:])
        self._longest = 0

    def should_stop(self) -> bool:
        """Whether the worker is to break off a job of many steps."""
        words = self.words
        return bool(words[CLOSING]) or words[CANCELLED] == words[REQUEST] & -NUMBER

    def write(self, length_word: int, message: Any) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        if self._longest > _LARGE_MESSAGE > len(data):
            self.file.shrink(self._mailbox)
        self._longest = len(data)
        self.file.write(data, self._mailbox)
        self.words[length_word] = len(data)

    def read(self, length_word: int) -> Any:
        return pickle.loads(self.file.read(self.words[length_word], self._mailbox))

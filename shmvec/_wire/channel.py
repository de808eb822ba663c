"""The channel between the trainer and one worker: a page of shared words, and then a mailbox.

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

from shmvec._os import STATUS_BYTES, SharedFile, ordered
from shmvec._wire.counters import Counters
from shmvec._wire.journal import JOURNAL_BYTES, Journal
from shmvec._wire.ring import aligned

# These are indices of 8-byte words. The two sides write to different cache lines.
# The trainer writes the first seven.
REQUEST, REQUEST_BYTES, CHOSEN_COUNT, CLOSING, CAPACITY, CORE = range(6)
CANCELLED = 6  # This holds the number of a job whose result it no longer wants.
REPLY, REPLY_BYTES = range(16, 18)  # The worker writes these.
_WORDS = 32

# A request word holds a job's number, a slot of the ring, flags and a Phase. A reply word holds the
# job's number and flags.
PHASE_BITS = 7
HAS_MESSAGE = 8  # There is a message in the mailbox.
SOME_ENVS = 16  # The request is only for the envs in `Channel.chosen`.
RING_BELL = 32  # The trainer waits for any worker, so the reply must also ring the bell.
WITH_EXTRAS = 64  # The worker is to write `Record.EXTRA` too.
BACK_SOON = 128  # The next request is expected soon, so the worker may spin instead of sleeping.
STAY_HOME = 256  # The worker is to stay on the core that the word CORE names.
SLOT_SHIFT = 9
SLOT_BITS = 7
NUMBER = 1 << 12  # Jobs' numbers are multiples of this.

_LARGE_MESSAGE = 1 << 20


class Channel:
    def __init__(self, file: SharedFile, capacity: int | None = None) -> None:
        """Map a channel. If `capacity` is given, first create it with room for that many envs."""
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
        """The envs that a request is for, if it has the flag SOME_ENVS."""
        self.counters = Counters(memory[counters:][: Counters.size(capacity)], capacity)
        self.journal = Journal(memory[journal:])
        self._last_length = 0

    def should_stop(self) -> bool:
        """Whether the worker is to break off a job of many steps."""
        words = self.words
        return bool(words[CLOSING]) or words[CANCELLED] == words[REQUEST] & -NUMBER

    def write(self, length_word: int, message: object) -> None:
        """Put a message in the mailbox, and its length in the word with this index."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        if self._last_length > _LARGE_MESSAGE > len(data):
            self.file.shrink(self._mailbox)  # This frees the memory of the large message.
        self._last_length = len(data)
        self.file.write(data, self._mailbox)
        self.words[length_word] = len(data)

    def read(self, length_word: int) -> Any:
        return pickle.loads(self.file.read(self.words[length_word], self._mailbox))

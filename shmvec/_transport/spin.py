"""Spinning before a sleep, for as long as recent waits show that it pays."""

from __future__ import annotations

from os import sched_yield
from time import monotonic

_RETRY_SECONDS = 0.5


class Spinner:
    """A sleep and a wake-up cost tens of microseconds, so short waits are better spent awake.

    The spinner yields on every turn, so it never keeps a core from a process that has work. It only
    watches a word: what the word announces is published by the semaphore, taken next.
    """

    def __init__(self) -> None:
        self.pays = True
        self._misses = 0.0  # The share of recent waits that were too long.
        self._retry_at = 0.0

    @staticmethod
    def spin(words: memoryview, index: int, awaited: int, deadline: float) -> bool:
        """Say whether the word reached `awaited` in time."""
        while words[index] < awaited:
            sched_yield()
            if monotonic() > deadline:
                return False
        return True

    def learn(self, now: float, deadline: float) -> None:
        """Note that a wait has ended. Beside a busy process a yield loses a whole time slice, so a
        few misses end the spinning. Sleeping makes waits longer, so it is tried again now and then.
        """
        if self.pays:
            self._misses = self._misses * 0.9 + (0.1 if now > deadline else 0.0)
            if self._misses > 0.3:
                self.pays, self._retry_at = False, now + _RETRY_SECONDS
        elif now > self._retry_at:
            self.pays, self._misses = True, 0.1

"""Spinning before a sleep, for as long as recent waits show that it pays."""

from __future__ import annotations

import os
from time import monotonic


class Spinner:
    """A sleep and a wake-up cost tens of microseconds, so short waits are better spent awake.

    The spinner yields on every turn, so it never keeps a core from a process that has work. It only
    watches a word: what the word announces is published by the semaphore, which the caller takes next.
    """

    def __init__(self, longest: float) -> None:
        self._longest = longest
        self._typical = 0.0

    def spin(self, words: memoryview, index: int, awaited: int, start: float) -> bool:
        """Say whether the word reached `awaited` while spinning was worth it."""
        if self._typical > self._longest:
            return False
        deadline = start + 2 * self._longest
        while words[index] < awaited:
            os.sched_yield()
            if monotonic() > deadline:
                return False
        return True

    def learn(self, waited: float) -> None:
        # Capped, so that one long pause isn't mistaken for a change of pace.
        cap = 3 * self._longest
        self._typical += ((waited if waited < cap else cap) - self._typical) * 0.25

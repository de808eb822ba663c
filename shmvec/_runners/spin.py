"""Spinning before a sleep, for as long as recent waits show that it pays."""

from __future__ import annotations

_RETRY_SECONDS = 0.5


class Spinner:
    """A sleep and a wake-up cost tens of microseconds, so short waits are better spent awake.

    Whoever spins yields on every turn, and so never keeps a core from a process that has work. But
    beside a busy process each yield loses a whole time slice, so a few misses close together end
    the spinning for a while. A wait that goes well costs nothing here.
    """

    def __init__(self) -> None:
        self.resumes_at = 0.0
        """Spinning pays if this time has passed."""
        self._misses = 0
        self._last_miss = 0

    def miss(self, now: float, wait: int) -> None:
        """`wait` is the number of this one among all."""
        self._misses = self._misses + 1 if wait - self._last_miss <= 4 else 1
        self._last_miss = wait
        if self._misses >= 4:
            self._misses = 0
            self.resumes_at = now + _RETRY_SECONDS

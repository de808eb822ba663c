"""Spinning before a sleep, for as long as recent waits show that it pays."""

from __future__ import annotations

_SHORTEST_REST, _LONGEST_REST = 0.05, 10.0
_MISSES = 4


class Spinner:
    """A sleep and a wake-up cost tens of microseconds, so short waits are better spent awake.

    Whoever spins yields on every turn, and so never keeps a core from a process that has work. But
    beside a busy process each yield loses a whole time slice. So a few misses close together end
    the spinning for a while, which is longer each time that they come straight back. A wait that
    goes well costs nothing here.
    """

    def __init__(self) -> None:
        self.resumes_at = 0.0
        """Spinning pays if this time has passed."""
        self.last_rested = 0
        """The latest wait that didn't spin."""
        self._rest = _SHORTEST_REST
        self._misses = 0
        self._last_miss = 0

    def miss(self, now: float, wait: int) -> None:
        """`wait` is the number of this one among all."""
        self._misses = self._misses + 1 if wait - self._last_miss <= _MISSES else 1
        self._last_miss = wait
        if self._misses == _MISSES:
            came_straight_back = wait - self.last_rested <= _MISSES * _MISSES
            self._rest = (
                min(self._rest * 4, _LONGEST_REST) if came_straight_back else _SHORTEST_REST
            )
            self._misses = 0
            self.resumes_at = now + self._rest

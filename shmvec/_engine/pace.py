"""Whether the trainer and its workers spin or sleep, learnt from how long each side takes."""

from __future__ import annotations

from time import monotonic

from shmvec._engine.worker import Worker
from shmvec._transport.channel import BACK_SOON, STAY_HOME
from shmvec._transport.spin import Spinner

SPIN_SECONDS = 1e-3
_SOON = 150e-6  # Any policy in torch takes longer, and then its threads get the cores.
_BRISK = 4e-3  # Beyond this, a wake-up on the wrong core no longer matters.
_LATE = 300e-6  # To see a reply this late, the trainer must have yielded to a busy process.
_OUTLIER = 3  # Longer times are capped, so that one pause isn't taken for a change of pace.


def _averaged(average: float, seconds: float, threshold: float, weight: float) -> float:
    most = threshold * _OUTLIER
    return average + ((seconds if seconds < most else most) - average) * weight


class Pace:
    """While the trainer is back soon, both sides spin.

    Under a policy, workers sleep. Woken beside torch's idle threads, which spin, they would all be
    put on the trainer's core and take turns. So packed workers with brisk steps keep a core each,
    and the trainer spins, or those threads would move onto its own.
    """

    def __init__(self) -> None:
        self.flags = 0
        """For the workers. The trainer spins if there are any, and that has been paying."""
        self.has_homes = False
        self.spinner = Spinner()
        self.returned_at = self._away = 0.0
        self._waited = _BRISK * _OUTLIER

    def on_request(self) -> int:
        self._away = _averaged(self._away, monotonic() - self.returned_at, _SOON, 0.25)
        if self._away < _SOON:
            self.flags = BACK_SOON
        else:
            stay = self.has_homes and self._waited < _BRISK and self.spinner.pays
            self.flags = STAY_HOME if stay else 0
        return self.flags

    def on_replies(self, waiting_since: float, workers: list[Worker]) -> None:
        self.returned_at = now = monotonic()
        self._waited = _averaged(self._waited, now - waiting_since, _BRISK, 0.1)
        due = waiting_since + SPIN_SECONDS
        if now > due and self.flags & STAY_HOME:
            due = max([worker.channel.call_began[-1] for worker in workers]) + _LATE
        self.spinner.learn(now, due)

"""Deadlines. The trainer looks at a busy worker every few hundredths of a second while it waits."""

from __future__ import annotations

import collections
import dataclasses
import logging
from time import monotonic

from shmvec._engine.diagnosis import Diagnosis
from shmvec._engine.worker import Worker
from shmvec._transport import system
from shmvec._transport.channel import PAUSE_END_NS, PAUSE_START_NS
from shmvec._transport.messages import Phase
from shmvec.errors import ShmVecError
from shmvec.options import _Options

LOG = logging.getLogger("shmvec")
INTERVAL = 0.05
_PAUSE = 0.3  # A look that is this late means that the trainer was suspended.


@dataclasses.dataclass
class _Seen:
    sequence: int
    since: float
    overdue: bool = False
    warned: bool = False


def limit_for(phase: Phase, options: _Options) -> tuple[str, float | None]:
    name = "step_timeout" if phase is Phase.CALL else f"{phase.label}_timeout"
    return name, getattr(options, name)


class Watch:
    def __init__(self, options: _Options, diagnosis: Diagnosis) -> None:
        self._options, self._diagnosis = options, diagnosis
        self._seen: dict[Worker, _Seen] = {}
        self._pauses: collections.deque[tuple[float, float]] = collections.deque(maxlen=64)
        self.due = 0.0

    def begin_look(self, waiting_since: float) -> None:
        now, expected = monotonic(), max(self.due, waiting_since)
        if now - expected > _PAUSE:
            self._pauses.append((expected, now))

    def end_look(self) -> None:
        self.due = monotonic() + INTERVAL

    def saw_before(self, worker: Worker) -> bool:
        seen = self._seen.get(worker)
        return seen is not None and seen.sequence == worker.sequence

    def check(self, worker: Worker, job_phase: Phase) -> ShmVecError | None:
        """Return the failure, if this worker has died or is overdue."""
        if not worker.process.is_alive():
            return self._diagnosis.death(worker, job_phase)
        now, activity = monotonic(), worker.channel.activity()
        if not self.saw_before(worker):
            self._seen[worker] = _Seen(worker.sequence, now)
        seen = self._seen[worker]
        if activity is not None and activity[2] != seen.since:
            seen = self._seen[worker] = _Seen(worker.sequence, activity[2])
        # A worker that hasn't taken its request up is timed from when that was first seen.
        expected = job_phase if worker.channel.call_began[-1] else Phase.START
        k, phase, _ = activity or (0, expected, 0)
        if not system.PORTABLE:
            worker.memory = max(worker.memory, system.memory_of(worker.process.pid))
        elapsed = now - seen.since - self._suspended(worker, seen.since)
        name, limit = limit_for(phase, self._options)
        if limit is not None and elapsed > limit:
            if seen.overdue:
                return self._diagnosis.timeout(worker, k, phase, name, limit)
            seen.overdue = True  # One more look, as the template may yet report a suspension.
        elif not seen.warned and elapsed > (self._options.warn_after or float("inf")):
            seen.warned = True
            LOG.warning("%s", self._diagnosis.slow_call(worker, k, phase, elapsed))
        return None

    def _suspended(self, worker: Worker, since: float) -> float:
        """The time lost to suspension, as the trainer or the template saw it."""
        own = sum(max(end - max(start, since), 0) for start, end in self._pauses)
        start, end = worker.words[PAUSE_START_NS] / 1e9, worker.words[PAUSE_END_NS] / 1e9
        return float(max(own, end - max(start, since)))

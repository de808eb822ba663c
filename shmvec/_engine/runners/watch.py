"""Noticing that a worker is dead, hung or slow.

While the trainer waits, it *looks* at each busy worker every few hundredths of a second.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from time import perf_counter

from shmvec import _os
from shmvec._engine.runners.handle import WorkerHandle
from shmvec._engine.runners.stacks import crash_stack, live_stack
from shmvec._wire.counters import Phase
from shmvec._wire.jobs import Cause, Failure, Job, failure_of
from shmvec.options import _Options

# More seconds than this between two looks mean that the trainer was busy elsewhere or suspended.
_GAP = 0.35

_LEAST_START_SECONDS = 10.0


def timeout_name(phase: Phase) -> str:
    """Return the name of the option that limits how long this phase may take."""
    return f"{phase.label}_timeout" if phase in (Phase.RESET, Phase.START) else "step_timeout"


class Absences:
    """Records the gaps between looks, during which the whole program may have been suspended.

    Without this, resuming after Ctrl-Z would make a healthy worker seem overdue.
    """

    def __init__(self) -> None:
        self._last_look = perf_counter()
        self._gaps: collections.deque[tuple[float, float, float]] = collections.deque(maxlen=64)

    def begin_look(self, waiting_since: float) -> None:
        if (now := perf_counter()) - self._last_look > _GAP:
            self._gaps.append((self._last_look, max(waiting_since, self._last_look), now))

    def end_look(self) -> None:
        self._last_look = perf_counter()

    def suspended(self, since: float, pause: tuple[float, float]) -> float:
        """Return for how many seconds after `since` the program was suspended.

        Those seconds don't count towards a timeout. A gap in the middle of a wait can only be a
        suspension. Outside a wait the trainer may just have been training, so that part of a gap
        counts only where it overlaps `pause`, the latest suspension that the template process saw.
        """
        total = 0.0
        for left, waiting, back in self._gaps:
            total += max(min(waiting, pause[1]) - max(left, pause[0], since), 0)
            if back - waiting > _GAP:
                total += max(back - max(waiting, since), 0)
        return total


@dataclasses.dataclass
class _Seen:
    """The call that a worker was in at the latest look."""

    number: int = 0
    since: float = 0.0
    overdue: bool = False
    warned: bool = False


class Watch:
    """Enforces the timeouts of one worker."""

    def __init__(self, handle: WorkerHandle, options: _Options, absences: Absences) -> None:
        self._handle = handle
        self._options = options
        self._absences = absences
        self._seen = _Seen()

    def check(self, job: Job) -> Failure | None:
        """Return a failure if the worker is dead, overdue, or slow enough for a warning."""
        handle = self._handle
        is_new = self._seen.number != job.number
        if not handle.process.is_alive():
            return self._death(job)
        now, activity = perf_counter(), handle.activity()
        if is_new or (activity is not None and activity.since != self._seen.since):
            # If the worker hasn't begun the job yet, its time counts from this look.
            self._seen = _Seen(job.number, activity.since if activity else now)
        if not is_new:
            handle.memory = max(handle.memory, _os.memory_of(handle.process.pid))
        expected = job.order.phase if handle.counters.idle_since[0] else Phase.START
        k, phase, _ = activity or (0, expected, 0)
        seen = self._seen
        elapsed = now - seen.since - self._absences.suspended(seen.since, handle.process.last_pause)
        limit = getattr(self._options, timeout_name(phase)) or math.inf
        if activity is None and phase is Phase.START:  # Python itself may still be starting.
            limit = max(limit, _LEAST_START_SECONDS)
        if elapsed > limit:
            if seen.overdue:
                return self._hang(k, phase, limit, in_call=activity is not None)
            # Wait for one more look, because the template may be about to report a suspension.
            seen.overdue = True
        elif not seen.warned and elapsed > (self._options.warn_after or math.inf):
            seen.warned = True
            stack = activity and live_stack(handle.stacks, handle.semaphores.stack_requests.post)
            return self._failure(Cause.SLOW, k, phase, seconds=elapsed, stack=stack)
        return None

    def _hang(self, k: int, phase: Phase, limit: float, *, in_call: bool) -> Failure:
        process = self._handle.process
        stopped = process.is_stopped

        def ask() -> None:
            process.ask_for_stack()
            if stopped:
                process.resume()

        # Don't signal a worker that is between calls. Its stack is of no interest, and a new worker
        # may not have installed its signal handler yet.
        stack = live_stack(self._handle.stacks, ask) if in_call else None
        return self._failure(Cause.HUNG, k, phase, seconds=limit, stack=stack, was_stopped=stopped)

    def _death(self, job: Job) -> Failure:
        handle = self._handle
        k, phase, _ = handle.activity() or (0, job.order.phase, 0)
        return self._failure(
            Cause.DIED,
            k,
            phase,
            exit_code=handle.process.exitcode,
            memory=max(handle.memory, handle.process.peak_memory) or None,
            stack=crash_stack(handle.stacks, handle.process.exitcode or 0),
            was_orphaned=handle.process.orphaned,
            out_of_memory=handle.oom_kills not in (None, _os.out_of_memory_kills()),
        )

    def _failure(self, cause: Cause, k: int, phase: Phase, **facts: object) -> Failure:
        handle = self._handle
        k = min(k, len(handle.envs) - 1)
        return failure_of(
            cause, handle.counters, handle.envs, k, phase, pid=handle.process.pid, **facts
        )

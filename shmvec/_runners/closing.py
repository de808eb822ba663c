"""Having workers close their envs and end."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import perf_counter

from shmvec import _os
from shmvec._memory.channel import CLOSING
from shmvec._memory.counters import Phase
from shmvec._runners.handle import WorkerHandle

_SLOW = 3.0  # A close is logged after this. An env that has just failed gets no longer.
_PENDING_CALL = 1.0
_HASTE = 0.4


def close_workers(
    handles: list[WorkerHandle],
    timeout: float | None,
    warn: Callable[[str], None],
    tick: Callable[[], None],
) -> None:
    """Every env is closed or named. An interrupt ends the wait, and the workers with it."""
    limit = math.inf if timeout is None else timeout
    closings = [_Closing(x, limit, warn) for x in handles if x.process.pid and x.process.is_alive()]

    def advance() -> bool:
        tick()
        return all([closing.advance() for closing in closings])

    try:
        if limit:
            for closing in closings:
                closing.begin()
            _os.poll(advance, math.inf)
        else:
            for handle in handles:
                handle.process.terminate()
            _os.poll(lambda: not any(x.handle.process.is_alive() for x in closings), 0.2)
    finally:
        for handle in handles:
            handle.process.kill()
        for handle in handles:
            handle.kill()
        for env in (env for closing in closings for env in closing.unclosed() if limit):
            warn(f"env {env} was not closed in time, and was ended")


class _Closing:
    """One worker's way out. An overdue call is nudged, so the envs after it still get closed."""

    def __init__(self, handle: WorkerHandle, limit: float, warn: Callable[[str], None]) -> None:
        self.handle = handle
        self._limit = limit
        self._warn = warn
        self._start = perf_counter()
        self._stamps = handle.counters.began[Phase.CLOSE]
        self._nudged: tuple[float, float] | None = None  # Which call, and when.
        self._logged: set[int] = set()
        self._cut_short: set[int] = set()

    def begin(self) -> None:
        self.handle.words[CLOSING] = 1
        self.handle.semaphores.requests.post()

    def advance(self) -> bool:
        handle, now = self.handle, perf_counter()
        if not handle.process.is_alive():
            return True
        k, phase, since = handle.activity() or (0, None, handle.counters.idle_since[0])
        elapsed, env = now - max(since, self._start), handle.envs.start + k
        if self._nudged is not None and self._nudged[0] == since:
            if now - self._nudged[1] > _HASTE:  # Stuck in C, or stopped.
                handle.process.kill()
        elif elapsed > self._patience(env, phase):
            self._nudged = since, now
            handle.process.nudge()
            if phase is Phase.CLOSE:
                self._cut_short.add(env)
            elif phase is None and any(self._stamps):
                self._warn(f"the threads or finalizers of env {env}'s worker did not end in time")
        elif phase is Phase.CLOSE and elapsed > _SLOW and env not in self._logged:
            self._logged.add(env)
            self._warn(
                f"env {env} has been in close() for {elapsed:.0f} s. It has {self._limit:g} s "
                "(close_timeout); Ctrl-C ends the wait."
            )
        return False

    def _patience(self, env: int, phase: Phase | None) -> float:
        if phase is Phase.CLOSE and env not in self.handle.failed_envs:
            return self._limit
        if phase is None and any(self._stamps):  # It waits for the threads that envs have left.
            return self._limit
        if phase is Phase.START or (phase is None and not self.handle.has_envs):
            return _HASTE
        return min(self._limit, _SLOW) if phase in (Phase.CLOSE, None) else _PENDING_CALL

    def unclosed(self) -> list[int]:
        handle = self.handle
        unclosed = set(self._cut_short)
        if handle.has_envs and handle.process.exitcode != 0:
            unclosed.update(env for k, env in enumerate(handle.envs) if not self._stamps[k])
        if (activity := handle.activity()) and activity.phase is Phase.CLOSE:
            unclosed.add(handle.envs.start + activity.k)
        return sorted(unclosed)

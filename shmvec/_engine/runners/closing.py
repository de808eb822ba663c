"""Shutting workers down: each closes its envs and exits, or is killed when its time is up."""

from __future__ import annotations

import math
from collections.abc import Callable
from time import perf_counter

from shmvec import _os
from shmvec._engine.runners.handle import WorkerHandle
from shmvec._wire.channel import CLOSING
from shmvec._wire.counters import Phase

# After this many seconds, a `close()` is logged as slow. It is also all the time that an env gets
# to close if it has just failed.
_SLOW_CLOSE_SECONDS = 3.0
_PENDING_CALL_SECONDS = 1.0  # The time for a call that was already running when the close began.
_GRACE_SECONDS = 0.4  # The time to react to a nudge, or to finish starting.


def close_workers(
    handles: list[WorkerHandle],
    timeout: float | None,
    warn: Callable[[str], None],
    tick: Callable[[], None],
) -> None:
    """End the workers, and warn of each env that was not closed in time.

    `tick` is called repeatedly during the wait. Ctrl-C ends the wait and kills the workers.
    """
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
    """Follows one worker as it shuts down.

    If a call is overdue, the worker gets a *nudge*: a signal that raises an exception in that call.
    The worker can then go on to close its other envs.
    """

    def __init__(self, handle: WorkerHandle, limit: float, warn: Callable[[str], None]) -> None:
        self.handle = handle
        self._limit = limit
        self._warn = warn
        self._start = perf_counter()
        self._stamps = handle.counters.began[Phase.CLOSE]
        # The start of the call that was nudged, and the time of the nudge.
        self._nudged: tuple[float, float] | None = None
        self._logged: set[int] = set()
        self._cut_short: set[int] = set()

    def begin(self) -> None:
        self.handle.words[CLOSING] = 1
        self.handle.semaphores.requests.post()

    def advance(self) -> bool:
        """Nudge or kill the worker if it is overdue. Return whether it has exited."""
        handle, now = self.handle, perf_counter()
        if not handle.process.is_alive():
            return True
        k, phase, since = handle.activity() or (0, None, handle.counters.idle_since[0])
        elapsed = now - max(since, self._start)
        env = handle.envs.start + k
        if self._nudged is not None and self._nudged[0] == since:
            # The worker ignored the nudge, so it is stuck in native code or stopped.
            if now - self._nudged[1] > _GRACE_SECONDS:
                handle.process.kill()
        elif elapsed > self._patience(env, phase):
            self._nudged = since, now
            handle.process.nudge()
            if phase is Phase.CLOSE:
                self._cut_short.add(env)
            elif phase is None and any(self._stamps):
                self._warn(f"the threads or finalizers of env {env}'s worker did not end in time")
        elif phase is Phase.CLOSE and elapsed > _SLOW_CLOSE_SECONDS and env not in self._logged:
            self._logged.add(env)
            self._warn(
                f"env {env} has been in close() for {elapsed:.0f} s. It has {self._limit:g} s "
                "(close_timeout); Ctrl-C ends the wait."
            )
        return False

    def _patience(self, env: int, phase: Phase | None) -> float:
        """Return how many seconds the worker's current activity may take before it is nudged."""
        if phase is Phase.CLOSE and env not in self.handle.failed_envs:
            return self._limit
        # The envs are closed, and the worker waits for the threads that they left running.
        if phase is None and any(self._stamps):
            return self._limit
        if phase is Phase.START or (phase is None and not self.handle.has_envs):
            return _GRACE_SECONDS
        return (
            min(self._limit, _SLOW_CLOSE_SECONDS)
            if phase in (Phase.CLOSE, None)
            else _PENDING_CALL_SECONDS
        )

    def unclosed(self) -> list[int]:
        """Return the envs whose `close()` was never called, or did not finish."""
        handle = self.handle
        unclosed = set(self._cut_short)
        if handle.has_envs and handle.process.exitcode != 0:
            unclosed.update(env for k, env in enumerate(handle.envs) if not self._stamps[k])
        if (activity := handle.activity()) and activity.phase is Phase.CLOSE:
            unclosed.add(handle.envs.start + activity.k)
        return sorted(unclosed)

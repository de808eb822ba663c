"""`rollout_async` and `rollout_wait`: a rollout that runs while the trainer does something else.

The workers need nothing from the trainer to play. But someone has to enforce timeouts, restart
envs and pass on their logs. So until the trainer comes back, a thread serves the scheduler twenty
times a second. It keeps errors and warnings for `rollout_wait`, and never takes the result.
"""

from __future__ import annotations

import math
import numbers
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from shmvec import _os
from shmvec._engine import Engine, IfPending, PendingErrors, Phase
from shmvec._engine.batch import InfosOf
from shmvec._engine.runners.base import LOOK_INTERVAL
from shmvec._engine.session import Session
from shmvec._rollout.rollouts import SentRollout
from shmvec._types import Policy
from shmvec._worker.orders import Cancel
from shmvec.errors import ShmVecError

_Result = TypeVar("_Result")
_TIME_TO_STOP = 1.0  # Seconds. A step that takes longer must not hold up a Ctrl-C.


class _Running:
    """The latest rollout that `rollout_async` has sent. The session keeps it."""

    def __init__(self, sent: SentRollout) -> None:
        self.sent = sent
        self.error: Exception | None = None

    def serve(self, session: Session, deadline: float) -> bool:
        """Return whether the rollout has ended, well or not."""
        try:
            with session.notices.held():
                return session.scheduler.wait(deadline)
        except Exception as error:
            self.error = error
            return True


def begin(engine: Engine, policy: Policy, steps: int, infos_of: InfosOf) -> None:
    def send(session: Session, _: object) -> None:
        running = session.features[_Running] = _Running(
            SentRollout(session, policy, steps, infos_of)
        )
        if session.options.workers == 0:
            # The envs and the policy are the trainer's own objects, which it may change next.
            running.serve(session, math.inf)
        else:
            arguments = weakref.ref(engine), running
            session.usage.has_overlapped = True
            threading.Thread(None, _supervise, "shmvec rollout", arguments, daemon=True).start()

    engine.begin(Phase.ROLLOUT, send, None)


def _supervise(reference: weakref.ref[Engine], running: _Running) -> None:
    """The reference is weak, so that an env which the program drops is still closed."""

    def has_ended(session: Session, engine: Engine) -> bool:
        is_current = engine.pending is Phase.ROLLOUT and session.features.get(_Running) is running
        return not is_current or running.serve(session, deadline=0)

    with _os.brief_spinning():  # torch's threads would keep the workers from their cores.
        while True:
            time.sleep(LOOK_INTERVAL)
            if (engine := reference()) is None:
                return
            try:
                if engine.run("rollout_wait", has_ended, engine, if_pending=IfPending.FINISH):
                    return
            except ShmVecError:  # The env has been closed.
                return
            del engine


def finish(
    engine: Engine, timeout: float | None, take: Callable[[SentRollout], _Result]
) -> _Result:
    """After a timeout the rollout stays pending. After an interrupt, a reset may follow too."""
    if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
        raise ValueError(f"timeout must be None or a number of seconds, not {timeout!r}")

    def wait(session: Session) -> _Result:
        running = session.features.get(_Running)
        if running is None or not running.sent.is_latest:
            raise PendingErrors.nothing_pending(Phase.ROLLOUT)
        deadline = time.perf_counter() + (math.inf if timeout is None else timeout)
        is_late = False
        try:
            session.notices.release()
            if running.error is not None:
                raise session.features.pop(_Running).error
            is_late = not session.scheduler.wait(deadline)
        finally:
            if not is_late:
                engine.end_pending()
        if is_late:
            raise PendingErrors.timed_out(Phase.ROLLOUT, timeout or 0)
        del session.features[_Running]
        return take(running.sent)

    return engine.run("rollout_wait", wait, if_pending=IfPending.FINISH)


def break_off(session: Session, reason: ShmVecError) -> None:
    """Stop the workers' play within a step. Calls go on, but stepping needs a reset."""
    session.scheduler.submit(Cancel())
    session.scheduler.wait(time.perf_counter() + _TIME_TO_STOP)
    session.scheduler.demand_reset(reason)


def cancel(engine: Engine) -> None:
    """Break off a pending rollout."""

    def action(session: Session) -> None:
        engine.end_pending()
        session.features.pop(_Running, None)
        break_off(session, ShmVecError("a rollout was broken off"))

    if not engine.is_closed:
        engine.run("reset", action, if_pending=IfPending.FINISH)

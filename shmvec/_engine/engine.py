"""The engine under every face. It decides whether a call may run, and opens and closes workers.

    face ── Engine.step ──> Session.send_step ── request ──> worker: Block.step_all
    face <── present ────── Session.exchange <─── reply ────┘

Every call goes through `Engine.run`, which is the one guard. It makes threads take turns, and it
refuses a call on a closed env, in a forked child, in the middle of another call, or while the
result of an `*_async` method is pending.
"""

from __future__ import annotations

import enum
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from time import perf_counter
from typing import Any, TypeVar

from gymnasium.vector import AutoresetMode

from shmvec import _os
from shmvec._engine import startup, wording
from shmvec._engine.batch import Batch
from shmvec._engine.ledger import Ledger
from shmvec._engine.runners.base import Backend
from shmvec._engine.session import Calls, Session
from shmvec._engine.user import Notices, caller
from shmvec._os import Process
from shmvec._types import Factory, Keywords, Stats
from shmvec._wire.counters import Phase
from shmvec._wire.jobs import Failure, Job
from shmvec._wire.logs import LogEntry, Logged
from shmvec._wire.messages import Hook

LOG = logging.getLogger("shmvec")
_TIME_TO_FINISH = 1.0  # Seconds that another thread's call gets, before a `close()` ends its wait.
_Result = TypeVar("_Result")
_Argument = TypeVar("_Argument")
_Present = Callable[[Batch], _Result]
"""Puts the result of a step or a reset into a face's own form."""


class IfPending(enum.Enum):
    """What a call does if an `*_async` method has not been waited for."""

    REFUSE = enum.auto()
    ALLOW = enum.auto()
    """It runs beside a pending step. A pending rollout still refuses it."""
    CANCEL = enum.auto()
    """It drops a pending step. A pending rollout still refuses it."""
    FINISH = enum.auto()
    """It belongs to the pending work, and so always runs."""


_REFUSE = IfPending.REFUSE


class Engine:
    def __init__(
        self,
        env_fns: Iterable[Factory],
        options: Mapping[str, object],
        autoreset: AutoresetMode,
        hook: Hook,
        *,
        errors: type[wording.PendingErrors] = wording.PendingErrors,
        **details: Any,
    ) -> None:
        """`details` are the further arguments of `startup.prepare`."""
        self.notices = Notices()
        self.training: dict[str, str] = {}
        """For the report: how an algorithm of shmvec's does each part of its training."""
        prepared = startup.prepare(env_fns, options, autoreset, hook, **details)
        self._settings, self._factories = prepared
        self._ledger = Ledger(len(self._factories), keeps_rows=self._settings.keeps_rows)
        self.options = self._settings.options
        self.num_envs = self._settings.num_envs
        self.turn = threading.RLock()
        """A face holds this to make several calls with no other thread's in between."""
        self._in_call = threading.Lock()
        self._errors = errors
        self._pending: Phase | None = None
        self._owner = os.getpid()
        self._before_each_call: Callable[[Session], None] | None = None
        self._open()
        _engines.add(self)
        if ignored := startup.ignored_options(options):
            self.notices.give("inline", wording.needs_workers(ignored))

    # The guard.

    def run(
        self,
        name: str,
        action: Callable[..., _Result],
        *arguments: object,
        if_pending: IfPending = _REFUSE,
    ) -> _Result:
        """Return `action(session, *arguments)`, if the face's method `name` may be called now.

        Both locks are written in C and are used directly, because an interrupt could leave a
        context manager in Python half entered.
        """
        with self.turn:
            session = self._session or self.session
            if self._in_call.locked():  # This thread has the turn, so the other call is its own.
                raise wording.reentered()
            with self._in_call:
                if self._pending is not None and if_pending is not IfPending.FINISH:
                    if self._pending is Phase.ROLLOUT:
                        raise wording.PendingErrors.already_pending(name, self._pending)
                    if if_pending is _REFUSE:
                        raise self._errors.already_pending(name, self._pending)
                    if if_pending is IfPending.CANCEL:
                        self._pending = None
                try:
                    if self._before_each_call is not None:
                        self._before_each_call(session)
                    return action(session, *arguments)
                except Exception:
                    self.raise_if_closed()
                    raise

    @property
    def session(self) -> Session:
        """The open workers. Outside `run`, it is only for reading their counters."""
        if self._session is not None:
            return self._session
        if self._owner != os.getpid():
            raise wording.forked(self._owner)
        raise wording.closed(self._closed_at or "")

    def raise_if_closed(self) -> None:
        """A signal handler that closes the env makes the call under it fail in arbitrary ways."""
        if self._closed_at and self._owner == os.getpid():
            raise wording.closed(self._closed_at) from None

    def before_each_call(self, action: Callable[[Session], None]) -> None:
        self._before_each_call = action

    @property
    def pending(self) -> Phase | None:
        """What an `*_async` method has sent, until the face waits for it."""
        return self._pending

    @property
    def factories(self) -> list[Factory]:
        return self._factories

    @property
    def is_closed(self) -> bool:
        return self._closed_at is not None

    # Lock-step: every env gets the order, and the call waits for all.

    def step(self, actions: object, present: _Present[_Result]) -> _Result:
        return self.exchange("step", Session.send_step, actions, present)

    def exchange(
        self,
        name: str,
        send: Callable[[Session, _Argument], None],
        argument: _Argument,
        present: _Present[_Result],
        if_pending: IfPending = _REFUSE,
    ) -> _Result:
        """Call `send(session, argument)`, wait for the step or reset, and return its result.

        If an interrupt comes after the result has been taken, the result is put back, so that the
        face can wait for it again. Python runs no signal handler between the end of this `try`
        and the face's return.
        """
        taken: list[Job] = []
        try:
            exchange: Callable[..., _Result] = Session.exchange
            return self.run(name, exchange, send, argument, present, taken, if_pending=if_pending)
        except BaseException:
            if taken and self._session is not None:
                self._session.scheduler.put_back_step(taken[0])
            raise

    def reset(
        self,
        arguments: dict[int, Keywords],
        present: _Present[_Result],
        if_pending: IfPending = _REFUSE,
        *,
        is_whole: bool = True,
    ) -> _Result:
        """Reset the envs in `arguments`. Unless `is_whole`, earlier jobs and failures stay."""

        def send(session: Session, _: object) -> None:
            session.send_reset(arguments, is_whole=is_whole)

        return self.exchange("reset", send, None, present, if_pending)

    def call(
        self, name: str, calls: Calls, keep_as: str | None = None, if_pending: IfPending = _REFUSE
    ) -> list[Any]:
        """Make the calls, and list their results. With `keep_as`, a rebuilt env gets them again."""
        return self.run(name, Session.call, calls, keep_as, if_pending=if_pending)

    def action_masks(self) -> list[object]:
        """Return the result of every env's `action_masks()`."""
        return self.run("env_method", Session.action_masks, if_pending=IfPending.ALLOW)

    # The same in two halves.

    def step_async(self, actions: object) -> None:
        self.begin(Phase.STEP, Session.send_step, actions)

    def reset_async(self, arguments: dict[int, Keywords]) -> None:
        self.begin(Phase.RESET, Session.send_reset, arguments)

    def call_async(self, calls: Calls) -> None:
        self.begin(Phase.CALL, Session.send_calls, calls)

    def begin(
        self, phase: Phase, send: Callable[[Session, _Argument], None], argument: _Argument
    ) -> None:
        """Call `send(session, argument)`. Its work is then pending until `end_pending`."""

        def action(session: Session) -> None:
            send(session, argument)
            self._pending = phase

        self.run(f"{phase.label}_async", action)

    def end_pending(self) -> None:
        self._pending = None

    def finish(self, phase: Phase, present: _Present[_Result], timeout: float | None) -> _Result:
        """Return the result of `step_async` or `reset_async`."""
        name = "step_wait" if phase is Phase.STEP else "reset_wait"
        return self.exchange(name, self._wait, (phase, timeout), present, IfPending.ALLOW)

    def finish_call(self, timeout: float | None) -> list[object]:
        def finish(session: Session) -> list[object]:
            self._wait(session, (Phase.CALL, timeout))
            return session.take_results(range(self.num_envs))

        return self.run("call_wait", finish, if_pending=IfPending.ALLOW)

    def _wait(self, session: Session, awaited: tuple[Phase, float | None]) -> None:
        """After a timeout the face may wait again, or make a new call, which drops the result."""
        phase, timeout = awaited
        if self._pending is not phase and not (self._pending is None and session.owes(phase)):
            raise self._errors.nothing_pending(phase)
        self._pending = None
        if timeout is not None and not session.scheduler.wait(perf_counter() + timeout):
            raise self._errors.timed_out(phase, timeout)

    def both_halves(self, begin: Callable[[], None], finish: Callable[[], _Result]) -> _Result:
        """Call a face's own `*_async` and `*_wait`, so that an error leaves nothing pending."""
        with self.turn:
            pending = self._pending
            try:
                begin()
                return finish()
            except BaseException:
                self._pending = pending
                raise

    # Opening and closing.

    def _open(self) -> None:
        timeout = self.options.close_timeout
        backend, factories = startup.new_backend(self._settings, self._factories, _deliver)
        self._ledger.take_factories(factories)
        finalizer = weakref.finalize(self, _close_dropped, backend, timeout)
        try:
            session = Session(self._settings, backend, self._ledger, self.notices)
        except BaseException:
            backend.close(timeout)
            finalizer.detach()
            raise
        self.facts = session.facts
        self.width = session.results.ring.spec.width
        self._backend = backend
        self._finalizer = finalizer
        self._session: Session | None = session
        self._closed_at: str | None = None

    def close(self, timeout: float | None = None) -> None:
        """`timeout` overrides `close_timeout`. If this is interrupted, the next one finishes it."""
        if self._owner != os.getpid():
            return
        where = self._closed_at or caller()[0]
        if (session := self._session) is not None:
            session.scheduler.abort_waits(where, perf_counter() + _TIME_TO_FINISH)
        with self.turn:
            if session is not None:
                session.scheduler.abort_waits(where, 0.0)
            if self._session is not None:
                self._last_processes = self._backend.processes
            self._closed_at = where
            self._session = self._pending = None
            self._backend.close(self.options.close_timeout if timeout is None else timeout)
            self._ledger.attach(None)
            self._finalizer.detach()

    def reopen(self) -> None:
        closed_at = self._closed_at
        if self._owner != os.getpid():
            raise wording.forked(self._owner)
        self.close()
        self._open()
        self.notices.give(
            "reopen",
            f"reset() on an env that was closed at {closed_at}: starting fresh workers. "
            "Close an env only when you are done with it.",
        )

    def _disown(self) -> None:
        """Called in a forked child, where the locks may be held by a thread that doesn't exist."""
        self.turn = threading.RLock()
        self._in_call = threading.Lock()
        self._last_processes = []
        self._session = self._pending = None

    # These only read what workers keep, so they need no turn, and work while the workers are busy.

    def stats(self) -> Stats:
        return self.session.stats()

    @property
    def processes(self) -> list[Process]:
        return self._last_processes if self._session is None else self._backend.processes


def _deliver(entry: LogEntry) -> None:
    if isinstance(entry, Failure):
        LOG.warning("%s", wording.slow_call(entry))
    else:
        entry.deliver()


def _close_dropped(backend: Backend, timeout: float | None) -> None:
    """Close an env that the program has left open, without printing shmvec's own warnings."""

    def tell(entry: LogEntry) -> None:
        if isinstance(entry, Logged) and entry.fields["name"] == LOG.name:
            LOG.info("%s", entry.fields["msg"])
        else:
            _deliver(entry)

    backend.tell = tell
    backend.close(timeout)


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def shield_workers() -> None:
    """Have the workers of every open env survive the signals that the trainer now handles.

    A job scheduler signals every process, and the trainer can save only envs that are alive.
    """
    for engine in list(_engines):
        is_local = engine.options.workers != 0 and engine.options.nodes is None
        if is_local and engine._session is not None and engine.pending is None:
            engine.run("learn", Session.shield_workers)


def _in_fork() -> None:
    for engine in list(_engines):
        engine._disown()


_os.around_forks(after_in_child=_in_fork)

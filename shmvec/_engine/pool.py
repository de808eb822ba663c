"""The engine's side of a pool: some envs get a job, and `receive` takes those that have finished.

Under asyncio, whatever may take long, such as a restart, runs in a thread, which serves the
scheduler and takes nothing. A batch is taken in the event loop, with no `await` between that and
the return. So a cancellation loses nothing.
"""

from __future__ import annotations

import asyncio
import collections
import concurrent.futures
import copy
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import TypeVar

import numpy as np

from shmvec._engine.batch import Batch
from shmvec._engine.engine import Engine
from shmvec._engine.runners.base import LOOK_INTERVAL
from shmvec._engine.session import Session
from shmvec._types import Arguments, Function, Keywords
from shmvec._worker.orders import Reset, Step
from shmvec.errors import ShmVecError

_Result = TypeVar("_Result")
_FIRST_SEND_SECONDS = 1.0  # A receiver waits this long for a thread that has never sent before.
_TURN_SECONDS = 0.005  # A sender waits this long for the lock, and then uses the outbox.


class MisuseError(ShmVecError, ValueError):
    """The pool was used in a way that would hang or corrupt its results."""


class _Outbox:
    """Sends that wait because the serving thread had the turn, and errors nobody has seen."""

    def __init__(self) -> None:
        self.sends: collections.deque[Arguments] = collections.deque()
        self.errors: list[Exception] = []

    def flush(self, session: Session) -> None:
        """Make the queued sends. Their errors are kept for `recv`, unless the pool has failed."""
        while self.sends:
            send, *arguments = self.sends.popleft()
            try:
                send(session, *arguments)
            except Exception as error:
                self.errors.append(error)
        if self.errors and session.scheduler.failure is not None:
            raise self.errors.pop(0)


class Pool:
    def __init__(self, engine: Engine, size: int) -> None:
        self._engine = engine
        self._size = size
        self._senders: set[threading.Thread] = set()
        self._never_reset = set(range(engine.num_envs))
        self._outbox = _Outbox()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "shmvec")
        self._serving: concurrent.futures.Future[None] | None = None
        engine.before_each_call(self._outbox.flush)

    def note_loaded(self, envs: Iterable[int]) -> None:
        self._never_reset.difference_update(envs)

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    # Sending.

    def send_step(self, envs: list[int], actions: object) -> None:
        self._send(self._send_step, envs, actions)

    def send_reset(
        self, envs: list[int], arguments: list[Keywords], keep: bool, is_whole: bool
    ) -> None:
        """With `keep`, automatic resets get the same options."""
        self._send(self._send_reset, envs, arguments, keep, is_whole)

    def _send(self, send: Callable[..., None], *arguments: object) -> None:
        """The serving thread's turn may be long, and the event loop must not wait for it."""
        engine = self._engine
        self._senders.add(threading.current_thread())
        if self._serving is None or self._serving.done():
            engine.run("send", send, *arguments)
        elif engine.turn.acquire(timeout=0 if self._outbox.sends else _TURN_SECONDS):
            try:
                engine.run("send", send, *arguments)
            finally:
                engine.turn.release()
        else:
            self._outbox.sends.append((send, *copy.deepcopy(arguments)))

    def _send_step(self, session: Session, envs: list[int], actions: object) -> None:
        _check_idle(session, envs)
        if not self._never_reset.isdisjoint(envs):
            raise MisuseError("call async_reset() and recv() before send()")
        if envs:
            pickled = session.actions.write(actions, envs, by_env=False)
            by_env = session.seal_actions(pickled) if pickled else {}
            session.scheduler.submit(Step(envs=envs, by_env=by_env), pooled=True)

    def _send_reset(
        self,
        session: Session,
        envs: list[int],
        arguments: list[Keywords],
        keep: bool,
        is_whole: bool,
    ) -> None:
        if not is_whole:
            _check_idle(session, envs)
        by_env = session.seal_resets(dict(zip(envs, arguments, strict=True)), keep_options=keep)
        order = Reset(envs=envs, by_env=by_env, cancels_earlier=is_whole)
        session.scheduler.submit(order, pooled=True)

    # Receiving.

    def receive(
        self,
        least: int | None,
        present: Callable[[Batch], _Result],
        timeout: float | None = None,
        after: Callable[[], None] | None = None,
    ) -> _Result:
        """Return a batch. With `after`, that is called first, and no other thread acts meanwhile.

        If an interrupt comes after the batch has been taken, the batch is put back. Python runs no
        signal handler between the end of this `try` and the face's return.
        """
        engine = self._engine
        taken: list[int] = []
        try:
            if after is None:
                return self._await(engine.session, least, present, timeout, taken, self._in_turn)
            with engine.turn:
                after()
                wait: Callable[..., _Result] = self._await
                return engine.run("recv", wait, least, present, timeout, taken, None)
        except BaseException as error:
            if isinstance(error, Exception):
                engine.raise_if_closed()
            if taken:
                with engine.turn:
                    engine.session.scheduler.put_back_ready(taken, taken)
            raise

    def _in_turn(self, look: Callable[[], _Result]) -> _Result:
        return self._engine.run("recv", lambda _: look())

    def _await(
        self,
        session: Session,
        least: int | None,
        present: Callable[[Batch], _Result],
        timeout: float | None,
        taken: list[int],
        in_turn: Function | None,
    ) -> _Result:
        start = perf_counter()

        def take() -> list[_Result]:
            if results := self._take_if_ready(session, least, present, taken):
                return results
            is_short = len(session.scheduler.in_flight) < self._wanted(session, least)
            if is_short and not (in_turn and self._expects_a_send(perf_counter() - start)):
                self._check_enough_in_flight(session, least)
            return []

        deadline = math.inf if timeout is None else start + timeout
        turn: Keywords = {"in_turn": in_turn} if in_turn else {}
        if results := session.scheduler.run_until(take, deadline, **turn):
            result: _Result = results[0]
            return result
        wanted = self._wanted(session, least)
        raise TimeoutError(f"fewer than {wanted} envs were ready after {timeout} s")

    async def receive_async(
        self, least: int | None, present: Callable[[Batch], _Result]
    ) -> _Result:
        engine, start = self._engine, perf_counter()
        take: Callable[..., list[_Result]] = self._take_if_ready
        while True:
            if engine.turn.acquire(blocking=False):
                try:
                    if results := engine.run("recv", take, least, present, []):
                        return results[0]
                    if perf_counter() - start > (engine.options.step_timeout or math.inf):
                        self._check_enough_in_flight(engine.session, least)
                finally:
                    engine.turn.release()
            if self._serving is None or self._serving.done():
                self._serving = self._thread.submit(self._serve_for_a_while, least, start)
            await asyncio.shield(asyncio.wrap_future(self._serving))

    def _serve_for_a_while(self, least: int | None, since: float) -> None:
        try:
            session = self._engine.session
            has_news = functools.partial(self._has_news, session, least)
            deadline = perf_counter() + LOOK_INTERVAL
            session.scheduler.run_until(has_news, deadline, in_turn=self._in_turn, since=since)
        except Exception as error:  # Whoever awaited this may have been cancelled.
            self._outbox.errors.append(error)

    def _has_news(self, session: Session, least: int | None) -> bool:
        is_ready = len(session.scheduler.ready) >= self._wanted(session, least)
        return is_ready or bool(self._outbox.errors)

    def _take_if_ready(
        self,
        session: Session,
        least: int | None,
        present: Callable[[Batch], _Result],
        taken: list[int],
    ) -> list[_Result]:
        """Return a list with the batch, or an empty one. The batch's envs are put into `taken`."""
        if not self._has_news(session, least):
            return []
        if self._outbox.errors:
            raise self._outbox.errors.pop(0)
        scheduler = session.scheduler
        scheduler.check()
        order = scheduler.in_flight if self._takes_all(least) else scheduler.ready
        envs = list(itertools.islice(order, self._size))
        result = present(_batch_of(session, envs))
        self._never_reset.difference_update(envs)
        taken += envs
        scheduler.take_ready(envs)
        return [result]

    def _takes_all(self, least: int | None) -> bool:
        """Whether a batch is all that is in flight, in the order in which it was sent."""
        return least is None and self._size == self._engine.num_envs

    def _wanted(self, session: Session, least: int | None) -> int:
        if self._takes_all(least):
            return max(len(session.scheduler.in_flight), 1)
        return least or self._size

    def _check_enough_in_flight(self, session: Session, least: int | None) -> None:
        wanted, found = self._wanted(session, least), len(session.scheduler.in_flight)
        if found < wanted:
            advice = f", or pass min_size={found}" if found else ""
            raise MisuseError(
                f"recv() needs {wanted} envs in flight and has {found}, so it would wait for ever. "
                f"Call send() or async_reset() first{advice}."
            )

    def _expects_a_send(self, waited: float) -> bool:
        """Whether to wait for another thread's send. One that has sent before gets longer."""
        me = threading.current_thread()
        self._senders -= {thread for thread in list(self._senders) if not thread.is_alive()}
        if self._senders - {me}:
            return waited < (self._engine.options.step_timeout or math.inf)
        return threading.active_count() > 1 and waited < _FIRST_SEND_SECONDS


def _check_idle(session: Session, envs: list[int]) -> None:
    scheduler = session.scheduler
    scheduler.check()
    if scheduler.has_answers():  # A call that was interrupted may still be running.
        scheduler.wait()
        scheduler.take_answers()
    in_flight = scheduler.in_flight
    if len(set(envs)) < len(envs) or any(map(in_flight.__contains__, envs)):
        env = next(env for env in envs if env in in_flight or envs.count(env) > 1)
        message = f"env {env} was sent to twice: wait until recv() returns it"
        raise MisuseError(message, env_index=env)


def _batch_of(session: Session, envs: list[int]) -> Batch:
    results, rows = session.results, np.array(envs)
    ring = results.ring
    arrays = [array.take(rows, 0) for array in ring.slots[0]]
    return results.batch(envs, arrays, ring.rewards.take(rows), ring.marks.take(rows).tobytes())

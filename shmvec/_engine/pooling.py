"""The engine for a pool: some envs get a job, and `receive` takes those that have finished."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import itertools
import math
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

import numpy as np

from shmvec._engine.batch import Batch
from shmvec._engine.engine import Engine
from shmvec._memory.messages import Phase
from shmvec._runners.base import LOOK_INTERVAL, Job
from shmvec.errors import ShmVecError

_Result = TypeVar("_Result")
_FIRST_SEND_SECONDS = 1.0
_TURN_SECONDS = 0.005


class MisuseError(ShmVecError, ValueError):
    """A call that could only hang or corrupt."""


class Pool:
    def __init__(self, engine: Engine, size: int) -> None:
        self._engine = engine
        self._size = size
        self._senders: set[threading.Thread] = set()
        self._never_reset = set(range(engine.num_envs))
        self._outbox: collections.deque[Callable[[], None]] = collections.deque()
        self._unheard: list[Exception] = []

    @property
    def is_being_served(self) -> bool:
        """By a thread of its own, whose turn may be long. Sending must not wait for that."""
        return False

    def catch_up(self, *, receiving: bool) -> None:
        """In a turn: send what was put off. An error in that, or one that the serving thread has
        met, is raised to a receiver, or to whoever a failure has left unable to go on.
        """
        while self._outbox:
            try:
                self._outbox.popleft()()
            except Exception as error:
                self._unheard.append(error)
        if self._unheard and (receiving or self._engine.parts.scheduler.failure is not None):
            self._engine.raise_if_closed(self._unheard[0])
            raise self._unheard.pop(0)

    def _in_turn(self, send: Callable[..., None], *arguments: Any) -> None:
        turn = self._engine.turn
        self._senders.add(threading.current_thread())
        if not self.is_being_served:
            with turn:
                self.catch_up(receiving=False)
                send(*arguments)
        elif turn.acquire(timeout=_TURN_SECONDS * (not self._outbox)):
            try:
                self.catch_up(receiving=False)
                send(*arguments)
            finally:
                turn.release()
        else:
            self._outbox.append(functools.partial(send, *copy.deepcopy(arguments)))

    def note_loaded(self) -> None:
        self._never_reset.clear()

    def send_step(self, envs: list[int], actions: Any) -> None:
        self._in_turn(self._send_step, envs, actions)

    def _send_step(self, envs: list[int], actions: Any) -> None:
        engine = self._engine
        self._check_idle(envs)
        if not self._never_reset.isdisjoint(envs):
            raise MisuseError("call async_reset() and recv() before send()")
        if envs:
            pickled = engine.parts.actions.write(actions, envs, by_env=False)
            orders = engine.seal_actions(pickled) if pickled else {}
            self._engine.parts.scheduler.submit(Job(Phase.STEP, envs, orders, pooled=True))

    def send_reset(self, envs: list[int], arguments: list[Any], keep: bool, mends: bool) -> None:
        """With `keep`, automatic resets get the same options."""
        self._in_turn(self._send_reset, envs, arguments, keep, mends)

    def _send_reset(self, envs: list[int], arguments: list[Any], keep: bool, mends: bool) -> None:
        if not mends:
            self._check_idle(envs)
        by_env = dict(zip(envs, arguments, strict=True))
        resets = self._engine.seal_resets(by_env, keep_options=keep)
        self._engine.parts.scheduler.submit(
            Job(Phase.RESET, envs, resets, pooled=True, mends=mends)
        )

    def _check_idle(self, envs: list[int]) -> None:
        self._engine.check_usable()
        scheduler = self._engine.parts.scheduler
        if scheduler.answers is not None:  # A call that was interrupted may still be running.
            self._engine.wait()
            scheduler.answers = None
        in_flight = scheduler.in_flight
        if len(set(envs)) < len(envs) or not in_flight.keys().isdisjoint(envs):
            env = next(env for env in envs if env in in_flight or envs.count(env) > 1)
            message = f"env {env} was sent to twice: wait until recv() returns it"
            raise MisuseError(message, env_index=env)

    def receive(
        self,
        least: int | None,
        present: Callable[[Batch], _Result],
        timeout: float | None = None,
        after: Callable[[], None] | None = None,
    ) -> _Result:
        """Make `after` and this one turn, if it is given. Otherwise others may act during the wait.

        No signal handler runs between the end of the `try` and the face's return, since Python runs
        them only at calls and loops. So a batch that is taken reaches the caller.
        """
        taken: list[int] = []
        try:
            with self._engine.turn if after else contextlib.nullcontext():
                if after:
                    after()
                return self._await(least, present, timeout, taken, others_may_send=after is None)
        except BaseException as error:
            self._engine.raise_if_closed(error)
            if taken:
                with self._engine.turn:
                    self._engine.parts.scheduler.hold(taken, taken)
            raise

    def _await(
        self,
        least: int | None,
        present: Callable[[Batch], _Result],
        timeout: float | None,
        taken: list[int],
        *,
        others_may_send: bool,
    ) -> _Result:
        engine, start = self._engine, perf_counter()
        while True:
            with engine.turn:
                self.catch_up(receiving=True)
                scheduler = engine.parts.scheduler
                serving = perf_counter()
                scheduler.serve(start)
                scheduler.usage.waited += (now := perf_counter()) - serving
                if len(scheduler.ready) >= (wanted := self._wanted(least)):
                    return self._take(least, present, taken)
                if len(scheduler.in_flight) < wanted and not (
                    others_may_send and self._expects(now - start)
                ):
                    self._check_enough_in_flight(least)
                busy = scheduler.busy()
            left = math.inf if timeout is None else timeout - (now - start)
            if left <= 0:
                raise TimeoutError(f"fewer than {wanted} envs were ready after {timeout} s")
            scheduler.sleep(busy, min(left, LOOK_INTERVAL))

    def _takes_all(self, least: int | None) -> bool:
        """Whether a batch is all that is in flight, in the order sent."""
        return least is None and self._size == self._engine.num_envs

    def _wanted(self, least: int | None) -> int:
        if self._takes_all(least):
            return max(len(self._engine.parts.scheduler.in_flight), 1)
        return least or self._size

    def _check_enough_in_flight(self, least: int | None) -> None:
        wanted, found = self._wanted(least), len(self._engine.parts.scheduler.in_flight)
        if found < wanted:
            advice = f", or pass min_size={found}" if found else ""
            raise MisuseError(
                f"recv() needs {wanted} envs in flight and has {found}, so it would wait for ever. "
                f"Call send() or async_reset() first{advice}."
            )

    def _take(
        self, least: int | None, present: Callable[[Batch], _Result], taken: list[int]
    ) -> _Result:
        scheduler = self._engine.parts.scheduler
        scheduler.check()
        order = scheduler.in_flight if self._takes_all(least) else scheduler.ready
        envs = list(itertools.islice(order, self._size))
        result = present(self._batch(envs))
        self._never_reset.difference_update(envs)
        taken += envs
        scheduler.take(envs)
        return result

    def _expects(self, waited: float) -> bool:
        """Whether another thread may yet send: one that has before, or for a moment any."""
        me = threading.current_thread()
        self._senders -= {thread for thread in list(self._senders) if not thread.is_alive()}
        if self._senders - {me}:
            return waited < (self._engine.options.step_timeout or math.inf)
        return threading.active_count() > 1 and waited < _FIRST_SEND_SECONDS

    def _batch(self, envs: list[int]) -> Batch:
        results, rows = self._engine.parts.results, np.array(envs)
        ring = results.ring
        arrays = [array.take(rows, 0) for array in ring.slots[0]]
        return results.batch(envs, arrays, ring.rewards.take(rows), ring.marks.take(rows).tobytes())

"""The one engine under every face.

    face ── send_step ──> ring (actions) ── request ──> worker: Block.step_all
    face <── collect ──── ring (results) <── reply ────┘

It checks and seals what goes in, unpacks what comes out, and leaves the rest to its scheduler.
"""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any, TypeVar

from shmvec._engine import wording
from shmvec._engine.batch import Batch
from shmvec._engine.lifecycle import Lifecycle
from shmvec._engine.user import raise_for_user
from shmvec._memory.channel import SLOT_BITS, WITH_EXTRAS
from shmvec._memory.messages import Call, Phase, Repeat, Reset
from shmvec._memory.records import EMPTY
from shmvec._memory.ring import Record
from shmvec._memory.serial import Parcel, Serializer
from shmvec._runners.base import Job
from shmvec.errors import ShmVecError

_Result = TypeVar("_Result")
_STEPS = [
    [(job := Job(Phase.STEP, slot=slot, flags=flags), job.word) for slot in range(SLOT_BITS + 1)]
    for flags in (0, WITH_EXTRAS)
]
"""Every plain step, with its request word."""


class Engine(Lifecycle):
    _wants_extras = False

    # Lock-step: every env gets the job, and `collect` waits for all.

    def send_step(self, actions: Any, by_env: bool = False) -> None:
        parts = self.parts
        if not parts.scheduler.is_clear:
            self.wait()
        pickled = parts.actions.write_all(actions, by_env)
        job, word = _STEPS[self._wants_extras][parts.slots.choose()]
        self._wants_extras = False
        if pickled:
            parts.scheduler.submit(job._replace(orders=self.seal_actions(pickled)))
        else:
            parts.scheduler.step_all(job, word)

    def seal_actions(self, by_row: dict[int, list[Any]]) -> dict[int, Parcel]:
        by_env: dict[int, list[Any]] = {}
        for row, leaves in by_row.items():
            by_env.setdefault(row // self.width, []).append(leaves)
        return {env: self.seal(rows, "the action", env, "step") for env, rows in by_env.items()}

    def send_reset(self, arguments: dict[int, dict[str, Any]], *, mends: bool = True) -> None:
        """Reset the envs in `arguments`. The others repeat their observations."""
        parts, mends = self.parts, mends and len(arguments) == self.num_envs
        resets = self.seal_resets(arguments, keep_options=False)
        if not mends:
            self.wait()
        parts.scheduler.submit(Job(Phase.RESET, None, resets, parts.slots.choose(), mends=mends))

    def seal_resets(
        self, arguments: dict[int, dict[str, Any]], *, keep_options: bool
    ) -> dict[int, Reset]:
        resets = {}
        for env, given in arguments.items():
            seed, options = given.get("seed"), given.get("options")
            keeps = keep_options and options is not None
            kept = self.seal(options, "options", env, "reset") if keeps else None
            whole = int(seed) if isinstance(seed, numbers.Integral) else None
            resets[env] = Reset(
                self.seal(given, "the reset's arguments", env, "reset"), whole, kept
            )
        return resets

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for all that is in flight. False if `timeout` ran out, which loses nothing."""
        try:
            return self.parts.scheduler.wait(None if timeout is None else perf_counter() + timeout)
        except Exception as error:
            self.raise_if_closed(error)
            raise

    def raise_if_closed(self, error: BaseException) -> None:
        """A signal handler that closes takes the files from under a wait, which may fail anyhow."""
        if self.closed_at and isinstance(error, Exception) and self._owner == os.getpid():
            raise wording.closed(self.closed_at) from None

    def collect(
        self, present: Callable[[Batch], _Result], first: Callable[[Any], None], given: Any
    ) -> _Result:
        """Wait for the latest step or reset, and take its result in a face's form. `first(given)`
        sends that, or checks that it was sent, in the same turn.

        If this is interrupted, it may be called again, or a new job may drop the result. No signal
        handler runs between the end of the `try` and the face's return.
        """
        scheduler = job = None
        try:
            with self.turn:
                first(given)
                self.awaited = None
                self.parts.scheduler.wait()
                parts = self.parts
                scheduler, results = parts.scheduler, parts.results
                if (job := scheduler.uncollected) is None:
                    raise wording.half_done()
                ring, arrays = results.ring, parts.slots.hand_out(job.slot)
                rows, rewards, marks = results.all_rows, ring.rewards.copy(), ring.marks.tobytes()
                if results.is_simple:
                    result = present(Batch(results, rows, arrays[0], rewards, marks))
                else:
                    result = present(results.batch(rows, arrays, rewards, marks))
                scheduler.uncollected = None
                return result
        except BaseException as error:
            self.raise_if_closed(error)
            if scheduler is not None and scheduler.uncollected is None:
                scheduler.uncollected = job
            raise

    def owes(self, phase: Phase) -> bool:
        """Whether such a job was sent, and its result is yet to be taken."""
        self.check_usable()
        scheduler = self.parts.scheduler
        if phase is Phase.CALL:
            return scheduler.answers is not None
        return scheduler.uncollected is not None and scheduler.uncollected.phase is phase

    # Calls. Results that haven't been collected stay in the ring meanwhile.

    def send_call(self, orders: dict[int, tuple[Any, ...]], keep_as: str | None = None) -> None:
        """An order is a function that takes the env first, and its other arguments."""
        calls: dict[int, Call] = {}
        for env, order in orders.items():
            if id(order) not in calls:
                parcel = self.seal(order, "the call's argument", env, "call")
                calls[id(order)] = Call(parcel, keep_as)
        self.send_orders({env: calls[id(order)] for env, order in orders.items()})

    def send_orders(self, orders: dict[int, Any], slot: int | None = None) -> None:
        scheduler = self.parts.scheduler
        scheduler.resume()
        self._wait_for(orders if scheduler.answers is None else range(self.num_envs))
        if slot is None:  # The observations stay where they are.
            slot = scheduler.latest.slot if scheduler.latest else 0
        scheduler.submit(Job(Phase.CALL, list(orders), orders, slot))

    def latest_observations(self) -> int:
        """In lock-step: a slot that has them, and that the caller can't have edited."""
        parts, envs = self.parts, range(self.num_envs)
        if parts.slots.count == 1:
            return 0
        self.send_orders(dict.fromkeys(envs, Repeat()), slot := parts.slots.scratch())
        self.collect_call(envs)
        return slot

    def _wait_for(self, envs: Iterable[int]) -> None:
        """In a pool, the other envs go on."""
        if not self.parts.scheduler.in_flight and self.parts.scheduler.reset_due is None:
            self.wait()
            return
        try:
            self.parts.scheduler.wait_for(envs)
        except Exception as error:
            self.raise_if_closed(error)
            raise

    def collect_call(self, envs: Sequence[int]) -> list[Any]:
        self._wait_for(envs)
        scheduler = self.parts.scheduler
        answers, values = scheduler.answers or {}, []
        for env in envs:
            if isinstance(answer := answers[env], ShmVecError):
                scheduler.answers = None
                raise_for_user(answer)
            values.append(Serializer.load(answer, f"env {env}: the result", env))
        scheduler.answers = None
        return values

    def call(self, envs: Sequence[int], *order: Any, keep_as: str | None = None) -> list[Any]:
        return self.call_each([(env, order) for env in envs], keep_as)

    def call_each(
        self, orders: list[tuple[int, tuple[Any, ...]]], keep_as: str | None = None
    ) -> list[Any]:
        with self.turn:
            if len(by_env := dict(orders)) < len(orders):  # An env named twice is called twice.
                return [self.call_each([order], keep_as)[0] for order in orders]
            self.send_call(by_env, keep_as)
            return self.collect_call(list(by_env))

    def call_for_extras(self, *order: Any) -> list[Any]:
        """Like `call` on all envs, for small results that are asked for at every step."""
        with self.turn:
            call = Call(self.seal(order, "the call's argument", None, "call"), as_extra=True)
            self.send_orders(dict.fromkeys(range(self.num_envs), call))
            self.collect_call(range(self.num_envs))
            return self.parts.results.records.read_all(Record.EXTRA)

    def extras(self) -> list[Any] | None:
        """The hook's extra of every env, if they came with the latest job. They will with the next
        step.
        """
        with self.turn:
            self.wait()
            self._wants_extras = self.parts.has_extras
            latest, records = self.parts.scheduler.latest, self.parts.results.records
            if (
                latest is None
                or not latest.flags & WITH_EXTRAS
                or EMPTY in records.ids[Record.EXTRA]
            ):
                return None
            return records.read_all(Record.EXTRA)

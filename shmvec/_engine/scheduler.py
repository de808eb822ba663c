"""The only owner of what is queued, in flight and ready, for lock-step and the pool alike.

    submit ──> a queue for each runner ── post ──> runner ── outcome ──> settle ──> ready, answers
                      ^                                                    │
                      └──────────────── a retry, with builds ──────────────┘

A call commits with one write. Every change of state is first worked out with no effect. Then one
assignment records it, and only then is it carried out, by assignments that can be repeated. Whoever
comes next repeats a change that is still on record. Posts and polls can be repeated too, as runners
go by the job numbers in the shared words. So an interrupt at any bytecode leaves a job either sent
or not, and a result either taken or not.
"""

from __future__ import annotations

import functools
import itertools
import logging
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from time import perf_counter
from typing import TypeVar

from shmvec import _os
from shmvec._engine import failure_files, wording
from shmvec._engine.recovery import Decision, Recovery
from shmvec._engine.runners.base import LOOK_INTERVAL, Backend, Runner
from shmvec._engine.runners.lockstep import Lockstep, Usage
from shmvec._engine.runners.process import ProcessBackend
from shmvec._engine.user import Notices, raise_for_user
from shmvec._wire.channel import NUMBER, RING_BELL
from shmvec._wire.counters import Phase
from shmvec._wire.jobs import Answers, Cause, Job, Order, Outcome
from shmvec._wire.messages import Build
from shmvec.errors import ShmVecError

LOG = logging.getLogger("shmvec")
Queue = tuple[Job, ...]
_Result = TypeVar("_Result")
_Look = tuple[_Result, dict[Runner, Queue]]
_NO_FAILURE = Decision()


def _directly(look: Callable[[], _Result]) -> _Result:
    return look()


class Scheduler:
    def __init__(
        self, backend: Backend, recovery: Recovery, notices: Notices, usage: Usage
    ) -> None:
        self._backend = backend
        self._recovery = recovery
        self._ledger = recovery.ledger
        self._notices = notices
        self._usage = usage
        self._limit = backend.settings.max_concurrency
        self._numbers = itertools.count(NUMBER, NUMBER)
        self._runners: list[Runner] = []
        self._owners: list[Runner] = []  # By env.
        self._queues: dict[Runner, Queue] = {}  # A runner with no job has no entry.
        # This is the change being applied. If Ctrl-C cuts it short, `_resume` repeats it.
        self._change: Callable[[], None] | None = None
        self._short_job: tuple[Job, int] | None = None  # On the short path, with its number.
        self._lockstep: Lockstep | None = None
        self._idle_threads = _os.IdleThreads()
        self._look_due = 0.0
        self._is_idle = False  # It is known that no job is left and nothing has failed.
        # This error has been raised to the user. Only a reset of all envs may follow.
        self._failure: ShmVecError | None = None
        # If this is set, steps are refused with this reason until a reset. Calls still work.
        self._reset_due: ShmVecError | None = None
        self._abort: tuple[str, float] | None = None  # Where it was closed, and when waits end.
        self._has_started = False
        self._latest: Job | None = None
        self._untaken: Job | None = None  # A lock-step step or reset whose result is in the ring.
        self._asked: Order | None = None  # The order whose answers haven't been taken.
        self._answers: Answers = {}
        self._in_flight: dict[int, None] = {}
        self._ready: dict[int, None] = {}

    # Reading the state.

    def is_idle(self) -> bool:
        return self._is_idle

    @property
    def blocks(self) -> list[range]:
        return [runner.envs for runner in self._runners]

    @property
    def in_flight(self) -> Collection[int]:
        """The envs of pooled jobs until they are taken, in the order in which they were sent."""
        return self._in_flight.keys()

    @property
    def ready(self) -> Collection[int]:
        """Those envs in flight that have finished, oldest first."""
        return self._ready.keys()

    @property
    def failure(self) -> ShmVecError | None:
        return self._failure

    def has_started(self) -> bool:
        """Whether all envs have been reset, so that the ring has observations."""
        return self._has_started

    def is_latest(self, order: Order) -> bool:
        return self._latest is not None and self._latest.order is order

    def latest_flags(self) -> int:
        return self._latest.flags if self._latest else 0

    def finished_step(self) -> Job | None:
        """After a wait: the lock-step step or reset whose result is in the ring."""
        return self._untaken

    def has_answers(self) -> bool:
        self._resume()
        return self._asked is not None

    def owes(self, phase: Phase) -> bool:
        order = self._asked if phase is Phase.CALL else self._untaken and self._untaken.order
        return order is not None and order.phase is phase

    def check(self) -> None:
        """Raise if no job may be sent or waited for."""
        self._resume()
        if self._abort is not None and perf_counter() > self._abort[1]:
            raise wording.closed(self._abort[0])
        if self._failure is not None:
            raise wording.needs_reset(self._failure)

    # Changing the state.

    def _commit(self, change: Callable[..., None], *arguments: object) -> None:
        self._is_idle = False
        self._change = functools.partial(change, *arguments)  # This is the one write.
        self._change()
        self._change = None

    def _resume(self) -> None:
        """Finish what an interrupt has cut short. A job leaves the short path here."""
        if self._change is not None:
            self._change()
            self._change = None
        if self._short_job is not None:
            job, number = self._short_job
            queues = dict.fromkeys(self._runners, (job._replace(number=number),))
            self._commit(self._accept, job, queues)

    def _accept(self, job: Job, queues: dict[Runner, Queue]) -> None:
        order = job.order
        self._short_job = None
        self._queues.update(queues)
        self._latest = job
        self._usage.note(order.phase)
        if order.cancels_earlier:
            self._failure = self._reset_due = self._untaken = self._asked = None
            self._in_flight, self._ready = {}, {}
            self._has_started |= order.phase is Phase.RESET
        if order.has_answers:
            self._answers = self._answers if job.pooled and self._asked else {}
            self._asked = order
        if job.pooled:
            self._in_flight.update(dict.fromkeys(order.envs_in(range(len(self._owners)))))
        elif order.phase not in (Phase.CALL, Phase.START):  # It overwrites the rows of the ring.
            self._untaken = None if order.has_answers else job

    def _conclude(
        self,
        runner: Runner,
        queue: Queue,
        ready: Sequence[int],
        answers: Answers,
        decision: Decision,
    ) -> None:
        self._ready.update(dict.fromkeys(ready))
        self._answers.update(answers)
        self._ledger.note_restart(decision.histories, decision.retry)
        if decision.abandoned is not None and decision.abandoned.has_answers:
            self._asked = None
        elif decision.abandoned is not None:
            self._untaken = None
        self._failure = self._failure or decision.error
        if queue:
            self._queues[runner] = queue
        else:
            self._queues.pop(runner, None)

    def take_step(self) -> None:
        self._untaken = None

    def put_back_step(self, job: Job) -> None:
        if self._latest is job or self._latest is None or self._latest.order.phase is Phase.CALL:
            self._untaken = self._untaken or job

    def take_answers(self) -> Answers | None:
        """Return None if an interrupt has left the order half done."""
        asked, self._asked = self._asked, None
        answers, self._answers = self._answers, {}
        return None if asked is None else answers

    def take_ready(self, envs: list[int]) -> list[bytes]:
        """Take these envs out of flight. Return the answer of each, which may be empty."""
        answers = [self._answers.get(env, b"") for env in envs]
        self._commit(self._remove, envs)
        return answers

    def _remove(self, envs: list[int]) -> None:
        for env in envs:
            self._ready.pop(env, None)
            self._in_flight.pop(env, None)

    def put_back_ready(self, in_flight: list[int], ready: list[int]) -> None:
        """Put these envs in flight, ahead of all others, whether or not they are there already."""
        self._resume()
        self._commit(self._put_first, in_flight, ready)

    def _put_first(self, in_flight: list[int], ready: list[int]) -> None:
        self._ready = {**dict.fromkeys(ready), **self._ready}
        self._in_flight = {**dict.fromkeys(in_flight), **self._in_flight}

    def fail(self, error: ShmVecError | None) -> None:
        """Refuse everything but a reset of all envs from now on, with this error as the reason."""
        self._resume()
        self._is_idle = False
        self._failure = self._failure or error

    def demand_reset(self, reason: ShmVecError) -> None:
        """Like `fail`, but calls go on."""
        self._is_idle = False
        self._asked = None
        self._reset_due = reason

    def abort_waits(self, closed_at: str, after: float) -> None:
        """Have any wait raise `ClosedError` after this time. Another thread may call this."""
        self._abort = closed_at, after

    # Sending.

    def start(self, blocks: list[range], order: Order, builds: dict[int, Build]) -> None:
        """Have a new process for each block build its envs."""
        known = {runner.envs: runner for runner in self._runners}
        queues: dict[Runner, Queue] = {}
        for block in blocks:
            if (runner := known.get(block)) is None:
                self._runners.append(runner := self._backend.add_runner(block))
            own = {env: builds[env] for env in block}
            queues[runner] = self._numbered([Job(order, builds=own, fresh=True)])
        self._commit(self._accept, Job(order), queues)
        self.wait()
        self._runners.sort(key=lambda runner: runner.envs.start)
        self._owners = [runner for runner in self._runners for _ in runner.envs]

    def submit(self, order: Order, *, pooled: bool = False, flags: int = 0) -> None:
        """Send an order. Its envs must have no other job, unless it cancels earlier ones."""
        self._resume()
        if pooled or (self._limit is not None and order.phase is not Phase.START):
            flags |= RING_BELL
        queues = {}
        for runner, part in self._split(order).items():
            queue = self._queues.get(runner, ())
            job = Job(part, flags, pooled, number=next(self._numbers))
            if order.cancels_earlier:
                queue = tuple(earlier._replace(is_cancelled=True) for earlier in queue)
            elif len(queue) > 1 and (both := _merged(queue[-1], job)):
                queue, job = queue[:-1], both
            queues[runner] = (*queue, job)
        self._commit(self._accept, Job(order, flags, pooled), queues)
        if isinstance(self._backend, ProcessBackend) and order.phase is not Phase.CALL:
            self._idle_threads.park(perf_counter(), self._dispatch, queues)
        else:
            self._dispatch(queues)

    def _split(self, order: Order) -> dict[Runner, Order]:
        if order.envs is None:
            return {runner: order.only_for(runner.envs, are_all=True) for runner in self._runners}
        by_runner: dict[Runner, list[int]] = {}
        for env in order.envs:
            by_runner.setdefault(self._owners[env], []).append(env)
        return {runner: order.only_for(envs) for runner, envs in by_runner.items()}

    def _numbered(self, jobs: Iterable[Job]) -> Queue:
        return tuple(job._replace(number=next(self._numbers)) for job in jobs)

    def _dispatch(self, runners: Iterable[Runner]) -> None:
        """Post the first job of each of these runners, as far as `max_concurrency` allows."""
        queues, room = self._queues, self._limit
        if room is not None:
            room -= sum(runner.posted >= queue[0].number for runner, queue in queues.items())
        for runner in runners:
            job = queues[runner][0]
            may_start = room is None or room > 0 or job.order.phase is Phase.CALL
            if runner.posted < job.number and may_start:
                runner.post(job)
                room = room and room - 1
            if job.should_stop:
                runner.cancel(job)
        self._backend.send(queues)

    def submit_word(self, job: Job, word: int) -> None:
        """Like `submit`, by the short path: for an idle scheduler, and a job that fits a word."""
        if self._lockstep is None:
            self.submit(job.order, flags=job.flags)
            return
        self._is_idle = False
        number = next(self._numbers)
        self._short_job = job, number  # This is the one write.
        self._latest = job
        if not job.order.has_answers:
            self._untaken = job
        self._lockstep.post(number | word)

    # Waiting.

    def wait(self, deadline: float = math.inf) -> bool:
        """Wait until no job is left. Return False if the deadline came first; nothing is lost."""
        short, lockstep = self._short_job, self._lockstep
        if short and lockstep and deadline == math.inf and lockstep.wait(short[1]):
            if self._ledger.keeps_rows and short[0].order.phase is Phase.STEP:
                self._ledger.keep_rows(range(len(self._owners)), short[0].order.slot)
            self._short_job = None
            self._is_idle = True
            return True
        if self._reset_due is not None:
            raise wording.needs_reset(self._reset_due)
        if not self.run_until(lambda: not self._queues, deadline):
            return False
        self._prepare_short_path()
        self._is_idle = True
        return True

    def wait_for(self, envs: Iterable[int]) -> None:
        """Wait until the workers of these envs have no job left. In a pool, the others go on."""
        if not self._in_flight and self._reset_due is None:
            self.wait()
        else:
            runners = {self._owners[env] for env in envs}
            self.run_until(lambda: runners.isdisjoint(self._queues), only=runners)

    def run_until(
        self,
        done: Callable[[], _Result],
        deadline: float = math.inf,
        *,
        only: Collection[Runner] | None = None,
        in_turn: Callable[[Callable[[], _Look[_Result]]], _Look[_Result]] = _directly,
        since: float | None = None,
    ) -> _Result | None:
        """Serve the runners until `done()` returns something true, and return that.

        This is the one wait loop. It returns None at the deadline.

        Args:
            only: The runners whose progress can end the wait; by default all.
            in_turn: Calls each round of serving. A caller that lets other threads use the env
                while this one sleeps takes the engine's turn there.
            since: When the caller began to wait, if that was before this call.
        """
        start = perf_counter()

        def look() -> _Look[_Result]:
            self._serve(since or start)
            busy = {x: jobs for x, jobs in self._queues.items() if only is None or x in only}
            return done(), busy

        try:
            while True:
                result, busy = in_turn(look)
                if result:
                    return result
                if (left := deadline - perf_counter()) <= 0:
                    return None
                self._backend.sleep(busy, min(left, LOOK_INTERVAL))
        finally:
            self._usage.waited += perf_counter() - start

    def _prepare_short_path(self) -> None:
        backend = self._backend
        if not isinstance(backend, ProcessBackend) or self._limit:
            return
        if backend.has_short_path and backend.ring:
            handles = [runner.handle for runner in backend.runners]
            if self._lockstep is None or self._lockstep.handles != handles:
                self._lockstep = Lockstep(backend.runners, self._usage, self._idle_threads)
            self._lockstep.note_return()

    def _serve(self, waiting_since: float) -> None:
        """Take in the jobs that have finished, and post those that can start."""
        self.check()
        queues = self._queues
        if perf_counter() >= self._look_due:
            self._backend.look(queues, waiting_since)
            self._look_due = perf_counter() + LOOK_INTERVAL
        self._backend.receive(queues)
        for runner, queue in list(queues.items()):
            if runner.posted >= queue[0].number and (outcome := runner.poll(queue[0])) is not None:
                self._settle(runner, queue, outcome)
        self._dispatch(list(queues))

    def _settle(self, runner: Runner, queue: Queue, outcome: Outcome) -> None:
        job, rest, block = queue[0], queue[1:], runner.envs
        done = job.order.envs_in(block)
        if outcome.failures:
            unfinished = set(block if job.order.is_collective else outcome.unfinished(done))
            done = [env for env in done if env not in unfinished]
        self._ledger.note_outcome(job, block, done, outcome)
        decision = self._decide(job, block, outcome) if outcome.failures else _NO_FAILURE
        if decision.retry is not None:
            rest = self._numbered([decision.retry, *rest])
        ready = done if job.pooled and not job.is_cancelled else ()
        answers = {}
        if job.order.has_answers and not job.is_cancelled:
            answers = {**job.order.answers(block, outcome), **decision.answers}
        self._commit(self._conclude, runner, rest, ready, answers, decision)
        if decision.error is not None:
            raise_for_user(decision.error)
        for level, text in decision.logs:
            LOG.log(level, "%s", text)
        for topic, text in outcome.reply.notices.items() if outcome.reply else ():
            self._notices.give(topic, text)

    def _decide(self, job: Job, block: range, outcome: Outcome) -> Decision:
        errors = {}
        for failure in outcome.failures:
            if failure.cause is not Cause.OUTGROWN and failure.env not in errors:
                errors[failure.env] = error = wording.error_for(failure, self._recovery.options)
                if outcome.needs_new_process or job.order.phase is not Phase.CALL:
                    history = self._ledger.histories[failure.env]
                    failure_files.write(self._backend.settings, history, failure, error)
        return self._recovery.decide(job, block, outcome, errors, perf_counter())


def _merged(earlier: Job, later: Job) -> Job | None:
    """Return one job for two that wait for the same worker, if a single request can serve both."""
    first, second = earlier.order, later.order
    are_alike = type(first) is type(second) and earlier.word == later.word
    if not are_alike or bool(first.by_env) != bool(second.by_env) or first.has_answers:
        return None
    if first.envs is None or second.envs is None or first.cancels_earlier or earlier.builds:
        return None
    both = first.replace(envs=[*first.envs, *second.envs], by_env=first.by_env | second.by_env)
    return earlier._replace(order=both, number=later.number)

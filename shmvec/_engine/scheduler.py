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
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any

from shmvec import _os
from shmvec._engine import failure_files, wording
from shmvec._engine.batch import Results
from shmvec._engine.recovery import Decision, Recovery
from shmvec._engine.user import Notices, raise_for_user
from shmvec._memory.channel import NUMBER, RING_BELL
from shmvec._memory.messages import Apart, Description, Phase, Report
from shmvec._memory.track import Track
from shmvec._runners.base import LOOK_INTERVAL, Cause, Job, Outcome, Runner, Site
from shmvec._runners.lockstep import Lockstep
from shmvec._runners.process import ProcessSite
from shmvec._runners.usage import Usage
from shmvec.errors import ShmVecError

LOG = logging.getLogger("shmvec")
Queue = tuple[Job, ...]


class Scheduler:
    results: Results

    def __init__(
        self, site: Site, recovery: Recovery, notices: Notices, max_concurrency: int | None
    ) -> None:
        self.site = site
        self._recovery = recovery
        self._ledger = recovery.ledger
        self._notices = notices
        self._limit = max_concurrency
        self._numbers = itertools.count(NUMBER, NUMBER)
        self._runners: list[Runner] = []
        self._owners: list[Runner] = []  # By env.
        self._queues: dict[Runner, Queue] = {}  # None is empty.
        self._change: Callable[[], None] | None = None
        self._round: tuple[Job, int] | None = None
        self._lockstep: Lockstep | None = None
        self._idle_threads = _os.IdleThreads()
        self._look_due = 0.0
        self.is_clear = False
        """Known to be idle and unbroken."""
        self.failure: ShmVecError | None = None
        """One that was raised. Other envs' results went with it, so only a reset may follow."""
        self.reset_due: ShmVecError | None = None
        """Why only calls may come before the next reset, although nothing has failed."""
        self.abort: Callable[[], None] | None = None
        """May raise to end a wait."""
        self.latest: Job | None = None
        self.uncollected: Job | None = None
        """The lock-step step or reset whose result nobody has taken."""
        self.in_flight: dict[int, None] = {}
        """The envs of pooled jobs until they are taken, in the order sent."""
        self.ready: dict[int, None] = {}
        """Those of them that have finished, oldest first."""
        self.answers: dict[int, bytes | ShmVecError] | None = None
        """Of the latest call, until they are taken."""
        self.tracks: dict[tuple[range, int], Track] = {}
        """Of the latest rollout, by block and first step."""
        self.has_rows = False
        """Every env has been reset."""
        self.descriptions: dict[int, Description] = {}
        self.apart: dict[int, Apart] = {}
        """The envs that were found unable to share a process."""
        self.usage = Usage()

    # Changes.

    def _commit(self, change: Callable[..., None], *arguments: Any) -> None:
        self.is_clear = False
        self._change = functools.partial(change, *arguments)  # The one write.
        self._change()
        self._change = None

    def resume(self) -> None:
        """Finish what an interrupt has cut short. A step leaves the short path here."""
        if self._change is not None:
            self._change()
            self._change = None
        if self._round is not None:
            job, number = self._round
            queues = dict.fromkeys(self._runners, (job._replace(number=number),))
            self._commit(self._accept, job, queues, ())

    def _accept(self, job: Job, queues: dict[Runner, Queue], pooled: Iterable[int]) -> None:
        self._round = None
        self._queues.update(queues)
        self.latest = job
        if job.mends:
            self.failure = self.reset_due = self.uncollected = self.answers = None
            self.in_flight, self.ready = {}, {}
        if job.phase is Phase.RESET:
            self.has_rows |= job.mends
            self.usage.begin()
        elif job.phase is Phase.ROLLOUT:
            self.tracks = {}
            self.usage.has_rolled = True
        elif job.phase is Phase.EVALUATE:
            self.answers = self.answers or {}
        if job.pooled:
            self.in_flight.update(dict.fromkeys(pooled))
        elif job.phase is Phase.CALL:
            self.answers = {}
        elif job.phase is not Phase.START:
            self.uncollected = job

    def _conclude(
        self, runner: Runner, queue: Queue, ready: Sequence[int], answers: Any, decision: Decision
    ) -> None:
        self.ready.update(dict.fromkeys(ready))
        if answers and self.answers is not None:
            self.answers.update(answers)
        self._ledger.entries.update(decision.entries)
        if decision.retry is not None:
            self._ledger.owed.update({k: x for k, x in decision.retry.builds.items() if x.ending})
        if decision.abandoned is Phase.CALL:
            self.answers = None
        elif decision.abandoned is not None:
            self.uncollected = None
        self.failure = self.failure or decision.error
        if queue:
            self._queues[runner] = queue
        else:
            self._queues.pop(runner, None)

    def _remove(self, envs: list[int]) -> None:
        for env in envs:
            self.ready.pop(env, None)
            self.in_flight.pop(env, None)

    def _restore(self, in_flight: list[int], ready: list[int]) -> None:
        self.ready = {**dict.fromkeys(ready), **self.ready}
        self.in_flight = {**dict.fromkeys(in_flight), **self.in_flight}

    def take(self, envs: list[int]) -> None:
        self._commit(self._remove, envs)

    def hold(self, in_flight: list[int], ready: list[int]) -> None:
        """Have these wait to be taken, first of all, whether or not they are waiting already."""
        self.resume()
        self._commit(self._restore, in_flight, ready)

    def fail(self, error: ShmVecError | None) -> None:
        """Only a reset may follow."""
        self.resume()
        self.is_clear = False
        self.failure = self.failure or error

    def demand_reset(self, reason: ShmVecError) -> None:
        """Have `wait` refuse until a reset. Calls go on, as they use `wait_for`."""
        self.is_clear = False
        self.reset_due, self.answers = reason, None

    # Sending.

    def start(self, blocks: list[range], job: Job) -> None:
        """Have a new process for each block build its envs from those of `job`."""
        known = {runner.envs: runner for runner in self._runners}
        queues: dict[Runner, Queue] = {}
        for block in blocks:
            if (runner := known.get(block)) is None:
                self._runners.append(runner := self.site.add_runner(block))
            builds = {env: job.builds[env] for env in block}
            queues[runner] = self._numbered([job._replace(builds=builds, fresh=True)])
        self._commit(self._accept, job, queues, ())
        self.wait()
        self._runners.sort(key=lambda runner: runner.envs.start)
        self._owners = [runner for runner in self._runners for _ in runner.envs]

    @property
    def blocks(self) -> list[range]:
        return [runner.envs for runner in self._runners]

    def submit(self, job: Job) -> None:
        """Its envs must have no other job, unless it mends."""
        self.resume()
        if job.pooled or (self._limit is not None and job.phase is not Phase.START):
            job = job._replace(flags=job.flags | RING_BELL)
        queues = {}
        for runner, part in self._split(job).items():
            queue = self._queues.get(runner, ())
            if job.mends:
                queue = tuple(earlier._replace(void=True) for earlier in queue)
            elif len(queue) > 1 and (both := _merged(queue[-1], part)):
                queue, part = queue[:-1], both
            queues[runner] = (*queue, part._replace(number=next(self._numbers)))
        everyone = range(len(self._owners))
        self._commit(self._accept, job, queues, job.envs_in(everyone))
        if isinstance(self.site, ProcessSite) and job.phase is not Phase.CALL:
            self._idle_threads.park(perf_counter(), self._dispatch, queues)
        else:
            self._dispatch(queues)

    def _split(self, job: Job) -> dict[Runner, Job]:
        if job.envs is None:
            return {runner: job.narrowed(runner.envs, whole=True) for runner in self._runners}
        by_runner: dict[Runner, list[int]] = {}
        for env in job.envs:
            by_runner.setdefault(self._owners[env], []).append(env)
        return {runner: job.narrowed(envs) for runner, envs in by_runner.items()}

    def _numbered(self, jobs: Iterable[Job]) -> Queue:
        return tuple(job._replace(number=next(self._numbers)) for job in jobs)

    def _dispatch(self, runners: Iterable[Runner]) -> None:
        queues, room = self._queues, self._limit
        if room is not None:
            room -= sum(runner.posted >= queue[0].number for runner, queue in queues.items())
        for runner in runners:
            job = queues[runner][0]
            if runner.posted < job.number and (room is None or room > 0 or job.phase is Phase.CALL):
                runner.post(job)
                room = room and room - 1
            if job.is_unwanted_rollout:
                runner.cancel(job)
        self.site.send(queues)

    def step_all(self, job: Job, word: int) -> None:
        """Like `submit`, for a clear scheduler and a step of all envs that has no orders."""
        if self._lockstep is None:
            self.submit(job)
            return
        self.is_clear = False
        number = next(self._numbers)
        self._round = job, number  # The one write.
        self.latest = self.uncollected = job
        self._lockstep.post(number | word)

    # Waiting.

    def wait(self, deadline: float | None = None) -> bool:
        """Until no job is left. False if the deadline came first, which loses nothing."""
        round_, lockstep = self._round, self._lockstep
        if round_ and lockstep and deadline is None and lockstep.wait(round_[1]):
            if self._ledger.keeps_rows:
                self._ledger.keep_rows(range(len(self._owners)), round_[0].slot)
            self._round = None
            self.is_clear = True
            return True
        if self.reset_due is not None:
            raise wording.needs_reset(self.reset_due)
        start = perf_counter()
        try:
            while self.serve(start):
                left = LOOK_INTERVAL if deadline is None else deadline - perf_counter()
                if left <= 0:
                    return False
                self.site.sleep(self._queues, min(left, LOOK_INTERVAL))
        finally:
            self.usage.waited += perf_counter() - start
        self._prepare_short_path()
        self.is_clear = True
        return True

    def wait_for(self, envs: Iterable[int]) -> None:
        """Until the workers of these envs have no job left."""
        start, runners = perf_counter(), {self._owners[env] for env in envs}
        while self.serve(start) and (busy := runners & self._queues.keys()):
            self.sleep({runner: self._queues[runner] for runner in busy}, LOOK_INTERVAL)

    def sleep(self, busy: dict[Runner, Queue], timeout: float) -> None:
        start = perf_counter()
        self.site.sleep(busy, timeout)
        self.usage.waited += perf_counter() - start

    def _prepare_short_path(self) -> None:
        site = self.site
        if isinstance(site, ProcessSite) and site.has_short_path and site.ring and not self._limit:
            handles = [runner.handle for runner in site.runners]
            if self._lockstep is None or self._lockstep.handles != handles:
                self._lockstep = Lockstep(site.runners, self.usage, self._idle_threads)
            self._lockstep.note_return()

    def serve(self, waiting_since: float) -> bool:
        """Take in what has finished, and post what can start. Return whether a job is left."""
        self.resume()
        self.check()
        queues = self._queues
        if perf_counter() >= self._look_due:
            self.site.look(queues, waiting_since)
            self._look_due = perf_counter() + LOOK_INTERVAL
        self.site.receive(queues)
        for runner, queue in list(queues.items()):
            if runner.posted >= queue[0].number and (outcome := runner.poll(queue[0])) is not None:
                self._settle(runner, queue, outcome)
        self._dispatch(list(queues))
        return bool(queues)

    def check(self) -> None:
        if self.abort is not None:
            self.abort()
        if self.failure is not None:
            raise wording.needs_reset(self.failure)

    def busy(self) -> dict[Runner, Queue]:
        return dict(self._queues)

    def _settle(self, runner: Runner, queue: Queue, outcome: Outcome) -> None:
        job, rest, report = queue[0], queue[1:], outcome.report
        done = job.envs_in(runner.envs)
        if report is not None:
            self._learn(report)
        if job.roll is not None:
            done = () if outcome.failures else runner.envs
            if outcome.track is not None and outcome.track.steps and not job.void:
                self.tracks[runner.envs, job.roll.start] = outcome.track
                self._ledger.keep_last_step(runner.envs, outcome.track)
        elif outcome.failures:
            unfinished = set(outcome.unfinished(done))
            done = [env for env in done if env not in unfinished]
        self._ledger.note_done(job, done)
        decision = self._decide(job, runner.envs, outcome) if outcome.failures else _NOTHING
        if decision.retry is not None:
            rest = self._numbered([decision.retry, *rest])
        ready = done if job.pooled and not job.void else ()
        answers = None if job.void else {**(report.answers if report else {}), **decision.answers}
        self._commit(self._conclude, runner, rest, ready, answers, decision)
        if decision.error is not None:
            raise_for_user(decision.error)
        for level, text in decision.logs:
            LOG.log(level, "%s", text)
        for topic, text in report.notices.items() if report else ():
            self._notices.give(topic, text)

    def _learn(self, report: Report) -> None:
        if report.forms or report.spills:
            self.results.records.learn(report.forms, report.spills)
        self._ledger.note_built(report.descriptions)
        self._ledger.note_changes(report.changes)
        self.descriptions.update(report.descriptions)
        self.apart.update(report.apart)

    def _decide(self, job: Job, block: range, outcome: Outcome) -> Decision:
        errors = {}
        for failure in outcome.failures:
            if failure.cause is not Cause.OUTGROWN and failure.env not in errors:
                errors[failure.env] = error = wording.error_for(failure, self._recovery.options)
                if outcome.spoils_the_block or job.phase is not Phase.CALL:
                    entry = self._ledger.entries[failure.env]
                    failure_files.write(self.site.terms, entry, failure, error)
        return self._recovery.decide(job, block, outcome, errors, perf_counter())


_NOTHING = Decision()


def _merged(earlier: Job, later: Job) -> Job | None:
    """One request for two that wait for the same worker, if it can serve both."""
    alike = earlier.word == later.word and bool(earlier.orders) == bool(later.orders)
    if earlier.envs is None or later.envs is None or earlier.mends or earlier.builds or not alike:
        return None
    orders = {**earlier.orders, **later.orders}
    return earlier._replace(envs=[*earlier.envs, *later.envs], orders=orders)

"""`spare_envs`: an env has several copies, each in its own process, that take turns to play.

    playing copy   step ... step, ends the episode │ Prepare: it resets, and holds the result
    spare          Prepare                         │ TakeOver: it stores what it held; step ...

The scheduler sees all the copies as one runner. The env's row in the ring still has one writer at a
time: only the playing copy gets jobs that write to the ring, and the next copy gets its first such
job after the previous copy has replied. Timing never affects the order of a copy's jobs, so a
seeded run repeats.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from shmvec import _os
from shmvec._engine.runners.base import Busy, Runner, Settings, WorkerStats
from shmvec._engine.runners.process import ProcessBackend, ProcessRunner
from shmvec._wire.channel import NUMBER, RING_BELL
from shmvec._wire.counters import Phase
from shmvec._wire.jobs import SUCCESS, Cause, Failure, Job, Order, Outcome
from shmvec._wire.logs import LogEntry, own_warning
from shmvec._wire.messages import Build, Reply, derived_seed
from shmvec._wire.serial import Parcel
from shmvec._worker import rebuilding
from shmvec._worker.block import Block
from shmvec._worker.env import HostedEnv, State
from shmvec._worker.orders import CallEach

_SUMMED = ("steps", "episodes", "step_time", "reset_time")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Prepare(Order):
    """Have a spare reset, and hold the result until its turn comes."""

    phase = Phase.RESET

    seed: int | None = None
    kept_options: Parcel | None = None

    def run_in(self, block: Block, env: HostedEnv) -> None:
        env.options, seed = self.kept_options, self.seed
        if seed is None and env.build is not None and env.build.seed is None:
            seed = rebuilding.seed_for_spare(env.own, block.host.shift)
        env.held = block.begin_episode(env, env.kept_arguments(), seed)
        counters = block.counters
        counters.reset_time[env.k] += perf_counter() - counters.began[Phase.RESET][env.k]
        block.set_state(env, State.RESET_DUE)


class TakeOver(Order):
    """Have a spare store its prepared reset, as the autoreset of the step that just ended."""

    phase = Phase.RESET

    def run_in(self, block: Block, env: HostedEnv) -> None:
        block.store_autoreset(env, block.autoreset(env), self.slot)
        block.counters.episode_began[env.k] -= 1  # Another copy took that step.
        block.set_state(env, State.PLAYING)


class _Copy(NamedTuple):
    """One copy of the env: its runner, and the jobs that are queued for it."""

    runner: ProcessRunner
    queue: tuple[Job, ...] = ()
    failed: Outcome | None = None
    """The outcome of a background job that failed. It is reported when this copy is next needed."""


@dataclasses.dataclass
class _Plan:
    """All the state of a `SpareRunner`.

    The runner edits a copy of the plan and then installs it with one assignment, so Ctrl-C can't
    leave the plan half changed.
    """

    copies: list[_Copy]
    """The first copy is the one that is playing, and the rest are spares."""
    number: int = 0
    awaited: frozenset[int] = frozenset()
    """The numbers of the copies' jobs that must finish before the scheduler's job is done."""
    outcome: Outcome = SUCCESS
    swap_due: bool = False
    stale: bool = False
    """Whether a call has changed the spares since their reset, so that they need another."""
    refreshed: bool = False
    """Whether the spares were already reset again in this episode.

    If so, any further reset waits until the episode ends.
    """
    kept_options: Parcel | None = None
    first_build: Build | None = None
    """How to build the spares. It is set once the first copy has said which files it writes."""

    def copy(self) -> _Plan:
        return dataclasses.replace(self, copies=list(self.copies))


class SpareRunner(Runner):
    """Presents an env and its spares to the scheduler as one runner."""

    def __init__(self, runners: list[ProcessRunner], backend: SpareBackend) -> None:
        super().__init__(runners[0].envs)
        self.plan = _Plan([_Copy(runner) for runner in runners])
        self._env = self.envs[0]
        self._backend = backend
        self._numbers = itertools.count(NUMBER, NUMBER)

    def post(self, job: Job) -> None:
        if self.plan.number < job.number:
            plan = self.plan.copy()
            plan.number, plan.outcome = job.number, SUCCESS
            self._begin(plan, job)
            self.plan = plan
        self._post_heads()
        self.posted = job.number

    def poll(self, job: Job) -> Outcome | None:
        while self._advance(job):
            pass
        return None if self.plan.awaited else self.plan.outcome

    def cancel(self, job: Job) -> None:
        for copy in self.plan.copies:
            for own in copy.queue:
                if own.order.is_collective:
                    copy.runner.cancel(own)

    def _begin(self, plan: _Plan, job: Job) -> None:
        """Queue the job for the playing copy. A start or a reset is queued for the spares too."""
        order, phase = job.order, job.order.phase
        is_reset = phase is Phase.RESET and self._env in order.by_env
        if phase is Phase.STEP and not plan.refreshed:
            self._refresh(plan)
        if job.builds or phase not in (Phase.STEP, Phase.CALL):
            plan.swap_due &= phase is Phase.RESET and not is_reset
        elif plan.swap_due and phase is Phase.STEP:
            self._swap(plan)
        self._add(plan, 0, job)
        if is_reset:
            plan.kept_options = order.by_env[self._env].kept_options
            plan.stale = plan.refreshed = False
        elif phase is not Phase.START or not plan.copies[0].runner.handles:
            return
        for position in range(1, len(plan.copies)):
            self._add(plan, position, self._for_spare(plan, job, position))
        plan.first_build = None

    def _for_spare(self, plan: _Plan, job: Job, position: int) -> Job:
        """Return the job that a spare gets when the playing copy is started or reset."""
        order = job.order
        if order.phase is Phase.RESET:
            seed = order.by_env[self._env].seed
            order = Prepare(
                seed=seed if seed is None else derived_seed(seed, 0, position),
                kept_options=plan.kept_options,
                cancels_earlier=order.cancels_earlier,
            )
        if (build := job.builds.get(self._env, plan.first_build)) is None:
            return Job(order)
        seed = build.seed if build.seed is None else derived_seed(build.seed, 0, position)
        build = dataclasses.replace(build, seed=seed, failure=None, ending=None)
        return Job(order, builds={self._env: build})

    def _preparation(self, plan: _Plan) -> Job:
        return Job(Prepare(kept_options=plan.kept_options))

    def _refresh(self, plan: _Plan) -> None:
        """Have the spares reset again in the background, if a call has changed them."""
        if plan.stale:
            for position in range(1, len(plan.copies)):
                self._add(plan, position, self._preparation(plan), awaited=False)
        plan.refreshed = plan.stale
        plan.stale = False

    def _swap(self, plan: _Plan) -> None:
        """Make the next spare the playing copy, and have the old one reset in the background."""
        self._refresh(plan)
        plan.swap_due = plan.refreshed = False
        self._add(plan, 0, self._preparation(plan), awaited=False)
        plan.copies.append(plan.copies.pop(0))

    def _add(self, plan: _Plan, position: int, job: Job, *, awaited: bool = True) -> None:
        copy = plan.copies[position]
        number = next(self._numbers)
        bell = RING_BELL if self._backend.ring else 0
        job = job._replace(number=number, flags=job.flags | bell)
        plan.copies[position] = copy._replace(queue=(*copy.queue, job))
        if awaited:
            plan.awaited |= {number}

    def _post_heads(self) -> None:
        """Post the first job in each copy's queue, unless it has been posted already."""
        for copy in self.plan.copies:
            if copy.queue and copy.runner.posted < (head := copy.queue[0]).number:
                if self._meets_failure(copy):
                    continue
                needs_process = bool(head.builds) and not copy.runner.is_usable
                copy.runner.post(head._replace(fresh=needs_process))

    def _meets_failure(self, copy: _Copy) -> bool:
        """Return whether an earlier background failure is the outcome of the copy's next job."""
        head = copy.queue[0]
        if copy.failed is None or head.number not in self.plan.awaited:
            return False
        return copy is self.plan.copies[0] or not (
            head.order.cancels_earlier or head.builds or copy.runner.is_usable
        )

    def _advance(self, job: Job) -> bool:
        """Process one finished job of one copy. Return False if none has finished."""
        self._post_heads()
        awaited = self.plan.awaited
        for position, copy in enumerate(self.plan.copies):
            if not copy.queue:
                continue
            outcome = copy.failed if self._meets_failure(copy) else copy.runner.poll(copy.queue[0])
            if outcome is not None:
                plan = self.plan.copy()
                self._settle(plan, job, position, outcome)
                self.plan = plan
                if copy.failed and outcome is not copy.failed and copy.queue[0].number in awaited:
                    self._log_unheard(copy.failed.failures[0])
                return True
        return False

    def _log_unheard(self, failure: Failure) -> None:
        """Log a spare's background failure, which a reset has kept from ever being raised."""
        if failure.cause is not Cause.OUTGROWN:
            why = failure.error or failure.cause.name.lower()
            self._backend.tell(
                own_warning(f"before this reset, a spare of env {self._env} failed: {why}")
            )

    def _settle(self, plan: _Plan, job: Job, position: int, outcome: Outcome) -> None:
        """Remove a finished job from its copy's queue, and add its outcome to the plan."""
        runner, (head, *rest), failed = plan.copies[position]
        if head.number not in plan.awaited:
            failed = failed or (outcome if outcome.failures else None)
            plan.copies[position] = _Copy(runner, tuple(rest), failed)
            return
        plan.copies[position] = _Copy(runner, tuple(rest))
        plan.awaited -= {head.number}
        if position:
            notices = outcome.reply.notices if outcome.reply else None
            reply = Reply(notices=notices) if notices else None
            plan.outcome = _merged(plan.outcome, outcome._replace(reply=reply))
        elif outcome is failed or isinstance(head.order, TakeOver):
            plan.outcome = _merged(plan.outcome, _as_autoreset(outcome))
        else:
            plan.outcome = _merged(plan.outcome, outcome)
            if not outcome.failures:
                self._follow_up(plan, job, outcome.reply or Reply())

    def _follow_up(self, plan: _Plan, job: Job, reply: Reply) -> None:
        """Queue the work that a successful job of the playing copy creates for the spares."""
        call = job.order.by_env.get(self._env) if isinstance(job.order, CallEach) else None
        if reply.descriptions and not plan.copies[1].runner.handles:
            memo = reply.descriptions[self._env].memo
            plan.first_build = dataclasses.replace(job.builds[self._env], memo=memo)
        for kept in (call, *(x for _, x in reply.kept if x.label)):
            if kept is not None and kept.keep_as is not None:
                plan.stale = True
                for position in range(1, len(plan.copies)):
                    order = CallEach(by_env={self._env: kept})
                    self._add(plan, position, Job(order), awaited=False)
        if reply.wants_spare and self._backend.same_step:
            self._swap(plan)
            self._add(plan, 0, Job(TakeOver(slot=job.order.slot), job.flags))
        elif reply.wants_spare:
            plan.swap_due = True

    def stats(self) -> WorkerStats:
        """Return the playing copy's statistics, with the spares' counts and memory added."""
        playing, *spares = filter(None, (copy.runner.stats() for copy in self.plan.copies))
        for spare in spares:
            for key in ("memory", "restarts"):
                playing[key] += spare[key]
            for key in _SUMMED:
                playing["envs"][0][key] += spare["envs"][0][key]
        return playing


def _merged(first: Outcome, second: Outcome) -> Outcome:
    replies = [x.reply for x in (first, second) if x.reply is not None]
    return Outcome(
        Reply.union(replies) if replies else None,
        [*first.failures, *second.failures],
        first.lost or second.lost,
        first.output or second.output,
    )


def _as_autoreset(outcome: Outcome) -> Outcome:
    """Relabel the outcome's failures as failures of the reset that follows an episode."""
    failures = [dataclasses.replace(x, phase=Phase.RESET, in_call=True) for x in outcome.failures]
    return outcome._replace(failures=failures)


class SpareBackend(ProcessBackend):
    has_short_path = False

    def __init__(
        self, settings: Settings, tell: Callable[[LogEntry], None], copy: _os.Template | None
    ) -> None:
        super().__init__(settings, tell, copy)
        self.same_step = settings.block.same_step
        self._spare_runners: list[SpareRunner] = []

    def add_runner(self, envs: range) -> Runner:
        copies = range(1 + self.settings.options.spare_envs)
        runners = [ProcessRunner(envs, self, copy * self.settings.num_envs) for copy in copies]
        self.runners += runners
        runner = SpareRunner(runners, self)
        self._spare_runners.append(runner)
        return runner

    def check_room(self, workers: int) -> None:
        super().check_room(workers * (1 + self.settings.options.spare_envs))

    def _of_copies(self, busy: Busy) -> Busy:
        copies = (
            copy for runner in self._spare_runners if runner in busy for copy in runner.plan.copies
        )
        return {copy.runner: copy.queue for copy in copies if copy.queue}

    def look(self, busy: Busy, waiting_since: float) -> None:
        super().look(self._of_copies(busy), waiting_since)

    def sleep(self, busy: Busy, timeout: float) -> None:
        super().sleep(self._of_copies(busy), timeout)

    def stats(self) -> list[WorkerStats]:
        return [runner.stats() for runner in self._spare_runners]


def local_backend(
    settings: Settings, tell: Callable[[LogEntry], None], copy: _os.Template | None = None
) -> ProcessBackend:
    return (SpareBackend if settings.options.spare_envs else ProcessBackend)(settings, tell, copy)

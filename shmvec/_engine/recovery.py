"""What a failure leads to: it is raised, or the envs are rebuilt. Nothing is changed here.

A restart is the failed job sent again, narrowed to the envs that didn't finish it, together with
their builds. So nothing waits for it that wouldn't have waited for the job.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

from shmvec._engine.ledger import Ledger
from shmvec._engine.wording import outgrown, summary
from shmvec._memory.counters import Phase
from shmvec._memory.serial import Parcel
from shmvec._protocol.jobs import Cause, Job, Order, Outcome
from shmvec._protocol.messages import Build, History
from shmvec.errors import EnvError, EnvTimeoutError, ShmVecError, WorkerDiedError
from shmvec.options import _Options

RESTART_WINDOW = 3600.0


@dataclasses.dataclass
class Decision:
    error: ShmVecError | None = None
    """To be raised. The vector env then needs a reset."""
    retry: Job | None = None
    answers: dict[int, ShmVecError] = dataclasses.field(default_factory=dict)
    """For calls that have failed."""
    abandoned: Order | None = None
    """An interrupt has left this order without a result, and nobody need hear of that."""
    histories: dict[int, History] = dataclasses.field(default_factory=dict)
    logs: list[tuple[int, str]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Recovery:
    ledger: Ledger
    options: _Options
    same_step: bool
    seal: Callable[[Any], Parcel]

    def decide(
        self, job: Job, block: range, outcome: Outcome, errors: dict[int, ShmVecError], now: float
    ) -> Decision:
        """`errors` has the outcome's failures in words, by env."""
        first = outcome.failures[0]
        if job.is_cancelled:
            texts = (
                f"a failure in a step that a reset had cancelled: {x}" for x in errors.values()
            )
            return Decision(logs=[(logging.INFO, text) for text in texts])
        if first.cause is Cause.INTERRUPTED and not job.pooled and not outcome.lost:
            return Decision(abandoned=job.order)
        was_gone = outcome.lost and not first.in_call and first.seconds is None
        if job.order.cancels_earlier and was_gone and not job.builds:
            return self._afresh(job, block)
        if job.order.phase is Phase.CALL and not outcome.needs_new_process:
            return Decision(answers=errors)
        decision = Decision()
        for env, error in errors.items():
            if not self._survives(job, env, error, now, decision):
                return Decision(error, histories=decision.histories)
        decision.logs = [
            (logging.WARNING, f"restarting after a failure: {x}") for x in errors.values()
        ]
        self._restart(job, block, outcome, errors, decision)
        return decision

    def _afresh(self, job: Job, block: range) -> Decision:
        """For envs that owe no ending: in a reset of all, after their worker has gone."""
        pairs = {env: self.ledger.histories[env].next_build() for env in block}
        builds = {env: build for env, (_, build) in pairs.items()}
        histories = {env: history for env, (history, _) in pairs.items()}
        return Decision(retry=job._replace(builds=builds, fresh=True), histories=histories)

    def _survives(
        self, job: Job, env: int, error: ShmVecError, now: float, decision: Decision
    ) -> bool:
        """Bad shapes or pickles would only recur. Failures with no step between never expire."""
        mendable = isinstance(error, EnvError | WorkerDiedError | EnvTimeoutError)
        if isinstance(error, EnvError) and error.phase == Phase.ROLLOUT.label:
            return False  # The policy's own exception.
        if not (self.options.restarts and mendable) or job.order.phase is Phase.START:
            return False
        history, limit = self.ledger.histories[env], self.options.max_restarts
        failures = tuple(
            (when, steps)
            for when, steps in (*history.failures, (now, error.steps))
            if now - when < RESTART_WINDOW or steps == error.steps is not None
        )
        survives = len(failures) <= limit
        decision.histories[env] = history._replace(failures=failures if survives else ())
        if not survives:
            error._append(f"It had already been restarted {limit} times, which is max_restarts.")
        return survives

    def _restart(
        self,
        job: Job,
        block: range,
        outcome: Outcome,
        errors: dict[int, ShmVecError],
        decision: Decision,
    ) -> None:
        envs, first = outcome.unfinished(job.order.envs_in(block)), outcome.failures[0]
        if job.order.is_collective and outcome.needs_new_process:
            envs = list(block)  # The step that they were in can't be finished.
        if errors:
            reason = summary(next(iter(errors.values())))
        else:
            reason = outgrown(self.options)
            decision.logs.append((logging.INFO, f"replacing the worker of env {envs[0]}. {reason}"))
        ended = self._ended(job, envs, outcome)
        culprits = {x.env for x in outcome.failures if x.in_call and x.env in errors}
        outgrew = {x.env for x in outcome.failures if x.cause is Cause.OUTGROWN}
        builds = {}
        for env in block if outcome.needs_new_process else envs:
            failure = summary(errors[env]) if env in errors else None if env in outgrew else reason
            history = decision.histories.get(env, self.ledger.histories[env])
            decision.histories[env], build = history._replace(
                restarts=history.restarts + 1
            ).next_build()
            replied = not outcome.lost or outcome.reply is not None  # A spare may be the lost one.
            ending = self.ledger.true_ending(env, replied=replied) if env in ended else None
            force_seed = env in culprits and job.order.phase is Phase.RESET
            build = dataclasses.replace(build, failure=failure, force_seed=force_seed)
            builds[env] = self._with_ending(env, build, ending)
        if (
            job.order.phase is Phase.CALL and outcome.lost and first.in_call
        ):  # The call may be to blame.
            blamed = [first.env] if first.env in envs else envs
            decision.answers = dict.fromkeys(blamed, errors[first.env])
            envs = [env for env in envs if env not in blamed]
        rest = job.order.rest(envs, outcome)
        decision.retry = job._replace(order=rest, builds=builds, fresh=outcome.needs_new_process)

    def _ended(self, job: Job, envs: list[int], outcome: Outcome) -> Sequence[int]:
        """The envs whose marks in the ring are of this step, and may show an episode's end."""
        if job.order.phase not in (Phase.STEP, Phase.ROLLOUT) or not self.same_step:
            return ()
        if not outcome.lost and not (job.order.is_collective and outcome.needs_new_process):
            return [x.env for x in outcome.failures if x.phase is Phase.RESET]
        first = outcome.failures[0]
        return envs if first.in_call and first.phase in (Phase.STEP, Phase.RESET) else ()

    def _with_ending(self, env: int, build: Build, true_ending: list[Any] | None) -> Build:
        if true_ending is None and env in self.ledger.owed:
            before = self.ledger.owed[env]
            return dataclasses.replace(build, ending=before.ending, rows_over=before.rows_over)
        if (truncation := self.ledger.truncation(env)) is None:
            return build
        ending, over = true_ending or truncation[0], truncation[1]
        if build.failure is not None:
            ending = [(*result, _with_failure(info, build.failure)) for *result, info in ending]
        return dataclasses.replace(build, ending=self.seal(ending), rows_over=tuple(over))


def _with_failure(info: dict[Any, Any], failure: str) -> dict[Any, Any]:
    remark = info.get("failure")
    return {**info, "failure": f"{failure} {remark}" if isinstance(remark, str) else failure}

"""Deciding whether a failure is raised or the envs are rebuilt. The scheduler acts on the decision.

A restart sends the failed job again, to the envs that didn't finish it, together with their builds.
So only a caller that was waiting for the job has to wait for the restart.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Sequence

from shmvec._engine.ledger import Ledger
from shmvec._engine.wording import outgrown, summary
from shmvec._types import EnvStep, Info
from shmvec._wire.counters import Phase
from shmvec._wire.jobs import Cause, Job, Order, Outcome
from shmvec._wire.messages import Build, History
from shmvec._wire.serial import Parcel
from shmvec.errors import EnvError, EnvTimeoutError, ShmVecError, WorkerDiedError
from shmvec.options import _Options

RESTART_WINDOW = 3600.0


@dataclasses.dataclass
class Decision:
    """What the scheduler must do about a failed job."""

    error: ShmVecError | None = None
    """The error to raise. The vector env then needs a reset."""
    retry: Job | None = None
    answers: dict[int, ShmVecError] = dataclasses.field(default_factory=dict)
    """The errors that stand in for the results of failed calls, by env."""
    abandoned: Order | None = None
    """An order that Ctrl-C has left without a result. It is dropped without an error."""
    histories: dict[int, History] = dataclasses.field(default_factory=dict)
    logs: list[tuple[int, str]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Recovery:
    """Turns a failed job into a `Decision`, and changes no state of the engine."""

    ledger: Ledger
    options: _Options
    same_step: bool
    seal: Callable[[object], Parcel]

    def decide(
        self, job: Job, block: range, outcome: Outcome, errors: dict[int, ShmVecError], now: float
    ) -> Decision:
        """Decide what follows a failed job. `errors` has the exception for each failed env."""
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
            return self._rebuild_for_reset(job, block)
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

    def _rebuild_for_reset(self, job: Job, block: range) -> Decision:
        """Rebuild a block whose worker was already gone when all envs were reset.

        The reset starts new episodes, so the old ones need no ending.
        """
        pairs = {env: self.ledger.histories[env].next_build() for env in block}
        builds = {env: build for env, (_, build) in pairs.items()}
        histories = {env: history for env, (history, _) in pairs.items()}
        return Decision(retry=job._replace(builds=builds, fresh=True), histories=histories)

    def _survives(
        self, job: Job, env: int, error: ShmVecError, now: float, decision: Decision
    ) -> bool:
        """Return whether the env may be restarted, and count this failure in its history.

        An error about a shape or a pickle would only recur, so it is never restarted. A failure
        stops counting after `RESTART_WINDOW` seconds, unless the env has taken no step since.
        """
        is_restartable = isinstance(error, EnvError | WorkerDiedError | EnvTimeoutError)
        if isinstance(error, EnvError) and error.phase == Phase.ROLLOUT.label:
            return False  # The policy raised this, so a new env would not help.
        if not (self.options.restarts and is_restartable) or job.order.phase is Phase.START:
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
        """Add the job that rebuilds the envs and finishes the failed job to the decision."""
        envs = outcome.unfinished(job.order.envs_in(block))
        first = outcome.failures[0]
        if job.order.is_collective and outcome.needs_new_process:
            envs = list(block)  # No env can finish its current step without the worker.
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
            failure: str | None = reason
            if env in errors:
                failure = summary(errors[env])
            elif env in outgrew:
                failure = None  # Its episode had ended, so the env has lost nothing.
            history = decision.histories.get(env, self.ledger.histories[env])
            history = history._replace(restarts=history.restarts + 1)
            decision.histories[env], build = history.next_build()
            # If only a spare was lost, the playing copy has still replied.
            replied = not outcome.lost or outcome.reply is not None
            ending = self.ledger.true_ending(env, replied=replied) if env in ended else None
            force_seed = env in culprits and job.order.phase is Phase.RESET
            build = dataclasses.replace(build, failure=failure, force_seed=force_seed)
            builds[env] = self._with_ending(env, build, ending)
        if job.order.phase is Phase.CALL and outcome.lost and first.in_call:
            # The call may have killed the worker, so answer it with the error and don't repeat it.
            blamed = [first.env] if first.env in envs else envs
            decision.answers = dict.fromkeys(blamed, errors[first.env])
            envs = [env for env in envs if env not in blamed]
        rest = job.order.rest(envs, outcome)
        decision.retry = job._replace(order=rest, builds=builds, fresh=outcome.needs_new_process)

    def _ended(self, job: Job, envs: list[int], outcome: Outcome) -> Sequence[int]:
        """Return the envs whose marks in the ring come from this step, and may show an ending."""
        if job.order.phase not in (Phase.STEP, Phase.ROLLOUT) or not self.same_step:
            return ()
        if not outcome.lost and not (job.order.is_collective and outcome.needs_new_process):
            return [x.env for x in outcome.failures if x.phase is Phase.RESET]
        first = outcome.failures[0]
        return envs if first.in_call and first.phase in (Phase.STEP, Phase.RESET) else ()

    def _with_ending(self, env: int, build: Build, true_ending: list[EnvStep] | None) -> Build:
        """Add the step results with which the new env must end the old env's episode."""
        if true_ending is None and env in self.ledger.owed:
            before = self.ledger.owed[env]
            return dataclasses.replace(build, ending=before.ending, rows_over=before.rows_over)
        if (truncation := self.ledger.truncation(env)) is None:
            return build
        cut_off, over = truncation
        ending = true_ending or cut_off
        if build.failure is not None:
            ending = [(*x[:4], _with_failure(x[4], build.failure)) for x in ending]
        return dataclasses.replace(build, ending=self.seal(ending), rows_over=tuple(over))


def _with_failure(info: Info, failure: str) -> Info:
    remark = info.get("failure")
    return {**info, "failure": f"{failure} {remark}" if isinstance(remark, str) else failure}

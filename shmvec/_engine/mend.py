"""What happens when a local worker fails: the failure is raised, or its envs are rebuilt.

A restart is the failed job sent again, narrowed to the envs that didn't finish it, together with
their builds. So nothing waits for it that wouldn't have waited for the job.
"""

from __future__ import annotations

from collections.abc import Callable

from gymnasium.vector import AutoresetMode

from shmvec._engine import failure_files
from shmvec._engine.crew import LOG, Crew, summary
from shmvec._engine.diagnosis import Diagnosis
from shmvec._engine.job import Job
from shmvec._engine.worker import Worker, stop
from shmvec._transport.messages import Build, Fault, Phase
from shmvec.errors import ShmVecError


class Mender:
    def __init__(
        self,
        crew: Crew,
        diagnosis: Diagnosis,
        resend: Callable[[Worker, Job, dict[int, Build]], None],
    ) -> None:
        self._crew, self._diagnosis, self._resend = crew, diagnosis, resend
        self.cancelling = False

    def on_faults(self, worker: Worker, job: Job, faults: list[Fault]) -> None:
        """Envs raised, or the worker has outgrown its limit. Its other envs are fine."""
        errors = {x.env: self._diagnosis.fault(worker, x) for x in faults if x.error is not None}
        envs, unbuilt = job.envs_in(worker.envs), any(x.phase is Phase.START for x in faults)
        failed = envs if unbuilt else [fault.env for fault in faults]
        self._crew.finish(job, [env for env in envs if env not in failed])
        if job.phase is Phase.CALL and not unbuilt:
            self._crew.answers.update(errors)
            self._crew.ready.update(dict.fromkeys(failed if job.pooled else ()))
            worker.job = None
            return
        replace = unbuilt or len(errors) < len(faults)
        if not self._all_survive(worker, job, list(errors.values()), replace):
            return
        if replace:
            stop([worker])
        if errors:
            reason = summary(next(iter(errors.values())))
        else:
            reason = (
                "The worker outgrew max_worker_memory "
                f"({self._crew.plan.options.max_worker_memory:,.0f} bytes)."
            )
            LOG.info(
                "replacing the worker of env %d. %s", self._crew.plan.first_env + failed[0], reason
            )
        reasons = {env: None if env in failed and not errors else reason for env in worker.envs}
        reasons.update({env: summary(error) for env, error in errors.items()})
        ended = [x.env for x in faults if x.phase is Phase.RESET and self._resets_in_step(job)]
        builds = {
            env: self._crew.recovery.rebuild(env, reasons[env], ended=env in ended)
            for env in (worker.envs if replace else failed)
        }
        self._retry(worker, job.narrowed(failed), builds, list(errors))

    def on_loss(self, worker: Worker, job: Job, error: ShmVecError) -> None:
        """The worker died or hung, and all its envs go with it."""
        worker.kill()
        activity = worker.channel.activity()
        if not self._all_survive(worker, job, [error], replace=True):
            return
        envs = job.envs_in(worker.envs)
        stepped = self._resets_in_step(job) and activity and activity[1] is not Phase.START
        reason = summary(error)
        builds = {
            env: self._crew.recovery.rebuild(
                env, reason, ended=bool(stepped and env in envs), whole=False
            )
            for env in worker.envs
        }
        if job.phase is Phase.CALL and activity:  # The call itself may be to blame.
            blamed = [env for env in envs if env == self._crew.culprit(error)] or envs
            self._crew.answers.update(dict.fromkeys(blamed, error))
            self._crew.ready.update(dict.fromkeys(blamed if job.pooled else ()))
            envs = [env for env in envs if env not in blamed]
        self._retry(
            worker, job.narrowed(envs), builds, [self._crew.culprit(error)] if activity else []
        )

    def _resets_in_step(self, job: Job) -> bool:
        return (
            job.phase is Phase.STEP and self._crew.plan.setup.autoreset is AutoresetMode.SAME_STEP
        )

    def _all_survive(
        self, worker: Worker, job: Job, errors: list[ShmVecError], replace: bool
    ) -> bool:
        """Raise the first failure that a restart may not mend; during `cancel`, only say so."""
        for error in errors:
            failure_files.write(self._crew.plan, worker, error)
        fatal = (
            error for error in errors if self.cancelling or not self._crew.survives(job, error)
        )
        error_to_raise = next(fatal, None)
        if error_to_raise is None and not self.cancelling:
            return True
        if replace and job.phase is not Phase.START:
            stop([worker])
        worker.job = None
        if self.cancelling:
            LOG.info("a failure in a step that a reset had cancelled: %s", error_to_raise)
            return False
        assert error_to_raise is not None
        raise error_to_raise

    def _retry(
        self, worker: Worker, job: Job, builds: dict[int, Build], culprits: list[int]
    ) -> None:
        for env in culprits:
            builds[env].force_seed = job.phase is Phase.RESET
        self._resend(worker, job, builds)

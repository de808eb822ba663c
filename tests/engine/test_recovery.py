"""The rules that say what a failure leads to. No process is involved."""

import numpy as np
import pytest

from shmvec import EnvError, SpaceMismatchError
from shmvec._engine import wording
from shmvec._engine.batch import Results
from shmvec._engine.ledger import Ledger
from shmvec._engine.recovery import RESTART_WINDOW, Recovery
from shmvec._wire.counters import Phase
from shmvec._wire.jobs import Cause, Failure, Job, Outcome
from shmvec._wire.messages import Reply
from shmvec._wire.ring import TERMINATED
from shmvec._wire.serial import Parcel
from shmvec._worker.orders import CallEach, Reset, Start, Step
from shmvec.options import _Options
from tests.memory.test_buffers import ring_of

BLOCK, STEP = range(3), Job(Step())


class Case:
    """Three envs in one worker, whose last good observations are their indices."""

    def __init__(self, on_failure="restart", **options):
        self.options = _Options(on_failure=on_failure, max_worker_memory=1, **options)
        self.ring, self.ledger = ring_of(), Ledger(3, keeps_rows=True)
        self.ledger.attach(Results(self.ring, reward_vectors=False))
        self.ring.slots[0][0][:] = np.arange(3)[:, None]
        self.ledger.keep_rows(BLOCK, 0)

    def decide(self, job, cause, phase=None, now=0.0, **facts):
        facts = {"in_call": True, "error": EnvError("no"), "seconds": 1, "steps": now, **facts}
        failure = Failure(cause, 1, job.order.phase if phase is None else phase, BLOCK, **facts)
        lost = cause in (Cause.DIED, Cause.HUNG, Cause.GONE)
        errors = {} if cause is Cause.OUTGROWN else {1: wording.error_for(failure, self.options)}
        recovery, before = (
            Recovery(self.ledger, self.options, True, Parcel),
            {**self.ledger.histories},
        )
        decision = recovery.decide(job, BLOCK, Outcome(Reply(), [failure], lost), errors, now)
        assert self.ledger.histories == before
        self.ledger.histories.update(decision.histories)
        return decision


def ending(decision, env):
    [(obs, *rest, info)] = decision.retry.builds[env].ending.open("")
    return obs[0], *rest, "failure" in info


@pytest.mark.parametrize("cause", [Cause.RAISED, Cause.DIED, Cause.HUNG])
def test_without_restarts_a_failure_is_raised(cause):
    decision = Case("raise").decide(STEP, cause)
    assert decision.error.env_index == 1 and decision.retry is None


def test_an_exception_rebuilds_that_env_in_its_process():
    decision = Case().decide(STEP, Cause.RAISED)
    assert (decision.retry.order.envs, list(decision.retry.builds)) == ([1], [1])
    assert not decision.retry.fresh and ending(decision, 1) == (1, 0, False, True, True)


def test_a_death_rebuilds_the_block_and_repeats_only_the_jobs_envs():
    decision = Case().decide(Job(Step(envs=[1, 2])), Cause.DIED)
    assert decision.retry.fresh and decision.retry.order.envs == [1, 2]
    assert [ending(decision, env)[0] for env in BLOCK] == [0, 1, 2]


@pytest.mark.parametrize("in_call", [True, False])
def test_an_end_in_the_ring_counts_only_if_the_worker_had_begun_this_step(in_call):
    case = Case()
    case.ring.marks[0], case.ring.rewards[0], case.ring.final[0][0] = TERMINATED, 7, 9
    decision = case.decide(STEP, Cause.DIED, in_call=in_call)
    assert ending(decision, 0)[:4] == ((9, 7, True, False) if in_call else (0, 0, False, True))


def test_outgrowing_is_no_failure_of_the_env_whose_episode_ended():
    case = Case("raise")
    case.ring.marks[1] = TERMINATED
    decision = case.decide(STEP, Cause.OUTGROWN, Phase.RESET)
    assert decision.retry.fresh and not ending(decision, 1)[-1] and ending(decision, 0)[-1]


def test_what_would_only_recur_is_raised():
    assert Case().decide(STEP, Cause.RAISED, error=SpaceMismatchError("no")).error
    assert Case().decide(Job(Start()), Cause.RAISED).error


def test_failures_expire_unless_no_step_lies_between_them():
    case, times = Case(max_restarts=1), [t * 2 * RESTART_WINDOW for t in range(3)]
    assert not any(case.decide(STEP, Cause.DIED, now=t).error for t in times)
    assert "max_restarts" in str(case.decide(STEP, Cause.DIED, now=9e9, steps=times[-1]).error)


def test_a_call_that_raises_fails_alone_and_one_that_crashes_is_not_repeated():
    call = Job(CallEach(envs=[0, 1], by_env={0: None, 1: None}))
    decision = Case().decide(call, Cause.RAISED)
    assert list(decision.answers) == [1] and decision.retry is decision.error is None
    decision = Case().decide(call, Cause.DIED)
    assert list(decision.answers) == [1] and decision.retry.order.envs == [0]


def test_a_reset_of_all_replaces_a_worker_that_had_gone_and_voids_earlier_failures():
    decision = Case("raise").decide(
        Job(Reset(cancels_earlier=True)), Cause.GONE, in_call=False, seconds=None
    )
    assert decision.retry.fresh and not any(x.ending for x in decision.retry.builds.values())
    decision = Case("raise").decide(STEP._replace(is_cancelled=True), Cause.DIED)
    assert decision.error is decision.retry is None


def test_the_env_that_failed_in_a_reset_gets_another_seed():
    builds = Case().decide(Job(Reset()), Cause.DIED).retry.builds
    assert [build.force_seed for build in builds.values()] == [False, True, False]

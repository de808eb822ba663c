"""The scheduler over real workers: small cases, then random calls, faults and interrupts."""

import contextlib
import functools
import logging
import os
import signal

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import shmvec
from tests import envs
from tests.envs import CRASH, RAISE, Echo
from tests.helpers import examples, is_gone, wait_until
from tests.interrupts import FOLDER, interrupt_at

COUNT = 4
SCHEDULING = (
    f"{FOLDER}/_engine/scheduler",
    f"{FOLDER}/_engine/runners",
    f"{FOLDER}/_engine/ledger",
)


def test_jobs_that_wait_for_one_worker_go_in_one_request(tmp_path):
    fault = functools.partial(envs.wait_for, tmp_path / "go")
    with shmvec.ShmEnvPool(envs.counters(culprit=0, fault=fault), workers=1) as pool:
        pool.reset()
        for env in (0, 3, 1):
            pool.send([0], [env])
        [queue] = pool._engine.session.scheduler._queues.values()
        assert [job.order.envs for job in queue] == [[0], [3, 1]]
        (tmp_path / "go").touch()
        assert pool.recv()[4]["env_id"].tolist() == [0, 3, 1]


def test_a_reset_of_all_voids_what_is_in_flight_and_its_failures():
    with shmvec.ShmEnvPool([Echo] * COUNT, 2, workers=2) as pool:
        pool.reset(), pool.recv()
        pool.send([CRASH, 7, RAISE, 7])
        pool.async_reset()
        assert not pool.recv()[0].any() and not pool.recv()[0].any()


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"on_failure": "restart"}, {"max_concurrency": 1}])
def test_a_step_is_sent_to_all_or_to_none_at_every_bytecode(options):
    with shmvec.ShmVectorEnv([Echo] * COUNT, workers=2, **options) as env:
        env.reset()
        last, outcomes = env.step([5] * COUNT)[0][0, 0], set()
        for at in range(0, 10_000, 5 if options else 1):
            with interrupt_at(at) as came:
                env.step(np.full(COUNT, 10 + 2 * at))
            obs = env.step(np.full(COUNT, 11 + 2 * at))[0]
            assert obs.tolist() in ([[11 + 2 * at, x]] * COUNT for x in (last, 10 + 2 * at)), came
            outcomes.add(obs[0, 1] == last)
            last = obs[0, 0]
            if not came:
                break
    assert outcomes == {True, False}


INTERRUPTS = st.none() | st.integers(0, 400) | st.integers(0, 3000)


class AgainstAModel(RuleBasedStateMachine):
    """A pool that restarts. The model is each env's last action, and the action in flight."""

    @initialize(workers=st.integers(1, 3), batch_size=st.sampled_from([1, 2, COUNT]))
    def start(self, workers, batch_size):
        logging.getLogger("shmvec").setLevel(logging.ERROR)
        options = {"on_failure": "restart", "max_restarts": 999, "autoreset_mode": "SameStep"}
        self.pool = shmvec.ShmEnvPool([Echo] * COUNT, batch_size, workers=workers, **options)
        self.blocks = [worker["envs"] for worker in self.pool.stats()["workers"]]
        self.clock, self.at_risk = 10, set()
        self.reset(None)

    @contextlib.contextmanager
    def interrupted(self, at):
        with contextlib.nullcontext([]) if at is None else interrupt_at(at, SCHEDULING) as came:
            yield came

    @rule(at=INTERRUPTS)
    def reset(self, at):
        with self.interrupted(at) as came:
            self.pool.async_reset()
        if came:
            self.pool.async_reset()
        self.in_flight, self.last = dict.fromkeys(range(COUNT), 0), [0] * COUNT

    @precondition(lambda self: len(self.in_flight) < COUNT)
    @rule(data=st.data(), fault=st.sampled_from([None] * 4 + [RAISE, CRASH]), at=INTERRUPTS)
    def send(self, data, fault, at):
        idle = sorted(set(range(COUNT)) - self.in_flight.keys())
        chosen = data.draw(st.lists(st.sampled_from(idle), min_size=1, unique=True))
        self.clock += COUNT
        actions = [fault or self.clock, *range(self.clock + 1, self.clock + len(chosen))]
        if fault == CRASH:
            self.at_risk.update(*(block for block in self.blocks if chosen[0] in block))
        with self.interrupted(at) as came:
            self.pool.send(actions, chosen)
        if came:
            try:
                self.pool.send(actions, chosen)
            except shmvec.ShmVecError as error:
                assert "twice" in str(error)
        self.in_flight.update(zip(chosen, actions, strict=True))

    @precondition(lambda self: len(self.in_flight) >= max(self.pool.batch_size % COUNT, 1))
    @rule(at=INTERRUPTS)
    def recv(self, at):
        with self.interrupted(at) as came:
            result = self.pool.recv(20)
        obs, _, _, truncated, info = self.pool.recv(20) if came else result
        ids = info["env_id"].tolist()
        assert self.pool.batch_size < COUNT or ids == list(self.in_flight)
        for i, env in enumerate(ids):
            action = self.in_flight.pop(env)
            if truncated[i]:
                assert action == RAISE or env in self.at_risk
                assert info["final_obs"][i][0] == self.last[env] and not obs[i].any()
            else:
                assert obs[i].tolist() == [action, self.last[env]] and action not in (RAISE, CRASH)
                assert not action or info["text"][i] == str(action)
            self.last[env] = obs[i, 0]

    @rule(at=INTERRUPTS)
    def call(self, at):
        self.clock += 1
        with contextlib.suppress(shmvec.WorkerDiedError), self.interrupted(at):
            self.pool.set_attr("mark", self.clock)
        self.pool.set_attr("mark", -self.clock)
        assert self.pool.get_attr("mark") == (-self.clock,) * COUNT

    @rule(which=st.integers(0, 2))
    def kill(self, which):
        self.pool.get_attr("metadata")  # So that every worker has started.
        worker = self.pool.stats()["workers"][which % len(self.blocks)]
        os.kill(worker["pid"], signal.SIGKILL)
        assert wait_until(lambda: is_gone(worker["pid"]))
        self.at_risk.update(worker["envs"])

    def teardown(self):
        logging.getLogger("shmvec").setLevel(logging.NOTSET)
        if hasattr(self, "pool"):
            self.pool.close()


TestAgainstAModel = pytest.mark.long(AgainstAModel.TestCase)
TestAgainstAModel.settings = settings(max_examples=examples(25), stateful_step_count=30)

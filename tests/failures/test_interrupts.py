"""An interrupt at any instant of any call. tests/engine has more of the scheduler's own."""

import gc
import itertools

import numpy as np
import psutil
import pytest

import shmvec
from tests import envs
from tests.engine.test_scheduler import COUNT
from tests.envs import Echo
from tests.helpers import no_semaphore_stays, wait_until, workers_left
from tests.interrupts import FOLDER, interrupt_at


def instants(stride, action, where=FOLDER):
    """Run `action` with an interrupt ever later, until it gets through. Yield after each."""
    for at in itertools.count(0, stride):
        with interrupt_at(at, where) as came:
            action()
        yield came
        if not came:
            return


@pytest.mark.parametrize("call", ["reset", "step", "call", "set_attr"])
def test_the_next_call_works_and_is_not_answered_late(face, call):
    driver = face(envs.counters(2, length=10**9), workers=2)
    first = driver.reset().copy()
    arguments = {"call": ["method"], "set_attr": ["mark", 1]}.get(call, [])
    for came in instants(17, lambda: getattr(driver, call)(*arguments)):
        assert driver.call("run", lambda env: -env.index) == [0, -1], came
        np.testing.assert_array_equal(driver.reset(), first, str(came))
        assert driver.step().obs[:, 1].tolist() == [1, 1], came


@pytest.mark.parametrize("make", [shmvec.ShmVectorEnv, shmvec.ShmVecEnv])
def test_a_wait_that_is_interrupted_can_be_repeated(make):
    with make([Echo] * COUNT, workers=2) as env:
        env.reset()
        env.step_async(np.full(COUNT, 10))
        env.step_wait()
        for at in itertools.count():
            env.step_async(np.full(COUNT, 11 + at))
            with interrupt_at(at) as came:
                obs = env.step_wait()[0]
            obs = env.step_wait()[0] if came else obs
            assert (obs[:, 0] == 11 + at).all(), came
            if not came:
                break


@pytest.mark.long
@pytest.mark.linux
@pytest.mark.parametrize("context", [None, "fork"])
def test_an_interrupted_construction_leaves_no_worker(context):
    def build():
        built.append(shmvec.ShmVectorEnv(envs.counters(2), context=context))

    built = []
    build()
    files = "_engine", "_os/posix/launch"
    where = tuple(f"{FOLDER}/{x}" for x in files)
    for came in instants(101, build, where):
        while built:
            built.pop().close()
        if workers_left(psutil.Process()):
            gc.collect()  # The interrupt may have come as a whole env was being returned.
        assert wait_until(lambda: not workers_left(psutil.Process()), 5), came
    assert no_semaphore_stays()


@pytest.mark.long
def test_a_second_close_finishes_one_that_was_interrupted():
    for at in range(0, 500, 17):
        env = shmvec.ShmVectorEnv(envs.counters(2))
        processes = env.processes
        with interrupt_at(at) as came:
            env.close()
        env.close()
        assert not any(process.is_alive() for process in processes), came

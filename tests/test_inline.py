"""`workers=0`."""

import functools
import os
import signal

import gymnasium
import numpy as np
import pytest

import shmvec
from tests import envs
from tests.helpers import assert_same, handling, run_python, script
from tests.interrupts import interrupt_at


def test_every_face_runs_in_the_trainer_with_equal_results(face):
    inline, apart = face(envs.counters(), workers=0), face(envs.counters())
    assert inline.call("run", lambda env: os.getpid()) == inline.pids() == [os.getpid()] * 4
    assert_same(inline.reset(), apart.reset())
    for _ in range(12):
        assert_same(inline.step(), apart.step())


@pytest.mark.long
def test_compiled_lanes_run_in_the_trainer_with_equal_results():
    def run(**options):
        with shmvec.compiled.make_vec(
            "CartPole-v1", 3, autoreset_mode="SameStep", **options
        ) as env:
            return [env.reset(seed=0), *(env.step([1] * 3) for _ in range(15))], env.stats()

    results, stats = run(workers=0)
    assert_same(results, run()[0])
    assert stats["workers"][0]["pid"] == os.getpid()


def test_an_exception_keeps_its_own_frames_and_can_be_restarted(face):
    driver = face(envs.counters(fault=envs.raise_key_error), workers=0)
    driver.reset()
    with pytest.raises(KeyError) as caught:
        driver.step()
    assert caught.traceback[-1].name == "raise_key_error" and caught.value.__cause__.env_index == 2
    driver = face(envs.counters(fault=envs.raise_key_error), workers=0, on_failure="restart")
    driver.reset()
    assert driver.step().truncated.tolist() == [False, False, True, False]


def test_ctrl_c_in_an_env_is_not_swallowed(face):
    fault = functools.partial(signal.raise_signal, signal.SIGINT)
    driver = face(envs.counters(fault=fault), workers=0, on_failure="restart")
    driver.reset()
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        driver.step()
    driver.reset()
    assert driver.step().obs[:, 1].tolist() == [1] * 4


def test_a_debugger_stops_in_the_env(tmp_path):
    code = """
        import shmvec
        from tests import envs
        class Stops(envs.Counter):
            def step(self, action):
                breakpoint()
                return super().step(action)
        env = shmvec.ShmVectorEnv([Stops], workers=0)
        env.reset()
        print("reward", env.step([2])[1])
    """
    output = run_python(script(tmp_path, code), input="p f'action {action}'\nc\n").stdout
    assert "action 2" in output and "reward [3.]" in output


def test_timeouts_that_were_asked_for_get_one_notice(face, recwarn):
    face(envs.counters(), workers=0, step_timeout=None)
    assert not recwarn
    face(envs.counters(), workers=0, step_timeout=1, reset_timeout=1).reset()
    [notice] = recwarn
    assert "step_timeout, reset_timeout" in str(notice.message)


def test_the_trainers_generators_are_left_alone():
    before = np.random.get_state()[1].copy()
    with shmvec.ShmVectorEnv([lambda: gymnasium.make("CartPole-v1")], workers=0) as env:
        env.reset(seed=1)
    assert_same(np.random.get_state()[1], before)


@pytest.mark.long
def test_an_interrupt_never_loses_the_announcement_of_an_infos_form():
    for at in range(0, 2500, 7):
        with shmvec.ShmVecEnv([envs.Echo], workers=0) as env:
            env.reset()
            with interrupt_at(at) as came:
                env.step([5])
            assert env.step([6])[3][0]["text"] == "6", came

import functools
import os
import signal

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

import shmvec
from benchmarks import soak
from tests import envs
from tests.envs import counters
from tests.helpers import handling, is_gone, wait_until

FAULTS = [envs.raise_key_error, envs.segfault, envs.hang_holding_the_gil]
RESTART = {"on_failure": "restart", "step_timeout": 0.5, "reset_timeout": 0.5}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.same_step
def test_a_lost_episode_ends_truncated_and_the_others_go_on(face, fault):
    driver = face(counters(fault=fault, at=3, packed=True), workers=2, **RESTART)
    driver.reset()
    driver.set_attr("gain", 4)
    driver.step()
    last = driver.step().obs
    good = last.copy()
    last[:] = -1  # The caller's edits don't count.
    step = driver.step()
    lost = [2] if fault is envs.raise_key_error else [2, 3]
    assert np.flatnonzero(step.truncated).tolist() == lost and not step.terminated.any()
    for env in range(4):
        if env in lost:
            np.testing.assert_array_equal(step.final[env], good[env])
            assert "env 2" in step.failure[env] and step.rewards[env] == 0
            assert step.obs[env, 1] == 0 and step.obs[env, 2] != good[env, 2]
        else:
            assert step.obs[env].tolist() == [env, 3, good[env, 2]] and step.failure[env] is None
    assert driver.step().rewards.tolist() == [4] * 4
    assert [x["restarts"] for x in driver.env.stats()["envs"]] == [env in lost for env in range(4)]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.same_step
def test_a_failure_in_autoreset_keeps_the_episodes_true_end(face, fault):
    driver = face(counters(length=2, fault=fault, phase="reset", at=2), **RESTART)
    driver.reset(), driver.step()
    step = driver.step()
    assert step.terminated[2] and step.rewards[2] == 1 and step.final[2][1] == 2
    assert "reset()" in step.failure[2] and step.obs[2, 1] == 0


@pytest.mark.long
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_in_an_explicit_reset_is_survived(face, fault, tmp_path):
    expected = face(counters()).reset()
    driver = face(
        counters(fault=fault, phase="reset", once=tmp_path / "once"), workers=2, **RESTART
    )
    assert (driver.reset() == expected).all(axis=1).tolist() == [True, True, False, True]
    assert not driver.step().truncated.any()


def test_a_worker_killed_while_idle_is_replaced_by_a_call(face):
    driver = face(counters(), workers="per_env", **RESTART)
    driver.reset(), driver.step()
    os.kill(pid := driver.pids()[1], envs.KILL)
    assert wait_until(lambda: is_gone(pid))
    assert driver.call("method") == [0, 1, 2, 3]
    driver.call("run", lambda env: env._info.update(note=1))
    assert driver.call("run", lambda env: env._info["note"]) == [1] * 4
    assert driver.step().truncated.tolist() == [False, True, False, False]


def test_a_call_that_crashes_fails_and_the_env_goes_on(face):
    driver = face(counters(fault=envs.segfault, phase="call"), **RESTART)
    driver.reset()
    with pytest.raises(shmvec.WorkerDiedError, match="env 2"):
        driver.call("method")
    assert driver.step().truncated.tolist() == [False, False, True, False]


@pytest.mark.parametrize("fault", FAULTS[:2])
@pytest.mark.same_step
def test_the_third_failure_is_raised(face, fault):
    driver = face(counters(fault=fault, at="always"), max_restarts=2, **RESTART)
    driver.reset()
    assert driver.step().truncated[2] and driver.step().truncated[2]
    with pytest.raises((KeyError, shmvec.WorkerDiedError)) as caught:
        driver.step()
    assert "max_restarts" in str(caught.value.__cause__ or caught.value)


@pytest.mark.long
def test_a_factory_that_fails_on_restart_is_tried_again(face, tmp_path):
    def factory():
        with open(tmp_path / "builds", "a") as builds:
            builds.write("x")
        if (tmp_path / "builds").read_text() == "xx":
            raise ConnectionError
        return envs.Counter(fault=envs.raise_key_error, once=tmp_path / "once")

    driver = face([factory], **RESTART)
    first = driver.reset()
    np.testing.assert_array_equal(driver.step().final[0], first[0])
    assert (tmp_path / "builds").read_text() == "xxx"


@pytest.mark.parametrize("mode", ["NextStep", "Disabled"])
@pytest.mark.parametrize("fault", FAULTS)
def test_the_other_autoreset_modes_get_their_own_kind_of_ending(mode, fault):
    fns = counters(fault=fault, at=2)
    with shmvec.ShmVectorEnv(fns, autoreset_mode=mode, **RESTART) as env:
        env.reset(seed=0)
        good = env.step([0] * 4)[0]
        obs, _, _, truncated, info = env.step([0] * 4)
        assert truncated.tolist() == info["_failure"].tolist() == [False, False, True, False]
        np.testing.assert_array_equal(obs[2], good[2])
        obs = (
            env.step([0] * 4)[0]
            if mode == "NextStep"
            else env.reset(options={"reset_mask": truncated})[0]
        )
        assert obs[2, 1] == 0 and obs[2, 2] != good[2, 2] and obs[0, 1] >= 2


@pytest.mark.parametrize("fault", FAULTS)
def test_an_episode_that_had_ended_is_not_ended_again(fault):
    fns = counters(length=1, fault=fault, phase="reset", at=2)
    with shmvec.ShmVectorEnv(fns, **RESTART) as env:
        env.reset(), env.step([0] * 4)
        obs, _, terminated, truncated, info = env.step([0] * 4)
        assert not (terminated | truncated).any() and obs[2, 1] == 0 and info["_failure"][2]


@pytest.mark.same_step
def test_a_leaking_worker_is_replaced_between_episodes(face):
    probe = face([envs.Leaky])
    limit = probe.env.stats()["workers"][0]["memory"] + 60e6
    driver = face([envs.Leaky], max_worker_memory=limit)
    driver.reset()
    steps = [driver.step() for _ in range(30)]
    assert [step.terminated[0] for step in steps] == [t % 5 == 4 for t in range(30)]
    assert all(step.rewards[0] == 1 and step.failure[0] is None for step in steps)
    [worker] = driver.env.stats()["workers"]
    assert worker["restarts"] >= 2 and worker["memory"] < limit and worker["steps"] == 30


def test_a_memory_limit_below_a_new_worker_is_refused(face):
    with pytest.raises(ValueError, match="a new worker holds"):
        face(counters(), max_worker_memory=1000)


@pytest.mark.same_step
def test_stats_count_each_env(face):
    driver = face(counters(), workers=2)
    driver.reset()
    for _ in range(7):
        driver.step()
    stats = driver.env.stats()
    assert [x["envs"] for x in stats["workers"]] == [[0, 1], [2, 3]]
    for env in stats["envs"]:
        assert (env["steps"], env["episodes"], env["episode_length"], env["restarts"]) == (
            7,
            2,
            2,
            0,
        )
        assert min(env["step_time"], env["reset_time"], env["memory"]) > 0
    assert driver.pids() == driver.call("run", lambda env: os.getpid())


@pytest.mark.long
def test_learn_goes_on_and_monitor_keeps_its_rows(tmp_path):
    factory = functools.partial(envs.Counter, fault=envs.segfault, at=23)
    options = {"vec_env_cls": shmvec.ShmVecEnv, "vec_env_kwargs": RESTART}
    with make_vec_env(factory, 2, monitor_dir=str(tmp_path), **options) as env:
        model = PPO("MlpPolicy", env, n_steps=64, n_epochs=1).learn(128)
        assert model.num_timesteps == 128 and env.stats()["envs"][0]["restarts"] == 2
    assert sorted(os.listdir(tmp_path)) == ["0.monitor.csv", "1.monitor.csv"]
    header, columns, *rows = (tmp_path / "0.monitor.csv").read_text().splitlines()
    times = [float(row.split(",")[2]) for row in rows]
    assert (
        header[0] == "#"
        and columns == "r,l,t"
        and len(rows) == 4 + 4 + 3
        and times == sorted(times)
    )


@pytest.mark.long
@pytest.mark.linux
@pytest.mark.parametrize("pool", [False, True])
def test_a_short_soak(pool):
    counts = soak.run(faults=25, seed=1, pool=pool)
    assert counts["faults"] >= 25
    assert min(counts["interrupts"], counts["forks"]) > 0
    assert counts["lost episodes"] > 0  # A worker may be lost twice in one step.


@pytest.mark.same_step
def test_a_crash_in_autoreset_keeps_a_final_observation_of_another_dtype(face):
    class Narrow(envs.Counter):
        observation_space = gymnasium.spaces.Box(-9, 9, (3,), np.float32)

    driver = face([lambda: Narrow(length=2, fault=envs.segfault, phase="reset", at=2)], **RESTART)
    driver.reset(), driver.step()
    assert driver.step().final[0][1] == 2


@pytest.mark.linux
def test_a_restart_that_is_interrupted_is_finished_by_the_next_call(face):
    def interrupt(trainer=os.getpid()):  # noqa: B008
        os.kill(trainer, signal.SIGUSR1)
        envs.hang_in_python()

    class SlowToClose(envs.Leaky):
        def close(self):
            if hasattr(self, "hoard") and len(self.hoard) > 5:
                interrupt()

    limit = face([SlowToClose]).env.stats()["workers"][0]["memory"] + 60e6
    driver = face([SlowToClose], max_worker_memory=limit)
    driver.reset()
    with handling(signal.SIGUSR1, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        while True:
            driver.step()
    assert driver.call("method") == [0]
    assert driver.env.stats()["workers"][0]["restarts"] == 1
    assert driver.reset()[0, 1] == 0 and driver.step().obs[0, 1] == 1


def test_a_partial_reset_after_a_death_keeps_the_agent_mask():
    fns = [functools.partial(envs.Solo, factory) for factory in counters(2)]
    with shmvec.multiagent.ShmMultiAgentEnv(fns, **RESTART) as env:
        env.reset(), env.step([0, 0])
        os.kill(env.stats()["envs"][1]["pid"], envs.KILL)
        obs, info = env.reset(options={"reset_mask": np.array([True, False])})
        assert obs[:, 1].tolist() == [0, 1] and info["agent_mask"].all()
        assert env.step([0, 0])[3].tolist() == [False, True]

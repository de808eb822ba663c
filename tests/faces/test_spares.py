"""`spare_envs`."""

import functools
import os

import gymnasium
import numpy as np
import pytest
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env

import shmvec
from tests import envs
from tests.helpers import assert_same, is_gone, wait_until


class Named(envs.Counter):
    """Observes which copy it is, and the gain that it had at its reset."""

    def __init__(self, only=None, **keywords):
        mine = only is None or shmvec.env_index() == only
        super().__init__(shmvec.env_index(), 3, **(keywords if mine else {}))

    def reset(self, **keywords):
        obs, info = super().reset(**keywords)
        obs[2] += self.gain
        return obs, info


def play(driver, steps=14):
    driver.reset(3)
    return [driver.step() for _ in range(steps)]


def test_copies_take_turns_and_a_seeded_run_repeats(face):
    driver = face([Named] * 2, spare_envs=2)
    steps = play(driver)
    for t, step in enumerate(steps, 1):
        assert step.obs[:, :2].tolist() == [[i + t // 3 % 3 * 2, t % 3] for i in range(2)]
        assert (step.terminated | step.truncated).tolist() == [t % 3 == 0] * 2
        if t % 3 == 0:
            assert step.final[1][:2].tolist() == [1 + (t - 1) // 3 % 3 * 2, 3]
    assert len({step.obs[0, 2] for step in steps}) == 5
    assert_same([x.obs[:, 1:] for x in play(driver)], [x.obs[:, 1:] for x in steps])
    assert [env["steps"] for env in driver.env.stats()["envs"]] == [28, 28]


def test_next_step_mode_returns_the_spares_reset_in_place_of_a_step():
    with shmvec.ShmVectorEnv([Named], spare_envs=1) as env:
        env.reset(seed=0)
        rows = [env.step([0])[0][0, :2].tolist() for _ in range(3)]
        assert env.get_attr("index") == (0,)
        rows += env.rollout(envs.by_rule, 4).obs[1:, 0, :2].tolist()
        rows += [env.step([0])[0][0, :2].tolist() for _ in range(5)]
    assert [t for _, t in rows] == [1, 2, 3, 0] * 3
    assert [copy for copy, _ in rows] == [0] * 7 + [1] * 4 + [0]


def test_nobody_waits_for_a_reset(face, tmp_path):
    wait = functools.partial(envs.wait_for, tmp_path / "go")
    driver = face([functools.partial(Named, 0, fault=wait, phase="reset", at=2)], spare_envs=1)
    assert play(driver, 5)[-1].obs[0, :2].tolist() == [1, 2]
    (tmp_path / "go").touch()
    assert driver.step().obs[0, :2].tolist() == [0, 0]


def test_set_attr_reaches_a_spare_before_its_reset(face):
    driver = face([Named], spare_envs=1)
    driver.reset()
    driver.set_attr("gain", 50)
    steps = [driver.step() for _ in range(7)]
    assert [step.rewards[0] for step in steps] == [50] * 7
    assert [int(step.obs[0, 2]) for step in steps] == [1, 1] + [50] * 5


@pytest.mark.parametrize("fault", [envs.raise_key_error, envs.segfault, envs.hang_in_python])
def test_a_spares_failure_is_that_of_the_reset_it_was_to_make(face, fault, tmp_path):
    def make(once, **options):
        factory = functools.partial(Named, 1, fault=fault, phase="reset", at=2, once=once)
        return face([factory], spare_envs=1, reset_timeout=1, **options)

    driver = make(tmp_path / "a")
    play(driver, 8)
    with pytest.raises((KeyError, shmvec.ShmVecError)) as caught:
        driver.step()
    error = caught.value.__cause__ or caught.value
    assert (error.env_index, error.phase) == (0, "reset")
    assert [step.obs[0, 1] for step in play(driver, 7)] == [1, 2, 0, 1, 2, 0, 1]

    steps = play(make(tmp_path / "b", on_failure="restart"))
    assert [step.obs[0, 1] for step in steps] == [t % 3 for t in range(1, 15)]
    assert [t for t, step in enumerate(steps, 1) if step.failure[0]] == [9]
    assert steps[8].terminated[0] and steps[8].final[0][1] == 3


def test_copies_that_are_killed_are_replaced(face):
    driver = face([Named], spare_envs=1, on_failure="restart")
    play(driver, 1)
    for process in driver.env.processes:
        os.kill(process.pid, envs.KILL)
        assert wait_until(functools.partial(is_gone, process.pid))
    steps = [driver.step() for _ in range(9)]
    assert not any(step.failure[0] for step in steps[1:])
    assert sum(bool(step.terminated[0] | step.truncated[0]) for step in steps) == 3


@pytest.mark.long
def test_a_spare_that_outgrows_its_memory_fails_no_masked_reset():
    with shmvec.ShmVectorEnv([envs.Leaky] * 2, spare_envs=1, max_worker_memory=150e6) as env:
        env.reset(seed=0)
        for step in range(120):
            assert "failure" not in env.step([0, 0])[4]
            if step % 7 == 0:
                assert (
                    "failure" not in env.reset(options={"reset_mask": np.array([True, False])})[1]
                )


def test_a_set_attr_at_every_step_costs_two_resets_an_episode():
    class Counting(Named):
        resets = 0

        def reset(self, **keywords):
            self.resets += 1
            self.length = 10
            return super().reset(**keywords)

    with shmvec.ShmVectorEnv([Counting], spare_envs=1, autoreset_mode="SameStep") as env:
        env.reset()
        for gain in range(10):
            env.set_attr("gain", gain)
            obs = env.step([0])[0]
        assert int(obs[0, 2]) == 9 and env.get_attr("resets") == (3,)


def test_sac_trains_and_monitor_loses_no_row(tmp_path):
    factory = functools.partial(gymnasium.make, "Pendulum-v1", max_episode_steps=5)
    keywords = {"vec_env_cls": shmvec.ShmVecEnv, "vec_env_kwargs": {"spare_envs": 1}}
    with make_vec_env(factory, 2, monitor_dir=str(tmp_path), **keywords) as env:
        model = SAC("MlpPolicy", env, policy_kwargs={"net_arch": [8]}).learn(120)
    rows = [np.loadtxt(file, delimiter=",", skiprows=2) for file in tmp_path.iterdir()]
    assert [len(own) for own in rows] == [12, 12]
    returns = sorted(episode["r"] for episode in model.ep_info_buffer)
    np.testing.assert_allclose(sorted(np.concatenate(rows)[:, 0]), returns)


def test_what_cant_have_spares_is_refused():
    with pytest.raises(ValueError, match="leave workers out"):
        shmvec.ShmVectorEnv([Named], spare_envs=1, workers=0)
    with pytest.raises(ValueError, match="disabled"):
        shmvec.ShmVectorEnv([Named], spare_envs=1, autoreset_mode="Disabled")


@pytest.mark.parametrize("workers", [0, 1, "per_env"])
def test_env_index_works_in_factories_and_calls_alone(face, workers):
    driver = face([Named] * 3, workers=workers)
    assert driver.reset()[:, 0].tolist() == [0, 1, 2]
    assert driver.call("run", lambda _: shmvec.env_index()) == [0, 1, 2]
    with pytest.raises(shmvec.ShmVecError, match="only in a factory"):
        shmvec.env_index()

"""What the classes that shmvec replaces can do, and limits that it states."""

import functools
import itertools
import random
import resource
import time

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

import shmvec
from tests import envs
from tests.envs import Echo
from tests.helpers import assert_same, run_python, script

MODES = ["NextStep", "SameStep", "Disabled"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("workers", [0, 2, "per_env"])
def test_a_pool_whose_batch_is_all_answers_in_the_order_sent(workers, mode):
    with shmvec.ShmEnvPool([Echo] * 5, workers=workers, autoreset_mode=mode) as pool:
        assert pool.reset()[1]["env_id"].tolist() == [0, 1, 2, 3, 4]
        for ids in ([4, 0, 2], None, [3], [1, 4, 3, 0, 2]):
            actions = 10 + np.array(ids or range(5))
            obs, *_, info = pool.step(actions, ids)
            assert obs[:, 0].tolist() == actions.tolist() == (10 + info["env_id"]).tolist()
        assert pool.reset(env_id=[3, 1])[1]["env_id"].tolist() == [3, 1]
        mask = np.arange(5) == 2
        assert pool.reset(options={"reset_mask": mask})[1]["env_id"].tolist() == [2]
        assert pool.step([9] * 5)[0][:, 1].tolist() == [10, 0, 0, 0, 14]


class Objectives(envs.Counter):
    reward_space = gymnasium.spaces.Box(-9, 9, (2,))

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, np.array([reward, -self.index]), *rest


@pytest.mark.parametrize("make", [shmvec.ShmVectorEnv, shmvec.ShmEnvPool])
@pytest.mark.parametrize("mode", MODES)
def test_an_env_with_a_reward_space_gets_vector_rewards(make, mode):
    with make([functools.partial(Objectives, i, 1) for i in range(2)], autoreset_mode=mode) as env:
        env.reset()
        assert env.step([0, 1])[1].tolist() == [[1, 0], [2, -1]]
        assert env.step([0, 0])[1].tolist() == (
            [[0, 0]] * 2 if mode == MODES[0] else [[1, 0], [1, -1]]
        )


def test_a_wrapper_that_makes_one_number_of_them_gets_numbers():
    class Summed(gymnasium.Wrapper):
        def step(self, action):
            obs, reward, *rest = self.env.step(action)
            return obs, reward.sum(), *rest

    with shmvec.ShmVecEnv([lambda: Summed(Objectives(1))]) as env:
        env.reset()
        assert [env.step([action])[1].tolist() for action in (0, 2)] == [[0], [2]]


@pytest.mark.long
def test_make_vec_makes_the_same_env_from_its_spec_and_from_gymnasiums():
    keywords = {"max_episode_steps": 2, "autoreset_mode": "SameStep", "workers": 1, "g": 3.0}
    with shmvec.make_vec("Pendulum-v1", 3, **keywords) as env, shmvec.make_vec(env.spec) as again:
        assert again.autoreset_mode is env.autoreset_mode and len(again.processes) == 1
        assert again.get_attr("_max_episode_steps") == (2,) * 3 and again.spec == env.spec
        gymnasium.make_vec(env.spec).close()
    theirs = gymnasium.make_vec("Pendulum-v1", 2, "sync", disable_env_checker=True, g=3.0)
    with shmvec.make_vec(theirs.spec) as env:
        assert env.get_attr("g") == (3.0, 3.0)


@pytest.mark.parametrize(
    "values", [[0, 2.5], [True, 5], [np.int8(1), 300], [np.zeros(2, int), np.full(2, 0.5)]]
)
@pytest.mark.parametrize("done", [False, True])
def test_an_info_column_is_widened_for_a_value_that_it_would_change(values, done):
    with shmvec.ShmVectorEnv([envs.Scripted] * 2, autoreset_mode="SameStep") as env:
        env.reset()
        env.set_attr("script", [{"info": {"a": {"b": x}}, "done": done} for x in values])
        info = env.step([0, 0])[4]
        np.testing.assert_array_equal(info.get("final_info", info)["a"]["b"], values)


def test_set_attr_warns_once_when_it_only_hides_an_inner_attribute(recwarn):
    with shmvec.ShmVecEnv([lambda: gymnasium.Wrapper(envs.Counter())] * 2) as env:
        env.set_attr("new", 1)
        assert not recwarn
        env.set_attr("gain", 2), env.set_attr("length", 2)
    [warning] = recwarn
    assert "the Counter under it" in str(warning.message)


def test_max_concurrency_limits_construction():
    def factory():
        env, start = envs.Counter(), time.monotonic()
        time.sleep(0.05)
        env.span = start, time.monotonic()
        return env

    with shmvec.ShmVectorEnv([factory] * 4, max_concurrency=1) as env:
        assert all(a[1] <= b[0] for a, b in itertools.pairwise(sorted(env.get_attr("span"))))


class Masks(envs.Counter):
    def __init__(self):
        super().__init__()
        self.rng, self.asked, self.queue = random.Random(0), [0], [*range(99)]

    def step(self, action):
        return np.array([self.rng.random(), self.asked[0], len(self.queue)]), 0.0, False, False, {}

    def is_legal(self, action):
        return action != self.asked[0]


class Builds(Masks):
    metadata = {"shmvec_pure_masks": True}

    def action_masks(self):
        mask = np.ones(3, bool)
        for action in range(3):
            mask[action] &= self.is_legal(action)
        return mask


class Draws(Masks):
    def action_masks(self):
        return np.array([True, True, self.rng.random() < 0.5])


class CountsLate(Masks):
    def action_masks(self):
        asked = self.asked
        if len(self.queue):
            asked[0] += 1
        return np.ones(3, bool)


class PopsInAProperty(Masks):
    @property
    def mask(self):
        return np.arange(3) < self.queue.pop()

    def action_masks(self):
        return self.mask


@pytest.mark.parametrize("kind", [Builds, Draws, CountsLate, PopsInAProperty])
def test_masks_that_are_fetched_ahead_change_no_trajectory(kind):
    def run(env):
        seen = []
        for asks in ([1, 1, 1], [1, 0, 0, 2, 1]):
            env.seed(0), env.reset()
            for count in asks:
                seen += [env.env_method("action_masks") for _ in range(count)]
                seen.append(env.step([0])[0])
        if isinstance(env, shmvec.ShmVecEnv):
            assert env._engine.session.has_extras == (kind is Builds)
        env.close()
        return seen

    assert_same(run(shmvec.ShmVecEnv([kind])), run(DummyVecEnv([kind])))


@pytest.mark.long
def test_a_count_that_cannot_fit_is_refused_with_the_bytes_needed():
    def heavy():
        env = envs.Counter()
        env.table = np.ones(10_000_000)
        return env

    for fns in ([envs.Counter] * 50_000_000, [heavy] * 20_000):
        with pytest.raises(MemoryError, match=r"need [\d,]+ bytes"):
            shmvec.ShmVectorEnv(fns, workers=1)


@pytest.mark.long
def test_failure_dir_takes_no_descriptor_for_each_env(tmp_path):
    code = f"""
        import resource, shmvec
        resource.setrlimit({resource.RLIMIT_NOFILE}, (64, 64))
        print(shmvec.make_vec("CartPole-v1", 200, workers=1, failure_dir=".").reset()[0].shape)
    """
    assert run_python(script(tmp_path, code), cwd=tmp_path).stdout == "(200, 4)\n"


def test_a_stack_keeps_its_source_under_a_path_that_is_not_ascii(tmp_path, monkeypatch):
    (folder := tmp_path / "josé-项目-🙂").mkdir()
    (folder / "far.py").write_text("import time\ndef hang():\n    time.sleep(99)  # this line\n")
    monkeypatch.syspath_prepend(folder)
    fns = envs.counters(fault=lambda: __import__("far").hang(), phase="reset")
    with shmvec.ShmVectorEnv(fns, reset_timeout=0.3) as env, pytest.raises(TimeoutError) as caught:
        env.reset()
    assert "this line" in caught.value.stack


def test_an_error_counts_the_episodes_own_steps(face):
    driver = face(envs.counters(fault=envs.raise_key_error, at=8))
    driver.reset()
    with pytest.raises(KeyError) as caught:
        while True:
            driver.step()
    assert "episode 2, after 2 steps, 7 in all" in str(caught.value.__cause__)

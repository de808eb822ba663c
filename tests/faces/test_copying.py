"""`state_dict(indices)` and `load_state_dict(state, indices)`: copying envs into others."""

import functools

import gymnasium
import numpy as np
import pytest

import shmvec
from tests import envs
from tests.helpers import assert_same

COUNT = 0


class Noisy(gymnasium.Env):
    """Its observations show its own generator, a global one, and its module's state."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (3,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(3), {}

    def step(self, action):
        global COUNT
        COUNT += self.np_random.integers(9)
        return np.array([self.np_random.random(), np.random.random(), COUNT]), 0, False, False, {}


class Market(Noisy):
    def __init__(self):
        self.prices = np.arange(400_000.0)
        self.visits = np.zeros(200_000)

    def step(self, action):
        self.visits[self.np_random.integers(9)] += 1
        return self.prices[:3] + self.visits[:3], 0, False, False, {}


def play(env, steps):
    """Return the observations by env."""
    space = env.single_action_space
    actions = np.zeros((env.num_envs, *space.shape), space.dtype)
    results = [env.step(actions)[0] for _ in range(steps)]
    return np.stack([x["image"] if isinstance(x, dict) else x for x in results], 1)


def assert_copies(make):
    with make() as env, make() as control:
        for each in (env, control):
            each.reset(seed=0)
            before = play(each, 5)[:, -1]
        obs = env.load_state_dict(env.state_dict(3), [0, 1])
        assert_same(obs["image"] if isinstance(obs, dict) else obs, before[[3, 3, 2, 3]])
        assert_same(play(env, 30), play(control, 30)[[3, 3, 2, 3]])


@pytest.mark.parametrize("workers", ["auto", "per_env", 1])
@pytest.mark.parametrize("kind", [Noisy, Market])
def test_one_env_goes_to_all_that_are_named_and_the_others_go_on(kind, workers):
    assert_copies(functools.partial(shmvec.ShmVectorEnv, [kind] * 4, workers=workers))


@pytest.mark.linux
@pytest.mark.parametrize("name", ["Hopper-v5", "minigrid:MiniGrid-Dynamic-Obstacles-8x8-v0"])
@pytest.mark.parametrize("options", [{"workers": 0}, {"copy": False}])
def test_real_envs_are_copied(name, options):
    assert_copies(functools.partial(shmvec.make_vec, name, 4, max_episode_steps=12, **options))


@pytest.mark.long
@pytest.mark.parametrize("workers", [0, 2])
def test_lanes_are_copied_with_their_parameters(workers):
    def make():
        env = shmvec.compiled.make_vec("CartPole-v1", 4, workers=workers)
        env.set_attr("high", [0.0, 0.01, 0.02, 0.03])
        return env

    assert_copies(make)


def test_every_face_swaps_envs_and_copies_one_into_all(face):
    driver = face(envs.counters(3))
    driver.reset()
    before = driver.step().obs
    swapped = driver.env.load_state_dict(driver.env.state_dict([2, 0]), [0, 2])
    assert_same(swapped, before[::-1])
    driver.env.load_state_dict(driver.env.state_dict(0))
    assert driver.step().obs[:, 0].tolist() == [before[2, 0]] * 3


def test_a_pool_copies_idle_envs_and_keeps_the_others_results():
    with shmvec.ShmEnvPool([Noisy] * 3, 1) as pool, shmvec.ShmVectorEnv([Noisy] * 3) as control:
        pool.reset(seed=0), pool.recv(), pool.recv(), control.reset(seed=0)
        expected = play(control, 1)[:, 0]
        pool.send([0], [2])
        with pytest.raises(shmvec.CheckpointError, match="env 2 is in flight"):
            pool.load_state_dict(pool.state_dict(0), 2)
        pool.load_state_dict(pool.state_dict(0), 1)
        assert_same(pool.recv()[0][0], expected[2])
        pool.send([0], [1])
        assert_same(pool.recv()[0][0], expected[0])


def test_what_would_reach_other_envs_or_does_not_fit_changes_nothing():
    with shmvec.ShmVectorEnv([Noisy] * 3, workers=0) as shared:
        shared.reset(seed=0)
        with pytest.warns(UserWarning), pytest.raises(shmvec.CheckpointError, match="per_env"):
            shared.load_state_dict(shared.state_dict(0), 1)
    make = functools.partial(shmvec.ShmVectorEnv, [Noisy, Noisy, Market])
    with make() as env, make() as control:
        env.reset(seed=0), control.reset(seed=0)
        refused = {"env 2 .*Market": (0, [1, 2]), "holds 2": ([0, 1], [0]), "once": (0, [1, 1])}
        for words, (saved, targets) in refused.items():
            with pytest.raises(shmvec.CheckpointError, match=words):
                env.load_state_dict(env.state_dict(saved), targets)
        assert_same(play(env, 3), play(control, 3))


def test_a_table_that_all_envs_hold_is_stored_once_and_not_loaded_again():
    with shmvec.ShmVectorEnv([Market] * 4) as env:
        env.reset(seed=0)
        addresses = env.apply(lambda env: env.prices.ctypes.data)
        state = env.state_dict()
        expected = play(env, 3)
        env.load_state_dict(state)
        assert env.apply(lambda env: env.prices.ctypes.data) == addresses
        assert_same(play(env, 3), expected)
    assert len(state["payload"]) < 1.1 * 8 * 600_000

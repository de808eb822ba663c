import dataclasses
import os

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO

import shmvec
from shmvec import compiled
from shmvec.sb3 import as_vec_env
from tests.envs import KILL
from tests.helpers import assert_same

CLASSIC = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]


@pytest.mark.parametrize("env_id", CLASSIC)
def test_classic_envs_match_gymnasium_step_for_step(env_id):
    env, reference = (
        compiled.make_vec(env_id, 500, autoreset_mode="Disabled"),
        gymnasium.make(env_id),
    )
    assert env.single_observation_space == reference.observation_space
    assert env.single_action_space == reference.action_space
    starts = np.array([reference.reset(seed=i)[0] for i in range(500)])
    spread = [np.percentile(x, [5, 50, 95], axis=0) for x in (env.reset(seed=0)[0], starts)]
    assert (np.abs(spread[0] - spread[1]) <= 0.25 * np.ptp(starts, axis=0)).all()
    # From all over the state space, so that every limit and ending is met.
    low, high = {
        "CartPole-v1": ([-2.5, -2, -0.25, -2], [2.5, 2, 0.25, 2]),
        "Pendulum-v1": ([-9, -8], [9, 8]),
        "Acrobot-v1": ([-3, -3, -12, -28], [3, 3, 12, 28]),
    }.get(env_id, ([-1.2, -0.07], [0.6, 0.07]))
    env.state[:] = np.random.default_rng(0).uniform(low, high, env.state.shape)
    env.action_space.seed(0)
    inner, endings = reference.unwrapped, 0
    for _ in range(4):
        states, actions = env.state.copy(), env.action_space.sample()
        actions = actions * 1.5 if actions.dtype.kind == "f" else actions
        obs, rewards, terminated, _, _ = env.step(actions)
        for lane in range(500):
            inner.state, inner.steps_beyond_terminated = states[lane], None
            expected = inner.step(actions[lane])
            np.testing.assert_allclose(
                [*obs[lane], rewards[lane]], [*expected[0], expected[1]], 1e-6, 1e-6
            )
            assert terminated[lane] == expected[2]
        endings += terminated.sum()
    assert endings or env_id == "Pendulum-v1"
    env.reset()
    limit = reference.spec.max_episode_steps
    assert [env.step(actions)[3].all() for _ in range(limit)] == [False] * (limit - 1) + [True]


def _reset(state, obs, rng):
    obs[0] = state[0] = compiled.integers(rng, -2, 3)


def _step(state, action, obs, rng):
    obs[0] = state[0] = state[0] + action + compiled.normal(rng)
    while state[0] > 1e6:
        state[0] += compiled.uniform(rng)
    return -abs(state[0]), abs(state[0]) > 3


WALK = compiled.Env(
    reset=_reset,
    step=_step,
    state_size=1,
    observation_space=spaces.Box(-np.inf, np.inf, (1,)),
    action_space=spaces.Discrete(3, start=-1),
    max_episode_steps=4,
)


def trajectory(env):
    with env:
        env.action_space.seed(0)
        results = [env.reset(seed=3)] + [env.step(env.action_space.sample()) for _ in range(12)]
        results.append(env.reset(options={"reset_mask": np.arange(7) % 3 == 0}))
        return [*results, env.step(env.action_space.sample())]


@pytest.mark.long
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_results_do_not_depend_on_workers_and_autoreset_is_gymnasiums(mode):
    class OneLane(gymnasium.Env):
        observation_space, action_space = WALK.observation_space, WALK.action_space

        def __init__(self):
            self.lane = compiled.make_vec(WALK, autoreset_mode="Disabled")

        def reset(self, *, seed=None, options=None):
            return self.lane.reset(seed=seed)[0][0], {}

        def step(self, action):
            return *(x[0] for x in self.lane.step([action])[:4]), {}

    class Sync(gymnasium.vector.SyncVectorEnv):
        def __enter__(self): ...
        def __exit__(self, *_): ...

    expected = trajectory(Sync([OneLane] * 7, autoreset_mode=mode))
    assert_same(trajectory(compiled.make_vec(WALK, 7, autoreset_mode=mode)), expected)
    assert_same(trajectory(compiled.make_vec(WALK, 7, autoreset_mode=mode, workers=2)), expected)


@pytest.mark.long
def test_lanes_in_workers_time_out_and_restart():
    free = dataclasses.replace(WALK, action_space=spaces.Box(-np.inf, np.inf, ()))
    with compiled.make_vec(free, 4, workers=2, step_timeout=0.3, on_failure="restart") as env:
        first = env.reset(seed=0)[0]
        obs, _, _, truncated, info = env.step(np.array([0, 0, 0, 1e7]))
        assert (
            truncated.tolist() == [False, False, True, True]
            and "did not finish" in info["failure"][2]
        )
        np.testing.assert_array_equal(obs[2:], first[2:])
        assert not env.step(np.zeros(4))[3].any()
    with compiled.make_vec(WALK, 4, workers=1) as env, pytest.raises(shmvec.WorkerDiedError):
        env.reset()
        os.kill(env.stats()["workers"][0]["pid"], KILL)
        env.step([0] * 4)


def test_sb3_trains_on_it():
    env = as_vec_env(compiled.make_vec("CartPole-v1", 8, autoreset_mode="SameStep"))
    model = PPO("MlpPolicy", env, n_steps=64, n_epochs=1).learn(512)
    assert model.ep_info_buffer and all(x["r"] == x["l"] for x in model.ep_info_buffer)


def _opens_a_file(state, action, obs, rng):
    state[0] = 1
    open("log.txt").close()
    return 0.0, False


def _uses_numpys_generator(state, action, obs, rng):
    state[0] = 1
    state[0] = np.random.random()
    return 0.0, False


@pytest.mark.parametrize("step", [_opens_a_file, _uses_numpys_generator])
def test_a_function_that_cannot_be_compiled_is_pointed_at(step):
    with pytest.raises(
        compiled.CompileError, match=f'test_compiled.py", line {step.__code__.co_firstlineno + 2}'
    ):
        compiled.make_vec(dataclasses.replace(WALK, step=step))


@pytest.mark.linux
def test_bad_input_is_refused():
    def strays(state, action, obs, rng):
        state[1] = 0
        return 0.0, False

    env = compiled.make_vec(dataclasses.replace(WALK, step=strays), 2)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step([0, 0])
    env.reset()
    for actions, message in (([0], "shape"), ([0, 2], "env 1: action 2"), ([0, 0.5], "fit int64")):
        with pytest.raises(shmvec.SpaceMismatchError, match=message):
            env.step(actions)
    with pytest.raises(IndexError):
        env.step([0, 0])
    with pytest.raises(shmvec.ShmVecError, match="needs a reset"):
        env.step([0, 0])
    env.close()
    with pytest.raises(shmvec.ClosedError):
        env.step([0, 0])
    with pytest.raises(ValueError, match="no compiled 'Ant-v5'"):
        compiled.make_vec("Ant-v5")

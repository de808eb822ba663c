"""`rollout` and `evaluate`."""

import functools
import logging
import os
import pickle
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_reference_v3

import shmvec
from tests import envs
from tests.envs import by_rule
from tests.helpers import assert_same

MODES = ["NextStep", "SameStep", "Disabled"]
CARTPOLE = functools.partial(gymnasium.make, "CartPole-v1", max_episode_steps=12)


def at(obs, t):
    return {key: x[t] for key, x in obs.items()} if isinstance(obs, dict) else obs[t]


def assert_rollouts_equal_steps(env, reference, steps=30):
    with env, reference:
        obs = reference.reset(seed=0)[0]
        env.reset(seed=0)
        for _ in range(2):
            rollout = env.rollout(by_rule, steps)
            for t in range(steps):
                assert_same(at(rollout.obs, t), obs)
                assert_same(rollout.actions[t], actions := by_rule(obs))
                obs, *expected = reference.step(actions)
                found = rollout.rewards, rollout.terminated, rollout.truncated, rollout.infos
                assert_same([column[t] for column in found], expected)
            assert_same(at(rollout.obs, steps), obs)
            assert_same(result := env.step(by_rule(obs)), reference.step(by_rule(obs)))
            obs = result[0]


class Wordy(envs.Counter):
    """Its infos are packed, pickled, and too large for a record, in turn."""

    def step(self, action):
        obs, reward, terminated, truncated, info = super().step(action)
        text = str(self.index) * [1, 300, 9000][info["t"] % 3]
        return obs.astype(np.float32), reward, terminated, truncated, {**info, "text": text}


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "factory",
    [
        CARTPOLE,
        Wordy,
        envs.Image,
        pytest.param(
            functools.partial(gymnasium.make, "minigrid:MiniGrid-Fetch-5x5-N2-v0", max_steps=7),
            marks=pytest.mark.linux,
        ),
    ],
    ids=["CartPole", "Wordy", "Image", "MiniGrid"],
)
def test_a_rollout_is_what_steps_would_give(factory, workers, mode):
    make = functools.partial(shmvec.ShmVectorEnv, [factory] * 3, autoreset_mode=mode)
    assert_rollouts_equal_steps(make(workers=workers), make(workers=1))


@pytest.mark.long
@pytest.mark.parametrize("mode", MODES[:2])
def test_so_it_is_for_agents_and_compiled_lanes(mode):
    fns = [functools.partial(simple_reference_v3.parallel_env, max_cycles=7)] * 2
    agents = functools.partial(shmvec.multiagent.ShmMultiAgentEnv, fns, autoreset_mode=mode)
    assert_rollouts_equal_steps(agents(), agents(), 10)
    lanes = functools.partial(shmvec.compiled.make_vec, "CartPole-v1", 5, autoreset_mode=mode)
    for options in ({}, {"workers": 2 if mode == "SameStep" else 0}):
        assert_rollouts_equal_steps(lanes(**options), lanes())


@pytest.mark.long
def test_sb3s_infos_follow_its_own_conventions_and_outlast_the_env():
    with shmvec.ShmVecEnv(envs.counters()) as env, shmvec.ShmVecEnv(envs.counters()) as reference:
        env.seed(0), reference.seed(0), env.reset(), reference.reset()
        rollout = env.rollout(by_rule, 7)
        expected = [reference.step(actions)[3] for actions in rollout.actions]
        assert_same(env.reset_infos, reference.reset_infos)
    assert_same(pickle.loads(pickle.dumps(rollout)).infos, expected)


class Weighted:
    def __init__(self):
        self.weight, self.calls = np.zeros(1, int), 0

    def __call__(self, obs):
        self.calls += 1
        return self.weight.repeat(len(obs)), {"calls": np.full(len(obs), self.calls)}


def test_new_weights_reach_a_policy_without_rebuilding_it_and_extras_are_kept():
    policy = Weighted()
    with shmvec.ShmVectorEnv(envs.counters(), workers=2) as env:
        env.reset(), env.rollout(policy, 3)
        policy.weight = policy.weight + 2
        rollout = env.rollout(policy, 2)
        assert (rollout.actions == 2).all() and rollout.extras["calls"].tolist() == [
            [4] * 4,
            [5] * 4,
        ]
        policy.calls = 10
        assert env.rollout(policy, 1).extras["calls"].tolist() == [[11] * 4]


def test_nested_actions_reach_their_envs():
    space = spaces.Tuple([spaces.Discrete(9), spaces.Dict(a=spaces.Box(0, 9, (1,)))])
    with shmvec.ShmVectorEnv([functools.partial(envs.Scripted, None, space)] * 2, workers=1) as env:
        env.reset()
        rollout = env.rollout(lambda obs: (np.arange(2), {"a": np.full((2, 1), 3.0)}), 2)
        assert rollout.actions[1]["a"].shape == (2, 2, 1) and not rollout.extras
        assert_same(env.get_attr("action")[1], (np.int64(1), {"a": np.full(1, 3.0)}))


@pytest.mark.long
@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("phase", ["step", "reset"])
@pytest.mark.parametrize("fault", [envs.raise_key_error, envs.segfault, envs.hang_in_python])
def test_a_restart_gives_the_rollout_that_steps_would(fault, phase, mode, caplog):
    def make():
        fns = envs.counters(fault=fault, phase=phase, at=3 if phase == "reset" else 8)
        options = {"on_failure": "restart", "step_timeout": 0.2, "reset_timeout": 0.2}
        env = shmvec.ShmVectorEnv(fns, workers=2, autoreset_mode=mode, **options)
        return env, env.reset(seed=0)[0]

    caplog.set_level(logging.ERROR)
    (env, _), (reference, obs) = make(), make()
    with env, reference:
        rollout = env.rollout(by_rule, 18)
        for t in range(18):
            assert_same([rollout.obs[t], rollout.actions[t]], [obs, by_rule(obs)])
            obs, *expected, info = reference.step(by_rule(obs))
            assert_same([rollout.rewards[t], rollout.terminated[t], rollout.truncated[t]], expected)
            assert rollout.infos[t].keys() == info.keys()
        assert env.stats()["envs"][2]["restarts"] == reference.stats()["envs"][2]["restarts"] > 0


def test_a_policy_that_crashes_once_loses_only_the_episodes_of_its_worker(tmp_path):
    def policy(obs):
        if obs[0, 0] == 2 and obs[0, 1] == 3 and not (tmp_path / "once").exists():
            (tmp_path / "once").touch()
            os._exit(1)
        return by_rule(obs)

    with shmvec.ShmVecEnv(envs.counters(length=99), workers=2, on_failure="restart") as env:
        env.reset()
        rollout = env.rollout(policy, 6)
    assert rollout.obs[:, :, 1].T.tolist() == [[*range(7)]] * 2 + [[0, 1, 2, 3, 0, 1, 2]] * 2
    assert rollout.infos[3][2]["terminal_observation"][1] == 3 and rollout.truncated.sum() == 2


@pytest.mark.parametrize(
    ("policy", "error", "message"),
    [
        (lambda obs: envs.hang_in_python(), TimeoutError, r"(?s)the policy within.*hanging line"),
        (lambda obs: envs.raise_key_error(), KeyError, "no such sensor"),
        (
            lambda obs: np.zeros(9),
            ValueError,
            r"policy's actions: expected numbers of shape \(2,\)",
        ),
        (lambda obs: obs[:, 1].astype("i" if obs[0, 1] else "f"), ValueError, "first step"),
    ],
)
def test_a_bad_policy_is_named_and_a_reset_mends_it(policy, error, message):
    with shmvec.ShmVectorEnv(envs.counters(), workers=2, step_timeout=0.3) as env:
        env.reset()
        with pytest.raises(error, match=message):
            env.rollout(policy, 3)
        env.reset()
        assert env.rollout(by_rule, 2).obs[:, 0, 1].tolist() == [0, 1, 2]


def test_a_request_that_cannot_be_met_is_refused():
    with shmvec.ShmVectorEnv(envs.counters()) as env:
        with pytest.raises(shmvec.ShmVecError, match="reset"):
            env.rollout(by_rule, 1)
        env.reset()
        with pytest.raises(MemoryError, match=r"needs [\d,]+ bytes"):
            env.rollout(by_rule, 10**12)
        with pytest.raises(ValueError, match="steps"):
            env.rollout(by_rule, 0)


def drawing(obs):
    return np.random.randint(2, size=len(obs))


@pytest.mark.parametrize("policy", [by_rule, drawing])
def test_evaluate_plays_one_episode_for_each_seed_wherever(policy):
    def evaluate(count, workers):
        with shmvec.make_vec("CartPole-v1", count, workers=workers) as env:
            episodes = env.evaluate(policy, [7, 3, 9, 3, 1], max_steps=20)
            assert sum(x["steps"] for x in env.stats()["envs"]) == episodes.lengths.sum()
            with pytest.raises(shmvec.ShmVecError, match=r"needs a reset.*evaluate"):
                env.step(env.action_space.sample())
            env.reset(), env.step(env.action_space.sample())
        return vars(episodes) | {"envs": None}

    episodes = evaluate(1, 1)
    assert_same(evaluate(7, 3), episodes)
    assert episodes["returns"][1] == episodes["returns"][3] and len(set(episodes["lengths"])) > 1
    assert (episodes["lengths"][episodes["capped"]] == 20).all()
    if policy is by_rule:
        assert_same(evaluate(2, 0), episodes)


def test_an_episode_that_crashes_is_played_again(tmp_path, capsys):
    fns = envs.counters(1, 0, fault=envs.segfault, at=3, once=tmp_path / "once")
    with shmvec.ShmVecEnv(fns, on_failure="restart") as env:
        episodes = env.evaluate(lambda obs: [1], range(2), progress=True)
    assert episodes.returns.tolist() == [10, 10] and episodes.infos == [{"t": 5}] * 2
    assert "2 of 2 episodes" in capsys.readouterr().err


@pytest.mark.parametrize("copy", [True, False])
def test_editing_an_observation_changes_no_rollout(copy):
    with shmvec.ShmVecEnv([envs.Image] * 2, copy=copy) as env:
        env.reset()
        env.step(np.zeros(2, int))[0][:] = 99
        rollout = env.rollout(lambda obs: (by_rule(obs), {"seen": obs[:, 0, 0, 0]}), 2)
    assert rollout.obs[:, 0, 0, 0, 0].tolist() == [1, 2, 3]
    assert rollout.extras["seen"][:, 0].tolist() == [1, 2]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="earlier Pythons evaluate annotations")
def test_a_policy_may_have_annotations_for_type_checkers_only():
    namespace = {"__name__": "__main__"}
    exec("def lean(obs: Unknown) -> Unknown: return (obs[:, 2] > 0).astype(int)", namespace)
    with shmvec.make_vec("CartPole-v1", 2) as env:
        env.reset(seed=0)
        rollout = env.rollout(namespace["lean"], 5)
        assert (rollout.actions == (rollout.obs[:-1, :, 2] > 0)).all()
        assert env.evaluate(namespace["lean"], [0]).lengths == [41]

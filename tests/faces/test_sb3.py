import copy
import functools
import os
import time

import ale_py
import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecFrameStack,
    VecNormalize,
    VecVideoRecorder,
)

import shmvec
from shmvec import ShmVecEnv, ShmVecError
from tests import envs
from tests.helpers import assert_same, examples

gymnasium.register_envs(ale_py)
torch.set_num_threads(1)


def comparable(result):
    """Less what DummyVecEnv has of its own: float32 rewards, numpy flags, and Monitor's clock."""
    obs, rewards, dones, infos = result
    for info in infos:
        info.get("episode", {}).pop("t", None)
        info["TimeLimit.truncated"] = bool(info["TimeLimit.truncated"])
    return obs, rewards.astype(np.float32), dones, infos


def assert_same_trajectories(env, reference, steps):
    with env:
        assert_same(env.reset(), reference.reset())
        for _ in range(steps):
            actions = np.stack([reference.action_space.sample() for _ in range(env.num_envs)])
            assert_same(comparable(env.step(actions)), comparable(reference.step(actions)))
            assert_same(env.reset_infos, reference.reset_infos)


@pytest.mark.parametrize("workers", ["auto", 1, 2, 3, "per_env"])
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Hopper-v5", "FrozenLake-v1"])
def test_trajectories_equal_dummys(env_id, workers):
    make = functools.partial(make_vec_env, env_id, 5, seed=3, env_kwargs={"max_episode_steps": 20})
    assert_same_trajectories(
        make(vec_env_cls=ShmVecEnv, vec_env_kwargs={"workers": workers}), make(), 60
    )


@pytest.mark.long
def test_atari_trajectories_equal_dummys():
    make = functools.partial(make_atari_env, "ALE/Breakout-v5", 2, seed=1)
    assert_same_trajectories(make(vec_env_cls=ShmVecEnv), make(), 60)


class Copying(gymnasium.Wrapper):
    """DummyVecEnv needs this to be right about an env that reuses its array and dict."""

    def step(self, action):
        obs, *rest, info = self.env.step(action)
        return obs.copy(), *rest, dict(info)

    def reset(self, **arguments):
        obs, info = self.env.reset(**arguments)
        return obs.copy(), dict(info)


INDICES = st.none() | st.integers(-3, 2) | st.lists(st.integers(-3, 2), max_size=4)


class AgainstDummy(RuleBasedStateMachine):
    @initialize(workers=st.integers(1, 3), kind=st.sampled_from([envs.Masked, envs.RandomlyMasked]))
    def start(self, workers, kind):
        fns = [functools.partial(kind, i, length=2 + i) for i in range(3)]
        self.env = ShmVecEnv([lambda fn=fn: gymnasium.Wrapper(fn()) for fn in fns], workers=workers)
        self.reference = DummyVecEnv([lambda fn=fn: Copying(fn()) for fn in fns])
        self.reset(seed=0, options=None)

    def both(self, use):
        assert_same(use(self.env), use(self.reference))

    @rule(seed=st.none() | st.integers(0, 2**70), options=st.none() | st.just({"level": 2}))
    def reset(self, seed, options):
        if seed is not None:
            self.both(lambda env: env.seed(seed))
        self.both(lambda env: (env.set_options(options), env.reset(), env.reset_infos))

    @rule(
        actions=st.lists(st.integers(0, 2), min_size=3, max_size=3),
        form=st.sampled_from([list, np.array]),
    )
    def step(self, actions, form):
        self.both(lambda env: (comparable(env.step(form(actions))), env.reset_infos))

    @rule()
    def masked_steps(self):
        for _ in range(3):
            self.both(lambda env: env.env_method("action_masks"))
            self.step([0, 1, 2], np.array)

    @rule()
    def call_during_a_step(self):
        self.both(
            lambda env: (
                env.step_async([1] * 3),
                env.get_attr("index"),
                comparable(env.step_wait()),
            )
        )

    @rule(value=st.integers(1, 9), indices=INDICES)
    def set_attr(self, value, indices):
        self.both(lambda env: (env.set_attr("gain", value, indices), env.get_attr("gain")))

    @rule(indices=INDICES)
    def change_the_inner_env(self, indices):
        def bump(inner):
            inner.gain += 1
            return inner.gain

        self.both(lambda env: env.env_method("run", bump, indices=indices))

    @rule(name=st.sampled_from(["gain", "run", "nothing"]))
    def has_attr(self, name):
        self.both(lambda env: env.has_attr(name))

    def teardown(self):
        if hasattr(self, "env"):
            self.env.close()


TestAgainstDummy = pytest.mark.long(AgainstDummy.TestCase)
TestAgainstDummy.settings = settings(max_examples=examples(40), stateful_step_count=25)

ON_POLICY = {"n_steps": 32, "batch_size": 32, "n_epochs": 1}
OFF_POLICY = {
    "learning_starts": 40,
    "batch_size": 16,
    "buffer_size": 500,
    "policy_kwargs": {"net_arch": [16]},
}
BITS = functools.partial(BitFlippingEnv, 4, max_steps=4)


class WholeRewards(gymnasium.RewardWrapper):
    def reward(self, reward):
        return round(reward)  # So that DummyVecEnv's float32 loses nothing.


@pytest.mark.parametrize(
    ("algorithm", "env_id", "wrap", "keywords"),
    [
        (PPO, "CartPole-v1", functools.partial(VecNormalize, norm_reward=False), ON_POLICY),
        (DQN, "CartPole-v1", functools.partial(VecFrameStack, n_stack=3), OFF_POLICY),
        (
            SAC,
            lambda: WholeRewards(gymnasium.make("Pendulum-v1", max_episode_steps=9)),
            None,
            OFF_POLICY,
        ),
        (DQN, BITS, None, {**OFF_POLICY, "replay_buffer_class": HerReplayBuffer}),
        (MaskablePPO, lambda: Copying(envs.Masked()), None, ON_POLICY),
    ],
    ids=["PPO", "DQN", "SAC", "HER", "MaskablePPO"],
)
def test_training_gives_the_same_weights_as_dummy(algorithm, env_id, wrap, keywords):
    def train(kind):
        env = make_vec_env(env_id, 2, seed=0, vec_env_cls=kind)
        policy = "MultiInputPolicy" if env_id is BITS else "MlpPolicy"
        model = algorithm(
            policy, wrap(env) if wrap else env, seed=0, **copy.deepcopy(keywords)
        ).learn(128)
        env.close()
        return model.policy.parameters_to_vector()

    np.testing.assert_array_equal(train(ShmVecEnv), train(DummyVecEnv))


def test_masks_come_with_the_step_while_they_are_wanted():
    with ShmVecEnv([envs.Masked] * 2) as env:
        env.reset(), env.env_method("action_masks"), env.step([0, 0])
        for process in env.processes:
            process.kill()
        assert_same(env.env_method("action_masks"), [np.array([True, True, False])] * 2)


def test_evaluation_and_video(tmp_path):
    make = functools.partial(make_vec_env, "CartPole-v1", 2, vec_env_cls=ShmVecEnv)
    with make() as inner, make() as evaluation:
        env = VecVideoRecorder(inner, str(tmp_path), lambda step: step == 0, video_length=5)
        callback = EvalCallback(
            evaluation, eval_freq=16, n_eval_episodes=2, best_model_save_path=str(tmp_path)
        )
        PPO("MlpPolicy", env, **ON_POLICY).learn(64, callback)
        assert env.frames_per_sec == 50 and inner.render().shape == (800, 600, 3)
    assert callback.best_mean_reward > 5 and (tmp_path / "best_model.zip").exists()
    assert next(tmp_path.glob("*.mp4")).stat().st_size > 0


def test_the_rest_of_the_contract():
    with ShmVecEnv([lambda: Monitor(envs.Counter()), envs.Counter]) as env:
        assert env.env_is_wrapped(Monitor) == env.env_is_wrapped(gymnasium.Wrapper) == [True, False]
        assert env.get_attr("index", np.int64(1)) == [0]
        with pytest.raises(IndexError, match="no env 2"):
            env.get_attr("index", 2)
        with pytest.warns(UserWarning, match="rgb_array"):
            assert env.get_images() == [None, None]
        with pytest.raises(ShmVecError, match="no step_async"):
            env.step_wait()
        env.reset(), env.step_async([0, 0])
        assert env.waiting and env.reset()[:, 1].tolist() == [0, 0] and not env.waiting
        _, rewards, dones, infos = env.step([0, 0])
        assert (rewards.dtype, dones.dtype) == (np.float64, bool) and infos[0] is not infos[1]
    assert env.closed and not any(process.is_alive() for process in env.processes)


class MasksOnDemand(envs.Counter):
    """Its masks count how often they were asked for, and fail when they are told to."""

    asked, trouble = 0, None

    def action_masks(self):
        trouble, self.trouble = self.trouble, None
        if trouble == "raise":
            raise KeyError("no masks")
        if trouble == "crash":
            os._exit(3)
        if trouble == "slow":
            time.sleep(0.2)
        self.asked += 1
        return np.array([self.asked])


def masks_of(env):
    return np.concatenate(env.env_method("action_masks")).tolist()


def test_masks_are_asked_for_once_and_leave_a_pending_step_alone():
    with shmvec.ShmVecEnv([MasksOnDemand] * 3) as env:
        env.reset()
        for count, trouble in enumerate([None, None, "slow", None], 1):
            env.set_attr("trouble", trouble, [1])
            env.step_async(np.zeros(3, int))
            assert masks_of(env) == [count] * 3
            assert len(env.step_wait()[0]) == 3
        env.set_attr("trouble", "raise", [1])
        with pytest.raises(KeyError, match="no masks") as raised:
            masks_of(env)
        assert raised.value.__cause__.env_index == 1
        assert masks_of(env) == [6, 5, 6]


def test_a_crash_in_action_masks_is_reported():
    with shmvec.ShmVecEnv([MasksOnDemand] * 3) as env:
        env.reset()
        env.set_attr("trouble", "crash", [2])
        with pytest.raises(shmvec.WorkerDiedError, match="env 2 exited with code 3 in a method"):
            masks_of(env)

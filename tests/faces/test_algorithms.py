"""What shmvec's on-policy classes do beyond the stock run, which test_same_run.py specifies."""

import copy
import functools
import logging
import tracemalloc

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import threadpoolctl
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

from shmvec import ShmVecEnv
from shmvec.sb3 import A2C, PPO, SAC, WorkerRollouts, as_vec_env
from tests import envs
from tests.faces.test_same_run import BOX, EVERY_KIND
from tests.helpers import run_python, weights_of

SMALL = {"n_steps": 24, "batch_size": 24, "n_epochs": 1, "seed": 0}


def collect(model, callback=None):
    callback = model._setup_learn(10**6, callback)[1]
    return model.collect_rollouts(model.env, callback, model.rollout_buffer, model.n_steps)


def timed(observation, action):
    return gymnasium.wrappers.TimeLimit(envs.Scripted(observation, action), 7)


def inline(env_id="Pendulum-v1"):
    return make_vec_env(env_id, 2, vec_env_cls=ShmVecEnv, vec_env_kwargs={"workers": 0})


@pytest.mark.long
@pytest.mark.parametrize(
    ("algorithm", "settings"), [(PPO, SMALL), (A2C, {"n_steps": 16, "seed": 0})]
)
def test_a_seeded_run_repeats_and_loads_without_shmvec(algorithm, settings, tmp_path):
    def train():
        with make_vec_env("CartPole-v1", 3, vec_env_cls=ShmVecEnv) as env:
            evaluation = EvalCallback(make_vec_env("CartPole-v1", seed=0), eval_freq=20, verbose=0)
            model = algorithm("MlpPolicy", env, **settings).learn(144, evaluation)
            assert evaluation.best_mean_reward > 0
            model.save(tmp_path / "model")
            return model.policy.parameters_to_vector()

    np.testing.assert_array_equal(train(), train())
    if algorithm is PPO:
        code = "import sys, stable_baselines3 as s; sys.modules['shmvec'] = 0; s.PPO.load('model')"
        result = run_python("-W", "error::UserWarning", "-c", code, cwd=tmp_path)
        assert result.returncode == 0, result.stderr


def test_evaluate_takes_a_multi_input_model():
    factory = functools.partial(timed, EVERY_KIND, BOX)
    model = PPO("MultiInputPolicy", make_vec_env(factory), **SMALL)
    policy = model.policy
    with make_vec_env(factory, vec_env_cls=ShmVecEnv) as env:
        found = env.evaluate(model, [5])
        expected = env.evaluate(lambda obs: policy.predict(obs, deterministic=True)[0], [5])
    np.testing.assert_allclose(found.returns, expected.returns, 1e-4)
    assert found.lengths == expected.lengths


@pytest.mark.parametrize("algorithm", [stable_baselines3.PPO, stable_baselines3.SAC])
def test_evaluate_takes_a_model_with_its_normalization(algorithm):
    make = functools.partial(make_vec_env, "Pendulum-v1", env_kwargs={"max_episode_steps": 9})
    settings = SMALL if algorithm is stable_baselines3.PPO else {"learning_starts": 20}
    model = algorithm("MlpPolicy", VecNormalize(make()), **settings).learn(24)
    with make(1, vec_env_cls=ShmVecEnv) as env:
        with pytest.raises(ValueError, match="would not get those statistics"):
            VecNormalize(env).evaluate(model, [5])
        middle = VecNormalize(env)
        middle.evaluate = "its own"
        assert VecNormalize(middle).evaluate == "its own"
        [found] = env.evaluate(model, [5]).returns
    reference, total = gymnasium.make("Pendulum-v1"), 0
    obs = reference.reset(seed=5)[0]
    for _ in range(9):
        obs, reward, *_ = reference.step(
            model.predict(model.env.normalize_obs(obs), None, None, True)[0]
        )
        total += reward
    assert found == pytest.approx(total, 1e-4)


def test_numpy_multiplies_on_one_thread_and_gets_its_threads_back():
    """Its idle threads would spin through the gradient steps, and halve their speed."""

    def threads():
        return {
            x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "blas"
        }

    class Watcher(gymnasium.Wrapper):
        def step(self, action):
            seen.update(threads())
            return super().step(action)

    seen = set()
    keywords = {"wrapper_class": Watcher, "vec_env_kwargs": {"workers": 0}}
    env = make_vec_env("CartPole-v1", 1, vec_env_cls=ShmVecEnv, **keywords)
    with env, threadpoolctl.threadpool_limits(2, "blas"):
        collect(PPO("MlpPolicy", env, **SMALL))
        assert 1 in seen and threads() == {2}


def test_the_mixin_leaves_an_algorithms_own_loop_in_place():
    class Counting(stable_baselines3.PPO):
        def collect_rollouts(self, *arguments):
            self.given = arguments[4:]
            return super().collect_rollouts(*arguments[:4])

    class Mixed(WorkerRollouts, Counting):
        pass

    with inline() as env:
        model = Mixed("MlpPolicy", env, **SMALL)
        callback = model._setup_learn(48)[1]
        assert model.collect_rollouts(env, callback, model.rollout_buffer, 24, "use_masking")
        assert "collect_rollouts of its own" in env.report().training["collecting"]
    assert model.given == ("use_masking",)


def test_the_report_and_the_log_say_which_paths_are_in_use_and_why(caplog):
    caplog.set_level(logging.INFO, "shmvec")
    with inline() as env:
        assert env.report().training == {}
        settings = {"optimizer_class": torch.optim.SGD}
        PPO("MlpPolicy", VecFrameStack(env, 2), policy_kwargs=settings, **SMALL).learn(96)
        text = str(env.report())
    for reason in ("numpy, because workers can't apply VecFrameStack", "the optimizer is SGD"):
        assert reason in text and caplog.text.count(reason) == 1


@pytest.mark.parametrize("algorithm", [PPO, SAC, stable_baselines3.PPO])
def test_the_report_advises_shmvecs_classes_only_to_those_who_lack_them(algorithm):
    settings = {"learning_starts": 8} if algorithm is SAC else SMALL | {"n_epochs": 10}
    with make_vec_env("Pendulum-v1", 2, vec_env_cls=ShmVecEnv) as env:
        algorithm("MlpPolicy", VecFrameStack(env, 2), **settings).learn(48)
        assert ("shmvec.sb3" in env.report().advice) == (algorithm is stable_baselines3.PPO)


def test_a_network_too_large_to_gain_is_left_to_torch():
    with inline() as env:
        PPO("MlpPolicy", env, policy_kwargs={"net_arch": [1100, 1100]}, **SMALL).learn(1)
        assert "of this size" in env.report().training["updates"]


@pytest.mark.long
def test_without_numba_the_update_is_torchs():
    code = """
import sys
sys.modules["numba"] = None
import gymnasium, shmvec.sb3
with shmvec.ShmVecEnv([lambda: gymnasium.make("CartPole-v1")], workers=0) as env:
    shmvec.sb3.PPO("MlpPolicy", env, n_steps=64).learn(64)
    print(env.report().training["updates"])
"""
    result = run_python("-c", code)
    assert result.stdout.startswith("in torch, because numba"), result.stderr


@pytest.mark.parametrize("overlap", [False, True])
def test_infos_that_training_does_not_read_are_not_kept(overlap):
    class WithFrame(gymnasium.Wrapper):
        def step(self, action):
            *result, info = super().step(action)
            return *result, {**info, "frame": np.ones(100_000, np.uint8)}

    with make_vec_env("CartPole-v1", 2, wrapper_class=WithFrame, vec_env_cls=ShmVecEnv) as env:
        model = PPO("MlpPolicy", env, n_steps=256, overlap=overlap).learn(1)
        tracemalloc.start()
        model.learn(1024)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert "in the workers" in env.report().training["collecting"]
        assert "frame" in env.step(np.zeros(2, int))[3][0]
    assert peak < 512 * 100_000 / 10 and model.ep_info_buffer


def test_a_copy_of_a_model_trains_its_own_weights():
    model = PPO("MlpPolicy", "Pendulum-v1", **SMALL).learn(24)
    twin, before = copy.deepcopy(model), weights_of(model)
    twin.learn(24)
    assert weights_of(model) == before != weights_of(twin)


def test_evaluate_raises_on_a_nan_before_any_env_gets_it():
    with ShmVecEnv([functools.partial(envs.Rewarding, BOX, BOX, "obs")] * 2) as env:
        with pytest.raises(ValueError, match="invalid values"):
            env.evaluate(PPO("MlpPolicy", env), range(4))
        assert env.get_attr("has_got_nan") == [False, False]


@pytest.mark.parametrize("value", [-1, 2])
def test_a_discrete_observation_outside_its_space_is_refused_as_in_sb3(value):
    def broken():
        env = envs.Scripted(spaces.MultiDiscrete([2, 3]))
        env.script = {"obs": np.array([value, 0])}
        return env

    for algorithm in (stable_baselines3.PPO, PPO):
        with pytest.raises(RuntimeError):
            algorithm("MlpPolicy", broken(), **SMALL).learn(24)


@pytest.mark.long
@pytest.mark.parametrize("callback", [None, lambda *_: True], ids=["rollout", "lock-step"])
def test_the_run_on_compiled_lanes_is_sb3s(callback):
    compiled = pytest.importorskip("shmvec.compiled")

    def train(algorithm):
        with compiled.make_vec("CartPole-v1", 8, autoreset_mode="SameStep") as env:
            model = algorithm("MlpPolicy", as_vec_env(env), **SMALL).learn(400, callback)
        return [*model.policy.parameters_to_vector(), *(x["l"] for x in model.ep_info_buffer)]

    np.testing.assert_allclose(train(PPO), train(stable_baselines3.PPO), atol=1e-5)

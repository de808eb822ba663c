"""`evaluate` gives what SB3's own evaluation gives, or says that it can't."""

import functools
import random
import threading

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common import vec_env
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import shmvec
from shmvec import ShmVecEnv
from tests.helpers import run_python, script

torch.set_num_threads(1)


class Arcade(gymnasium.Env):
    """Three lives of five steps. The score depends on every action, and on the number given."""

    def __init__(self, number=0, shape=(2,)):
        self.observation_space = spaces.Box(0, 255, shape, np.uint8)
        self.action_space = spaces.Discrete(4)
        self.number, self.ale = number, self

    def lives(self):
        return 3 - self.t // 5

    def action_masks(self):
        return np.arange(4) % 2 == self.t % 2

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def observe(self):
        return self.np_random.integers(256, size=self.observation_space.shape, dtype=np.uint8)

    def step(self, action):
        self.t += 1
        return self.observe(), 10.0 + self.number + int(action) * self.t, self.t == 15, False, {}


def arcade(shape=(2,)):
    return ClipRewardEnv(EpisodicLifeEnv(Monitor(Arcade(shape=shape))))


def idle(obs):
    return np.zeros(len(obs), int)


def assert_as_in_sb3(model, make, wrap=lambda x: x, workers=0, reference=evaluate_policy):
    seeds, expected = [3, 4, 5], []
    for seed in seeds:
        single = wrap(vec_env.DummyVecEnv([make]))
        single.seed(seed)
        expected.append(np.ravel(reference(model, single, 1, return_episode_rewards=True)))
    with ShmVecEnv([make] * 2, workers=workers) as env:
        found = env.evaluate(model, seeds)
    np.testing.assert_allclose(np.stack([found.returns, found.lengths], 1), expected, 1e-5)


def fickle(model):
    """Make its actions depend strongly on what it sees."""
    for parameter in model.policy.parameters():
        parameter.data.normal_(0, 0.3 if parameter.ndim > 1 else 0.01)
    return model


def normalized(env):
    env = vec_env.VecNormalize(env, training=False)
    env.obs_rms.mean += np.arange(env.obs_rms.mean.size).reshape(env.obs_rms.mean.shape) % 9 + 120
    env.obs_rms.var *= 5000
    return env


@pytest.mark.parametrize(
    ("shape", "wrap"),
    [
        ((2,), normalized),
        ((2,), lambda x: normalized(vec_env.VecFrameStack(x, 3))),
        ((2,), lambda x: vec_env.VecFrameStack(normalized(x), 2, "first")),
        ((5, 6, 1), lambda x: vec_env.VecFrameStack(x, 4)),
        ((5, 6, 1), lambda x: normalized(vec_env.VecFrameStack(vec_env.VecTransposeImage(x), 2))),
    ],
)
def test_whole_games_are_played_through_the_models_vec_wrappers(shape, wrap):
    make = functools.partial(arcade, shape)
    model = fickle(PPO("MlpPolicy", wrap(vec_env.DummyVecEnv([make])), seed=0))
    assert_as_in_sb3(model, make, wrap)


def test_an_atari_game_has_the_score_that_sb3_finds():
    gymnasium.register_envs(pytest.importorskip("ale_py"))
    pytest.importorskip("cv2")

    def make(**keywords):
        limit = {"max_num_frames_per_episode": 600}
        return make_atari_env("BreakoutNoFrameskip-v4", seed=1, env_kwargs=limit, **keywords)

    reference = vec_env.VecFrameStack(make(), 4)
    model = fickle(PPO("CnnPolicy", reference, n_steps=64, seed=1))
    expected = evaluate_policy(model, reference, 1, return_episode_rewards=True)
    with make(vec_env_cls=ShmVecEnv, vec_env_kwargs={"workers": 0}) as env:
        found = env.evaluate(model, [1])
    assert (found.returns.tolist(), found.lengths.tolist()) == expected


def test_a_game_that_was_left_unfinished_is_not_continued():
    with ShmVecEnv([arcade], workers=0) as env:
        env.reset(), env.step([0])
        capped = env.evaluate(idle, [0, 0], max_steps=7)
        assert capped.returns.tolist() == [80, 80] and capped.capped.all()  # A reset took a step.
        assert env.evaluate(idle, [0]).returns == 150


def test_a_time_limit_above_the_monitor_ends_the_episode():
    with ShmVecEnv([lambda: gymnasium.wrappers.TimeLimit(Monitor(Arcade()), 4)], workers=0) as env:
        found = env.evaluate(idle, [0])
    assert (found.returns, found.lengths, found.capped) == (40, 4, False)


def test_single_lives_are_warned_of():
    env = ShmVecEnv([lambda: Monitor(EpisodicLifeEnv(Arcade()))], workers=0)
    with env, pytest.warns(UserWarning, match="single lives"):
        assert env.evaluate(idle, [0]).lengths == 5


def test_masks_reach_a_maskable_model():
    contrib = pytest.importorskip("sb3_contrib")
    from sb3_contrib.common.maskable.evaluation import evaluate_policy as with_masks

    model = fickle(contrib.MaskablePPO("MlpPolicy", arcade(), seed=0))
    assert_as_in_sb3(model, arcade, workers=1, reference=with_masks)
    model = contrib.MaskablePPO("MlpPolicy", "CartPole-v1")
    env = shmvec.make_vec("CartPole-v1", 1, workers=0)
    with env, pytest.raises(ValueError, match="action masks"):
        env.evaluate(model, [0])


def test_a_recurrent_state_is_carried_within_a_life():
    contrib = pytest.importorskip("sb3_contrib")
    env, small = normalized(vec_env.DummyVecEnv([arcade])), {"lstm_hidden_size": 16}
    model = fickle(contrib.RecurrentPPO("MlpLstmPolicy", env, policy_kwargs=small, seed=0))
    assert_as_in_sb3(model, arcade, normalized)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_gsde(algorithm):
    def make():
        return Monitor(gymnasium.make("Pendulum-v1", max_episode_steps=5))

    assert_as_in_sb3(algorithm("MlpPolicy", make(), use_sde=True, seed=0), make)


def test_a_subclass_keeps_its_own_predict():
    class Contrary(DQN):
        def predict(self, *arguments, **keywords):
            actions, state = super().predict(*arguments, **keywords)
            return 3 - actions, state

    assert_as_in_sb3(fickle(Contrary("MlpPolicy", arcade(), buffer_size=9, seed=0)), arcade)


def test_what_is_wrong_with_a_models_env_is_said(tmp_path):
    class Doubling(vec_env.VecNormalize):
        pass

    model = PPO("MlpPolicy", Doubling(make_vec_env(Arcade)), n_steps=8, batch_size=8).learn(8)
    model.save(tmp_path / "model")
    with ShmVecEnv([Arcade], workers=0) as env:
        with pytest.raises(ValueError, match="Doubling"):
            env.evaluate(model, [0])
        with pytest.raises(ValueError, match="trained under VecNormalize"):
            env.evaluate(PPO.load(tmp_path / "model"), [0])


@pytest.mark.parametrize("algorithm", [SAC, shmvec.sb3.SAC])
@pytest.mark.parametrize("is_normalized", [False, True])
def test_an_off_policy_model_that_has_lost_its_statistics_is_refused(
    algorithm, is_normalized, tmp_path
):
    venv = make_vec_env("Pendulum-v1", 4, seed=0)
    venv = vec_env.VecNormalize(venv) if is_normalized else venv
    algorithm("MlpPolicy", venv, buffer_size=99, seed=0).learn(40).save(tmp_path / "model")
    model = algorithm.load(tmp_path / "model")
    with shmvec.make_vec("Pendulum-v1", workers=0) as env:
        if is_normalized:
            with pytest.raises(ValueError, match="trained under VecNormalize"):
                env.evaluate(model, [0])
        else:
            assert env.evaluate(model, [0]).lengths.tolist() == [200]
            with_env = algorithm.load(tmp_path / "model", env=venv)
            assert env.evaluate(with_env, [0]).lengths.tolist() == [200]


def test_a_model_whose_rewards_alone_were_normalized_takes_raw_observations(tmp_path):
    venv = vec_env.VecNormalize(make_vec_env("CartPole-v1"), norm_obs=False)
    model = shmvec.sb3.PPO("MlpPolicy", venv, n_steps=8, batch_size=8).learn(8)
    model.save(tmp_path / "model")
    with shmvec.make_vec("CartPole-v1", workers=0) as env:
        expected = env.evaluate(model, [0]).returns
        assert env.evaluate(PPO.load(tmp_path / "model"), [0]).returns == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generators_function_that_is_imported_by_name_is_seeded_too(workers):
    choice, randint = random.choice, np.random.randint
    with shmvec.make_vec("CartPole-v1", workers=workers) as env:
        by_module, by_name = (
            env.evaluate(policy, range(6)).returns.tolist()
            for policy in (
                lambda obs: [random.choice([0, 1]) ^ np.random.randint(2)],
                lambda obs: [choice([0, 1]) ^ randint(2)],
            )
        )
    assert by_name == by_module


def test_a_cached_function_of_the_users_module_travels_with_its_entries(tmp_path):
    (tmp_path / "gains.py").write_text(
        "import functools\nGAIN = 1\n@functools.cache\ndef sign():\n    return [GAIN]\n"
    )
    code = """
        import gains, shmvec
        policy = lambda obs: (gains.sign()[0] * (obs[:, 2] + obs[:, 3]) > 0).astype(int)
        with shmvec.make_vec("CartPole-v1", 2) as env:
            def balances():
                return env.evaluate(policy, range(2)).returns.min() > 100
            found = [balances()]
            gains.GAIN = -1
            found.append(balances())
            gains.sign()[0] = 1
            print(*found, balances())
    """
    result = run_python(script(tmp_path, code))
    assert result.stdout == "True False True\n", result.stderr


def test_envs_take_turns_and_results_do_not_depend_on_the_workers():
    rng, other = np.random.default_rng(0), np.random.default_rng(1)

    class Policy:
        def __call__(self, obs):
            return (other.integers(4, size=1) + np.random.randint(4) + random.randrange(4)) % 4

    inner, found = Policy(), []
    for workers in (0, 1, 2):
        factories = [functools.partial(Arcade, 1000 * i) for i in range(3)]
        with shmvec.ShmVectorEnv(factories, workers=workers) as env:
            before = np.random.get_state()[1].tolist(), random.getstate()
            episodes = env.evaluate(lambda obs: (inner(obs) + rng.integers(4)) % 4, [5] * 6)
            assert (np.random.get_state()[1].tolist(), random.getstate()) == before
        assert episodes.envs.tolist() == (episodes.returns // 15_000).tolist() == [0, 1, 2] * 2
        found += (episodes.returns % 15_000).tolist()
    assert len(set(found)) == 1


def test_without_workers_a_policy_that_cannot_be_pickled_is_warned_of():
    lock = threading.Lock()
    with ShmVecEnv([Arcade], workers=0) as env, pytest.warns(UserWarning, match="can't pickle"):
        assert env.evaluate(lambda obs: [int(lock.locked())], [0]).returns == 150


def test_afterwards_calls_work_and_steps_need_a_reset():
    with ShmVecEnv([arcade] * 2, workers=1) as env:
        env.reset()
        state = env.state_dict()
        env.evaluate(idle, [0])
        env.load_state_dict(state), env.step([0, 0])
        env.evaluate(idle, [0])
        assert env.get_attr("number") == [0, 0]
        for refused in (lambda: env.step([0, 0]), lambda: env.rollout(idle, 1), env.state_dict):
            with pytest.raises(shmvec.ShmVecError, match=r"needs a reset.*evaluate"):
                refused()
        assert evaluate_policy(PPO("MlpPolicy", env), env, 2)[0] >= 150

"""Collecting during updates: `overlap=True`, `MaskablePPO`, and the off-policy algorithms."""

import copy
import functools
import os
import signal
import time

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

from shmvec import ShmVecEnv
from shmvec.sb3 import A2C, DQN, PPO, SAC, TD3, MaskablePPO
from tests import envs
from tests.helpers import weights_of

SMALL = {"n_steps": 16, "batch_size": 16, "n_epochs": 2, "seed": 0, "learning_rate": 0.01}
TINY = {"learning_starts": 8, "batch_size": 8, "buffer_size": 500, "seed": 0}
PENDULUM = functools.partial(gymnasium.make, "Pendulum-v1", max_episode_steps=7)


def vec(env, kind=ShmVecEnv, **options):
    return make_vec_env(env, 4, seed=0, vec_env_cls=kind, vec_env_kwargs=options)


class Keeps(BaseCallback):
    """It keeps the policy and the buffer as they are at the end of each rollout."""

    def _on_training_start(self):
        self.policies, self.buffers = [], []

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        self.policies.append(copy.deepcopy(self.model.policy.state_dict()))
        self.buffers.append(copy.deepcopy(self.model.rollout_buffer))


def log_probs(model, state, buffer):
    model.policy.load_state_dict(state)
    obs, actions = (torch.as_tensor(x).flatten(0, 1) for x in (buffer.observations, buffer.actions))
    masks = getattr(buffer, "action_masks", None)
    more = {} if masks is None else {"action_masks": torch.as_tensor(masks).flatten(0, 1)}
    is_discrete = isinstance(model.action_space, spaces.Discrete)
    with torch.no_grad():
        found = model.policy.evaluate_actions(
            obs, actions[:, 0] if is_discrete else actions, **more
        )
    return found[1].numpy().reshape(buffer.log_probs.shape)


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        (PPO, PENDULUM, SMALL),
        (PPO, PENDULUM, SMALL | {"policy_kwargs": {"activation_fn": torch.nn.GELU}}),
        (A2C, "CartPole-v1", {"seed": 0, "learning_rate": 0.01}),
        (MaskablePPO, envs.Gated, SMALL),
    ],
    ids=["PPO", "PPO in torch", "A2C", "MaskablePPO"],
)
def test_the_buffer_has_the_log_probabilities_of_the_policy_one_update_before(
    algorithm, env, settings
):
    model = algorithm("MlpPolicy", VecNormalize(vec(env)), overlap=True, **settings)
    model.learn(4 * 4 * model.n_steps, kept := Keeps())
    model.env.close()
    assert len(kept.buffers) == 4
    for k, buffer in enumerate(kept.buffers):
        lagging = log_probs(model, kept.policies[max(k - 1, 0)], buffer)
        np.testing.assert_allclose(buffer.log_probs, lagging, atol=1e-4)
        current = log_probs(model, kept.policies[k], buffer)
        assert np.allclose(buffer.log_probs, current, atol=1e-4) == (k == 0)


@pytest.mark.long
def test_overlap_begins_with_sb3s_own_rollout_and_so_with_real_statistics():
    def buffers(algorithm, **overlap):
        with vec("CartPole-v1") as env:
            model = algorithm("MlpPolicy", VecNormalize(env), **SMALL, **overlap)
            model.learn(128, kept := Keeps())
        return kept.buffers

    (first, second), (expected, _) = buffers(PPO, overlap=True), buffers(stable_baselines3.PPO)
    np.testing.assert_allclose(first.returns, expected.returns, atol=1e-4)
    assert abs(second.observations).max() < 10


@pytest.mark.parametrize("activation", [torch.nn.Tanh, torch.nn.GELU])
def test_target_kl_throws_no_rollout_away(activation):
    settings = SMALL | {"target_kl": 1e-4, "policy_kwargs": {"activation_fn": activation}}
    with vec("CartPole-v1") as env:
        model = PPO("MlpPolicy", env, overlap=True, **settings).learn(6 * 64, kept := Keeps())
    biases = [tuple(x["action_net.bias"].tolist()) for x in kept.policies]
    assert len(set(biases)) == 6 and model.target_kl == 1e-4


@pytest.mark.long
def test_with_overlap_a_callback_can_edit_the_buffer_and_stop_and_workers_change_no_bit():
    def callback(variables, _):
        variables["rewards"] += 100
        return variables["self"].num_timesteps != 160

    def run(workers):
        with vec("CartPole-v1", workers=workers) as env:
            model = PPO("MlpPolicy", VecMonitor(env), overlap=True, **SMALL).learn(999, callback)
            assert model.rollout_buffer.rewards[:7].min() == 101
            model.learn(64, reset_num_timesteps=False)
            assert model.env.episode_count == sum(x["episodes"] - 1 for x in env.stats()["envs"])
        return weights_of(model)

    assert run(0) == run(1) == run(3)


def test_a_rollout_that_was_begun_is_not_cut_to_another_length():
    class Shortens(PPO):
        def train(self):
            self.n_steps = self.rollout_buffer.buffer_size = 8

    with vec("CartPole-v1") as env, pytest.raises(ValueError, match="n_steps has become 8"):
        Shortens("MlpPolicy", env, overlap=True, **SMALL).learn(256)


@pytest.mark.long
def test_a_seeded_run_repeats_with_callbacks_saves_and_a_second_learn(tmp_path):
    def run():
        env, for_evaluation = VecNormalize(vec(PENDULUM)), VecNormalize(vec(PENDULUM, workers=0))
        model = PPO("MlpPolicy", env, overlap=True, **SMALL)
        saver = CheckpointCallback(20, tmp_path, save_vecnormalize=True)
        model.learn(192, [EvalCallback(for_evaluation, eval_freq=24, verbose=0), saver])
        env.state_dict()  # Nothing is pending.
        model.learn(128, reset_num_timesteps=False)
        assert [x["steps"] for x in env.stats()["envs"]] == [model.num_timesteps // 4] * 4
        model.save(tmp_path / "last")
        env.close()
        return weights_of(model)

    assert run() == run() == weights_of(stable_baselines3.PPO.load(tmp_path / "last"))
    assert PPO.load(tmp_path / "rl_model_80_steps").overlap


def test_no_rollout_is_left_running_when_the_update_raises():
    class Fails(PPO):
        def train(self):
            if self.num_timesteps == 128:
                raise KeyboardInterrupt
            super().train()

    with vec("CartPole-v1") as env:
        model = Fails("MlpPolicy", env, overlap=True, **SMALL)
        with pytest.raises(KeyboardInterrupt):
            model.learn(1000)
        assert not env.waiting and env.get_attr("gravity") == [9.8] * 4
        assert model.learn(64, reset_num_timesteps=False).num_timesteps == 192


@pytest.mark.parametrize("workers", [0, 2])
def test_a_rollout_that_an_exception_drops_is_not_missing_from_an_episodes_length(workers):
    class Fails(Keeps):
        def _on_rollout_start(self):
            if self.n_calls:
                raise KeyboardInterrupt

    with ShmVecEnv([PENDULUM] * 2, workers=workers) as env:
        model = PPO("MlpPolicy", VecMonitor(env), overlap=True, **SMALL)
        with pytest.raises(KeyboardInterrupt):
            model.learn(1000, Fails())
        model.learn(32, reset_num_timesteps=False)
    assert {x["l"] for x in model.ep_info_buffer} == {7}


@pytest.mark.parametrize("overlap", [False, True])
def test_ctrl_c_during_the_first_rollout_breaks_it_off(overlap):
    class Interrupts(gymnasium.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == 3:
                os.kill(trainer, signal.SIGINT)
                time.sleep(0.3)
            return super().step(action)

    trainer = os.getpid()
    with ShmVecEnv([lambda: Interrupts(PENDULUM()), PENDULUM], workers=2) as env:
        model = PPO("MlpPolicy", VecMonitor(env), overlap=overlap, **SMALL)
        with pytest.raises(KeyboardInterrupt):
            model.learn(1000)
        assert env.get_attr("steps", 0)[0] < 16
        model.learn(32, reset_num_timesteps=False)
    assert {x["l"] for x in model.ep_info_buffer} == {7}


@pytest.mark.long
@pytest.mark.parametrize(
    ("algorithm", "settings"), [(PPO, SMALL | {"overlap": True}), (DQN, TINY)], ids=["PPO", "DQN"]
)
def test_a_callback_can_give_the_model_another_env(algorithm, settings):
    class Switches(Keeps):
        def _on_rollout_end(self):
            if self.n_calls == 16:
                self.model.set_env(second)
                self.model._last_obs = second.reset()

    with vec("CartPole-v1") as first, vec("CartPole-v1") as second:
        algorithm("MlpPolicy", first, **settings).learn(192, Switches())
        assert [x.stats()["envs"][0]["steps"] for x in (first, second)] == [16, 32]


def test_a_callback_that_uses_the_env_too_late_is_told():
    class Curriculum(Keeps):
        def _on_rollout_start(self):
            self.training_env.set_attr("level", self.num_timesteps)

    with vec("CartPole-v1") as env, pytest.warns(UserWarning, match="set_attr.* on_rollout_start"):
        PPO("MlpPolicy", env, overlap=True, **SMALL).learn(128, Curriculum())


def test_an_env_that_cannot_overlap_gets_sb3s_own_loop_and_one_warning():
    model = PPO("MlpPolicy", vec("CartPole-v1", DummyVecEnv), overlap=True, **SMALL)
    with pytest.warns(UserWarning, match="no overlap") as caught:
        model.learn(128)
    plain = stable_baselines3.PPO("MlpPolicy", vec("CartPole-v1", DummyVecEnv), **SMALL).learn(128)
    assert len(caught) == 1
    np.testing.assert_allclose(*(x.policy.parameters_to_vector() for x in (model, plain)), 0, 1e-4)


@pytest.mark.long
def test_the_report_suggests_overlap_for_envs_that_wait_until_it_is_on():
    class Slow(PPO):
        def train(self):
            time.sleep(0.3)

    waiting = functools.partial(
        envs.Counter, fault=functools.partial(time.sleep, 0.02), at="always"
    )
    with vec(waiting, workers="per_env") as env:
        model = Slow("MlpPolicy", env, **SMALL).learn(192)
        assert "overlap=True" in env.report().advice
        model.overlap = True
        model.learn(128)
        assert "overlap=True" not in env.report().advice


@pytest.mark.parametrize(
    "space", [spaces.Discrete(4), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)], ids=str
)
@pytest.mark.filterwarnings("error:collecting rollouts")
def test_maskable_ppo_obeys_the_masks_in_the_workers_and_loads_in_sb3_contrib(space, tmp_path):
    with vec(functools.partial(envs.Gated, space)) as env:
        model = MaskablePPO("MlpPolicy", env, **SMALL).learn(128, kept := Keeps())
        assert env.evaluate(model, range(4)).returns.tolist() == [5] * 4
        for buffer in kept.buffers:
            assert (buffer.rewards >= 1).all() and not buffer.action_masks.all()
        model.save(tmp_path / "model")
        expected = log_probs(model, kept.policies[1], kept.buffers[1])
        np.testing.assert_allclose(kept.buffers[1].log_probs, expected, atol=1e-4)
        model.learn(64, kept, use_masking=False)
        assert (kept.buffers[0].rewards < 0).any()
    assert sb3_contrib.MaskablePPO.load(tmp_path / "model").num_timesteps == 128


OFF_POLICY = {
    "SAC": (SAC, PENDULUM, {}),
    "SAC with gSDE": (SAC, PENDULUM, {"use_sde": True, "train_freq": 3, "gradient_steps": -1}),
    "TD3": (TD3, PENDULUM, {"action_noise": OrnsteinUhlenbeckActionNoise(np.zeros(1), np.ones(1))}),
    "DQN": (DQN, "CartPole-v1", {"train_freq": 2, "target_update_interval": 16}),
}


@pytest.mark.parametrize("name", OFF_POLICY)
def test_off_policy_envs_step_during_updates_and_the_buffer_has_what_they_did(name, tmp_path):
    algorithm, task, settings = OFF_POLICY[name]
    settings = TINY | settings | {"policy_kwargs": {"net_arch": [8]}}
    was_stepping = []

    class Watched(algorithm):
        def train(self, *arguments, **keywords):
            was_stepping.append(env.waiting)
            super().train(*arguments, **keywords)

    with vec(task) as env:
        model = Watched("MlpPolicy", VecNormalize(env), **settings).learn(240)
    assert all(was_stepping[:-1]) and not was_stepping[-1]
    plain_class = getattr(stable_baselines3, algorithm.__name__)
    plain = plain_class("MlpPolicy", vec(task, DummyVecEnv), **settings).learn(240)
    assert model._n_updates == plain._n_updates > 0
    reference, buffer = vec(task, DummyVecEnv), model.replay_buffer
    obs = reference.reset()
    assert buffer.pos == 60 and buffer.dones.any()
    for t in range(buffer.pos):
        np.testing.assert_allclose(buffer.observations[t], obs, atol=1e-3)
        actions = buffer.actions[t]
        actions = actions[:, 0] if algorithm is DQN else model.policy.unscale_action(actions)
        obs, rewards, dones, infos = reference.step(actions)
        last = [info.get("terminal_observation", x) for info, x in zip(infos, obs, strict=True)]
        np.testing.assert_allclose(buffer.next_observations[t], last, atol=1e-3)
        np.testing.assert_allclose(buffer.rewards[t], rewards, atol=1e-3)
        assert buffer.dones[t].tolist() == dones.tolist()
    model.save(tmp_path / "model")
    assert weights_of(plain_class.load(tmp_path / "model")) == weights_of(model)


def test_a_subclass_chooses_each_action_once_and_the_buffer_has_that_action(tmp_path):
    chosen = []

    class Careful(TD3):
        def _sample_action(self, *arguments):
            actions, scaled = super()._sample_action(*arguments)
            chosen.append(scaled / 2)
            return actions / 2, scaled / 2

    class Saves(BaseCallback):
        def _on_rollout_start(self):
            if self.n_calls == 5:
                self.model.save(tmp_path / "model")

        def _on_step(self):
            self.locals["env"].latest = self.n_calls
            return True

    with vec(PENDULUM) as env:
        model = Careful("MlpPolicy", env, policy_kwargs={"net_arch": [8]}, **TINY)
        assert model.learn(32, Saves()).env.latest == 8
    np.testing.assert_array_equal(model.replay_buffer.actions[:8], chosen)
    assert "_sample_action" not in vars(stable_baselines3.TD3.load(tmp_path / "model"))


def test_her_works_and_does_not_depend_on_the_workers():
    def run(workers):
        with vec(envs.Goal, workers=workers) as env:
            her = {"replay_buffer_class": stable_baselines3.HerReplayBuffer, "learning_starts": 24}
            model = SAC("MultiInputPolicy", env, policy_kwargs={"net_arch": [8]}, **TINY | her)
            return weights_of(model.learn(80))

    assert run(0) == run("auto")


def test_an_exception_in_a_gradient_step_leaves_no_gap_in_the_buffer():
    class Fails(DQN):
        def train(self, *arguments, **keywords):
            if self.num_timesteps == 16:
                raise KeyboardInterrupt

    with ShmVecEnv(envs.counters(length=99)) as env:
        model = Fails("MlpPolicy", env, train_freq=1, **TINY)
        with pytest.raises(KeyboardInterrupt):
            model.learn(100)
        assert not env.waiting
        model.learn(12, reset_num_timesteps=False)
    assert model.replay_buffer.observations[:8, 0, 1].tolist() == list(range(8))


def test_another_vec_env_gets_sb3s_own_loop_and_one_warning():
    with pytest.warns(UserWarning, match="not a ShmVecEnv") as caught:
        model = DQN("MlpPolicy", vec("CartPole-v1", DummyVecEnv), **TINY).learn(64)
    plain = stable_baselines3.DQN("MlpPolicy", vec("CartPole-v1", DummyVecEnv), **TINY).learn(64)
    assert len(caught) == 1 and weights_of(model) == weights_of(plain)

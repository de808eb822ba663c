import functools
import inspect

import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_adversary_v3, simple_reference_v3
from pettingzoo import ParallelEnv
from pettingzoo.butterfly.knights_archers_zombies import knights_archers_zombies
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

import shmvec
from shmvec.multiagent import ShmMultiAgentEnv
from shmvec.sb3 import as_vec_env

PARTICLES = functools.partial(simple_reference_v3.parallel_env, max_cycles=10)
# PettingZoo 1.25 calls it spawn_rate.
SPAWN = next(
    x for x in inspect.signature(knights_archers_zombies.raw_env).parameters if "spawn" in x
)
ZOMBIES = functools.partial(knights_archers_zombies.parallel_env, max_cycles=200, **{SPAWN: 2})


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("factory", [PARTICLES, ZOMBIES])
def test_rows_equal_the_envs_own_results(factory, mode):
    reference, short_handed, episodes = factory(), 0, 0
    with ShmMultiAgentEnv([factory] * 2, autoreset_mode=mode) as env:
        agents = env.possible_agents
        rows = {agent: len(agents) + j for j, agent in enumerate(agents)}  # Those of env 1.
        (obs, info), expected = env.reset(seed=0), reference.reset(seed=1)[0]
        env.action_space.seed(0)
        while episodes < 2:
            assert obs.shape == env.observation_space.shape
            assert [
                agent for agent in agents if info["agent_mask"][rows[agent]]
            ] == reference.agents
            for agent, row in rows.items():
                np.testing.assert_array_equal(obs[row], expected.get(agent, 0))
            short_handed += 0 < len(reference.agents) < len(agents)
            actions = env.action_space.sample()
            obs, rewards, terminated, truncated, info = env.step(actions)
            if not reference.agents:
                expected = reference.reset()[0]
                continue
            expected, *results, _ = reference.step({x: actions[rows[x]] for x in reference.agents})
            for agent, row in rows.items():
                unheard = 0, not reference.agents, False
                own = [x.get(agent, default) for x, default in zip(results, unheard, strict=True)]
                assert [rewards[row], terminated[row], truncated[row]] == own
                if mode == "SameStep" and any(own[1:]):
                    np.testing.assert_array_equal(info["final_obs"][row], expected.get(agent, 0))
            episodes += not reference.agents
            if mode == "SameStep" and not reference.agents:
                expected = reference.reset()[0]
    assert bool(short_handed) == (factory is ZOMBIES)


def test_sb3_trains_a_shared_policy():
    env = as_vec_env(ShmMultiAgentEnv([PARTICLES] * 2, autoreset_mode="SameStep"))
    model = PPO("MlpPolicy", env, n_steps=32, n_epochs=1).learn(128)
    env.close()
    assert [episode["l"] for episode in model.ep_info_buffer] == [10] * 12


def test_a_reset_mask_takes_whole_envs():
    with ShmMultiAgentEnv([PARTICLES] * 2) as env:
        before = env.reset(seed=0)[0]
        after = env.reset(options={"reset_mask": np.arange(4) < 2})[0]
        assert (before == after).all(axis=1).tolist() == [False, False, True, True]
        with pytest.raises(ValueError, match="all the agents"):
            env.reset(options={"reset_mask": np.arange(4) < 1})
        with pytest.raises(shmvec.SpaceMismatchError, match="4 actions"):
            env.step(np.zeros(2, int))
        with pytest.raises(ValueError, match="SameStep"):
            as_vec_env(env)


def test_envs_that_do_not_fit_get_a_clear_error():
    with pytest.raises(
        shmvec.SpaceMismatchError, match=r"env 0.*can't share a batch.*'agent_0'.*'adversary_0'"
    ):
        ShmMultiAgentEnv([simple_adversary_v3.parallel_env])
    with pytest.raises(TypeError, match="parallel_env"):
        ShmMultiAgentEnv([simple_reference_v3.env])


class Duel(ParallelEnv):
    """Every observation is 5, and an allowed action gives 1. The agents last 2 and 7 steps."""

    metadata, possible_agents, render_mode = {}, ["a", "b"], None

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def each(self, agents):
        masks = {x: {"action_mask": np.arange(2) == self.time % 2} for x in agents}
        return dict.fromkeys(agents, np.float32([5])), masks

    def reset(self, seed=None, options=None):
        self.agents, self.time = ["a", "b"], 0
        return self.each(self.agents)

    def step(self, actions):
        rewards = {x: 1.0 if action == self.time % 2 else 0.5 for x, action in actions.items()}
        self.time += 1
        over = {x: self.time == {"a": 2, "b": 7}[x] for x in self.agents}
        self.agents = [x for x in over if not over[x]]
        obs, infos = self.each(over)
        return obs, rewards, over, dict.fromkeys(over, False), infos


@pytest.mark.parametrize("name", ["PPO", "A2C", "MaskablePPO"])
@pytest.mark.parametrize("way", ["workers", "lock-step", "overlap"])
def test_rows_of_absent_agents_reach_neither_the_update_nor_the_statistics(name, way):
    trained = []

    class Watched(getattr(shmvec.sb3, name)):
        def train(self):
            trained.append(self.rollout_buffer.rewards.copy())
            super().train()

    with ShmMultiAgentEnv([Duel] * 2, autoreset_mode="SameStep") as agents:
        env = VecNormalize(as_vec_env(agents), norm_obs=way != "workers", norm_reward=False)
        Watched("MlpPolicy", env, n_steps=21, overlap=way == "overlap").learn(3 * 84)
        assert ("in the workers" in agents.report().training["collecting"]) == (way != "lock-step")
    assert [x.size for x in trained] == [2 * 3 * (2 + 7)] * 3
    assert np.min(trained) == (1 if name == "MaskablePPO" else 0.5)
    assert env.ret_rms.count == pytest.approx(3 * 54, abs=0.01)
    assert way == "workers" or env.obs_rms.mean == pytest.approx(5, abs=0.01)


def test_an_algorithm_that_would_train_on_absent_agents_is_refused_but_may_be_evaluated():
    with ShmMultiAgentEnv([Duel] * 2, autoreset_mode="SameStep") as agents:
        model = PPO("MlpPolicy", as_vec_env(agents), n_steps=16)
        with pytest.raises(shmvec.ShmVecError, match=r"row 0 is absent.*shmvec\.sb3"):
            model.learn(64)
        assert sorted(evaluate_policy(model, model.env, 4, return_episode_rewards=True)[1]) == [
            2,
            2,
            7,
            7,
        ]

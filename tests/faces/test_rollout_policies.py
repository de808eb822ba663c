"""A rollout's policy: its state and its random numbers, with any number of workers."""

import collections
import functools
import os
import random
import time
import tracemalloc

import gymnasium
import numpy as np
import pytest

import shmvec
from tests import envs
from tests.envs import by_rule
from tests.helpers import run_python, script


def showing(obs, value):
    return np.zeros(len(obs), np.int64), {"x": np.full(len(obs), float(value))}


def shown(env, policy, steps=2):
    return env.rollout(policy, steps).extras["x"][:, -1].tolist()


class Recurrent:
    def __init__(self, weights):
        self.weights = weights
        self.h = np.zeros(1)
        self.memory = {"seen": collections.deque(), "scale": 1}

    def __call__(self, obs):
        self.h = self.h + 1
        self.memory["seen"].append(0)
        seen = len(self.memory["seen"]) * self.memory["scale"]
        return showing(obs, self.h[0] + 100 * seen + 10_000 * float(self.weights[0]))


def history(workers):
    shared = Recurrent(np.zeros(1))
    count, step = 0, 1

    def counting(obs):
        nonlocal count
        count += step
        return showing(obs, count)

    class Local:
        calls = 0

        def __call__(self, obs):
            type(self).calls += 1
            return showing(obs, self.calls + self.offset)

    local, seen = Local(), []
    with shmvec.ShmVectorEnv(envs.counters(), workers=workers) as env:
        env.reset(seed=0)
        for turn in range(4):
            shared.weights += 1
            shared.memory["scale"] = local.offset = step = turn
            if turn == 2:
                env.evaluate(by_rule, [0]), env.reset()
                shared.h = np.zeros(1)
            leading_there = shared, shared.__call__, lambda obs: shared(obs)
            for policy in (*leading_there, counting, local, Recurrent(np.zeros(1))):
                seen.append(shown(env, policy))
    return seen


def test_state_lasts_and_changes_arrive_as_without_workers():
    assert history(2) == history(0)


def test_torch_is_seeded_and_its_weights_leave_state_alone():
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.h = torch.nn.GRU(1, 1), None

        @torch.no_grad()
        def forward(self, obs):
            _, self.h = self.cell(torch.ones(1, 1), self.h)
            return showing(obs, self.h)

    def run(workers):
        torch.manual_seed(0)
        net, seen, draws = Net(), [], []
        with shmvec.ShmVectorEnv(envs.counters(), workers=workers) as env:
            for _ in range(2):
                env.reset(seed=0)
                draws.append(shown(env, lambda obs: showing(obs, torch.rand(1))))
                seen.append(shown(env, net))
                net.cell.weight_ih_l0.data += 1
        return seen, draws

    seen, draws = run(1)
    assert seen == run(0)[0] and draws[0] == draws[1]


class Drawing:
    def __init__(self, generator):
        self.generator = generator

    def __call__(self, obs):
        return showing(obs, self.generator.random())


def test_a_generator_that_the_policy_holds_gives_its_own_numbers():
    with shmvec.ShmVectorEnv(envs.counters(), workers=2) as env:
        env.reset()
        for kind in (np.random.default_rng, np.random.RandomState, random.Random):
            policy, twin = Drawing(kind(0)), kind(0)
            for _ in range(2):
                drawn = env.rollout(policy, 3).extras["x"]
                assert drawn.tolist() == [[twin.random()] * 4 for _ in range(3)]


def test_a_policy_keeps_its_state_when_a_worker_dies():
    policy = Recurrent(np.zeros(1))
    with shmvec.make_vec("CartPole-v1", 2, workers=1, on_failure="restart") as env:
        env.reset()
        env.rollout(policy, 2)
        os.kill(env.stats()["workers"][0]["pid"], 9)
        assert shown(env, policy) == [303, 404]
    assert policy.h == 4


def test_only_a_policy_without_state_goes_to_the_workers():
    def counting(obs):
        calls.append(0)
        return showing(obs, os.getpid())

    calls = []
    with shmvec.ShmVectorEnv(envs.counters(), workers=1) as env:
        env.reset()
        assert shown(env, counting) == [os.getpid()] * 2
        worker = env.stats()["workers"][0]["pid"]
        assert shown(env, lambda obs: showing(obs, os.getpid())) == [worker] * 2
    assert len(calls) == 2


class Card:
    pass


@pytest.mark.parametrize("is_local", [False, True])
def test_objects_reach_the_policy_and_the_trainer_in_their_own_class(is_local):
    kind = type("Token", (), {"__qualname__": "f.<locals>.Token"}) if is_local else Card

    class Anything(gymnasium.Space):
        def __eq__(self, other):
            return True

    class Dealer(gymnasium.Env):
        observation_space, action_space = Anything(), gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return kind(), {}

        def step(self, action):
            return kind(), 0.0, False, False, {}

    with shmvec.ShmVectorEnv([Dealer] * (2 * os.cpu_count())) as env:
        env.reset()
        rollout = env.rollout(lambda obs: showing(obs, all(type(x) is kind for x in obs)), 2)
        assert len(env.stats()["workers"]) < env.num_envs
    assert rollout.extras["x"].all()
    assert {type(x) for step in rollout.obs for x in step} == {kind}


class Endless(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1, 2))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, raises):
        self.raises = raises

    def reset(self, *, seed=None, options=None):
        return np.zeros((1, 2), np.float32), {}

    def step(self, action):
        if self.raises:
            raise KeyError("no such sensor")
        time.sleep(0.01)
        return self.reset()[0], 0.0, False, False, {}


@pytest.mark.parametrize("options", [{"workers": 2}, {"spare_envs": 1}])
def test_a_reset_ends_the_rest_of_a_failed_rollout(options):
    factories = [functools.partial(Endless, raises) for raises in (True, False)]
    with shmvec.ShmVectorEnv(factories, **options) as env:
        env.reset()
        with pytest.raises(KeyError):
            env.rollout(lambda obs: showing(obs, 0), 1000)
        env.reset()
        assert env.stats()["envs"][1]["steps"] < 1000


class Large(Endless):
    observation_space = gymnasium.spaces.Box(0, 1, (1 << 16,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1 << 16, np.float32), {}

    def step(self, action):
        self.steps = getattr(self, "steps", 0) + 1
        if self.raises and self.steps == 20:
            raise KeyError("no such sensor")
        return self.reset()[0], 0.0, self.steps % 10 == 0, False, {}


def test_a_rollout_does_not_count_as_a_leak():
    factories = [functools.partial(Large, False)]
    with shmvec.ShmVectorEnv(factories, workers=1) as env:
        limit = env.stats()["workers"][0]["memory"] + 25e6
    with shmvec.ShmVectorEnv(factories, workers=1, max_worker_memory=limit) as env:
        env.reset()
        env.rollout(lambda obs: showing(obs, 0), 200)
        assert env.stats()["workers"][0]["restarts"] == 0


def test_failures_do_not_multiply_a_rollouts_memory():
    factories = [functools.partial(Large, True)]
    with shmvec.ShmVectorEnv(factories, workers=1, on_failure="restart") as env:
        env.reset()
        tracemalloc.start()
        try:
            rollout = env.rollout(lambda obs: showing(obs, 0), 150)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert rollout.truncated.sum() > 5 and peak < 3 * rollout.obs.nbytes


def test_a_rollout_takes_thousands_of_arrays():
    extras = {f"sensor number {i}": np.full(4, i) for i in range(4000)}
    with shmvec.ShmVectorEnv(envs.counters(), workers=0) as env:
        env.reset()
        rollout = env.rollout(lambda obs: (by_rule(obs), extras), 2)
    assert [x[1, 3] for x in rollout.extras.values()] == list(range(4000))


SETTINGS = {"noise": np.zeros(1)}


class Imported:
    scale = 1

    def __call__(self, obs):
        return showing(obs, self.scale * SETTINGS["noise"][0])


def test_an_imported_policy_has_its_modules_current_settings(monkeypatch):
    with shmvec.ShmVectorEnv(envs.counters(), workers=1) as env:
        env.reset()
        assert shown(env, Imported()) == [0, 0]
        monkeypatch.setattr(Imported, "scale", 2)
        monkeypatch.setitem(SETTINGS, "noise", np.full(1, 3))
        assert shown(env, Imported()) == [6, 6]


SETTINGS_OF_A_SCRIPT = """
import functools, os, numpy as np, torch, shmvec, config

def push(side, obs):
    return np.full(len(obs), int(side))

def importing(obs):
    from config import SIDE
    return push(SIDE, obs)

weight = torch.ones(1, requires_grad=True)
policies = [
    functools.partial(lambda module, obs: push(module.SIDE, obs), config),
    importing,
    lambda obs: push(config.side(), obs),
    lambda obs: push(os.environ.get("SIDE", 0), obs),
    lambda obs: push((weight * 1).numpy()[0], obs),
]
with shmvec.make_vec("CartPole-v1", 2, workers=1) as env, torch.no_grad():
    config.SIDE, config.side, os.environ["SIDE"] = 1, lambda: 1, "1"
    left, right = (env.evaluate(functools.partial(push, x), [0]).lengths for x in (0, 1))
    assert left != right
    for policy in policies:
        assert env.evaluate(policy, [0]).lengths == right
        env.reset()
        assert env.rollout(policy, 3).actions.all()
"""


@pytest.mark.long
def test_a_policy_sees_what_the_script_has_set_since_the_workers_began(tmp_path):
    config = "SIDE = 0\nclass Arguments: pass\nARGUMENTS = Arguments()\ndef side(): return 0\n"
    (tmp_path / "config.py").write_text(config)
    result = run_python(script(tmp_path, SETTINGS_OF_A_SCRIPT))
    assert result.returncode == 0, result.stderr

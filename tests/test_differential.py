"""Random envs, wrappers, options and sequences of calls give what `SyncVectorEnv` gives."""

import functools
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import shmvec
from tests.helpers import assert_same, examples

COUNT = 3
SPACES = {
    "vector": lambda: spaces.Box(-1, 1, (2,), np.float32),
    "discrete": lambda: spaces.Discrete(5),
    "dict": lambda: spaces.Dict(a=spaces.Box(0, 9, (2, 2), np.uint8), b=spaces.MultiBinary(2)),
}
WRAPPERS = {
    "time limit": lambda env: wrappers.TimeLimit(env, 4),
    "flatten": wrappers.FlattenObservation,
    "stack": lambda env: wrappers.FrameStackObservation(env, 2),
    "normalise rewards": wrappers.NormalizeReward,
    "sticky": lambda env: wrappers.StickyAction(env, 0.3),
}
SEEDS = st.integers(0, 99)


class Walk(gymnasium.Env):
    def __init__(self, space):
        self.action_space = spaces.Discrete(3)
        self.observation_space = SPACES[space]()
        self.gain, self.t, self.fails = 1.0, 0, False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {"t": 0}

    def step(self, action):
        if self.fails:
            raise RuntimeError("injected")
        self.t += 1
        reward = float(self.gain * action + self.np_random.random())
        return self.observe(), reward, bool(self.np_random.random() < 0.25), False, {"t": self.t}

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observation_space.sample()

    def roll(self, sides):
        return int(self.np_random.integers(sides))


def make(space, names):
    return functools.reduce(lambda env, name: WRAPPERS[name](env), names, Walk(space))


def policy(obs):
    batch = obs["a"] if isinstance(obs, dict) else obs
    return (np.abs(batch.reshape(len(batch), -1)).sum(1) * 7).astype(np.int64) % 3


def set_fails(env, fails):
    env.unwrapped.fails = fails


class Differential(RuleBasedStateMachine):
    env = None

    @initialize(
        space=st.sampled_from(sorted(SPACES)),
        names=st.lists(st.sampled_from(sorted(WRAPPERS)), max_size=3, unique=True),
        mode=st.sampled_from(["NextStep", "SameStep"]),
        workers=st.sampled_from([0, 0, 1, "auto"]),
        copy=st.booleans(),
    )
    def start(self, space, names, mode, workers, copy):
        self.factory = functools.partial(make, space, names)
        self.mode = mode
        self.options = {"workers": workers, "copy": copy, "on_failure": "restart"}
        self.begin(0)

    def begin(self, seed):
        self.teardown()
        self.reference = SyncVectorEnv([self.factory] * COUNT, autoreset_mode=self.mode)
        self.env = self.new_env()
        self.both(lambda env: env.reset(seed=seed))

    def new_env(self, **changes):
        options = {**self.options, **changes}
        return shmvec.ShmVectorEnv([self.factory] * COUNT, autoreset_mode=self.mode, **options)

    def both(self, call):
        expected = call(self.reference)
        assert_same(call(self.env), expected)
        self.obs = expected[0]

    @rule(actions=st.lists(st.integers(0, 2), min_size=COUNT, max_size=COUNT))
    def step(self, actions):
        self.both(lambda env: env.step(np.array(actions)))

    @rule(mask=st.lists(st.booleans(), min_size=COUNT, max_size=COUNT).filter(any), seed=SEEDS)
    def masked_reset(self, mask, seed):
        self.both(lambda env: env.reset(seed=seed, options={"reset_mask": np.array(mask)}))

    @rule(gain=st.integers(1, 3))
    def calls(self, gain):
        for env in (self.env, self.reference):
            env.set_attr("gain", float(gain))
        assert self.env.call("roll", 99) == self.reference.call("roll", 99)

    @rule(steps=st.integers(1, 6))
    def rollout(self, steps):
        found = self.env.rollout(policy, steps)
        for t in range(steps):
            self.obs, *expected = self.reference.step(policy(self.obs))
            is_dict = isinstance(found.obs, dict)
            obs = {k: x[t + 1] for k, x in found.obs.items()} if is_dict else found.obs[t + 1]
            rest = [found.rewards[t], found.terminated[t], found.truncated[t], found.infos[t]]
            assert_same([obs, rest], [self.obs, expected])

    @rule(seeds=st.lists(SEEDS, min_size=1, max_size=4))
    def evaluate(self, seeds):
        lengths = []
        for seed in seeds:
            single = SyncVectorEnv([self.factory])
            obs, over, length = single.reset(seed=seed)[0], False, 0
            while not over:
                obs, _, terminated, truncated, _ = single.step(policy(obs))
                over, length = terminated[0] or truncated[0], length + 1
            lengths.append(length)
        assert self.env.evaluate(policy, seeds).lengths.tolist() == lengths
        self.begin(seeds[0])

    @rule(workers=st.sampled_from([0, 2]))
    def save_and_load(self, workers):
        state = pickle.loads(pickle.dumps(self.env.state_dict()))
        self.step([1] * COUNT)  # Saving has changed nothing.
        self.env.close()
        self.env = self.new_env(workers=workers)
        self.env.load_state_dict(state)
        assert_same(self.env.step(np.ones(COUNT, int))[0], self.obs)

    @rule(culprit=st.integers(0, COUNT - 1), seed=SEEDS)
    def fault(self, culprit, seed):
        self.both(lambda env: env.reset(seed=seed))
        self.env.apply(set_fails, fails=True, indices=culprit)
        found, expected = (x.step(np.ones(COUNT, int))[1:4] for x in (self.env, self.reference))
        for column, value in zip(expected, (0, False, True), strict=True):
            column[culprit] = value
        assert_same(found, expected)
        self.reference.envs[culprit] = self.factory()
        self.env.apply(set_fails, fails=False, indices=culprit)  # What a call has set lasts.
        self.calls_after_a_restart(culprit, seed)
        if "normalise rewards" in self.factory.args[1]:  # The new env has the old statistics.
            self.begin(seed)

    def calls_after_a_restart(self, culprit, seed):
        gains = self.env.get_attr("gain")
        assert len(set(gains)) == 1
        self.reference.envs[culprit].set_wrapper_attr("gain", gains[0])
        self.masked_reset([env == culprit for env in range(COUNT)], seed)

    def teardown(self):
        if self.env is not None:
            self.env.close()


TestDifferential = pytest.mark.long(Differential.TestCase)
TestDifferential.settings = settings(max_examples=examples(30), stateful_step_count=15)

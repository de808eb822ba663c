"""One way to drive every face, so that a test runs on all. FACES have same-step autoreset."""

import collections
import functools

import numpy as np

import shmvec
from tests.envs import Solo

Step = collections.namedtuple("Step", "obs rewards terminated truncated final failure")


class Gymnasium:
    def __init__(self, fns, **options):
        self.count, self.env = len(fns), self.make(fns, autoreset_mode="SameStep", **options)

    def make(self, fns, **options):
        return shmvec.ShmVectorEnv(fns, **options)

    def reset(self, seed=0):
        return self.env.reset(seed=seed)[0]

    def step(self):
        return self.unpack(*self.env.step(np.zeros(self.count, int)))

    def unpack(self, obs, rewards, terminated, truncated, info):
        nothing = np.full(self.count, None)
        failure = info.get("final_info", {}).get("failure", nothing)
        return Step(obs, rewards, terminated, truncated, info.get("final_obs", nothing), failure)

    def call(self, name, *arguments):
        return list(self.env.call(name, *arguments))

    def set_attr(self, name, value):
        self.env.set_attr(name, value)

    def pids(self):
        return [env["pid"] for env in self.env.stats()["envs"]]


class NextStep(Gymnasium):
    """The default mode, in which an episode's last observation is the step's own."""

    def make(self, fns, autoreset_mode, **options):
        return shmvec.ShmVectorEnv(fns, **options)

    def unpack(self, obs, rewards, terminated, truncated, info):
        failure = info.get("failure", np.full(self.count, None))
        return Step(obs, rewards, terminated, truncated, obs, failure)


class MultiAgent(Gymnasium):
    def make(self, fns, **options):
        return shmvec.multiagent.ShmMultiAgentEnv(
            [functools.partial(Solo, x) for x in fns], **options
        )


class Pool(Gymnasium):
    def make(self, fns, **options):
        return shmvec.ShmEnvPool(fns, **options)


class SB3(Gymnasium):
    def make(self, fns, autoreset_mode, **options):
        return shmvec.ShmVecEnv(fns, **options)

    def reset(self, seed=0):
        self.env.seed(seed)
        return self.env.reset()

    def unpack(self, obs, rewards, dones, infos):
        keys = "TimeLimit.truncated", "terminal_observation", "failure"
        truncated, final, failure = ([info.get(key) for info in infos] for key in keys)
        return Step(obs, rewards, dones & ~np.array(truncated), np.array(truncated), final, failure)

    def call(self, name, *arguments):
        return self.env.env_method(name, *arguments)


FACES = [SB3, Gymnasium, Pool, MultiAgent]

"""The envs whose checkpoints are kept in tests/data, each with the steps that followed it.

The files name this module's classes, so those must stay. To record the files of a new version of
the format, run `python -m tests.stored_checkpoints`.
"""

import enum
import functools
import lzma
import pathlib
import pickle
import random
import sys
import zlib

import gymnasium
import numpy as np

import shmvec

DATA = pathlib.Path(__file__).parent / "data"


class Level(enum.Enum):
    EASY = 1
    HARD = 2


class Game(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 99, (1,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, draws=False):
        self.draws = draws
        self.level = Level.EASY
        self.gain = 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1), {}

    def step(self, action):
        self.t += 1
        noise = np.random.random() + random.random() if self.draws else self.np_random.random()
        reward = self.gain * (10.0 if self.level is Level.HARD else 1.0)
        return np.array([self.t + noise]), reward, self.t == 5, False, {}


def set_gain(env, gain):
    env.gain = gain


def agents():
    from mpe2 import simple_reference_v3

    return simple_reference_v3.parallel_env()


DRAWING = [functools.partial(Game, draws=True)] * 3
CASES = {
    "kept_calls": lambda: shmvec.ShmVectorEnv([Game] * 2, on_failure="restart"),
    "atari": lambda: shmvec.make_vec("ale_py:ALE/Breakout-v5", 1, workers=0),
    "mujoco": lambda: shmvec.make_vec("InvertedPendulum-v5", 2, workers=0),
    "pool": lambda: shmvec.ShmEnvPool([Game] * 2, 2),
    "draws_auto": lambda: shmvec.ShmVectorEnv(DRAWING),
    "draws_one_worker": lambda: shmvec.ShmVectorEnv(DRAWING, workers=1),
    "compiled": lambda: shmvec.compiled.make_vec("CartPole-v1", 2, workers=0),
    "agents": lambda: shmvec.multiagent.ShmMultiAgentEnv([agents] * 2, workers=0),
}


def actions(env, t):
    space = getattr(env, "single_action_space", env.action_space)
    return np.full((env.num_envs, *space.shape), t % 2, space.dtype)


def next_steps(name, env):
    """Return the observations and rewards of the next steps. A frame is given by its checksum."""
    results = [env.recv()[:2]] if name == "pool" else []
    results += [env.step(actions(env, t))[:2] for t in range(8)]
    if name == "atari":
        results = [(np.array([zlib.crc32(obs)]), rewards) for obs, rewards in results]
    return [[*obs.ravel().tolist(), *rewards.tolist()] for obs, rewards in results]


def record(name):
    with CASES[name]() as env:
        env.reset(seed=0)
        if name == "kept_calls":
            env.set_attr("level", Level.HARD)
            env.apply(set_gain, [2, 3], keep=True)
        for t in range(3):
            env.step(actions(env, t))
        if name == "pool":
            env.send(actions(env, 0))
        state = env.state_dict()
        folder = DATA / f"checkpoint-v{state['version']}"
        folder.mkdir(exist_ok=True)
        content = pickle.dumps((state, next_steps(name, env)), 4)
        (folder / f"{name}.xz").write_bytes(lzma.compress(content))


if __name__ == "__main__":
    from tests import stored_checkpoints  # The files must name that module, and not `__main__`.

    for case in sys.argv[1:] or CASES:
        stored_checkpoints.record(case)

"""Envs as people write and wrap them, on real libraries. All of them can share a process."""

import collections
import copy
import dataclasses
import enum
import functools
import logging
import math
import random
import time
from collections import deque
from typing import NamedTuple

import cv2
import gymnasium
import networkx
import numpy as np
import scipy.linalg
import scipy.stats
from gymnasium import spaces, wrappers
from scipy.spatial.transform import Rotation
from stable_baselines3.common import atari_wrappers
from stable_baselines3.common.envs import SimpleMultiObsEnv
from stable_baselines3.common.monitor import Monitor

LOG = logging.getLogger(__name__)
MOVES = ((0, 1), (1, 0))
TABLE = [0]
SETTINGS = {"size": 3}


class Plain(gymnasium.Env):
    metadata = {"render_modes": ["ansi"]}
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = spaces.Discrete(2)
    gain = 2.0

    def __init__(self, given=None, render_mode=None):
        assert render_mode is None or render_mode in self.metadata["render_modes"]
        self.given = given

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.normal(size=2)
        return self.x.copy(), {}

    def step(self, action):
        self.x += np.sin(self.x[::-1]) * self.gain + MOVES[action]
        return self.x.copy(), float(self.reward()), False, False, {"mode": "free"}

    def reward(self):
        return math.hypot(*self.x)


class Mode(enum.Enum):
    FREE = 0
    HELD = 1


class Point(NamedTuple):
    x: float
    y: float = 0.0


@dataclasses.dataclass
class Body:
    mass: float = 1.0
    trail: list = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Physics:
    gravity: float = 9.8


EARTH = Physics()


def helper(x, scale=2):
    return np.linalg.norm(x) * scale


class Elaborate(Plain):
    def __init__(self):
        self.body, self.history, self.counts = Body(), deque(maxlen=3), collections.defaultdict(int)
        self.own = np.random.default_rng(1), random.Random(1), np.random.RandomState(1)
        self.mode, self.squash = Mode.FREE, functools.partial(np.clip, a_min=0, a_max=9)

    @property
    def weight(self):
        return self.body.mass * EARTH.gravity

    @staticmethod
    def turn(x):
        return Rotation.from_euler("z", 1).apply([*x, 0])[:2] @ scipy.linalg.expm(np.eye(2))

    def reward(self):
        self.body.mass += self.own[0].random() + self.own[1].random() + self.own[2].rand()
        self.history.append(Point(*copy.deepcopy(self.turn(self.x))))
        self.counts[self.mode] += 1
        LOG.debug("%s at %s", type(self).__name__, time.time())
        small = cv2.resize(np.ones((4, 4), np.uint8), (2, 2), interpolation=cv2.INTER_AREA)
        total = sum(helper(point) for point in self.history) + np.r_[small.sum(), 1].sum()
        return self.squash(total) + self.weight if isinstance(self.body, Body) else 0


class Scaled(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 0.1 * reward


def cleanrl_atari():
    env = wrappers.RecordEpisodeStatistics(gymnasium.make("ale_py:BreakoutNoFrameskip-v4"))
    env = atari_wrappers.MaxAndSkipEnv(atari_wrappers.NoopResetEnv(env, noop_max=3), skip=4)
    env = atari_wrappers.FireResetEnv(atari_wrappers.EpisodicLifeEnv(env))
    env = wrappers.ResizeObservation(atari_wrappers.ClipRewardEnv(env), (84, 84))
    return wrappers.FrameStackObservation(wrappers.GrayscaleObservation(env), 4)


def cleanrl_control():
    env = wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(gymnasium.make("Hopper-v5")))
    env = wrappers.NormalizeObservation(wrappers.ClipAction(env))
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), env.observation_space)
    env = wrappers.TransformReward(wrappers.NormalizeReward(env), lambda r: np.clip(r, -10, 10))
    env.action_space.seed(1)
    return env


def minigrid_view():
    import minigrid.wrappers

    env = gymnasium.make("MiniGrid-Dynamic-Obstacles-5x5-v0")
    return minigrid.wrappers.StochasticActionWrapper(minigrid.wrappers.RGBImgObsWrapper(env))


class Sampler(Plain):
    def reward(self):
        graph = networkx.gnp_random_graph(5, 0.5)
        return scipy.stats.norm.rvs() + graph.number_of_edges() + np.random.normal()


class Declared(Plain):
    metadata = {"shmvec_packable": True}

    def reward(self):
        return TABLE[0]


SAFE = {
    "plain": Plain,
    "elaborate": Elaborate,
    "a wrapper": lambda: Scaled(gymnasium.make("CartPole-v1")),
    "Monitor": lambda: Monitor(Plain()),
    "settings that are only read": lambda: Plain(SETTINGS["size"]),
    "declared": Declared,
    "Taxi": lambda: gymnasium.make(next(x for x in gymnasium.registry if x.startswith("Taxi"))),
    "Atari": cleanrl_atari,
    "control": cleanrl_control,
    "SB3's grid": lambda: np.random.seed(0) or SimpleMultiObsEnv(),
    "libraries that draw": Sampler,
    "LunarLander": lambda: Scaled(gymnasium.make("LunarLander-v3")),
    "MiniGrid": minigrid_view,
    "BabyAI": lambda: gymnasium.make("minigrid:BabyAI-GoToLocal-v0"),
}

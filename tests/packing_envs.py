"""Envs that may share a process, and envs that may not, each for one reason."""

import collections
import copy
import dataclasses
import enum
import functools
import itertools
import logging
import math
import os
import random
import threading
import time
from collections import deque
from typing import NamedTuple

import cv2
import gymnasium
import numpy as np
import scipy.linalg
import scipy.stats
from gymnasium import spaces, wrappers
from numpy.random import rand
from scipy.spatial.transform import Rotation
from stable_baselines3.common import atari_wrappers
from stable_baselines3.common.envs import SimpleMultiObsEnv
from stable_baselines3.common.monitor import Monitor

LOG = logging.getLogger(__name__)
MOVES = ((0, 1), (1, 0))
TABLE = [0]
RNG = np.random.default_rng(0)
SETTINGS = {"size": 3}
PORTS = itertools.count()
CALLS = 0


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
    "MiniGrid": minigrid_view,
    "BabyAI": lambda: gymnasium.make("minigrid:BabyAI-GoToLocal-v0"),
}


def rewarded(function):
    return type("Rewarded", (Plain,), {"reward": function})


def _assigns_a_global(self):
    global CALLS
    CALLS += 1
    return CALLS


def _assigns_through_type(self):
    type(self).gain += 1
    return 0


def _assigns_through_an_alias(self):
    kind = self.__class__
    kind.gain = 3
    return 0


def _keeps_a_default(self, seen=[]):  # noqa: B006
    seen.append(1)
    return len(seen)


def _imports(self):
    import numpy

    return numpy.random.random()


def _counts_in_metadata(self):
    self.metadata["n"] = self.metadata.get("n", 0) + 1
    return self.metadata["n"]


@functools.cache
def _cached():
    return []


class ClassList(Plain):
    seen = []


class ClassCounter(Plain):
    @classmethod
    def bump(cls):
        cls.gain += 1


class Noise:
    def __call__(self, reward):
        return reward + random.random()


class Leaking(gymnasium.RewardWrapper):
    def reward(self, reward):
        return TABLE[0]


class Refusing(Plain):
    metadata = {"shmvec_packable": False}


def _assigns_a_new_class_attribute(self):
    kind = type(self)
    kind.count = getattr(kind, "count", 0) + 1
    return kind.count


def _widens_its_space(self):
    self.observation_space.high[:] += 1
    return 0


def _noise():
    return _noise.rng.normal()


_noise.rng = np.random.default_rng(0)
LEVEL = 0


def _sets_a_setting():
    import tests.packing_envs as settings

    settings.LEVEL += 1
    return rewarded(lambda self: LEVEL)()


def after(action):
    return lambda: (action(), Plain())[1]


def transformed(function):
    return lambda: wrappers.TransformReward(gymnasium.make("CartPole-v1"), function)


UNSAFE = {
    "a mutable global": (rewarded(lambda self: TABLE[0]), "TABLE"),
    "a global that is assigned": (rewarded(_assigns_a_global), "CALLS"),
    "a class attribute through type()": (rewarded(_assigns_through_type), "gain"),
    "a class attribute through an alias": (rewarded(_assigns_through_an_alias), "gain"),
    "a class attribute through cls": (ClassCounter, "gain"),
    "a new class attribute": (rewarded(_assigns_a_new_class_attribute), "count"),
    "a shared space's bounds": (rewarded(_widens_its_space), "space"),
    "a function's attribute": (rewarded(lambda self: _noise()), "_noise.rng"),
    "a constant that a factory changes": (_sets_a_setting, "LEVEL"),
    "a mutable class attribute": (ClassList, "ClassList.seen"),
    "a mutable default": (rewarded(_keeps_a_default), "default"),
    "metadata": (rewarded(_counts_in_metadata), "metadata"),
    "a cache": (rewarded(lambda self: len(_cached())), "_cached"),
    "np.random": (rewarded(lambda self: np.random.normal()), "global generator"),
    "np.random by another name": (rewarded(lambda self: rand()), "global generator"),
    "np.random in a comprehension": (rewarded(lambda self: [rand() for _ in "a"][0]), "generator"),  # noqa: RUF015
    "np.random.seed": (rewarded(lambda self: np.random.seed(0) or 0), "seed"),
    "random": (rewarded(lambda self: random.random()), "global generator"),
    "a generator in a global": (rewarded(lambda self: RNG.random()), "RNG"),
    "scipy's generator": (rewarded(lambda self: scipy.stats.norm.rvs()), "rvs"),
    "OpenCV's generator": (rewarded(lambda self: cv2.randu(np.ones(1), 0, 1)[0]), "randu"),
    "a shared space's generator": (rewarded(lambda self: self.action_space.sample()), "space"),
    "getattr on a module": (rewarded(lambda self: getattr(np, "ra" + "ndom").rand()), "numpy"),
    "an import": (rewarded(_imports), "imports numpy"),
    "sleeping": (rewarded(lambda self: time.sleep(0) or 0), "sleep"),
    "a thread": (rewarded(lambda self: threading.Thread().daemon), "Thread"),
    "a file": (rewarded(lambda self: open(os.devnull).close() or 0), "open"),
    "a lambda in a wrapper": (transformed(lambda r: r + rand()), "TransformReward"),
    "a callable in a wrapper": (transformed(Noise()), "global generator"),
    "a native callable in a wrapper": (transformed(np.random.normal), "global generator"),
    "a wrapper over a declared env": (lambda: Leaking(Declared()), "Leaking"),
    "a global that is held": (lambda: Plain(TABLE), "same list"),
    "a lock that is held": (lambda: Plain(threading.Lock()), "lock"),
    "SB3's grid": (SimpleMultiObsEnv, "global generator"),
    "a factory that counts": (lambda: Plain(next(PORTS)), "PORTS"),
    "a factory that seeds": (after(lambda: np.random.seed(1)), "np.random"),
    "a factory that sets a variable": (after(lambda: os.environ.update(PORT="1")), "PORT"),
    "a factory that changes folder": (after(lambda: os.chdir("/")), "working folder"),
}

"""The envs that tests use, most of them misbehaving."""

import copy
import ctypes
import faulthandler
import functools
import os
import random
import signal
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes (its index, steps in this episode, a draw made at reset), in an array it reuses.

    `fault` runs at the `at`-th call of `phase`. With `once`, a file, only the first instance does
    it.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = spaces.Discrete(3)
    gain = 1

    def __init__(self, index=0, length=5, fault=None, phase="step", at=1, once=None, closed=None):
        self.index, self.length, self.closed_log = index, length, closed
        self._fault, self._phase, self._at, self._once = fault, phase, at, once
        self._calls, self._obs, self._info = 0, np.array([index, 0.0, 0.0]), {}
        self._maybe_fail("start")

    def _maybe_fail(self, phase):
        if self._fault is None or phase != self._phase:
            return
        self._calls += 1
        if self._at in (self._calls, "always") and not (self._once and Path(self._once).exists()):
            if self._once:
                Path(self._once).touch()
            self._fault()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._maybe_fail("reset")
        self._obs[1:] = 0, self.np_random.random()
        self._info.clear()
        self._info.update(options or {}, fresh=True)
        return self._obs, self._info

    def step(self, action):
        self._maybe_fail("step")
        self._obs[1] += 1
        self._info.clear()
        self._info["t"] = int(self._obs[1])
        over = bool(self._obs[1] >= self.length)
        reward = float(self.gain * (action + 1))
        return (
            self._obs,
            reward,
            over and self.index % 2 == 0,
            over and self.index % 2 == 1,
            self._info,
        )

    def method(self):
        self._maybe_fail("call")
        return self.index

    def run(self, function):
        return function(self)

    def close(self):
        if self.closed_log:
            with open(self.closed_log, "a") as log:
                log.write(f"{self.index}\n")
        self._maybe_fail("close")


def counters(count=4, culprit=2, packed=False, **keywords):
    """Only the culprit gets the fault. With `packed`, it shares a process whatever the fault is."""
    kind = Declared if packed else Counter
    shared = {k: v for k, v in keywords.items() if k in ("length", "closed")}
    return [
        functools.partial(kind, i, **(keywords if i == culprit else shared)) for i in range(count)
    ]


def raise_key_error():
    raise KeyError("no such sensor")


class AwkwardError(Exception):
    def __init__(self, code, lock):
        super().__init__(f"code {code}")
        self.code, self.lock = code, lock


def raise_unpicklable():
    raise AwkwardError(7, threading.Lock())


WINDOWS = os.name == "nt"
SEGFAULT = "exception 0xC0000005 (access violation)" if WINDOWS else "SIGSEGV"
KILL = signal.SIGTERM if WINDOWS else signal.SIGKILL


def segfault():
    crash = faulthandler._read_null if WINDOWS else functools.partial(ctypes.string_at, 0)
    crash()  # the crashing line


def sigkill():
    os.kill(os.getpid(), KILL)


def hard_exit():
    os._exit(3)


def exit_leaving_a_helper():
    if os.fork() == 0:
        time.sleep(1000)
    os._exit(3)


def hang_in_python():
    while True:
        time.sleep(1000)  # the hanging line


def hang_holding_the_gil():
    if WINDOWS:
        ctypes.PyDLL("kernel32").Sleep(-1)  # the hanging line
    libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(128)
    while True:
        libc.pthread_mutex_lock(mutex)  # the hanging line


def sigstop():
    os.kill(os.getpid(), signal.SIGSTOP)  # the hanging line


def wait_for(path):
    while not os.path.exists(path):
        time.sleep(0.005)  # the waiting line


def start_children(env):
    """One in the worker's process group, and one in a session of its own."""
    env.children = [subprocess.Popen(["sleep", "1000"], start_new_session=x) for x in (False, True)]
    return [child.pid for child in env.children]


class Leaky(Counter):
    def step(self, action):
        self.__dict__.setdefault("hoard", []).append(np.ones(1_000_000))
        return super().step(action)


class Scripted(gymnasium.Env):
    """Returns what it is told to, and keeps the last action."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = copy.deepcopy(
            spaces.Discrete(2) if observation_space is None else observation_space
        )
        self.action_space = (
            spaces.Discrete(2) if action_space is None else copy.deepcopy(action_space)
        )
        self.script = {}

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        self.action = action
        usual = {"obs": self.observation_space.sample(), "reward": 0.0, "done": False, "info": {}}
        result = {**usual, **(self.script() if callable(self.script) else self.script)}
        return result["obs"], result["reward"], result["done"], False, result["info"]


class Colour(gymnasium.Space):
    """A space that Gymnasium knows nothing about."""

    def sample(self, mask=None):
        return frozenset({f"#{self.np_random.integers(1 << 24):06x}"})

    def contains(self, x):
        return isinstance(x, frozenset)

    def __eq__(self, other):
        return isinstance(other, Colour)


class Image(gymnasium.Env):
    """Large enough for its slots to be lent."""

    observation_space = spaces.Box(0, 255, (128, 128, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros((128, 128, 3), np.uint8), {}

    def step(self, action):
        self.t += 1
        return np.full((128, 128, 3), self.t, np.uint8), 0.0, False, False, {}


class Masked(Counter):
    metadata = {**Counter.metadata, "shmvec_pure_masks": True}

    def action_masks(self):
        return np.arange(3) != (self._obs[1] + self.gain) % 3


class RandomlyMasked(Counter):
    def action_masks(self):
        return self.np_random.random(3) < 0.5


class Declared(Counter):
    """It shares a process, whatever it holds or does."""

    metadata = {"shmvec_packable": True}


class SharesAGlobal(Declared):
    total = 0

    def step(self, action):
        SharesAGlobal.total += 1
        obs, _, *rest = super().step(action)
        return obs, float(SharesAGlobal.total), *rest


class Unseedable(Counter):
    def step(self, action):
        self._obs[2] = time.time()
        return super().step(action)


class Solo:
    """A Gymnasium env as a parallel env with one agent, so the same faults reach every face."""

    possible_agents = ["solo"]

    def __init__(self, factory):
        self.unwrapped = factory()
        self.metadata = self.unwrapped.metadata

    def observation_space(self, agent):
        return self.unwrapped.observation_space

    def action_space(self, agent):
        return self.unwrapped.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["solo"]
        return tuple({"solo": x} for x in self.unwrapped.reset(seed=seed))

    def step(self, actions):
        result = self.unwrapped.step(actions["solo"])
        self.agents = [] if result[2] or result[3] else ["solo"]
        return tuple({"solo": x} for x in result)

    def close(self):
        self.unwrapped.close()


def lanes_reset(state, obs, rng):
    obs[0] = state[0] = 0


def lanes_step(state, action, obs, rng):
    """Strays outside its state on the third step."""
    obs[0] = state[0] = state[0] + 1
    state[int(state[0]) // 3] += 0
    return 1.0, False


RAISE, CRASH = 1, 2


class Echo(gymnasium.Env):
    """Observes its latest action and the one before, so no step can be lost or repeated unseen."""

    observation_space = gymnasium.spaces.Box(0, 10**9, (2,), np.int64)
    action_space = gymnasium.spaces.Discrete(10**9)

    def reset(self, *, seed=None, options=None):
        self.last = 0
        return np.zeros(2, np.int64), {}

    def step(self, action):
        if action == RAISE:
            raise KeyError
        if action == CRASH:
            os._exit(1)
        before, self.last = self.last, int(action)
        return np.array([action, before]), 0.0, False, False, {"text": str(action)}


class Global(Counter):
    def __init__(self, own_seed=None):
        super().__init__()
        if own_seed is not None:
            np.random.seed(own_seed), random.seed(own_seed)

    def step(self, action):
        return np.array([np.random.random(), random.random(), 0]), 0.0, False, False, {}


class DeclaredGlobal(Global, Declared):
    pass


class Untidy(Counter):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.cycle = folder, self
        self.log = open(folder / "log", "w")  # noqa: SIM115
        self.scratch = tempfile.TemporaryDirectory(dir=folder)
        self.log.write("buffered")

    def close(self):
        threading.Timer(0.2, (self.folder / "thread").touch).start()


def by_rule(obs):
    """Each row's action depends on that row alone."""
    rows = obs["image"] if isinstance(obs, dict) else obs
    return (rows.reshape(len(rows), -1).astype(float).sum(axis=1) * 1000).astype(int) % 2


class Gated(gymnasium.Env):
    """It allows other actions at each step, and gives 1 for an allowed one and -9 for any other."""

    def __init__(self, action_space=None):
        self.action_space = action_space or spaces.Discrete(4)
        self.observation_space = spaces.Box(-1, 1, (2,))
        is_binary = isinstance(self.action_space, spaces.MultiBinary)
        self.sizes = [2, 2] if is_binary else getattr(self.action_space, "nvec", [4])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def observe(self):
        self.forbidden = self.np_random.integers(self.sizes)
        return self.np_random.uniform(-1, 1, 2).astype(np.float32)

    def action_masks(self):
        pairs = zip(self.sizes, self.forbidden, strict=True)
        return np.concatenate([np.arange(size) != x for size, x in pairs])

    def step(self, action):
        reward = -9.0 if (action == self.forbidden).any() else 1.0
        self.t += 1
        return self.observe(), reward, self.t == 5, False, {}


class Rewarding(gymnasium.Env):
    """It has any spaces, rewards that depend on the action, and both kinds of ending."""

    level = 1
    has_got_nan = False

    def __init__(self, observation_space, action_space, spoilt=None):
        self.observation_space = copy.deepcopy(observation_space)
        self.action_space = action_space
        self.spoilt = spoilt

    def set_level(self, level):
        self.level = level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def action_masks(self):
        """It draws from the env's generator, and sometimes forbids everything."""
        space = self.action_space
        width = spaces.flatdim(space) * (2 if isinstance(space, spaces.MultiBinary) else 1)
        return self.np_random.random(width) < 0.7

    def step(self, action):
        self.time += 1
        self.has_got_nan |= bool(np.isnan(action).any())
        obs, luck = self.observation_space.sample(), self.np_random.random()
        reward = self.level * float(np.sum(action)) + luck
        if self.time == 2 and self.spoilt:
            obs, reward = (obs * np.nan, reward) if self.spoilt == "obs" else (obs, np.nan)
        info = {"time": self.time, "is_success": luck < 0.05}
        return obs, reward, luck < 0.1, self.time == 7, info


class Goal(gymnasium.Env):
    """A point that is to reach a goal, in the form that HER needs."""

    def __init__(self):
        self.action_space = spaces.Box(-1, 1, (1,))
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = spaces.Dict({key: spaces.Box(-9, 9, (1,)) for key in keys})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = self.np_random.uniform(-1, 1, (2, 1)).astype(np.float32)
        self.t = 0
        return self.observe(), {}

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": self.goal}

    def step(self, action):
        self.place = self.place + action
        self.t += 1
        reward = float(self.compute_reward(self.place, self.goal, {}))
        return self.observe(), reward, False, self.t == 5, {}

    def compute_reward(self, achieved, desired, info):
        return -np.abs(achieved - desired).sum(-1)

"""The benchmarks' own envs. shmvec gives them no special treatment."""

from __future__ import annotations

import string
import time
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class Image(gymnasium.Env):
    """Does nothing but return a new 196 kB image."""

    observation_space = spaces.Box(0, 255, (256, 256, 3), np.uint8)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.t = 0
        return np.zeros((256, 256, 3), np.uint8), {}

    def step(self, action: int) -> Any:
        self.t += 1
        return np.full((256, 256, 3), self.t % 256, np.uint8), 0.0, False, self.t >= 1000, {}


class Waiting(gymnasium.Env):
    """Waits `usual` seconds a step, and `slow` seconds on one step in twenty."""

    observation_space = spaces.Box(0, 1, (4,), np.float32)
    action_space: spaces.Space = spaces.Discrete(2)

    def __init__(self, usual: float = 0.001, slow: float = 0.02) -> None:
        self.usual, self.slow = usual, slow

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return np.zeros(4, np.float32), {}

    def step(self, action: int) -> Any:
        if wait := self.slow if self.np_random.random() < 0.05 else self.usual:
            time.sleep(wait)
        return np.zeros(4, np.float32), 0.0, False, False, {}


class Remote(Waiting):
    """A simulator with continuous actions, which answers after 5 ms."""

    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self) -> None:
        super().__init__(usual=0.005, slow=0.005)


class Dialogue(gymnasium.Env):
    """Text in and out, with a wait for each reply as for a tool or a model."""

    observation_space = action_space = spaces.Text(80, charset=string.printable)
    MEAN_WAIT = 0.2

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return "hello", {}

    def step(self, action: str) -> Any:
        time.sleep(self.np_random.uniform(0.5, 1.5) * self.MEAN_WAIT)
        return action[::-1], 0.0, False, False, {}


class Springs(gymnasium.Env):
    """A user's own env: masses on springs in numpy, with text in its info and no declaration."""

    observation_space = spaces.Box(-np.inf, np.inf, (16,), np.float32)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.x, self.v, self.t = self.np_random.normal(size=8), np.zeros(8), 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Any:
        for _ in range(3):
            pull = np.diff(self.x, 2, prepend=action[0], append=action[1])
            self.v += 0.05 * (pull - 0.1 * self.v)
            self.x += 0.05 * self.v
        self.t += 1
        energy = float(self.v @ self.v)
        info = {"energy": energy, "state": "calm" if energy < 1 else "wild"}
        return self._observe(), -energy, False, self.t >= 200, info

    def _observe(self) -> np.ndarray:
        return np.concatenate([self.x, self.v], dtype=np.float32)


class SlowReset(Springs):
    """A simulator that waits 1 ms a step and 100 ms a reset, with episodes of 20 to 60 steps."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        time.sleep(0.1)
        result = super().reset(seed=seed)
        self.t = 200 - int(self.np_random.integers(20, 61))
        return result

    def step(self, action: np.ndarray) -> Any:
        time.sleep(0.001)
        return super().step(action)


def atari(env_id: str) -> gymnasium.Env:
    """Make an Atari env with the usual preprocessing: skip 4, 84 x 84 in grey, and stack 4."""
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ale_py:{env_id}", frameskip=1))
    return gymnasium.wrappers.FrameStackObservation(env, 4)


class MaskedCartPole(gymnasium.Wrapper):
    """Forbids pushing towards the nearer end of the track, once that is close."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def action_masks(self) -> np.ndarray:
        position = self.unwrapped.state[0]
        return np.array([position > -2, position < 2])

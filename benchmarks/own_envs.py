"""Envs in the style that users write them, with the habits that make sharing a process hard."""

from __future__ import annotations

import random
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

SETTINGS = {"lanes": 4, "arrivals": 0.4, "flow": 2, "ticks": 150}
WAITING: list[int] = []


class Junction(gymnasium.Env):
    """A traffic light. Its queues are a global, and it draws from the global generators."""

    observation_space = spaces.Box(0, np.inf, (SETTINGS["lanes"] + 1,), np.float32)
    action_space = spaces.Discrete(SETTINGS["lanes"])

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        WAITING[:] = [random.randrange(5) for _ in range(SETTINGS["lanes"])]
        self.green = self.tick = 0
        return self._observe(), {}

    def step(self, action: int) -> Any:
        if action == self.green:
            WAITING[action] = max(0, WAITING[action] - SETTINGS["flow"])
        for lane, cars in enumerate(np.random.poisson(SETTINGS["arrivals"], len(WAITING))):
            WAITING[lane] += int(cars)
        self.green, self.tick = int(action), self.tick + 1
        is_over = self.tick >= SETTINGS["ticks"]
        return self._observe(), -sum(WAITING) / 10, False, is_over, {"queues": tuple(WAITING)}

    def _observe(self) -> np.ndarray:
        return np.array([*WAITING, self.green], np.float32)


class Battery(gymnasium.Env):
    """A home battery that buys and sells power. Each step looks up its hours in a DataFrame."""

    observation_space = spaces.Box(-np.inf, np.inf, (25,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def __init__(self) -> None:
        import pandas as pd  # Imported here, so that Junction's workers don't load pandas.

        daily = np.sin(np.arange(8760) * 2 * np.pi / 24)
        noise = np.random.default_rng(0).normal(0, 0.03, len(daily))
        self.year = pd.DataFrame({"price": 0.3 + 0.1 * daily + noise, "sun": daily.clip(0)})

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.hour = self.first_hour = int(self.np_random.integers(len(self.year) - 200))
        self.charge = 0.5
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Any:
        now = self.year.iloc[self.hour]
        stored = float(np.clip(0.25 * action[0], -self.charge, 1 - self.charge))
        bill = float(now["price"] * (stored - now["sun"]))
        self.charge, self.hour = self.charge + stored, self.hour + 1
        return self._observe(), -bill, False, self.hour - self.first_hour >= 168, {"bill": bill}

    def _observe(self) -> np.ndarray:
        forecast = self.year.iloc[self.hour : self.hour + 12].to_numpy()
        return np.append(forecast, self.charge).astype(np.float32)

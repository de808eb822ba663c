"""What replay files of version 1 name, and shmvec no longer has.

They hold a multi-agent env or a block of lanes as one env, whose observation carried all its rows'
results. Their checksums cover those in this order.
"""

from __future__ import annotations

import importlib
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode


class _AsOneEnv(gymnasium.Env[Any, Any]):
    _rows: Any

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        obs, _ = self._rows.reset(seed=seed, options=options)
        no = np.zeros(self._rows.width, bool)
        return (obs, np.zeros(len(no)), no, no, *self._last_parts(obs)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rows = self._rows.step(action)
        last = self._last_parts(rows.obs if rows.final is None else rows.final)
        return (*rows[:4], *last), 0.0, rows.over, False, {}

    def _last_parts(self, final: Any) -> list[Any]:
        raise NotImplementedError

    def get_wrapper_attr(self, name: str) -> Any:
        return self._rows.get_wrapper_attr(name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        self._rows.set_wrapper_attr(name, value)
        return True

    def close(self) -> None:
        self._rows.close()


class AgentsAsOneEnv(_AsOneEnv):
    def __init__(self, factory: Any) -> None:
        self._rows = importlib.import_module("shmvec.multiagent")._Agents(factory)

    def _last_parts(self, final: Any) -> list[Any]:
        return [~self._rows.absent]


class LanesAsOneEnv(_AsOneEnv):
    def __init__(self, env: Any, count: int, mode: AutoresetMode) -> None:
        self._rows = importlib.import_module("shmvec.compiled._batched").BatchedLanes(
            env, count, mode
        )
        self._same_step = mode is AutoresetMode.SAME_STEP

    def _last_parts(self, final: Any) -> list[Any]:
        return [final] if self._same_step else []

"""Classes that replay files of version 1 name, and that nothing else in shmvec uses.

Those files treat a multi-agent env, or a block of compiled lanes, as a single env whose observation
is a tuple of all its rows' results. The files' checksums depend on that tuple's order.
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
        all_false = np.zeros(self._rows.width, bool)
        return (obs, np.zeros(len(all_false)), all_false, all_false, *self._extra_fields(obs)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rows = self._rows.step(action)
        last = self._extra_fields(rows.obs if rows.final is None else rows.final)
        return (*rows[:4], *last), 0.0, rows.over, False, {}

    def _extra_fields(self, final: Any) -> list[Any]:
        """Return what the tuple holds after observations, rewards, terminations and truncations."""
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

    def _extra_fields(self, final: Any) -> list[Any]:
        return [~self._rows.absent]


class LanesAsOneEnv(_AsOneEnv):
    def __init__(self, env: Any, count: int, mode: AutoresetMode) -> None:
        self._rows = importlib.import_module("shmvec.compiled._batched").BatchedLanes(
            env, count, mode
        )
        self._same_step = mode is AutoresetMode.SAME_STEP

    def _extra_fields(self, final: Any) -> list[Any]:
        return [final] if self._same_step else []

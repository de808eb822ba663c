"""Converts the pool's results to the form that Tianshou's own vector envs return.

Tianshou's collector treats the pool as one of those. The collector indexes observations by env,
which a dict of arrays doesn't allow. It also stores a step's observation as the episode's last one,
and then resets the env itself. So the result of a same-step reset is held back until it does.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from gymnasium.vector.utils import batch_space, iterate

from shmvec._engine import DONE, Batch
from shmvec._types import Array, Info, ResetResult, Space


def is_the_caller() -> bool:
    """Whether Tianshou has called the function that calls this one."""
    if "tianshou" not in sys.modules:
        return False
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("tianshou.")


class TianshouResults:
    def __init__(self, space: Space, *, same_step: bool) -> None:
        self._space = space
        self._same_step = same_step
        self.starts: dict[int, ResetResult] = {}
        """The first observation and info of each env that the latest step has reset."""

    def convert(self, batch: Batch) -> Any:
        obs, envs = batch.obs, list(batch.rows)
        is_nested = isinstance(obs, dict | tuple)
        rows = list(iterate(batch_space(self._space, len(envs)), obs) if is_nested else obs)
        infos: list[Info] = [{"env_id": env} for env in envs]
        self.starts = {}
        for i in batch.pick():
            infos[i] = {**batch.info(i), "env_id": envs[i]}
            if self._same_step and batch.marks[i] & DONE:
                self.starts[envs[i]] = rows[i], {**batch.reset_info(i), "env_id": envs[i]}
                rows[i] = batch.final_observation(i)
        if is_nested or self.starts:
            obs = _stacked(rows)
        return obs, batch.rewards, *batch.flags(), _stacked(infos)

    def take_starts(self, envs: Collection[int] | None) -> Any:
        """Return what `reset` would, if the latest step has reset all these envs already."""
        if envs is None or not (self.starts and self.starts.keys() >= set(envs)):
            return None
        obs, infos = zip(*(self.starts.pop(env) for env in envs), strict=True)
        return _stacked(obs), _stacked(infos)


def _stacked(rows: Sequence[Any]) -> Array:
    try:
        return np.stack(rows)
    except ValueError:  # The rows have different shapes.
        return np.fromiter(rows, object, len(rows))

"""Keeping the rows of absent agents out of a training on a multi-agent env."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from shmvec._types import Array, Function
from shmvec.sb3._buffers import with_rows
from shmvec.sb3._wrapped import chain


class Acting(Protocol):
    @property
    def acting(self) -> Array:
        """The rows whose next action counts."""


class Presence:
    """Notes which rows act in each step of one rollout, and hides the others from `VecNormalize`.

    Args:
        env: The vec env, with its wrappers.
        step: The function that steps it.
        source: It says which rows act.
    """

    def __init__(self, env: VecEnv, step: Function, source: Acting) -> None:
        self._normalizers = [x for x in chain(env) if isinstance(x, VecNormalize)]
        self._step = step
        self._source = source
        self.acted: list[Array] = []

    def step(self, actions: Array) -> object:
        acted = self._source.acting
        self.acted.append(acted)
        with contextlib.ExitStack() as stack:
            for wrapper in self._normalizers:
                stack.enter_context(_counting_only(wrapper.ret_rms, lambda: acted))
                each = vars(wrapper).get("obs_rms", {})
                for moments in each.values() if isinstance(each, dict) else [each]:
                    stack.enter_context(_counting_only(moments, lambda: self._source.acting))
            return self._step(actions)


@contextlib.contextmanager
def _counting_only(moments: RunningMeanStd, rows: Callable[[], Array]) -> Iterator[None]:
    update = moments.update
    vars(moments)["update"] = lambda batch: update(batch[rows()]) if rows().any() else None
    try:
        yield
    finally:
        del moments.update


def drop_absent_rows(buffer: RolloutBuffer, acted: list[Array], batch_size: int | None) -> None:
    """Shrink a finished buffer, so that any `train` sees only the rows in which an agent acted."""
    rows = np.flatnonzero(acted)
    if len(rows) == np.size(acted):
        return
    if batch_size and len(rows) > 1 and len(rows) % batch_size == 1:
        rows = rows[:-1]  # MaskablePPO gets NaN from a last batch of one row.
    full_size = buffer.buffer_size, buffer.n_envs
    vars(buffer).update(vars(with_rows(buffer, rows)), _full_size=full_size)


def restore_size(buffer: RolloutBuffer) -> None:
    """Undo the shrinking, before the buffer is reset for the next rollout."""
    if "_full_size" in vars(buffer):
        buffer.buffer_size, buffer.n_envs = vars(buffer).pop("_full_size")

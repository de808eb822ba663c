"""The worker's side of lanes in workers: a block of lanes as the rows of one batched env.

Replay files name the methods of `Lanes`, and hold the options of `reset`. So these have to keep
their names.
"""

from __future__ import annotations

import functools
from typing import Any, cast

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._engine import Batched, Rows, each_array
from shmvec._types import Array, Keywords
from shmvec._worker.batched import RowInfos
from shmvec.compiled._actions import ActionCheck
from shmvec.compiled._definition import Env
from shmvec.compiled._lanes import Lanes
from shmvec.stored import stored


@stored
class BatchedLanes(Batched):
    """A block of lanes. The info of its first row carries the infos and failures of all rows."""

    metadata = {"shmvec_packable": True}
    record_bytes = 16  # Only one row has an info, so it travels in the reply instead of the ring.
    has_own_episodes = False

    def __init__(
        self, env: Env, count: int, mode: AutoresetMode, first_lane: int = 0, width: int = 0
    ) -> None:
        """Rows past `count`, up to `width`, are padding."""
        self.width = width or count
        self.padding = self.width - count
        self._count = count
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.lanes = Lanes(env, count, mode)
        self.lanes.first_lane = first_lane
        self.has_masks = self.lanes.has_masks
        self._fresh = True
        self._checked = ActionCheck(env.action_space, count).checked
        # Compile now, so that it counts against start_timeout and not against the first step.
        trial = Lanes(env, 0, mode)
        trial.reset(np.zeros(0, bool), np.zeros(0, np.uint64), np.zeros(0, bool))
        trial.step(np.zeros((0, *(env.action_space.shape or ())), env.action_space.dtype))
        if env.action_mask is not None:
            trial.action_masks()

    def reset(
        self, *, seed: int | None = None, options: Keywords | None = None
    ) -> tuple[object, RowInfos]:
        """`options` says what to do, with these keys:

        - "snapshot": restore this snapshot, in place of a reset.
        - "lanes" and "params": the arguments of `Lanes.reset`.
        - "lost": the arguments of `Lanes.lose`, which the engine passes after a restart.
        """
        options, fresh, self._fresh = options or {}, self._fresh, False
        if "snapshot" in options:
            return self._padded(self.lanes.restore(options["snapshot"])), {}
        lanes, seeds, seeded = options.get("lanes", (False, np.uint64(0), False))
        if fresh:  # The first reset covers all lanes, and derives the missing seeds from `seed`.
            new = np.random.SeedSequence(seed).generate_state(self._count, np.uint64)
            seeds = np.where(seeded, seeds, new)
            lanes = seeded = np.ones(self._count, bool)
        obs = self.lanes.reset(lanes, seeds, seeded, options.get("params"))
        if "lost" in options:
            last, ended, why = options["lost"]
            self.lanes.lose(last[: self._count], ended[: self._count], why)
            obs = self.lanes.present(self.lanes.obs)
        return self._padded(obs), {}

    def step(self, actions: Array) -> Rows:
        step = self.lanes.step(self._checked(actions[: self._count]))
        has_news = step.infos is not None or step.failures
        infos = {0: {"infos": step.infos, "failures": step.failures}} if has_news else {}
        obs, rewards, terminated, truncated, final = map(self._padded, step[:5])
        return Rows(obs, rewards, terminated, truncated, infos, final=final)

    def _padded(self, rows: object) -> Any:
        if rows is None or self.width == self._count:
            return rows
        return each_array(functools.partial(padded, count=self.width), rows)

    @property
    def over(self) -> Array:
        return cast("Array", self._padded(self.lanes.are_due))

    @property
    def starts(self) -> Array:  # type: ignore[override]
        return self.lanes.starts

    def action_masks(self) -> Array:
        return self.lanes.action_masks()

    def close(self) -> None:
        pass


def padded(rows: Array, count: int) -> Array:
    return np.concatenate([rows, np.zeros((count - len(rows), *rows.shape[1:]), rows.dtype)])


@stored
def call(block: BatchedLanes, method: str, *arguments: Any) -> object:
    """Call a method of the block's `Lanes`. The trainer sends this function to the workers."""
    return getattr(block.lanes, method)(*arguments)

"""Lanes in worker processes, with the engine's timeouts, diagnosis and restarts."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._engine import DONE, Engine, usable_cores
from shmvec.compiled._definition import Env
from shmvec.compiled._lanes import LanesAsOneEnv, Step
from shmvec.options import _Options


class WorkerLanes:
    """Each worker has one block of lanes, which the engine takes for one env.

    Blocks are equally wide, so the last may have spare lanes, whose results are dropped.
    """

    def __init__(self, env: Env, count: int, mode: AutoresetMode, options: dict[str, Any]) -> None:
        wanted = _Options.parse(options).workers
        if wanted == "per_env":
            raise ValueError('lanes share their workers: give workers an int or "cores"')
        self._count, self._same_step = count, mode is AutoresetMode.SAME_STEP
        self._width = -(-count // (usable_cores() if isinstance(wanted, str) else wanted))
        self._blocks = -(-count // self._width)
        factories = [functools.partial(LanesAsOneEnv, env, self._width, mode)] * self._blocks
        self.engine = Engine(factories, {**options, "workers": "per_env"}, mode)
        self.failures: list[tuple[int, str]] = []
        """(lane, why) for the lanes that the last step lost."""

    def _split(self, rows: Any) -> Any:
        if spare := self._blocks * self._width - self._count:
            rows = np.concatenate([rows, rows[:1].repeat(spare, 0)])
        return rows.reshape(self._blocks, self._width, *rows.shape[1:])

    def _join(self, blocks: Any) -> Any:
        return blocks.reshape(-1, *blocks.shape[2:])[: self._count]

    def reset(self, lanes: Any, seeds: Any, seeded: Any) -> Any:
        parts = zip(self._split(lanes), self._split(seeds), self._split(seeded), strict=True)
        self.engine.send_reset({block: {"options": {"lanes": x}} for block, x in enumerate(parts)})
        return self._join(self.engine.collect().obs[0])

    def step(self, actions: Any) -> Step:
        self.engine.send_step(self._split(actions))
        batch = self.engine.collect()
        obs, rewards, terminated, truncated, *final = batch.obs
        self.failures = []
        for block in batch.rows():
            if batch.marks[block] & DONE:  # Only a restart ends a block's episode.
                rewards[block], terminated[block], truncated[block] = 0, False, True
                if self._same_step:
                    final[0][block] = batch.final_observation(block)[0]
                lanes = range(block * self._width, min((block + 1) * self._width, self._count))
                why = batch.info(block).get("failure")
                self.failures += [(lane, why) for lane in lanes]
        obs, rewards, terminated, truncated = map(self._join, (obs, rewards, terminated, truncated))
        ended = final and (terminated.any() or truncated.any())
        return obs, rewards, terminated, truncated, self._join(final[0]) if ended else None

    def close(self) -> None:
        self.engine.close()

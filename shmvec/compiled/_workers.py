"""Lanes in worker processes, with the engine's timeouts, diagnosis and restarts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._engine import WITH_INFO, Batch, Engine, Hook, Rollout, rollout, usable_cores
from shmvec.compiled._definition import Env
from shmvec.compiled._lanes import BatchedLanes, Step
from shmvec.options import _Options


class WorkerLanes:
    """Each worker has one block of lanes, which are the rows of one batched env.

    Blocks are equally wide, so the last may have spare lanes, whose results are dropped.
    """

    def __init__(self, env: Env, count: int, mode: AutoresetMode, options: dict[str, Any]) -> None:
        if options.get("spare_envs"):
            raise ValueError("lanes reset themselves at once, so they have no use for spare_envs")
        wanted = _Options.parse(options).workers
        if wanted == "per_env":
            raise ValueError('lanes share their workers: give workers an int or "cores"')
        self._count = count
        self._same_step = mode is AutoresetMode.SAME_STEP
        width = -(-count // (usable_cores() if isinstance(wanted, str) else wanted or 1))
        self._blocks = -(-count // width)
        self._spare = self._blocks * width - count
        factories = [functools.partial(BatchedLanes, env, width, mode)] * self._blocks
        options = {**options, "workers": wanted and "per_env"}
        self.engine = Engine(factories, options, mode, Hook(), batched=True)
        self.failures: list[tuple[int, str]] = []
        """(lane, why) for the lanes that the last step lost."""

    @property
    def turn(self) -> Any:
        return self.engine.turn

    def _padded(self, rows: Any) -> Any:
        return np.concatenate([rows, rows[:1].repeat(self._spare, 0)]) if self._spare else rows

    def reset(self, lanes: Any, seeds: Any, seeded: Any) -> Any:
        parts = zip(
            *(np.split(self._padded(x), self._blocks) for x in (lanes, seeds, seeded)), strict=True
        )
        arguments = {i: {"options": {"lanes": x}} for i, x in enumerate(parts)}
        return self.engine.collect(
            lambda x: x.obs[: self._count], self.engine.send_reset, arguments
        )

    def step(self, actions: Any) -> Step:
        return self.engine.collect(self._step_result, self.engine.send_step, self._padded(actions))

    def _step_result(self, batch: Batch) -> Step:
        count = self._count
        self.failures = self._failures(batch)
        terminated, truncated = (flags[:count] for flags in batch.flags())
        ended = self._same_step and (terminated.any() or truncated.any())
        final = batch.final_array()[:count].copy() if ended else None
        return batch.obs[:count], batch.rewards[:count], terminated, truncated, final

    def _failures(self, batch: Batch) -> list[tuple[int, str]]:
        lost = (lane for lane in batch.pick(WITH_INFO) if lane < self._count)
        return [(lane, batch.info(lane)["failure"]) for lane in lost]

    def rollout(self, policy: Any, steps: int, infos_of: Callable[..., Any]) -> Rollout:
        def infos(batch: Batch) -> Any:
            terminated, truncated = (flags[:count] for flags in batch.flags())
            ended = np.flatnonzero(terminated | truncated).tolist() if self._same_step else []
            final = np.zeros_like(whole.obs[0, :count]) if ended else None
            for lane in ended:
                final[lane] = batch.final_observation(lane)  # type: ignore[index]
            return infos_of(self._failures(batch), terminated, truncated, final)

        count = self._count
        whole, _ = rollout(self.engine, policy, steps, infos)
        arrays = whole.obs, whole.actions, whole.rewards, whole.terminated, whole.truncated
        obs, actions, rewards, terminated, truncated = (array[:, :count] for array in arrays)
        extras = {name: array[:, :count] for name, array in whole.extras.items()}
        return Rollout(obs, actions, rewards, terminated, truncated, whole.infos, extras)

    def close(self, timeout: float | None = None) -> None:
        self.engine.close(timeout)

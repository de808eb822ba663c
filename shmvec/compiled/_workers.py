"""Lanes in worker processes, with the engine's timeouts, diagnosis and restarts."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._engine import DONE, Batch, Engine, Hook, each_array, usable_cores
from shmvec._rollout import Rollout, rollout
from shmvec.compiled._batched import BatchedLanes, call, padded
from shmvec.compiled._definition import Env
from shmvec.compiled._lanes import Step
from shmvec.compiled._params import shortened
from shmvec.options import _Options


class WorkerLanes:
    """Each worker has one block of lanes, which are the rows of one batched env.

    Blocks are equally wide, so the last may have rows of padding, which are dropped.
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
        self._firsts = range(0, count, width)
        self._extra = len(self._firsts) * width - count
        factories = [
            functools.partial(BatchedLanes, env, min(width, count - x), mode, x, width)
            for x in self._firsts
        ]
        options = {**options, "workers": wanted and "per_env"}
        self.engine = Engine(factories, options, mode, Hook(), batched=True)

    @property
    def turn(self) -> Any:
        return self.engine.turn

    def _trimmed(self, rows: Any) -> Any:
        return each_array(lambda array: array[: self._count], rows) if self._extra else rows

    def _by_block(self, value: Any) -> list[Any]:
        """Split the arrays that have a row for each lane. All else goes to every block."""
        if isinstance(value, np.ndarray) and len(value) == self._count:
            return np.split(value, self._firsts[1:])
        if isinstance(value, dict) and value:
            parts = self._by_block(tuple(value.values()))
            return [dict(zip(value, part, strict=True)) for part in parts]
        if isinstance(value, tuple) and value:
            return list(zip(*map(self._by_block, value), strict=True))
        return [value] * len(self._firsts)

    def each(self, method: str, *arguments: Any, keep_as: str | None = None) -> Any:
        """Call a method of every block's `Lanes`, and join the arrays that they return."""
        orders = enumerate(self._by_block((call, method, *arguments)))
        results = self.engine.call(method, list(orders), keep_as)
        return None if results[0] is None else np.concatenate(results)

    def get_params(self, *names: str) -> dict[str, Any]:
        orders = enumerate(self._by_block((call, "get_params", *names)))
        blocks = self.engine.call("get_attr", list(orders))
        return {name: self._joined([block[name] for block in blocks]) for name in names}

    def _joined(self, columns: list[Any]) -> Any:
        """One column from those of the blocks, each of which may have one row for all its lanes."""
        if all(len(x) == 1 for x in columns) and len(one := shortened(np.stack(columns))) == 1:
            return one[0]
        sizes = np.diff([*self._firsts, self._count])
        pairs = zip(columns, sizes, strict=True)
        return np.concatenate([np.broadcast_to(x, (size, *x.shape[1:])) for x, size in pairs])

    def reset(self, lanes: Any, seeds: Any, seeded: Any, options: Any = None) -> Any:
        options = {"lanes": (lanes, seeds, seeded), "params": options}
        given = [own[chosen] for own, chosen in self._by_block((seeds, seeded))]
        return self._reset(options, given, bool(lanes.all()))

    def restore(self, snapshot: Any) -> Any:
        return self._reset({"snapshot": snapshot}, self._by_block(snapshot["rng"]), True)

    def _reset(self, options: dict[str, Any], seeds: list[Any], is_whole: bool) -> Any:
        """Each block gets one seed, made of its lanes' `seeds`. Restarts derive theirs from it."""
        arguments = dict(enumerate(self._by_block({"options": options})))
        for block, own in enumerate(seeds):
            if own.size:
                arguments[block]["seed"] = zlib.crc32(own.tobytes())
        return self.engine.reset(arguments, lambda x: self._trimmed(x.obs), is_whole=is_whole)

    def step(self, actions: Any) -> Step:
        if self._extra:
            actions = padded(actions, self._count + self._extra)
        return self.engine.step(actions, self._step_result)

    def _step_result(self, batch: Batch) -> Step:
        ended = self._same_step and batch.has_endings
        return self._step(batch, batch.obs, batch.rewards, batch.final_arrays() if ended else None)

    def _step(self, batch: Batch, obs: Any, rewards: Any, final: Any) -> Step:
        infos, failures = [], []
        for first in self._firsts:
            if news := batch.info(first):
                infos += [] if news["infos"] is None else [news["infos"]]
                failures += [(first + x, why) for x, why in news["failures"]]
        arrays = obs, rewards, *batch.flags(), final, np.concatenate(infos) if infos else None
        return Step._make([*(x if x is None else self._trimmed(x) for x in arrays), failures])

    def rollout(self, policy: Any, steps: int, infos_of: Callable[[Step], Any]) -> Rollout:
        def infos(batch: Batch) -> Any:
            ended = [x for x in batch.rows if batch.marks[x] & DONE] if self._same_step else []
            final = each_array(lambda x: np.zeros_like(x[0]), whole.obs) if ended else None
            for lane in ended:
                each_array(
                    lambda x, y, i=lane: x.__setitem__(i, y), final, batch.final_observation(lane)
                )
            return infos_of(self._step(batch, None, None, final))

        whole, _ = self.engine.run("rollout", rollout, policy, steps, infos)
        trim = functools.partial(each_array, lambda array: array[:, : self._count])
        arrays = whole.obs, whole.actions, whole.rewards, whole.terminated, whole.truncated
        obs, actions, rewards, terminated, truncated = map(trim, arrays)
        return Rollout(
            obs, actions, rewards, terminated, truncated, whole.infos, trim(whole.extras)
        )

    def close(self, timeout: float | None = None) -> None:
        self.engine.close(timeout)

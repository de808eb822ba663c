"""The trainer's side of lanes in workers. The engine guards, times and restarts each call."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._advice.report import Report, report
from shmvec._engine import DONE, Batch, Engine, Hook, each_array, usable_cores
from shmvec._engine.session import Calls, Session
from shmvec._face import Rollouts
from shmvec._rollout import Rollout, SentRollout
from shmvec._types import Array, Info, Keywords
from shmvec.compiled._batched import BatchedLanes, call, padded
from shmvec.compiled._definition import Env
from shmvec.compiled._infos import batched_infos
from shmvec.compiled._lanes import LaneResults
from shmvec.compiled._params import Columns, shortened
from shmvec.errors import ShmVecError
from shmvec.options import _Options


class WorkerLanes(Rollouts):
    """Each worker has one block of lanes, which are the rows of one batched env.

    Blocks are equally wide, so the last may have rows of padding, which are dropped.
    `TrainerLanes` has the same methods, for lanes without workers.
    """

    place = "workers"
    _kind = "lanes"

    def __init__(self, env: Env, count: int, mode: AutoresetMode, options: Keywords) -> None:
        options = dict(options)
        start_method = options.pop("start_method", None)
        if options.get("spare_envs"):
            raise ValueError("lanes reset themselves at once, so they have no use for spare_envs")
        wanted = _Options.parse(options).workers
        if wanted == "per_env":
            raise ValueError('lanes share their workers: give workers an int or "cores"')
        self._count = count
        self._same_step = mode is AutoresetMode.SAME_STEP
        width = -(-count // (usable_cores() if isinstance(wanted, str) else wanted or 1))
        self._firsts = range(0, count, width)
        self._sizes = [min(width, count - first) for first in self._firsts]
        self._padding = width - self._sizes[-1]
        factories = [
            functools.partial(BatchedLanes, env, size, mode, first, width)
            for first, size in zip(self._firsts, self._sizes, strict=True)
        ]
        options["workers"] = wanted and "per_env"
        self._engine = Engine(
            factories, options, mode, Hook(), batched=True, start_method=start_method
        )

    def check_open(self) -> None:
        """Raise if the env is closed, or if this process is a fork of its owner."""
        _ = self._engine.session

    @property
    def state(self) -> Array:
        raise ShmVecError("the state of lanes in workers is out of reach")

    def report(self) -> Report:
        return report(self._engine, self._kind, self._sizes)

    def _trimmed(self, rows: object) -> object:
        return each_array(lambda array: array[: self._count], rows) if self._padding else rows

    def _by_block(self, value: object) -> list[Any]:
        """Return each block's part of `value`. Only arrays with a row for each lane are split."""
        if isinstance(value, np.ndarray) and len(value) == self._count:
            return np.split(value, self._firsts[1:])
        if isinstance(value, dict) and value:
            parts = self._by_block(tuple(value.values()))
            return [dict(zip(value, part, strict=True)) for part in parts]
        if isinstance(value, tuple) and value:
            return list(zip(*map(self._by_block, value), strict=True))
        return [value] * len(self._firsts)

    def _calls(self, method: str, *arguments: Any) -> Calls:
        """Return the engine's calls that run a method of every block's `Lanes`."""
        return list(enumerate(self._by_block((call, method, *arguments))))

    def action_masks(self) -> Array:
        return np.concatenate(self._engine.call("action_masks", self._calls("action_masks")))

    def set_params(self, name: str, column: Array) -> None:
        self._engine.call("set_attr", self._calls("set_params", name, column), keep_as=name)

    def get_params(self, *names: str) -> Columns:
        return self._joined_params(self._engine.call("get_attr", self._calls("get_params", *names)))

    def checkpoint(self) -> tuple[Array, Columns]:
        blocks = self._engine.call("state_dict", self._calls("checkpoint"))
        snapshots, tables = zip(*blocks, strict=True)
        return np.concatenate(snapshots), self._joined_params(tables)

    def _joined_params(self, blocks: Sequence[Columns]) -> Columns:
        return {name: self._joined([block[name] for block in blocks]) for name in blocks[0]}

    def _joined(self, columns: list[Array]) -> Array:
        """Join the blocks' columns, each of which may have a single row for all its lanes."""
        if all(len(x) == 1 for x in columns) and len(one := shortened(np.stack(columns))) == 1:
            return cast("Array", one[0])
        pairs = zip(columns, self._sizes, strict=True)
        return np.concatenate([np.broadcast_to(x, (size, *x.shape[1:])) for x, size in pairs])

    def reset(
        self, lanes: Array, seeds: Array, seeded: Array, options: Columns | None = None
    ) -> object:
        both = {"lanes": (lanes, seeds, seeded), "params": options}
        given = [own[chosen] for own, chosen in self._by_block((seeds, seeded))]
        arguments = self._reset_arguments(both, given)
        return self._engine.reset(arguments, self._observations, is_whole=bool(lanes.all()))

    def restore(self, snapshot: Array, params: Columns) -> object:
        arguments = self._reset_arguments({"snapshot": snapshot}, self._by_block(snapshot["rng"]))

        def load(session: Session) -> object:
            obs = session.exchange(type(session).send_reset, arguments, self._observations, [])
            for name, column in params.items():  # The calls are kept, so a restart repeats them.
                session.call(self._calls("set_params", name, column), name)
            return obs

        return self._engine.run("load_state_dict", load)

    def _observations(self, batch: Batch) -> object:
        return self._trimmed(batch.obs)

    def _reset_arguments(self, options: Keywords, seeds: list[Array]) -> dict[int, Keywords]:
        """Return the arguments of each block's `reset`.

        A block's seed is a checksum of its lanes' `seeds`. The engine derives the seed for a
        restart from it, so that a seeded run repeats even after a failure.
        """
        arguments = dict(enumerate(self._by_block({"options": options})))
        for block, own in enumerate(seeds):
            if own.size:
                arguments[block]["seed"] = zlib.crc32(own.tobytes())
        return arguments

    def step(self, actions: Array) -> LaneResults:
        if self._padding:
            actions = padded(actions, self._count + self._padding)
        return self._engine.step(actions, self._step_result)

    def _step_result(self, batch: Batch) -> LaneResults:
        ended = self._same_step and batch.has_endings
        return self._step(batch, batch.obs, batch.rewards, batch.final_arrays() if ended else None)

    def _step(self, batch: Batch, obs: Any, rewards: object, final: object) -> LaneResults:
        infos, failures = [], []
        for first in self._firsts:
            if news := batch.info(first):
                infos += [] if news["infos"] is None else [news["infos"]]
                failures += [(first + x, why) for x, why in news["failures"]]
        arrays = obs, rewards, *batch.flags(), final, np.concatenate(infos) if infos else None
        trimmed = [x if x is None else self._trimmed(x) for x in arrays]
        return LaneResults._make([*trimmed, failures])

    def _infos(self, batch: Batch) -> Info:
        ended = [x for x in batch.rows if batch.marks[x] & DONE] if self._same_step else []
        final = None
        for lane in ended:
            last = batch.final_observation(lane)
            if final is None:
                final = each_array(lambda x: np.zeros((len(batch.rows), *x.shape), x.dtype), last)
            each_array(lambda x, y, i=lane: x.__setitem__(i, y), final, last)
        return batched_infos(self._step(batch, None, None, final))

    def _take_rollout(self, sent: SentRollout) -> Rollout:
        whole = sent.take().rollout
        trim = functools.partial(each_array, lambda array: array[:, : self._count])
        arrays = whole.obs, whole.actions, whole.rewards, whole.terminated, whole.truncated
        obs, actions, rewards, terminated, truncated = map(trim, arrays)
        return Rollout(
            obs, actions, rewards, terminated, truncated, whole.infos, trim(whole.extras)
        )

    def close(self, timeout: float | None = None) -> None:
        self._engine.close(timeout)

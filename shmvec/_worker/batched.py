"""A block whose envs have several rows each: the agents of a game, or compiled lanes."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np

from shmvec._types import Array, EnvStep, Info, Keywords, Space
from shmvec._wire.counters import Phase
from shmvec._wire.ring import ABSENT, RECORD_BYTES, TERMINATED, TRUNCATED, UNTOUCHED, Ring
from shmvec._worker.block import Block
from shmvec._worker.env import HostedEnv, State

RowInfos = dict[int, Info]
"""By row, for those that have one."""


class Rows(NamedTuple):
    """The result of a batched step. Each of the first four has an item for each row, and `obs` may
    instead be a batch of the space.
    """

    obs: Any
    rewards: Array | float
    terminated: Array
    truncated: Array
    infos: RowInfos
    over: bool = False
    """Every row has ended, and the env as a whole is due for a reset."""
    final: object = None
    """Last observations, if the rows that ended have reset themselves within the step."""


class Batched(abc.ABC):
    """The spaces are those of one row."""

    width: int
    padding = 0
    """How many of the last rows only fill up `width`. Only the last env may have such rows."""
    observation_space: Space
    action_space: Space
    metadata: Info
    render_mode: str | None = None
    record_bytes = RECORD_BYTES
    has_own_episodes = True
    """False if each row has its own episodes. Such an env ends lost episodes itself."""
    absent: Array | None = None
    """The rows whose next action doesn't count."""
    starts: Array
    """For each row but the padding, whether its latest observation begins an episode."""
    has_masks = False
    """Whether `action_masks()` returns a mask for each row but the padding."""

    @property
    def over(self) -> Array | bool:
        """After a reset that left rows out: which of them have ended."""
        return False

    @property
    def subject(self) -> object:
        """What `apply` hands to a function."""
        return self

    @abc.abstractmethod
    def reset(
        self, *, seed: int | None = None, options: Keywords | None = None
    ) -> tuple[object, RowInfos]:
        """Observations and infos, as in `Rows`."""

    @abc.abstractmethod
    def step(self, actions: Any) -> Rows: ...

    @abc.abstractmethod
    def close(self) -> None: ...


class BatchedBlock(Block):
    def after_building(self) -> None:
        super().after_building()
        for env in self._in_order:
            if (build := env.build) and build.ending and not env.own.has_own_episodes:
                with self.calling(env.index, Phase.START):
                    last = [obs for obs, *_ in build.ending.open("the last observation")]
                    lost = last, build.rows_over, build.failure
                    # The env reports the failure itself, so `begin_episode` must not add it again.
                    env.build = dataclasses.replace(build, failure=None)
                    env.latest, _ = self.begin_episode(env, {"options": {"lost": lost}})

    def attach(self, ring: Ring) -> None:
        super().attach(ring)
        rows = ring.spec.span(self.indices)
        block = slice(rows.start, rows.stop)
        self._rewards = ring.rewards[block]
        self._marks = ring.marks[block]
        self._slots = [[array[block] for array in slot] for slot in ring.slots]
        self._final = [array[block] for array in ring.final]

    def _rows_of(self, env: HostedEnv) -> slice:
        return slice(env.k * self._width, (env.k + 1) * self._width)

    def _step(
        self,
        envs: Sequence[HostedEnv],
        actions: Sequence[object],
        slot: int,
        began: memoryview[float],
    ) -> None:
        width = self._width
        for i, env in enumerate(envs):
            began[env.k] = perf_counter()
            try:
                self.sharing.enter(env.index)
                result = env.stepper.step(actions[i * width : (i + 1) * width])
                self._store_step(env, cast(Rows, result), slot)
            except BaseException as error:
                self.fault(env.index, error)

    def _store_step(self, env: HostedEnv, result: Rows, slot: int) -> None:
        out, rows, obs = self.out, self._rows_of(env), result.obs
        self._rewards[rows] = result.rewards
        for row, info in result.infos.items():
            out.info(rows.start + row, out.kept(info))
        marks = result.terminated * np.uint8(TERMINATED) | result.truncated * np.uint8(TRUNCATED)
        if result.final is not None:
            self._write_columns(self._final, rows, result.final)
        elif self._same_step:
            for row in marks.nonzero()[0].tolist():
                marks[row] |= out.final_observation(rows.start + row, obs[row])
        self._marks[rows] |= marks
        if result.over and self.resets_at_once:
            self.store_autoreset(env, self.autoreset(env), slot)
            return
        if result.over and (self._next_step or self._same_step):
            self.set_state(env, State.RESET_DUE)
        self._store_observations(env, obs, slot)
        if result.over and env.build is not None and env.own.absent is not None:
            # This ends a lost episode, whose agents are gone whatever the new env says of its own.
            self._marks[rows] |= np.uint8(ABSENT)

    def store_autoreset(self, env: HostedEnv, result: tuple[object, RowInfos], slot: int) -> None:
        rows, (obs, infos) = self._rows_of(env), result
        self._marks[rows] &= ~np.uint8(ABSENT)
        for row, info in infos.items():
            self.out.reset_info(rows.start + row, info)
        self._store_observations(env, obs, slot)

    def _store_observations(self, env: HostedEnv, obs: object, slot: int) -> None:
        rows = self._rows_of(env)
        self._write_observations(rows, obs, slot)
        if env.own.absent is not None:
            self._marks[rows] |= env.own.absent * np.uint8(ABSENT)
        env.latest = obs

    def _write_observations(self, rows: slice, obs: object, slot: int) -> None:
        if isinstance(obs, list | tuple):
            for k, own in enumerate(obs, rows.start):
                self.out.writers[slot](k, own)
        else:
            self._write_columns(self._slots[slot], rows, obs)

    def _write_columns(self, arrays: list[Array], rows: slice, obs: object) -> None:
        columns = self.ring.spec.observation.split(obs, "observation")
        for array, column in zip(arrays, columns, strict=True):
            array[rows] = column

    def store_reset(self, env: HostedEnv, result: tuple[object, RowInfos], slot: int) -> None:
        rows, (obs, infos) = self._rows_of(env), result
        self._marks[rows] = env.own.over * np.uint8(TERMINATED)
        self._rewards[rows] = 0
        for row, info in infos.items():
            self.out.info(rows.start + row, info)
        self._store_observations(env, obs, slot)

    def store_as_untouched(self, env: HostedEnv, slot: int) -> None:
        rows = self._rows_of(env)
        self._marks[rows] = self._marks[rows] & ABSENT | UNTOUCHED
        self.store_latest(env, slot)

    def store_latest(self, env: HostedEnv, slot: int) -> None:
        if env.build is not None and env.build.ending is not None:
            env.latest = self._ending_as_step(env.build.ending.open("the last observation")).obs
        if env.latest is not None:
            self._write_observations(self._rows_of(env), env.latest, slot)

    def _reset_as_step(self, env: HostedEnv, result: tuple[object, RowInfos]) -> Rows:
        obs, infos = result
        no = np.zeros(self._width, bool)
        return Rows(obs, 0.0, no, no, infos)

    def _ending_as_step(self, ending: list[EnvStep]) -> Rows:
        obs, rewards, terminated, truncated, infos = zip(*ending, strict=True)
        flags = np.array(terminated), np.array(truncated)
        return Rows(obs, np.array(rewards), *flags, dict(enumerate(infos)), over=True)

    def _with_failure(self, info: RowInfos, failure: str) -> RowInfos:
        return {row: {**info.get(row, {}), "failure": failure} for row in range(self._width)}

    def _may_never_end(self, env: HostedEnv) -> bool:
        return bool(env.own.has_own_episodes)

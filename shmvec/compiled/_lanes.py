"""A set of lanes in one process."""

from __future__ import annotations

import threading
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._engine import Batched, Rows
from shmvec.compiled._actions import ActionCheck
from shmvec.compiled._definition import Env
from shmvec.compiled._kernels import kernels
from shmvec.compiled._random import scramble

Step = tuple[Any, Any, Any, Any, Any]
"""Observations, rewards, terminated, truncated, and final observations if any episode ended."""


class Lanes:
    failures = ()

    def __init__(self, env: Env, count: int, mode: AutoresetMode) -> None:
        observation, action = env.observation_space, env.action_space
        assert observation.shape and action.shape is not None
        self._reset, self._step = kernels(
            env.reset,
            env.step,
            (observation.dtype, len(observation.shape)),
            (action.dtype, len(action.shape)),
            mode,
        )
        self.turn = threading.RLock()
        self.state = np.zeros((count, env.state_size))
        self._rng, self._ages = np.zeros((count, 1), np.uint64), np.zeros(count, np.int64)
        self._limit = int(env.max_episode_steps or 2**62)
        self._count = count
        self._shape, self._dtype = (count, *observation.shape), observation.dtype
        self._final = np.zeros(self._shape, self._dtype)

    def reset(self, lanes: Any, seeds: Any, seeded: Any) -> Any:
        """Reset `lanes`, those that are `seeded` with their seed. Other rows are zero."""
        self._rng[seeded, 0] = scramble(seeds[seeded])
        obs = np.zeros(self._shape, self._dtype)
        self._reset(self.state, self._rng, self._ages, np.flatnonzero(lanes), obs)
        return obs

    def step(self, actions: Any) -> Step:
        count = self._count
        obs, rewards = np.zeros(self._shape, self._dtype), np.empty(count)
        terminated, truncated = np.empty(count, np.bool_), np.empty(count, np.bool_)
        ended = self._step(
            self.state,
            self._rng,
            self._ages,
            self._limit,
            actions,
            obs,
            self._final,
            rewards,
            terminated,
            truncated,
        )
        return obs, rewards, terminated, truncated, self._final if ended else None

    def close(self, timeout: float | None = None) -> None:
        pass


class BatchedLanes(Batched):
    """In a worker: lanes as the rows of one env. They reset themselves."""

    metadata = {"shmvec_packable": True}
    record_bytes = 16  # Their only info is a failure, which goes with the reply.
    has_own_episodes = False

    def __init__(self, env: Env, count: int, mode: AutoresetMode) -> None:
        self.width = count
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self._lanes = Lanes(env, count, mode)
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._fresh = True
        self._checked = ActionCheck(env.action_space, count).checked
        # Compile now, so that it counts against start_timeout and not against the first step.
        trial = Lanes(env, 0, mode)
        trial.reset(np.zeros(0, bool), np.zeros(0, np.uint64), np.zeros(0, bool))
        trial.step(np.zeros((0, *(env.action_space.shape or ())), env.action_space.dtype))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[int, Any]]:
        lanes, seeds, seeded = options["lanes"] if options else (False, np.uint64(0), False)
        if self._fresh:  # After a restart, lanes that bring no seed get new streams.
            new = np.random.SeedSequence(seed).generate_state(self.width, np.uint64)
            seeds = np.where(seeded, seeds, new)
            lanes = seeded = np.ones(self.width, bool)
        self._fresh = False
        obs = self._lanes.reset(lanes, seeds, seeded)
        if not np.all(lanes):
            obs[~lanes] = self._obs[~lanes]
        self._obs: Any = obs
        return obs, {}

    def step(self, actions: Any) -> Rows:
        obs, rewards, terminated, truncated, final = self._lanes.step(self._checked(actions))
        self._obs = obs
        return Rows(
            obs, rewards, terminated, truncated, {}, final=final if self._same_step else None
        )

    def close(self) -> None:
        pass

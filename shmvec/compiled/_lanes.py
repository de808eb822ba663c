"""A set of lanes in one process."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from shmvec._conventions import flag_space
from shmvec.compiled._definition import Env
from shmvec.compiled._kernels import kernels
from shmvec.compiled._random import scramble

Step = tuple[Any, Any, Any, Any, Any]
"""Observations, rewards, terminated, truncated, and final observations if any episode ended."""


class Lanes:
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

    def close(self) -> None:
        pass


class LanesAsOneEnv(gymnasium.Env[Any, Any]):
    """In a worker: lanes as one env that never ends, whose observation carries their results."""

    metadata: dict[str, Any] = {"shmvec_packable": True}

    def __init__(self, env: Env, count: int, mode: AutoresetMode) -> None:
        self._lanes, self._count, self._fresh = Lanes(env, count, mode), count, True
        obs, flags = batch_space(env.observation_space, count), flag_space(count)
        rewards = spaces.Box(-np.inf, np.inf, (count,), np.float64)
        self._parts = 5 if mode is AutoresetMode.SAME_STEP else 4
        self.observation_space = spaces.Tuple((obs, rewards, flags, flags, obs)[: self._parts])
        self.action_space = batch_space(env.action_space, count)
        # Compile now, so that it counts against start_timeout and not against the first step.
        trial = Lanes(env, 0, mode)
        trial.reset(np.zeros(0, bool), np.zeros(0, np.uint64), np.zeros(0, bool))
        trial.step(np.zeros((0, *(env.action_space.shape or ())), env.action_space.dtype))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        lanes, seeds, seeded = options["lanes"] if options else (False, np.uint64(0), False)
        if self._fresh:  # After a restart, lanes that bring no seed get new streams.
            new = np.random.SeedSequence(seed).generate_state(self._count, np.uint64)
            seeds = np.where(seeded, seeds, new)
            lanes = seeded = np.ones(self._count, bool)
        self._fresh = False
        obs, no = self._lanes.reset(lanes, seeds, seeded), np.zeros(self._count, bool)
        return (obs, np.zeros(self._count), no, no, obs)[: self._parts], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, *rest, final = self._lanes.step(action)
        return (obs, *rest, obs if final is None else final)[: self._parts], 0.0, False, False, {}

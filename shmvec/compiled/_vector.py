"""Compiled lanes as a Gymnasium vector env."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from shmvec._conventions import Closing, Seed, split_reset_mask, spread_seed
from shmvec._engine import Rollout, caller
from shmvec._infos import merge_infos
from shmvec.compiled._actions import ActionCheck
from shmvec.compiled._classic import CLASSIC
from shmvec.compiled._definition import Env
from shmvec.compiled._lanes import Lanes
from shmvec.compiled._rollout import rollout_here
from shmvec.compiled._workers import WorkerLanes
from shmvec.errors import ClosedError, ShmVecError

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from shmvec.options import _Keywords


def make_vec(
    env: str | Env,
    num_envs: int = 1,
    *,
    autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
    max_episode_steps: int | None = None,
    copy: bool = True,
    **options: Unpack[_Keywords],
) -> CompiledVectorEnv:
    """Step `num_envs` lanes of a compiled `Env`, or of a classic one given by its Gymnasium id.

    They run in this process, which is fastest unless a step is heavy. With `workers`, a timeout or
    any other of shmvec's options, they run in workers.
    """
    if not isinstance(env, Env):
        if env not in CLASSIC:
            raise ValueError(
                f"there is no compiled {env!r}. Choose from {', '.join(CLASSIC)}, write a "
                "shmvec.compiled.Env, or step the Python env with shmvec.make_vec."
            )
        env = CLASSIC[env]()
    if not isinstance(num_envs, numbers.Integral) or num_envs < 1:
        raise ValueError(f"num_envs must be a positive int, not {num_envs!r}")
    if max_episode_steps is not None:
        env = dataclasses.replace(env, max_episode_steps=max_episode_steps)
    engine_options = {**options, "copy": copy} if options else None
    return CompiledVectorEnv(env, int(num_envs), AutoresetMode(autoreset_mode), engine_options)


class CompiledVectorEnv(Closing, VectorEnv[Any, Any, Any]):
    def __init__(
        self, env: Env, count: int, mode: AutoresetMode, options: dict[str, Any] | None
    ) -> None:
        self.num_envs, self.metadata = count, {"autoreset_mode": mode, "render_modes": []}
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.observation_space = batch_space(env.observation_space, count)
        self.action_space = batch_space(env.action_space, count)
        self._same_step = mode is AutoresetMode.SAME_STEP
        self._checked = ActionCheck(env.action_space, count).checked
        self._obs: Any = None
        self._lanes = (
            Lanes(env, count, mode) if options is None else WorkerLanes(env, count, mode, options)
        )

    def reset(
        self, *, seed: Seed = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        with self._lanes.turn:
            return self._reset(seed, options)

    def _reset(self, seed: Seed, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        self._check_open()
        count, given = self.num_envs, spread_seed(seed, self.num_envs)
        chosen, options = split_reset_mask(options, count)
        if options:
            raise ValueError(
                f"compiled envs take no reset options but reset_mask, not {list(options)}"
            )
        if self._obs is None and len(chosen) < count:
            raise ResetNeeded("reset all lanes before resetting some")
        lanes = np.zeros(count, bool)
        lanes[chosen] = True
        seeded = np.array([each is not None for each in given])
        seeds = np.array([(each or 0) % 2**64 for each in given], np.uint64)
        if self._obs is None:
            seeds = np.where(
                seeded, seeds, np.random.SeedSequence().generate_state(count, np.uint64)
            )
            seeded = lanes
        obs = self._lanes.reset(lanes, seeds, seeded & lanes)
        if len(chosen) < count:
            obs[~lanes] = self._obs[~lanes]
        self._obs = obs.copy()
        return obs, {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        with self._lanes.turn:
            return self._step(actions)

    def _step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._obs is None:
            self._check_open()
            raise ResetNeeded("call reset() before step()")
        actions = self._checked(actions)
        obs, rewards, terminated, truncated, final = self._lanes.step(actions)
        self._obs[...] = obs  # The caller may edit `obs`, and a partial reset repeats it.
        infos = self._infos(self._lanes.failures, terminated, truncated, final)
        return obs, rewards, terminated, truncated, infos

    def _infos(self, failures: Any, terminated: Any, truncated: Any, final: Any) -> dict[str, Any]:
        infos: dict[str, Any] = {}
        if failures:
            infos = merge_infos([(lane, {"failure": why}) for lane, why in failures], self.num_envs)
        if not self._same_step or final is None:
            return infos
        ended, last = terminated | truncated, np.full(self.num_envs, None, object)
        for lane, row in zip(np.flatnonzero(ended).tolist(), final[ended], strict=True):
            last[lane] = row
        return {
            "final_obs": last,
            "_final_obs": ended,
            "final_info": infos,
            "_final_info": ended.copy(),
        }

    def rollout(self, policy: Callable[[Any], Any], steps: int) -> Rollout:
        """Take `steps` steps with `policy`. Workers, if there are any, run it on their lanes."""
        with self._lanes.turn:
            if self._obs is None:
                self._check_open()
                raise ResetNeeded("call reset() before rollout()")
            if isinstance(self._lanes, Lanes):
                return rollout_here(
                    self._step, self._obs.copy(), self.single_action_space, policy, steps
                )
            result = self._lanes.rollout(policy, steps, self._infos)
            self._obs[...] = result.obs[-1]
            return result

    @property
    def state(self) -> Any:
        """Every lane's state, as an array that may be written to. Not for lanes in workers."""
        if isinstance(self._lanes, WorkerLanes):
            raise ShmVecError("the state of lanes in workers is out of reach")
        return self._lanes.state

    def stats(self) -> dict[str, list[dict[str, Any]]]:
        """Counters for each worker, whose block of lanes counts as one env. Empty without any."""
        if isinstance(self._lanes, WorkerLanes):
            return self._lanes.engine.stats()
        return {"envs": [], "workers": []}

    def close_extras(self, timeout: float | None = None, **_: Any) -> None:
        self._obs, self._closed_at = None, caller()[0]
        self._lanes.close(timeout)

    def _check_open(self) -> None:
        if self.closed:
            raise ClosedError(
                f"this env was closed at {self._closed_at}", closed_at=self._closed_at
            )

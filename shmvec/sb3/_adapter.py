"""A multi-agent or compiled env as an SB3 vec env."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import VecEnv

from shmvec._advice.report import Report
from shmvec._face import Indices, chosen
from shmvec._rollout import Lazy, Rollout
from shmvec._types import Array, Info, Policy, VectorEnv
from shmvec.errors import ShmVecError
from shmvec.sb3._wrapped import _Innermost, chain


def as_vec_env(env: VectorEnv) -> VecEnv:
    """Turn a multi-agent or compiled env into a vec env that SB3 can train on.

    Finished episodes get Monitor's `info["episode"]`. Closing the result closes `env`.

    Args:
        env: It must have been made with `autoreset_mode="SameStep"`.
    """
    if env.metadata.get("autoreset_mode") is not AutoresetMode.SAME_STEP:
        raise ValueError(
            'SB3 resets within the last step: make the env with autoreset_mode="SameStep"'
        )
    return Adapter(env)


class Adapter(_Innermost):
    def __init__(self, env: Any) -> None:
        self.vector_env = env
        self._start = time.time()
        self._returns, self._lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, int)
        self._acting: Array | bool = True
        self._skips_absent_rows = False
        self.has_agents = hasattr(env, "possible_agents")
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self.metadata = dict(env.metadata)

    @property
    def acting(self) -> Array:
        """The rows whose next action counts. The others are those of absent agents."""
        return np.broadcast_to(self._acting, self.num_envs)

    @contextlib.contextmanager
    def skipping_absent_rows(self) -> Iterator[None]:
        """Allow absent agents in this block. The caller keeps their rows out of the training."""
        self._skips_absent_rows = True
        try:
            yield
        finally:
            self._skips_absent_rows = False

    def _refuse_to_train_absent_rows(self) -> None:
        """Absent agents spoil only a training, so this looks for SB3's loop on the stack."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            is_loop = frame.f_code.co_name == "collect_rollouts"
            if is_loop and chain(frame.f_locals.get("env"))[0] is self:
                raise ShmVecError(
                    f"the agent of row {self.acting.argmin()} is absent, and this algorithm would "
                    "train on the zeros in its row. Use PPO, A2C or MaskablePPO from shmvec.sb3, "
                    "which skip such rows, or keep every agent in the game until it ends, as "
                    "SuperSuit's black_death_v3 does."
                )

    def reset(self) -> Any:
        obs, infos = self.vector_env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self._returns[:], self._lengths[:] = 0, 0
        self._acting = infos.get("agent_mask", True)
        self.reset_infos = _by_row(infos, np.arange(self.num_envs))
        return obs

    def step_async(self, actions: Array) -> None:
        if self.has_agents and not (self._skips_absent_rows or self.acting.all()):
            self._refuse_to_train_absent_rows()
        self._actions = actions

    def step_wait(self) -> Any:
        obs, rewards, terminated, truncated, batched = self.vector_env.step(self._actions)
        infos = _by_row(batched, np.arange(self.num_envs))
        for info in infos:
            info["TimeLimit.truncated"] = False
        for row, info in self._endings(rewards, terminated, truncated, batched).items():
            infos[row] = info
        return obs, rewards, terminated | truncated, infos

    def rollout(self, policy: Policy, steps: int) -> Rollout:
        return self._with_sb3s_infos(self.vector_env.rollout(policy, steps))

    def rollout_async(self, policy: Policy, steps: int) -> None:
        self.vector_env.rollout_async(policy, steps)

    def rollout_wait(self, timeout: float | None = None) -> Rollout:
        return self._with_sb3s_infos(self.vector_env.rollout_wait(timeout))

    def _cancel_rollout(self) -> None:
        self.vector_env._cancel_rollout()

    def _with_sb3s_infos(self, raw: Rollout) -> Rollout:
        def infos(step: int) -> Lazy:
            batched = raw.infos[step]
            ended = self._endings(
                raw.rewards[step], raw.terminated[step], raw.truncated[step], batched
            )

            def info(row: int) -> Info:
                return ended.get(row) or {
                    **_by_row(batched, [row])[0],
                    "TimeLimit.truncated": False,
                }

            return Lazy(info, self.num_envs)

        steps, counted, acting = len(raw.rewards), [], [self.acting]
        for step in range(steps):
            counted.append(infos(step))
            acting.append(self.acting)
        extras = {**raw.extras, "_acting": np.array(acting)} if self.has_agents else raw.extras
        return dataclasses.replace(raw, infos=Lazy(counted.__getitem__, steps), extras=extras)

    def _endings(
        self, rewards: Array, terminated: Array, truncated: Array, batched: Info
    ) -> dict[int, Info]:
        """Count the step, and return the infos of the rows that it ended."""
        self._returns += rewards
        self._lengths += self._acting
        self._acting = batched.get("agent_mask", True)
        rows = np.flatnonzero(terminated | truncated)
        if not len(rows):
            return {}
        after = {k: x for k, x in batched.items() if k not in ("final_obs", "final_info")}
        columns = (
            x[rows].tolist()
            for x in (batched["final_obs"], terminated, self._returns, self._lengths)
        )
        infos, seconds = _by_row(batched["final_info"], rows), time.time() - self._start
        for info, last, over, total, length in zip(infos, *columns, strict=True):
            info["terminal_observation"] = last
            info["TimeLimit.truncated"] = not over
            if length:  # An absent agent's rows are no episode.
                info["episode"] = {"r": total, "l": length, "t": seconds}
        for row, info in zip(rows.tolist(), _by_row(after, rows), strict=True):
            self.reset_infos[row] = info
        self._returns[rows] = self._lengths[rows] = 0
        return dict(zip(rows.tolist(), infos, strict=True))

    def close(self) -> None:
        self.vector_env.close()

    def report(self) -> Report:
        return cast("Report", self.vector_env.report())

    def get_images(self) -> Sequence[Array | None]:
        return self.vector_env.render() or []

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        rows = chosen(indices, self.num_envs)
        if hasattr(self.vector_env, attr_name) or not hasattr(self.vector_env, "get_attr"):
            return [getattr(self.vector_env, attr_name)] * len(rows)
        values = self.vector_env.get_attr(attr_name)
        return [values[row * len(values) // self.num_envs] for row in rows]

    def set_attr(self, attr_name: str, value: object, indices: Indices = None) -> None:
        values = list(self.vector_env.get_attr(attr_name))
        for row in chosen(indices, self.num_envs):
            values[row * len(values) // self.num_envs] = value
        self.vector_env.set_attr(attr_name, values)

    def env_method(
        self, method_name: str, *args: object, indices: Indices = None, **kwargs: object
    ) -> Any:
        if method_name != "action_masks" or not self.has_attr(method_name):
            raise NotImplementedError(
                "rows aren't envs of their own: use the vector env that was adapted"
            )
        env = self.vector_env
        masks = env._action_masks() if self.has_agents else env.action_masks()
        return list(masks[list(chosen(indices, self.num_envs))])

    def has_attr(self, attr_name: str) -> bool:
        if attr_name == "action_masks" and self.has_agents:
            return bool(self.vector_env._has_masks())
        return super().has_attr(attr_name)

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        """Report a Monitor, whose work this class does, so that `evaluate_policy` trusts it."""
        return [wrapper_class.__name__ == "Monitor"] * len(chosen(indices, self.num_envs))


def _by_row(batched: Info, rows: Array | list[int]) -> list[Info]:
    infos: list[Info] = [{} for _ in range(len(rows))]
    for key, column in batched.items():
        if (mask := batched.get(f"_{key}")) is not None:
            values = _by_row(column, rows) if isinstance(column, dict) else column[rows]
            for i in np.flatnonzero(mask[rows]).tolist():
                infos[i][key] = values[i]
    return infos

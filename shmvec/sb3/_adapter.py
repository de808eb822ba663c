"""A multi-agent or compiled env as an SB3 vec env."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import VecEnv

from shmvec._control import Indices, chosen


def as_vec_env(env: gymnasium.vector.VectorEnv[Any, Any, Any]) -> VecEnv:
    """Let SB3 train on a multi-agent or compiled env that was made with
    `autoreset_mode="SameStep"`.

    Finished episodes get Monitor's `info["episode"]`. The result owns `env`.
    """
    if env.metadata.get("autoreset_mode") is not AutoresetMode.SAME_STEP:
        raise ValueError(
            'SB3 resets within the last step: make the env with autoreset_mode="SameStep"'
        )
    return _Adapter(env)


class _Adapter(VecEnv):
    def __init__(self, env: gymnasium.vector.VectorEnv[Any, Any, Any]) -> None:
        self._env, self._start = env, time.time()
        self._returns, self._lengths = np.zeros(env.num_envs), np.zeros(env.num_envs, int)
        self._acting: Any = True
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)
        self.metadata = dict(env.metadata)

    def reset(self) -> Any:
        obs, infos = self._env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self._returns[:], self._lengths[:] = 0, 0
        self._acting = infos.get("agent_mask", True)
        self.reset_infos = _by_row(infos, self.num_envs)
        return obs

    def step_async(self, actions: Any) -> None:
        self._actions = actions

    def step_wait(self) -> Any:
        obs, rewards, terminated, truncated, batched = self._env.step(self._actions)
        self._returns += rewards
        self._lengths += self._acting
        self._acting = batched.get("agent_mask", True)
        dones, infos = terminated | truncated, _by_row(batched, self.num_envs)
        for info in infos:
            info["TimeLimit.truncated"] = False
        for row in np.flatnonzero(dones).tolist():
            after = infos[row]
            info = infos[row] = after.pop("final_info", {})
            info["terminal_observation"] = after.pop("final_obs")
            info["TimeLimit.truncated"] = not terminated[row]
            del after["TimeLimit.truncated"]
            self.reset_infos[row] = after
            if self._lengths[row]:  # An absent agent's rows are no episode.
                episode = {"r": float(self._returns[row]), "l": int(self._lengths[row])}
                info["episode"] = {**episode, "t": time.time() - self._start}
            self._returns[row] = self._lengths[row] = 0
        return obs, rewards, dones, infos

    def close(self) -> None:
        self._env.close()

    def report(self) -> Any:
        return self._env.report()  # type: ignore[attr-defined]

    def get_images(self) -> Sequence[Any]:
        return self._env.render() or []

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        return [getattr(self._env, attr_name)] * len(chosen(indices, self.num_envs))

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        raise NotImplementedError(
            "rows aren't envs of their own: use the vector env that was adapted"
        )

    def env_method(
        self, method_name: str, *args: Any, indices: Indices = None, **kwargs: Any
    ) -> Any:
        raise NotImplementedError(
            "rows aren't envs of their own: use the vector env that was adapted"
        )

    def env_is_wrapped(self, wrapper_class: type[Any], indices: Indices = None) -> list[bool]:
        """Claims Monitor, whose work this does, so `evaluate_policy` counts true episodes."""
        return [wrapper_class.__name__ == "Monitor"] * len(chosen(indices, self.num_envs))


def _by_row(batched: dict[str, Any], count: int) -> list[dict[str, Any]]:
    infos: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, column in batched.items():
        if (mask := batched.get(f"_{key}")) is not None:
            values = _by_row(column, count) if isinstance(column, dict) else column
            for row in np.flatnonzero(mask).tolist():
                infos[row][key] = values[row]
    return infos

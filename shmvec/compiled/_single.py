"""A compiled env's definition as an ordinary Gymnasium env, in plain Python."""

from __future__ import annotations

import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import ArrayLike

from shmvec._engine import each_array
from shmvec._types import Array, EnvStep, GymEnv, Keywords, ResetResult
from shmvec.compiled import _params
from shmvec.compiled._actions import ActionCheck
from shmvec.compiled._classic import definition_of
from shmvec.compiled._definition import Env
from shmvec.compiled._infos import info_of
from shmvec.compiled._lanes import Lanes
from shmvec.compiled._loops import taking_all
from shmvec.compiled._python import Fields, python_loops, rows

_MODE = AutoresetMode.DISABLED


def make(
    env: str | Env,
    *,
    max_episode_steps: int | None = None,
    render_mode: str | None = None,
    **params: ArrayLike,
) -> GymEnv:
    """One lane as a `gymnasium.Env` that is not compiled: for debuggers, `check_env` and rendering.

    With seed `s + i` it gives the results of lane `i` of `make_vec` with seed `s`. Its `state` and
    `params` are what the functions get.

    Args:
        env: An `Env`, or the Gymnasium id of a built-in one.
        max_episode_steps: Replaces the env's own time limit.
        render_mode: With "rgb_array" or "ansi", `render()` returns what the env's `render` does.
        **params: Values for the env's parameters.
    """
    return _OneLane(definition_of(env, max_episode_steps), render_mode, params)


class _OneLane(GymEnv):
    def __init__(self, env: Env, render_mode: str | None, params: dict[str, ArrayLike]) -> None:
        if render_mode is not None and env.render is None:
            raise ValueError("this env has no render function")
        self.observation_space = copy.deepcopy(env.observation_space)
        self.action_space = copy.deepcopy(env.action_space)
        self.metadata = {"render_modes": [render_mode] if render_mode else [], "render_fps": 30}
        self.render_mode = render_mode
        self._definition = env
        self._checked = ActionCheck(env.action_space, 1).checked
        self._lanes = Lanes(env, 1, _MODE, python_loops(env, _MODE))
        self._is_new = True
        for name, column in _params.columns(env, params, 1, TypeError).items():
            self._lanes.set_params(name, column)
        if env.action_mask is not None:
            self.action_masks = lambda: self._lanes.action_masks()[0]

    @property
    def state(self) -> Any:
        return rows(self._lanes.state)[0]

    @property
    def params(self) -> Any:
        params = self._lanes.params
        return Fields(params.records[0], params.tables_of_lane(0))

    def reset(self, *, seed: int | None = None, options: Keywords | None = None) -> ResetResult:
        super().reset(seed=seed)
        if seed is None and self._is_new:
            seed = int(self.np_random.integers(2**63))
        self._is_new = False
        given = _params.columns(self._definition, options or {}, 1, ValueError)
        seeds, seeded = np.array([(seed or 0) % 2**64], np.uint64), np.array([seed is not None])
        return _first(self._lanes.reset(np.ones(1, bool), seeds, seeded, given)), {}

    def step(self, action: ArrayLike) -> EnvStep:
        if self._is_new:
            raise gymnasium.error.ResetNeeded("call reset() before step()")
        step = self._lanes.step(self._checked(np.asarray(action)[None]))
        reward, terminated, truncated = (array.item() for array in step[1:4])
        return _first(step.obs), reward, terminated, truncated, info_of(step, 0)

    def render(self) -> Any:
        if self.render_mode is None or self._definition.render is None:
            return None
        return taking_all(self._definition.render, "render")(self.state, self.params)

    def state_dict(self) -> Array:
        return self._lanes.snapshot(with_tables=True)

    def load_state_dict(self, state: Array) -> None:
        self._lanes.restore(state)
        self._is_new = False


def _first(obs: Any) -> object:
    return each_array(lambda array: array[0], obs)

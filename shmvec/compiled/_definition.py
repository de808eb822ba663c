"""The definition of a compiled env, and the dtypes in which its lanes are stored."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Mapping

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike, DTypeLike

from shmvec._types import DType, Function, Space
from shmvec.errors import ShmVecError
from shmvec.options import _Options

STEPPED = "_stepped"
"""The last field of an info record. It is False if the lane was reset in place of a step."""
_TABLE_BYTES = 256
"""A parameter larger than this is called a table. Lanes share tables that the env only reads."""
_ARRAYS = spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary | spaces.Discrete
_RESERVED_NAMES = {"autoreset_mode", "max_episode_steps", "num_envs", "render_mode", "reset_mask"}


class CompileError(ShmVecError):
    """numba can't compile a function. The message points to the line."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Env:
    """One env, as plain functions that numba can compile.

    They draw random numbers only from `rng`, with `uniform`, `normal`, `integers` and `poisson`.
    Each may take a further argument named `params`, and `step` one named `info`. Named fields are
    attributes.

    Args:
        reset: `reset(state, obs, rng)` fills `state` and `obs`.
        step: `step(state, action, obs, rng)` updates both, and returns `(reward, terminated)` or
            `(reward, terminated, truncated)`.
        observation_space: A Box, MultiDiscrete or MultiBinary; a Discrete, for which `obs[0]` is
            set; or a Dict of these, whose keys are fields of `obs`.
        action_space: A Box, Discrete, MultiDiscrete or MultiBinary.
        state_size: `state` is a float64 array of this length.
        state: In place of `state_size`, named fields: each a dtype, or a dtype and a shape.
        params: Named numbers or arrays with their defaults, which can be changed for each lane.
        infos: The fields of `info`, given like those of `state`.
        max_episode_steps: The time limit.
        action_mask: `action_mask(state, mask)` sets the forbidden actions to False.
        render: `render(state)` returns a frame. It is never compiled.
    """

    reset: Callable[..., None]
    step: Callable[..., tuple[object, ...]]
    observation_space: Space
    action_space: Space
    state_size: int | None = None
    state: Mapping[str, DTypeLike] | None = None
    params: Mapping[str, ArrayLike] | None = None
    infos: Mapping[str, DTypeLike] | None = None
    max_episode_steps: int | None = None
    action_mask: Callable[..., None] | None = None
    render: Function | None = None

    def __post_init__(self) -> None:
        if (self.state is None) == (self.state_size is None):
            raise ValueError("give either state_size, a positive int, or the fields of state")
        for name in ("state_size", "max_episode_steps"):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, numbers.Integral) or value < 1):
                raise ValueError(f"{name} must be a positive int, not {value!r}")
        seen = self.observation_space
        parts = list(seen.values()) if isinstance(seen, spaces.Dict) else [seen]
        if not parts or not all(isinstance(part, _ARRAYS) for part in parts):
            raise ValueError(
                "observation_space must be a Box, Discrete, MultiDiscrete or MultiBinary, or a "
                f"Dict of these, not {seen}"
            )
        if not isinstance(self.action_space, _ARRAYS):
            raise ValueError(
                "action_space must be a Box, Discrete, MultiDiscrete or MultiBinary, not "
                f"{self.action_space}"
            )
        if self.action_mask is not None and isinstance(self.action_space, spaces.Box):
            raise ValueError("a Box has no actions for action_mask to forbid")
        if taken := (self.params or {}).keys() & {*_RESERVED_NAMES, *_Options.__dataclass_fields__}:
            raise ValueError(f"a parameter can't be named {taken.pop()!r}, as an option is")
        lane_dtype(self), info_dtype(self)  # These raise for a field that numba can't store.


def tables_of(env: Env) -> list[str]:
    return [name for name, x in (env.params or {}).items() if np.asarray(x).nbytes > _TABLE_BYTES]


def lane_dtype(env: Env, *, with_tables: bool = True) -> DType:
    """Return the dtype of a record with all that one lane holds. Checkpoints store such records."""
    seen = env.observation_space
    obs: DTypeLike
    if isinstance(seen, spaces.Dict):
        obs = _record("observation", {key: (x.dtype, x.shape) for key, x in seen.items()})
    else:
        obs = seen.dtype, seen.shape or (1,)
    state = ("f8", (env.state_size,)) if env.state is None else _record("state", env.state)
    defaults = {name: np.asarray(value) for name, value in (env.params or {}).items()}
    for name in [] if with_tables else tables_of(env):
        del defaults[name]
    params = _record("parameter", {name: (x.dtype, x.shape) for name, x in defaults.items()})
    fields = {"state": state, "rng": ("u8", (1,)), "age": "i8", "obs": obs, "params": params}
    return np.dtype([(name, np.dtype(kind)) for name, kind in fields.items()])  # type: ignore[call-overload,unused-ignore]


def info_dtype(env: Env) -> DType:
    return _record("info", {**(env.infos or {}), STEPPED: bool})


def mask_size(space: Space) -> int:
    """Return the length of an action mask for this space, as MaskablePPO expects it."""
    if isinstance(space, spaces.MultiBinary):
        return 2 * int(np.prod(space.shape))
    return int(spaces.flatdim(space))


def _record(what: str, fields: Mapping[str, DTypeLike]) -> DType:
    dtypes = []
    for name, kind in (fields or {"_": bool}).items():
        try:
            dtype = np.dtype(kind)
        except (TypeError, ValueError):
            dtype = np.dtype(object)
        if not str(name).isidentifier() or dtype.base.kind not in "biufc" or dtype.base == "f2":
            raise ValueError(
                f"{what} {name!r} needs a name that can be an attribute, and a numeric dtype that "
                f"numba has, with a shape or without; it has {kind!r}"
            )
        dtypes.append((name, dtype))
    return np.dtype(dtypes, align=True)

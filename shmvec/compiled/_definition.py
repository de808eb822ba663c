"""What a user writes."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

from gymnasium import Space, spaces

from shmvec.errors import ShmVecError


class CompileError(ShmVecError):
    """numba can't compile a function. The message points to the line."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Env:
    """One env as two functions over a float64 `state` array of `state_size` numbers.

    `reset(state, obs, rng)` fills `state` and `obs`. `step(state, action, obs, rng)` updates both
    and returns `(reward, terminated)`. Both draw random numbers only with `uniform`, `normal` and
    `integers`, from `rng`.
    """

    reset: Callable[..., None]
    step: Callable[..., tuple[float, bool]]
    state_size: int
    observation_space: Space[Any]
    action_space: Space[Any]
    max_episode_steps: int | None = None

    def __post_init__(self) -> None:
        for name in ("state_size", "max_episode_steps")[: 1 + (self.max_episode_steps is not None)]:
            if not isinstance(value := getattr(self, name), numbers.Integral) or value < 1:
                raise ValueError(f"{name} must be a positive int, not {value!r}")
        arrays = spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary
        if not isinstance(self.observation_space, arrays) or not self.observation_space.shape:
            raise ValueError(
                "observation_space must be a Box, MultiDiscrete or MultiBinary of at least one "
                f"dimension, not {self.observation_space}"
            )
        if not isinstance(self.action_space, arrays | spaces.Discrete):
            raise ValueError(
                "action_space must be a Box, Discrete, MultiDiscrete or MultiBinary, not "
                f"{self.action_space}"
            )

"""The names of the types that all parts of shmvec pass around. What they hold is the user's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

CACHED: Any = type(functools.cache(int))
"""The class of a function under `functools.cache`, which has no public name."""

Array = NDArray[Any]
DType = np.dtype[Any]
Space = gymnasium.Space[Any]
GymEnv = gymnasium.Env[Any, Any]

Factory = Callable[[], Any]
"""It makes an env of Gymnasium's or of PettingZoo's."""
Policy = Callable[..., Any]
"""It takes observations, and perhaps `starts` and `masks`, and returns actions."""
Function = Callable[..., Any]
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Namespace = dict[str, Any]
"""The variables of a module or a function, or the attributes of an object."""

Info = dict[str, Any]
EnvStep = tuple[Any, Any, bool, bool, Info]
"""What one env's `step` returns."""
StepResult = tuple[Any, Array, Array, Array, Info]
"""What the `step` of a Gymnasium vector env returns."""
ResetResult = tuple[Any, Info]
StateDict = dict[str, Any]
Figures = dict[str, Any]
"""The counters of an env or of a worker."""
Stats = dict[str, list[Figures]]
VectorEnv = gymnasium.vector.VectorEnv[Any, Any, Any]

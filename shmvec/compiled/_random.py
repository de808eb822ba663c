"""A random stream for each lane (SplitMix64), so no result depends on how lanes are grouped."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np

_Function = TypeVar("_Function", bound=Callable[..., Any])
_GAMMA, _MIX_1, _MIX_2 = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def jit(function: _Function, **options: Any) -> _Function:
    """Nothing is cached on disk, so there is no cache to be stale or read-only."""
    return cast(_Function, numba.njit(function, error_model="numpy", **options))


@jit
def scramble(x: Any) -> Any:
    x = (x ^ (x >> np.uint64(30))) * _MIX_1
    x = (x ^ (x >> np.uint64(27))) * _MIX_2
    return x ^ (x >> np.uint64(31))


@jit
def uniform(rng: Any, low: float = 0.0, high: float = 1.0) -> float:
    """A float in [low, high)."""
    rng[0] += _GAMMA
    return low + (high - low) * float(scramble(rng[0]) >> np.uint64(11)) * 2.0**-53


@jit
def normal(rng: Any, mean: float = 0.0, deviation: float = 1.0) -> float:
    """A float from a normal distribution."""
    radius = math.sqrt(-2 * math.log(1 - uniform(rng, 0.0, 1.0)))
    return mean + deviation * radius * math.cos(uniform(rng, 0.0, math.tau))


@jit
def integers(rng: Any, low: int, high: int) -> int:
    """An int in [low, high)."""
    return low + int(uniform(rng, 0.0, 1.0) * (high - low))

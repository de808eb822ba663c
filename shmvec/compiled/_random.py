"""A random stream for each lane (SplitMix64), so no result depends on how lanes are grouped."""

from __future__ import annotations

import math
from typing import Any, TypeVar, cast

import numba
import numpy as np

from shmvec._types import Array, Function

_Function = TypeVar("_Function", bound=Function)
_GAMMA, _MIX_1, _MIX_2 = map(
    np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def jit(function: _Function, **options: object) -> _Function:
    """Compile one of shmvec's own functions. No disk cache is used, as it could be stale."""
    return cast(_Function, numba.njit(function, error_model="numpy", **options))


@jit
def scramble(x: Any) -> Any:
    """Mix the bits of a 64-bit number. This is the output function of SplitMix64."""
    x = (x ^ (x >> np.uint64(30))) * _MIX_1
    x = (x ^ (x >> np.uint64(27))) * _MIX_2
    return x ^ (x >> np.uint64(31))


@jit
def uniform(rng: Array, low: float = 0.0, high: float = 1.0) -> float:
    """A float in [low, high)."""
    rng[0] += _GAMMA
    return low + (high - low) * float(scramble(rng[0]) >> np.uint64(11)) * 2.0**-53


@jit
def normal(rng: Array, mean: float = 0.0, deviation: float = 1.0) -> float:
    """A float from a normal distribution."""
    radius = math.sqrt(-2 * math.log(1 - uniform(rng, 0.0, 1.0)))
    return mean + deviation * radius * math.cos(uniform(rng, 0.0, math.tau))


@jit
def integers(rng: Array, low: int, high: int) -> int:
    """An int in [low, high)."""
    return low + int(uniform(rng, 0.0, 1.0) * (high - low))


@jit
def poisson(rng: Array, rate: float) -> int:
    """An int from a Poisson distribution whose mean is `rate`, from 0 to 1e12."""
    mean = float(rate)
    if not 0 <= mean <= 1e12:  # Beyond that, rounding would distort the distribution.
        raise ValueError("the rate of poisson must be from 0 to 1e12")
    if mean >= 10:
        return _poisson_by_rejection(rng, mean)
    # Count how many uniform numbers it takes for their product to fall to exp(-mean).
    count, product, least = 0, uniform(rng, 0.0, 1.0), math.exp(-mean)
    while product > least:
        count += 1
        product *= uniform(rng, 0.0, 1.0)
    return count


@jit
def _poisson_by_rejection(rng: Array, mean: float) -> int:
    """Hörmann's transformed rejection (PTRS, 1993), whose time doesn't grow with the mean."""
    b = 0.931 + 2.53 * math.sqrt(mean)
    a = -0.059 + 0.02483 * b
    while True:
        u = uniform(rng, -0.5, 0.5)
        v = 1 - uniform(rng, 0.0, 1.0)
        margin = 0.5 - abs(u)
        if margin == 0 or (margin < 0.013 and v > margin):
            continue
        count = math.floor((2 * a / margin + b) * u + mean + 0.43)
        if margin >= 0.07 and v <= 0.9277 - 3.6224 / (b - 2):
            return count
        if count < 0:
            continue
        height = v * (1.1239 + 1.1328 / (b - 3.4)) / (a / margin**2 + b)
        if math.log(height) <= count * math.log(mean) - mean - math.lgamma(count + 1.0):
            return count

"""Checking actions before compiled code sees them."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from shmvec._types import Array, Space
from shmvec.compiled._random import jit
from shmvec.errors import SpaceMismatchError


class ActionCheck:
    """Converts a batch of actions to the space's dtype, and refuses one that doesn't fit."""

    def __init__(self, space: Space, count: int) -> None:
        self._space = space
        self._shape = (count, *(space.shape or ()))
        self._dtype = space.dtype
        self._bounds = _bounds(space)

    def checked(self, actions: ArrayLike) -> Array:
        given = np.asarray(actions)
        if given.shape != self._shape:
            raise SpaceMismatchError(
                f"actions: expected shape {self._shape}, found shape {given.shape}"
            )
        editable = given.ndim > 1  # The env could write to a row, which is the user's array.
        actions = given.astype(self._dtype, order="C", copy=editable)
        if given.dtype != actions.dtype and actions.dtype.kind != "f" and (actions != given).any():
            raise SpaceMismatchError(
                f"actions: expected values that fit {self._dtype}, found {given}"
            )
        if self._bounds is not None and (lane := _first_outside(actions, *self._bounds)) >= 0:
            message = f"env {lane}: action {actions[lane]} is not in {self._space}"
            raise SpaceMismatchError(message, env_index=lane, phase="step")
        return actions


def _bounds(space: Any) -> tuple[Array, Array] | None:
    if isinstance(space, spaces.Box):
        return None
    if isinstance(space, spaces.MultiBinary):
        start, size = np.zeros(space.shape), 2
    else:
        start, size = space.start, space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(start).astype(np.int64), np.ravel(start + size).astype(np.int64)


@jit
def _first_outside(actions: Array, low: Array, high: Array) -> int:
    """Return the first lane whose discrete action is not in [low, high), or -1."""
    flat, width = actions.reshape(-1), len(low)
    if width == 1:  # Counting without a branch lets the compiler vectorise the usual case.
        outside = 0
        for i in range(len(flat)):
            outside += (flat[i] < low[0]) | (flat[i] >= high[0])
        if not outside:
            return -1
    for lane in range(len(actions)):
        for j in range(width):
            if not low[j] <= flat[lane * width + j] < high[j]:
                return lane
    return -1

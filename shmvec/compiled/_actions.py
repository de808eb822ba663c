"""Checking actions before compiled code sees them."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces

from shmvec.compiled._kernels import first_outside
from shmvec.errors import SpaceMismatchError


class ActionCheck:
    def __init__(self, space: Any, count: int) -> None:
        self._space = space
        self._shape = (count, *(space.shape or ()))
        self._dtype = space.dtype
        self._bounds = _bounds(space)

    def checked(self, actions: Any) -> Any:
        given = np.asarray(actions)
        if given.shape != self._shape:
            raise SpaceMismatchError(
                f"actions: expected shape {self._shape}, found shape {given.shape}"
            )
        editable = given.ndim > 1  # A step can write to a row, but not to a scalar.
        actions = given.astype(self._dtype, order="C", copy=editable)
        if given.dtype != actions.dtype and actions.dtype.kind != "f" and (actions != given).any():
            raise SpaceMismatchError(
                f"actions: expected values that fit {self._dtype}, found {given}"
            )
        if self._bounds is not None and (lane := first_outside(actions, *self._bounds)) >= 0:
            message = f"env {lane}: action {actions[lane]} is not in {self._space}"
            raise SpaceMismatchError(message, env_index=lane, phase="step")
        return actions


def _bounds(space: Any) -> tuple[Any, Any] | None:
    if isinstance(space, spaces.Box):
        return None
    if isinstance(space, spaces.MultiBinary):
        start, size = np.zeros(space.shape), 2
    else:
        start, size = space.start, space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(start).astype(np.int64), np.ravel(start + size).astype(np.int64)

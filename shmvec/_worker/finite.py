"""The `check_finite` option, which refuses NaN and infinity in observations and rewards."""

from __future__ import annotations

import numpy as np

from shmvec._types import Arguments, Space
from shmvec._wire.layout import Keys, Layout
from shmvec._worker.env import Player
from shmvec.errors import NonFiniteError


class FiniteCheck:
    """Wraps an env, and raises NonFiniteError at the first NaN or infinity that it returns."""

    def __init__(self, player: Player, space: Space, *, batched: bool) -> None:
        self._player = player
        self._layout = Layout.of(space)
        self._batched = batched

    def reset(self, **arguments: object) -> Arguments:
        result = self._player.reset(**arguments)
        self._check_observation(result[0])
        return result

    def step(self, action: object) -> Arguments:
        result = self._player.step(action)
        self._check_observation(result[0])
        _check("reward", (), result[1], "f8")
        return result

    def _check_observation(self, obs: object) -> None:
        layout = self._layout
        for row in obs if self._batched and isinstance(obs, list | tuple) else [obs]:
            for leaf, value in zip(layout.leaves, layout.split(row, "observation"), strict=True):
                if leaf.dtype is None:
                    _check_object(leaf.path, value)
                elif np.dtype(leaf.dtype).kind == "f":
                    _check("observation", leaf.path, value, leaf.dtype)


def _check_object(path: Keys, value: object) -> None:
    """Check the floats within a Sequence, a Graph, a OneOf or a space of the user's."""
    if isinstance(value, dict | tuple | list):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            _check_object((*path, key), part)
    elif isinstance(value, float | np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind in "fc":
            _check("observation", path, array, array.dtype.str)
        elif array.dtype.hasobject:
            _check_object(path, array.tolist())


def _check(what: str, path: Keys, value: object, dtype: str) -> None:
    # Check the value after the cast to the ring's dtype, because the cast may overflow.
    with np.errstate(over="ignore"):
        array = np.asarray(value, dtype)
    if not (finite := np.isfinite(array)).all():
        key = "".join(f"[{part!r}]" for part in path)
        index = np.argwhere(~finite)[0].tolist()
        message = f"{what}{key}{index or ''} is {array[tuple(index)]}"
        hint = "Replay the episode to see where that comes from."
        raise NonFiniteError(f"{message}. {hint}", key=key or None, cause=message, hint=hint)

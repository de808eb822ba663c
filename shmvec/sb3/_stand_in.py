"""Handing SB3's own code an object with a few attributes replaced, without changing that object."""

from __future__ import annotations

from typing import Any


class StandIn:
    """Has the attributes that it is given. All others are read and written on the real object."""

    def __init__(self, real: object, /, **own: object) -> None:
        vars(self).update(own, _real=real)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """SB3 asks `isinstance` of its envs and buffers."""
        return self._real.__class__  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self._real, name, value)

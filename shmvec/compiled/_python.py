"""The loops in plain Python: for debuggers, and to find the line of an error."""

from __future__ import annotations

import types
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec.compiled._copying import Copier
from shmvec.compiled._definition import Env
from shmvec.compiled._loops import Loops, make_loops, taking_all

COMPILED = ("reset", "step", "action_mask")


class Fields:
    """One lane's record. Its numbers are Python's, which widen in arithmetic as numba's do."""

    def __init__(self, record: Any) -> None:
        vars(self)["__record__"] = record

    def __getitem__(self, name: str) -> Any:
        value = self.__record__[name]
        return value if value.ndim else value.item()

    def __setitem__(self, name: str, value: Any) -> None:
        self.__record__[name] = np.asarray(value).astype(self.__record__.dtype[name].base)

    def __getattr__(self, name: str) -> Any:
        if name == "__record__" or name not in self.__record__.dtype.names:
            raise AttributeError(f"there is no field {name!r}")
        return self[name]

    __setattr__ = __setitem__

    def __repr__(self) -> str:
        return repr({name: self[name] for name in self.__record__.dtype.names})


def rows(array: Any) -> Any:
    return list(map(Fields, array)) if array.dtype.names else array


def _clear(raw: Any, start: int, size: int) -> None:
    raw[start : start + size] = 0


def _move(target: Any, start: int, source: Any, origin: int, size: int) -> None:
    target[start : start + size] = source[origin : origin + size]


_TOOLS = types.SimpleNamespace(
    rows=rows,
    raw=lambda array: array.reshape(-1).view(np.uint8),
    clear=_clear,
    move=_move,
    inline=lambda function: function,
)


def python_loops(env: Env, mode: AutoresetMode) -> Loops:
    copier = Copier()
    given = {name: function for name in COMPILED if (function := getattr(env, name))}
    functions = {name: taking_all(copier.function(x), name) for name, x in given.items()}
    loops = make_loops(env, mode, functions, _TOOLS)
    return Loops(*(np.errstate(over="ignore")(loop) for loop in loops))  # Generators wrap around.

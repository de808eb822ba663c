"""The loops over lanes in plain Python, which serve debuggers and find the line of an error."""

from __future__ import annotations

import types
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode
from numpy.typing import ArrayLike

from shmvec._types import Array
from shmvec.compiled._copying import Copier
from shmvec.compiled._definition import Env
from shmvec.compiled._division import use_compiled_division
from shmvec.compiled._loops import Loops, make_loops, taking_all
from shmvec.compiled._params import Params

COMPILED = ("reset", "step", "action_mask")
"""The functions of an `Env` that numba compiles."""


class Fields:
    """One lane's record, with its fields as attributes.

    A single number is read as a Python number, which widens in arithmetic as it does in numba.
    """

    def __init__(self, record: np.void, tables: dict[str, Array] | None = None) -> None:
        vars(self).update(__record__=record, __tables__=tables or {})

    def __getitem__(self, name: str) -> object:
        if name in self.__tables__:
            return self.__tables__[name]
        value = self.__record__[name]
        return value if value.ndim else value.item()

    def __setitem__(self, name: str, value: ArrayLike) -> None:
        if name in self.__tables__:
            self.__tables__[name][...] = value
        else:
            self.__record__[name] = np.asarray(value).astype(self.__record__.dtype[name].base)

    def __getattr__(self, name: str) -> Any:
        if name == "__record__" or name not in self.__record__.dtype.names:
            raise AttributeError(f"there is no field {name!r}")
        return self[name]

    __setattr__ = __setitem__

    def __repr__(self) -> str:
        return repr({name: self[name] for name in self.__record__.dtype.names})


def rows(array: Array) -> Array | list[Fields]:
    """Return a sequence with each lane's row, as the env's functions get it."""
    return list(map(Fields, array)) if array.dtype.names else array


def _param_rows(params: Params) -> list[Fields]:
    lanes = []
    for lane, record in enumerate(params.records):
        tables = params.tables_of_lane(lane)
        for view in tables.values():
            view.flags.writeable = False
        lanes.append(Fields(record, tables))
    return lanes


def _clear(raw: Array, start: int, size: int) -> None:
    raw[start : start + size] = 0


def _move(target: Array, start: int, source: Array, origin: int, size: int) -> None:
    target[start : start + size] = source[origin : origin + size]


_TOOLS = types.SimpleNamespace(
    rows=rows,
    param_rows=_param_rows,
    raw=lambda array: array.reshape(-1).view(np.uint8),
    clear=_clear,
    move=_move,
    inline=lambda function: function,
)


def python_loops(env: Env, mode: AutoresetMode) -> Loops:
    """Return loops that share no table, since nothing tells in advance whether one is written."""
    copier = Copier(use_compiled_division)
    given = {name: function for name in COMPILED if (function := getattr(env, name))}
    functions = {name: taking_all(copier.function(x), name) for name, x in given.items()}
    loops = make_loops(env, mode, functions, _TOOLS)
    # Overflow is ignored because the lanes' generators wrap around.
    reset, step, mask = (np.errstate(over="ignore")(loop) for loop in loops)
    return Loops(reset, step, mask, shared_tables=())

"""Copies of a user's functions, with all that they call and the globals that they read now.

numba would keep a helper as it was first compiled: with no index checks, and with old globals.
"""

from __future__ import annotations

import dis
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba.core.registry import cpu_target

from shmvec.compiled._definition import CompileError

OPTIONS = "shmvec_options"
"""The attribute of a copy that holds what `numba.njit` was given."""
_LIBRARIES = {"numba", "numpy", "scipy", *sys.stdlib_module_names}
_ROOTS = ("LOAD_GLOBAL", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


class Copier:
    def __init__(self, finish: Callable[[Any], Any] = lambda function: function) -> None:
        """`finish` gets each copy, and may wrap it."""
        self._finish = finish
        self._copies: dict[Any, Any] = {}
        self.fingerprint: list[Any] = []
        """Equal for two copiers whose functions would compile to the same."""

    def function(self, given: Any) -> Any:
        plain = getattr(given, "py_func", given)
        if plain not in self._copies:
            code, scope = plain.__code__, {"__name__": plain.__module__}
            cells = tuple(types.CellType() for _ in code.co_freevars)
            copy = types.FunctionType(code, scope, plain.__name__, plain.__defaults__, cells)
            setattr(copy, OPTIONS, _options_of(given))
            self.fingerprint += [code, code.co_filename, repr(getattr(copy, OPTIONS))]
            self._copies[plain] = self._finish(copy)  # First, as it may call itself.
            self._fill(copy, plain)
        return self._copies[plain]

    def _fill(self, copy: Any, plain: Any) -> None:
        code = plain.__code__
        cells = zip(code.co_freevars, plain.__closure__ or (), strict=True)
        closure = {name: cell.cell_contents for name, cell in cells}
        for default in plain.__defaults__ or ():
            self._value(default, [], plain, code.co_firstlineno)
        uses = list(_uses(code))
        attributes = [name for kind, name, _ in uses if kind in _ATTRIBUTES]
        for kind, name, line in uses:
            scope = closure if kind == "LOAD_DEREF" else plain.__globals__
            if kind in _ATTRIBUTES and name == "random":
                raise _shared_generator(plain, line)
            if kind in _ROOTS and name in scope:
                value = self._value(scope[name], attributes, plain, line)
                if scope is closure:
                    copy.__closure__[code.co_freevars.index(name)].cell_contents = value
                else:
                    copy.__globals__[name] = value

    def _value(self, value: Any, attributes: list[str], user: Any, line: int) -> Any:
        if _is_generator(value):
            raise _shared_generator(user, line)
        if type(value) is tuple:
            return tuple(self._value(item, attributes, user, line) for item in value)
        if isinstance(value, types.ModuleType) and not _is_library(value.__name__):
            stand_in = types.ModuleType(f"copy of {value.__name__}")
            for name in sorted(vars(value).keys() & attributes):
                rest = [other for other in attributes if other != name]
                setattr(stand_in, name, self._value(getattr(value, name), rest, user, line))
            return stand_in
        plain = getattr(value, "py_func", value)
        if isinstance(plain, types.FunctionType) and not _is_library(plain.__module__):
            copy = self.function(value)
            return value if _extends_numba(value) else copy
        self.fingerprint.append(_print_of(value))
        return value


def _uses(code: types.CodeType) -> Iterator[tuple[str, str, int]]:
    lines, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = lines.get(instruction.offset) or line
        if instruction.opname in (*_ROOTS, *_ATTRIBUTES):
            yield instruction.opname, instruction.argval, line
        elif isinstance(instruction.argval, types.CodeType):
            yield from _uses(instruction.argval)


def _options_of(function: Any) -> dict[str, Any]:
    if not hasattr(function, "py_func"):
        return dict(getattr(function, OPTIONS, {"error_model": "numpy"}))
    options = {**function.targetoptions, "locals": dict(function.locals)}
    return {k: x for k, x in options.items() if k not in ("nopython", "parallel", "boundscheck")}


def _is_library(module: str | None) -> bool:
    is_ours = module in ("shmvec", "shmvec.compiled", "shmvec.compiled._random")
    return is_ours or (module or "").partition(".")[0] in _LIBRARIES


def _extends_numba(function: Any) -> bool:
    """Whether `overload` or `register_jitable` has told numba what to compile in its place."""
    cpu_target.typing_context.refresh()
    known = cpu_target.typing_context.resolve_value_type
    try:
        return isinstance(function, types.FunctionType) and bool(known(function))
    except ValueError:
        return False


def _is_generator(value: Any) -> bool:
    if value is random or value is np.random:
        return True
    kinds = random.Random, np.random.RandomState, np.random.Generator
    module = getattr(value, "__module__", None) or ""
    return isinstance(getattr(value, "__self__", value), kinds) or module.startswith("numpy.random")


def _shared_generator(function: Any, line: int) -> CompileError:
    return CompileError(
        f"{function.__name__} uses a generator that all lanes share "
        f'(File "{function.__code__.co_filename}", line {line}), so results would depend on the '
        "number of workers. Draw from `rng` with uniform, normal or integers."
    )


def _print_of(value: Any) -> Any:
    if callable(value) or isinstance(value, types.ModuleType):
        return value
    try:
        return pickle.dumps(value)
    except Exception:
        return object()

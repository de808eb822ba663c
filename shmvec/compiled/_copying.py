"""Copies of a user's functions, with all that they call and the globals that they read now.

numba would keep a helper as it was first compiled: with no index checks, and with old globals.
"""

from __future__ import annotations

import dis
import os
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.experimental.jitclass.base import JitClassType
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc

from shmvec.compiled._definition import CompileError

OPTIONS = "shmvec_options"
"""The attribute of a copy that holds what `numba.njit` was given."""
_STANDARD = os.path.dirname(os.__file__)
_RECORDS = ("state", "obs", "params", "info")
_ROOTS = ("LOAD_GLOBAL", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


class Copier:
    def __init__(self, finish: Callable[[Any], Any] = lambda function: function) -> None:
        """`finish` gets each copy, and may wrap it."""
        self._finish = finish
        self._copies: dict[Any, Any] = {}
        self.fingerprint: list[Any] = []
        """Equal for two copiers whose functions would compile to the same."""
        self.unchecked: set[str] = set()
        """The names of what can be given a lane's arrays, but can't be compiled with checks."""

    @property
    def copies(self) -> list[Any]:
        return list(self._copies.values())

    def function(self, given: Any) -> Any:
        plain = getattr(given, "py_func", given)
        if plain not in self._copies:
            code = plain.__code__
            scope = {"__name__": plain.__module__, "__builtins__": plain.__builtins__}
            cells = tuple(types.CellType() for _ in code.co_freevars)
            copy = types.FunctionType(code, scope, plain.__name__, plain.__defaults__, cells)
            setattr(copy, OPTIONS, _options_of(given))
            self.fingerprint += [code, code.co_filename, repr(getattr(copy, OPTIONS))]
            self._copies[plain] = self._finish(copy)  # First, as it may call itself.
            self._fill(copy, plain)
        self.fingerprint.append(list(self._copies).index(plain))
        return self._copies[plain]

    def _fill(self, copy: Any, plain: Any) -> None:
        code = plain.__code__
        cells = zip(code.co_freevars, plain.__closure__ or (), strict=True)
        closure = {name: cell.cell_contents for name, cell in cells}
        copy.__defaults__ = self._value(plain.__defaults__, [], plain, code.co_firstlineno)
        copy.__kwdefaults__ = plain.__kwdefaults__
        uses = list(_uses(code))
        attributes = [name for kind, name, _ in uses if kind in _ATTRIBUTES]
        for (kind, name, line), (_, before, _) in zip(uses, [("", "", 0), *uses], strict=False):
            scope = closure if kind == "LOAD_DEREF" else plain.__globals__
            if kind in _ATTRIBUTES and name == "random" and before not in _RECORDS:
                raise shared_generator(plain, line)
            if kind in _ATTRIBUTES and name == "flat" and before not in _RECORDS:
                where = f'File "{code.co_filename}", line {line}'
                raise CompileError(f"numba checks no index into .flat ({where}). Use .ravel().")
            if kind in _ROOTS and name in scope:
                value = self._value(scope[name], attributes, plain, line)
                if scope is closure:
                    copy.__closure__[code.co_freevars.index(name)].cell_contents = value
                else:
                    copy.__globals__[name] = value

    def _value(self, value: Any, attributes: list[str], user: Any, line: int) -> Any:
        if _is_generator(value):
            raise shared_generator(user, line)
        if isinstance(value, tuple):
            self.fingerprint.append((getattr(value, "_fields", None), len(value)))
            items = [self._value(item, attributes, user, line) for item in value]
            return getattr(type(value), "_make", tuple)(items)
        if isinstance(value, np.ndarray):  # numba keeps a large one by its address.
            value = value.copy("K")
        for inner in (apart := _compiled_apart(value)):
            self.function(inner)  # Only to see what it uses.
        if apart and not isinstance(value, DUFunc):  # A vectorized function gets single numbers.
            self.unchecked.add(value.__name__)
        if isinstance(value, types.ModuleType) and not _is_library(value.__name__):
            stand_in = types.ModuleType(f"copy of {value.__name__}")
            for name in sorted(vars(value).keys() & attributes):
                rest = [other for other in attributes if other != name]
                setattr(stand_in, name, self._value(getattr(value, name), rest, user, line))
            return stand_in
        plain = getattr(value, "py_func", value)
        if isinstance(plain, types.FunctionType) and not _is_library(plain.__module__):
            copy = self.function(value)
            is_replaced = value is plain and _known_as(value) and not _is_jitable(value)
            return value if is_replaced else copy
        self.fingerprint.append(_print_of(value))
        return value


def _uses(code: types.CodeType) -> Iterator[tuple[str, str, int]]:
    lines, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = lines.get(instruction.offset) or line
        if instruction.opname in (*_ROOTS, *_ATTRIBUTES):
            yield instruction.opname, instruction.argval, line
        elif "FAST" in instruction.opname:  # Some load two variables.
            yield "LOAD_FAST", str(np.ravel(instruction.argval)[-1]), line
        elif isinstance(instruction.argval, types.CodeType):
            yield from _uses(instruction.argval)


def _options_of(function: Any) -> dict[str, Any]:
    if not hasattr(function, "py_func"):
        return dict(getattr(function, OPTIONS, {}))
    options = {**function.targetoptions, "locals": dict(function.locals)}
    if not function._can_compile:  # It converts its arguments and result to the types it was given.
        options["signatures"] = list(function.nopython_signatures)
    return {k: x for k, x in options.items() if k not in ("nopython", "parallel", "boundscheck")}


def _is_library(module: str | None) -> bool:
    is_ours = module in ("shmvec", "shmvec.compiled", "shmvec.compiled._random")
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or _STANDARD
    is_standard = package in sys.stdlib_module_names and file.startswith(_STANDARD)
    return is_ours or is_standard or package in ("numba", "numpy", "scipy")


def _compiled_apart(value: Any) -> list[Any]:
    """The functions behind `vectorize`, `guvectorize`, `cfunc`, `jitclass` and `overload`."""
    if isinstance(value, DUFunc):
        return [value._dispatcher.py_func]
    if isinstance(value, GUFunc):
        return [value.gufunc_builder.py_func]
    if isinstance(value, CFunc):
        return [value._pyfunc]  # type: ignore[attr-defined,unused-ignore]
    if isinstance(value, JitClassType):
        kind = value.class_type
        accessors = [x for pair in kind.jit_props.values() for x in pair.values()]
        return [*kind.jit_methods.values(), *kind.jit_static_methods.values(), *accessors]
    if isinstance(value, types.FunctionType) and not _is_library(value.__module__):
        return [x for x in _overloads_of(value) if not _is_library(x.__module__)]
    return []


def _overloads_of(function: Any) -> list[Any]:
    templates = getattr(_known_as(function), "templates", ())
    return [x._overload_func for x in templates if hasattr(x, "_overload_func")]


def _is_jitable(function: Any) -> bool:
    """`register_jitable` has numba compile the function as it is, so a checked copy will do."""
    names = [x.__qualname__ for x in _overloads_of(function)]
    return bool(names) and all(name.startswith("register_jitable.") for name in names)


def _known_as(function: Any) -> Any:
    """Its type, if `overload` or `register_jitable` has told numba what to compile in its place."""
    cpu_target.typing_context.refresh()
    try:
        return cpu_target.typing_context.resolve_value_type(function)
    except ValueError:
        return None


def _is_generator(value: Any) -> bool:
    if value is random or value is np.random:
        return True
    kinds = random.Random, np.random.RandomState, np.random.Generator
    module = getattr(value, "__module__", None) or ""
    return isinstance(getattr(value, "__self__", value), kinds) or module.startswith("numpy.random")


def shared_generator(function: Any, line: int) -> CompileError:
    return CompileError(
        f"{function.__name__} uses a generator that all lanes share "
        f'(File "{function.__code__.co_filename}", line {line}), so results would depend on the '
        "number of workers. Draw from `rng` with uniform, normal, integers or poisson."
    )


def _print_of(value: Any) -> Any:
    if callable(value) or isinstance(value, types.ModuleType):
        return value
    try:
        return pickle.dumps(value)
    except Exception:
        return object()

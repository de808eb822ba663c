"""Copies an env's functions, with the helpers that they call and the globals that they read.

numba compiles a helper once, and keeps it with the options and the globals of that moment. A copy
is compiled anew, so it gets shmvec's checks and the present values of its globals. While copying,
any use of a global random generator is refused.
"""

from __future__ import annotations

import dis
import os
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import numpy as np
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.experimental.jitclass.base import JitClassType
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc

from shmvec._types import Function, Keywords
from shmvec.compiled._definition import CompileError

OPTIONS = "shmvec_options"
"""The attribute of a copy that holds what `numba.njit` was given."""
_STANDARD = os.path.dirname(os.__file__)
_RECORDS = ("state", "obs", "params", "info")
_ROOTS = ("LOAD_GLOBAL", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


class Copier:
    """Copies each function once. A copy calls the copies of its helpers."""

    def __init__(
        self, finish: Callable[[FunctionType], Function] = lambda function: function
    ) -> None:
        """`finish` gets each copy, and may wrap it."""
        self._finish = finish
        self._copies: dict[object, Function] = {}
        self.fingerprint: list[object] = []
        """A cache key: it is equal for two copiers whose functions compile to the same code."""
        self.unchecked: set[str] = set()
        """The names of helpers that may get a lane's arrays, but can't be compiled with checks."""
        self.used_names: set[str] = set()
        """The names of all attributes and library functions that the copies use."""

    @property
    def copies(self) -> list[Any]:
        return list(self._copies.values())

    def function(self, given: Function) -> Any:
        plain: Any = getattr(given, "py_func", given)
        if plain not in self._copies:
            code = plain.__code__
            scope = {"__name__": plain.__module__, "__builtins__": plain.__builtins__}
            cells = tuple(types.CellType() for _ in code.co_freevars)
            copy = types.FunctionType(code, scope, plain.__name__, plain.__defaults__, cells)
            setattr(copy, OPTIONS, _options_of(given))
            self.fingerprint += [code, code.co_filename, repr(getattr(copy, OPTIONS))]
            # The copy is registered before it is filled, because the function may call itself.
            self._copies[plain] = self._finish(copy)
            self._fill(copy, plain)
        self.fingerprint.append(list(self._copies).index(plain))
        return self._copies[plain]

    def _fill(self, copy: Any, plain: FunctionType) -> None:
        """Give `copy` the defaults, globals and closure variables that `plain` uses."""
        code = plain.__code__
        cells = zip(code.co_freevars, plain.__closure__ or (), strict=True)
        closure = {name: cell.cell_contents for name, cell in cells}
        copy.__defaults__ = self._value(plain.__defaults__, [], plain, code.co_firstlineno)
        copy.__kwdefaults__ = plain.__kwdefaults__
        uses = list(_uses(code))
        attributes = [name for kind, name, _ in uses if kind in _ATTRIBUTES]
        self.used_names.update(attributes)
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

    def _value(self, value: Any, attributes: list[str], user: FunctionType, line: int) -> object:
        """Return what the copy of the function `user` gets in place of `value`.

        A module of the user's is replaced by one that has only the `attributes` that `user` reads.
        """
        if _is_generator(value):
            raise shared_generator(user, line)
        if isinstance(value, tuple):
            self.fingerprint.append((getattr(value, "_fields", None), len(value)))
            items = [self._value(item, attributes, user, line) for item in value]
            return getattr(type(value), "_make", tuple)(items)
        if isinstance(value, np.ndarray):  # numba would see later changes to a large array.
            value = value.copy("K")
        for inner in (apart := _compiled_apart(value)):
            self.function(inner)  # The copy is unused, but copying finds global generators.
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
            is_replaced = value is plain and _numba_type(value) and not _is_jitable(value)
            return value if is_replaced else copy
        self.used_names.add(getattr(value, "__name__", ""))
        self.fingerprint.append(_fingerprint_of(value))
        return value


def _uses(code: types.CodeType) -> Iterator[tuple[str, str, int]]:
    """Yield (opcode, name, line) for each variable and attribute that the code loads."""
    lines, line = dict(dis.findlinestarts(code)), code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = lines.get(instruction.offset) or line
        if instruction.opname in (*_ROOTS, *_ATTRIBUTES):
            yield instruction.opname, instruction.argval, line
        elif "FAST" in instruction.opname:  # One instruction may load two; the last one counts.
            yield "LOAD_FAST", str(np.ravel(instruction.argval)[-1]), line
        elif isinstance(instruction.argval, types.CodeType):
            yield from _uses(instruction.argval)


def _options_of(function: Any) -> Keywords:
    if not hasattr(function, "py_func"):
        return dict(getattr(function, OPTIONS, {}))
    options = {**function.targetoptions, "locals": dict(function.locals)}
    # A helper with explicit signatures converts its arguments and result, so its copy must too.
    if not function._can_compile:
        options["signatures"] = list(function.nopython_signatures)
    return {k: x for k, x in options.items() if k not in ("nopython", "parallel", "boundscheck")}


def _is_library(module: str | None) -> bool:
    """Whether numba knows this module's functions by themselves, so that they aren't copied."""
    is_ours = module in ("shmvec", "shmvec.compiled", "shmvec.compiled._random")
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(package), "__file__", None) or _STANDARD
    is_standard = package in sys.stdlib_module_names and file.startswith(_STANDARD)
    return is_ours or is_standard or package in ("numba", "numpy", "scipy")


def _compiled_apart(value: object) -> list[Function]:
    """Return the functions in a `vectorize`, `guvectorize`, `cfunc`, `jitclass` or `overload`."""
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


def _overloads_of(function: object) -> list[Function]:
    templates = getattr(_numba_type(function), "templates", ())
    return [x._overload_func for x in templates if hasattr(x, "_overload_func")]


def _is_jitable(function: object) -> bool:
    """Whether `register_jitable` marks the function, in which case a copy behaves the same."""
    names = [x.__qualname__ for x in _overloads_of(function)]
    return bool(names) and all(name.startswith("register_jitable.") for name in names)


def _numba_type(function: object) -> object:
    """Return the function's numba type if `overload` or `register_jitable` gave it one."""
    cpu_target.typing_context.refresh()
    try:
        return cpu_target.typing_context.resolve_value_type(function)
    except ValueError:
        return None


def _is_generator(value: object) -> bool:
    if value is random or value is np.random:
        return True
    kinds = random.Random, np.random.RandomState, np.random.Generator
    module = getattr(value, "__module__", None) or ""
    return isinstance(getattr(value, "__self__", value), kinds) or module.startswith("numpy.random")


def shared_generator(function: Function, line: int) -> CompileError:
    return CompileError(
        f"{function.__name__} uses a generator that all lanes share "
        f'(File "{function.__code__.co_filename}", line {line}), so results would depend on the '
        "number of workers. Draw from `rng` with uniform, normal, integers or poisson."
    )


def _fingerprint_of(value: object) -> object:
    if callable(value) or isinstance(value, types.ModuleType):
        return value
    try:
        return pickle.dumps(value)
    except Exception:
        return object()

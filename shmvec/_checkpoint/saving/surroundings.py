"""Finding what an env's own code keeps outside the env: classes, globals and class attributes.

Each object gets a *key*, which records the path by which the search reached it. The loading program
runs the same search, and so gives the same key to its corresponding object. A loaded env then
refers to that program's classes and constants, and not to copies of them.
"""

from __future__ import annotations

import collections
import dis
import enum
import functools
import logging
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shmvec._checkpoint.saving import contents
from shmvec._isolation import libraries
from shmvec._isolation.copier import INHERIT_METADATA
from shmvec._isolation.generators import GLOBAL_GENERATORS

Key = tuple[Any, ...]

_ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes, range])
_BY_VALUE = (
    tuple,
    frozenset,
    np.ndarray,
    np.generic,
    enum.Enum,
    functools.partial,
    types.MethodType,
)
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_CACHED = type(functools.cache(int))
_BRIDGES = ("ctypes", "_ctypes", "cffi", "_cffi_backend", "juliacall", "jpype")


def is_own(module: Any) -> bool:
    """Whether a module may keep an env's state. Libraries and the trusted envs are known not to."""
    name = str(module)
    return not libraries.is_library(name) and libraries.package_of(name) not in libraries.TRUSTED


class Surroundings:
    """The objects that can be reached from an env's code, each under its key."""

    def __init__(self, layers: list[Any]) -> None:
        self.things: dict[Key, Any] = {}
        self.keys: dict[int, Key] = {}
        """The key of each object in `things`, by the object's `id`."""
        self.variables: dict[tuple[Key, str], Any] = {}
        """The values of globals and class attributes, by their holder's key and their name."""
        self.certain: set[Key] = set()
        """The keys that the loading program is sure to find too."""
        self.draws = False
        """Whether the code names a function that draws from `np.random` or `random`."""
        self.hidden_draws: list[str] = []
        """The functions that draw under numba or a cache, whose state can't be saved."""
        self.native: str | None = None
        """The first use of unknown native code that was met."""
        self._seen: dict[tuple[int, bool], Any] = {
            (id(x), is_kept): x for x in (*layers, *GLOBAL_GENERATORS) for is_kept in (False, True)
        }
        self._queue: collections.deque[tuple[Key | None, Any]] = collections.deque()
        self._names_functions = True

    def add_code(self, classes: Iterable[type]) -> None:
        """Search from classes that the loading program is sure to have."""
        before = set(self.things)
        self._search(classes, names_functions=True)
        self.certain |= self.things.keys() - before

    def add_data(self, values: Iterable[Any]) -> None:
        """Search an env's attributes for further classes and functions, and go on from those."""
        self._search(values, names_functions=False)

    def adopt(self, key: Key, kind: type) -> None:
        """Search from a class that the env has not met yet, under the key that it was saved by."""
        self.things[key] = kind
        self.keys.setdefault(id(kind), key)
        self.add_data([kind])

    def _search(self, roots: Iterable[Any], *, names_functions: bool) -> None:
        self._names_functions = names_functions
        self._queue.extend((None, root) for root in roots)
        while self._queue:
            key, value = self._queue.popleft()
            mark = id(value), key is not None and not isinstance(value, _CODE)
            if type(value) not in _ATOMS and mark not in self._seen:
                self._seen[mark] = value
                self._visit(key, value)

    def _visit(self, key: Key | None, value: Any) -> None:
        """Record a value and queue what it refers to. `key` is None if only the env holds it."""
        if isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(key, value)
        elif not isinstance(value, _CODE):
            if key is not None and (contents.can_refill(value) or not isinstance(value, _BY_VALUE)):
                self._register(key, value)
            self._queue.append((None, type(value)))
            self._note_hidden_draws(value)
            for step, child in _children(value):
                if type(child) not in _ATOMS:
                    self._queue.append((None if None in (key, step) else (key, step), child))

    def _visit_class(self, kind: type) -> None:
        if not is_own(contents.module_of(kind)):
            return
        key = self._name("class", kind.__module__, kind.__qualname__, kind)
        self._queue.extend((None, base) for base in kind.__bases__)
        for name, value in vars(kind).items():
            if name == "metadata" and kind in INHERIT_METADATA:
                continue
            if hasattr(type(value), "__get__"):
                self._note_hidden_draws(value)
                self._queue.extend(((key, name), x) for x in _functions_in(value))
            elif not issubclass(kind, enum.Enum) and not name.startswith("_abc_"):
                self._variable(key, name, value)

    def _visit_function(self, key: Key | None, function: types.FunctionType) -> None:
        namespace, title = function.__globals__, function.__qualname__
        module = namespace.get("__name__")
        captured = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        captured += function.__closure__ or ()
        if not is_own(module):  # It may be a library's decorator around the env's own function.
            self._queue.extend((key, x) for x in _functions_in(function)[1:])
            return
        if self._names_functions and "<" not in title:
            key = self._name("function", module, title, function)
            for name, value in vars(function).items():
                self._variable(key, name, value)
        self._queue.extend((key and (key, n), child) for n, child in enumerate(captured))
        read, assigned, attributes, imported, dotted = _names_in(function.__code__)
        values = [sys.modules[name] for name in imported if name in sys.modules]
        if self._names_functions or vars(sys.modules.get(str(module), sys)) is namespace:
            holder: Key | None = self._name("globals", module, "", namespace)
        else:  # These globals came with the function, and are saved with it.
            holder = self.keys.get(id(namespace))
        for name in read:
            if name in namespace:
                values.append(namespace[name])
                self._variable(holder, name, namespace[name], is_assigned=name in assigned)
        self._follow_modules(values, attributes, title)
        self.draws |= any(_draws(namespace, name) for name in dotted)

    def _follow_modules(self, values: list[Any], attributes: Iterable[str], user: str) -> None:
        """Visit `module.name` for each module that a function uses, and each name in its code."""
        for value in values:
            if (native := _native_module_of(value)) is not None:
                self.native = self.native or f"{user} uses {native}"
            elif isinstance(value, types.ModuleType) and is_own(value.__name__):
                namespace = vars(value)
                holder = self._name("globals", value.__name__, "", namespace)
                for name in attributes:
                    if name in namespace and not any(namespace[name] is x for x in values):
                        self._variable(holder, name, namespace[name])
                        if callable(namespace[name]) or isinstance(namespace[name], _CODE):
                            values.append(namespace[name])

    def _variable(
        self, holder: Key | None, name: str, value: Any, is_assigned: bool = False
    ) -> None:
        if name.startswith("__") and name.endswith("__"):
            return
        self._note_hidden_draws(value)
        functions = _functions_in(value) if callable(value) else []
        is_fixed = isinstance(value, _CODE) or bool(functions) or _is_location(value)
        if holder is not None and (is_assigned or not is_fixed):
            self.variables[holder, name] = value
        self._queue.extend((holder and (holder, name), x) for x in functions or [value])

    def _note_hidden_draws(self, value: Any) -> None:
        if type(value) is _CACHED or _is_numbas(value):
            for function in _functions_in(value):
                dotted = _names_in(function.__code__)[-1]
                if any(_draws(function.__globals__, name) for name in dotted):
                    self.hidden_draws.append(function.__qualname__)

    def _name(self, sort: str, module: Any, name: str, thing: Any) -> Key:
        """Return the key of a class, function or module's globals. Equal names are numbered."""
        if id(thing) not in self.keys:
            number = 0
            while (sort, module, name, number) in self.things:
                number += 1
            self._register((sort, module, name, number), thing)
        return self.keys[id(thing)]

    def _register(self, key: Key, thing: Any) -> None:
        if key not in self.things and id(thing) not in self.keys:
            self.things[key] = thing
            self.keys[id(thing)] = key


def describe(key: Key) -> str:
    """Return the variable that a key starts from, for a message."""
    step = ""
    while len(key) == 2:
        key, step = key
    return f"{key[2] or key[1]}.{step}"


def _is_location(value: Any) -> bool:
    """Return whether the value is a path. Paths differ between machines, so they aren't saved."""
    return isinstance(value, os.PathLike) or (type(value) is str and os.path.isabs(value))


def _is_numbas(value: Any) -> bool:
    """Return whether the value is a function that numba compiles."""
    is_numbas = contents.module_of(type(value)).startswith("numba.")
    return is_numbas and "py_func" in contents.attributes_of(value)


def _children(value: Any) -> Iterator[tuple[Any, Any]]:
    """Yield (index or name, item) for each item or attribute. The first is None if it may vary."""
    if isinstance(value, logging.Logger | logging.Handler):
        return  # The handlers lead to the worker itself, and so to all its envs.
    if _is_numbas(value):  # Its other attributes lead to the whole compiler.
        yield None, value.py_func
        return
    if isinstance(value, dict):
        for n, (name, item) in enumerate(value.items()):
            yield None, name
            yield (name if type(name) is str else n), item
    elif isinstance(value, list | tuple | collections.deque):
        yield from enumerate(value)
    elif isinstance(value, set | frozenset):
        yield from ((None, item) for item in value)
    elif isinstance(value, np.ndarray):
        if type(value.base) is np.ndarray:
            yield "base", value.base
        if value.dtype == object:
            yield from enumerate(value.flat)
    elif isinstance(value, functools.partial):
        yield from enumerate([value.func, value.args, *value.keywords.values()])
    elif isinstance(value, types.MethodType):
        yield from enumerate([value.__func__, value.__self__])
    elif isinstance(value, types.CellType):
        yield from enumerate(contents.read(value))
    is_open = contents.can_refill(value)
    for name, item in contents.attributes_of(value).items():
        yield (f".{name}" if is_open else None), item


def _functions_in(value: Any) -> list[Any]:
    """Return the functions behind a method, a property or a decorator."""
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, functools.cached_property):
        return [value.func]
    attributes = {} if isinstance(value, type) else contents.attributes_of(value)
    found = [value, attributes.get("__wrapped__")]
    return [x for x in found if isinstance(x, types.FunctionType)]


def _draws(namespace: dict[str, Any], dotted: str) -> bool:
    """Return whether a name such as "np.random.normal" is a method of a global generator."""
    first, *rest = dotted.split(".")
    value: Any = namespace.get(first)
    for name in rest:
        if value is np and name == "random":  # numpy imports it only when it is asked for.
            value = np.random
        elif isinstance(value, types.ModuleType):
            value = vars(value).get(name)
    is_function = callable(value) and type(value).__name__.endswith("method")
    return is_function and any(getattr(value, "__self__", None) is x for x in GLOBAL_GENERATORS)


def _native_module_of(value: Any) -> str | None:
    if isinstance(value, types.ModuleType):
        name = value.__name__
    else:
        name = contents.module_of(value if isinstance(value, _CODE) else type(value))
    is_unknown = is_own(name) and libraries.is_native(sys.modules.get(name))
    return name if is_unknown or libraries.package_of(name) in _BRIDGES else None


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> tuple[list[str], ...]:
    """Return five sorted lists of the names in a function's code and in its nested functions.

    They are: the globals that it uses, the globals that it assigns, all its names, its imports, and
    each global joined to the two names that follow it, such as "np.random.normal".
    """
    instructions = [(x.opname, x.argval) for x in dis.get_instructions(code)]
    found = (
        [name for op, name in instructions if op.endswith("_GLOBAL") or op == "LOAD_NAME"],
        [name for op, name in instructions if op == "STORE_GLOBAL"],
        list(code.co_names),
        [name for op, name in instructions if op == "IMPORT_NAME"],
        [
            ".".join(x if isinstance(x, str) else "" for _, x in instructions[n : n + 3])
            for n, (op, _) in enumerate(instructions)
            if op == "LOAD_GLOBAL"
        ],
    )
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            for names, more in zip(found, _names_in(inner), strict=True):
                names += more
    return tuple(sorted(set(names)) for names in found)

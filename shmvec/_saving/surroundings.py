"""Finding objects through the data and the code that lead to them, and giving each a name.

That name is a *key*, which records the path by which the search reached the object. The loading
program runs the same search, and so gives the same key to its corresponding object. What is loaded
then refers to that program's classes and objects, and not to copies of them. A key is one of these:

    (name,)                            where a search began
    (key, step)                        an attribute, an item or a variable of that key's object
    (sort, module, name, number)       a class, a function, a cache or a module's globals
"""

from __future__ import annotations

import collections
import enum
import functools
import logging
import os
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shmvec._isolation import code, libraries
from shmvec._isolation.copier import INHERIT_METADATA
from shmvec._isolation.generators import GLOBAL_GENERATORS
from shmvec._saving import contents
from shmvec._types import CACHED, Namespace

Key = tuple[Any, ...]

ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes, range])
BY_VALUE = (
    tuple,
    frozenset,
    np.ndarray,
    np.generic,
    enum.Enum,
    functools.partial,
    types.MethodType,
)
CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_BRIDGES = ("ctypes", "_ctypes", "cffi", "_cffi_backend", "juliacall", "jpype")


class Sort(enum.Enum):
    """How an object is saved."""

    VALUE = enum.auto()
    """It gets no key, and is pickled wherever it is met."""
    OPEN = enum.auto()
    """Its content is read, and written back in place."""
    BY_STATE = enum.auto()
    """The same, but through its own `__getstate__` and `__setstate__`."""
    OPAQUE = enum.auto()
    """It is pickled whole, and that copy is used only if this program's object differs."""
    KEPT = enum.auto()
    """It is never saved, and each program has its own."""


def is_code(key: Key) -> bool:
    return len(key) == 4


class Surroundings:
    """The objects that can be reached from an env's code, each under its key."""

    def __init__(self, skipped: Iterable[Any] = ()) -> None:
        self.things: dict[Key, Any] = {}
        self.sorts: dict[Key, Sort] = {}
        self.keys: dict[int, Key] = {}
        """The key of each object in `things`, by the object's `id`."""
        self.variables: dict[tuple[Key, str], object] = {}
        """The values of globals and class attributes, by their holder's key and their name.

        A global that the code assigns to has the value `MISSING` until it does so.
        """
        self.certain: set[Key] = set()
        """The keys that the loading program is sure to find too."""
        self.draws = False
        """Whether the code names a function that draws from `np.random` or `random`."""
        self.native: str | None = None
        """The first use of native code that was met, if that code may keep state."""
        self._aliases: dict[Key, Key] = {}  # The other paths to an object.
        self._seen: dict[tuple[int, bool], object] = {
            (id(x), is_kept): x for x in (*skipped, *GLOBAL_GENERATORS) for is_kept in (False, True)
        }
        self._queue: collections.deque[tuple[Key | None, object]] = collections.deque()
        self._names_functions = True

    def is_own(self, module: object) -> bool:
        """Whether a module may keep state. Libraries and the trusted envs are known not to."""
        return libraries.is_own(str(module))

    def sort_of(self, value: object) -> Sort:
        if contents.can_refill(value):
            return Sort.OPEN
        return Sort.VALUE if isinstance(value, BY_VALUE) else Sort.OPAQUE

    def add_code(self, classes: Iterable[type]) -> None:
        """Search from classes that the loading program is sure to have."""
        before = set(self.things)
        self.search(((None, x) for x in classes), names_functions=True)
        self.certain |= self.things.keys() - before

    def add_data(self, values: Iterable[object]) -> None:
        """Search an env's attributes for further classes and functions, and go on from those."""
        self.search(((None, x) for x in values), names_functions=False)

    def adopt(self, key: Key, kind: type) -> None:
        """Search from a class that the env has not met yet, under the key that it was saved by."""
        self.things[key] = kind
        self.sorts[key] = Sort.KEPT
        self.keys.setdefault(id(kind), key)
        self.add_data([kind])

    def resolve(self, key: Key) -> Key:
        """Return this program's key for a saved one, whose path may not be the first here."""
        if len(key) == 2 and key not in self.things:
            key = self.resolve(key[0]), key[1]
        return self._aliases.get(key, key)

    def is_dropped(self, key: Key) -> bool:
        """Whether a saved key begins at a callback or a variable that this program doesn't have."""
        if self.resolve(key) in self.things:
            return False
        while len(key) == 2 and not is_code(key[0]):
            key = key[0]
        return self.resolve(key) not in self.things

    def search(self, roots: Iterable[tuple[Key | None, object]], *, names_functions: bool) -> None:
        self._names_functions = names_functions
        self._queue.extend(roots)
        while self._queue:
            key, value = self._queue.popleft()
            mark = id(value), key is not None and not isinstance(value, CODE)
            if type(value) not in ATOMS and mark not in self._seen:
                self._seen[mark] = value
                self._visit(key, value)
            if key is not None and key not in self.things and id(value) in self.keys:
                self._aliases[key] = self.keys[id(value)]

    def _visit(self, key: Key | None, value: object) -> None:
        """Record a value and queue what it refers to. `key` is None if only the env holds it."""
        if isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(key, value)
        elif type(value) is CACHED or _is_numbas(value):
            self._visit_decorated(key, value)
        elif not isinstance(value, CODE):
            sort = self.sort_of(value)
            if key is not None and sort is not Sort.VALUE:
                self._register(key, value, sort)
            if sort is not Sort.KEPT:
                self._queue.append((None, type(value)))
                for step, child in self._children(value, sort):
                    if type(child) not in ATOMS:
                        self._queue.append((None if None in (key, step) else (key, step), child))

    def _children(self, value: object, sort: Sort) -> Iterator[tuple[object, object]]:
        return children_of(value, is_open=sort is Sort.OPEN)

    def _visit_class(self, kind: type) -> None:
        if not self.is_own(contents.module_of(kind)):
            return
        key = self._name("class", kind.__module__, kind.__qualname__, kind)
        self._queue.extend((None, base) for base in kind.__bases__)
        for name, value in vars(kind).items():
            if hasattr(type(value), "__get__") and name != code.ANNOTATE:
                self._queue.extend(((key, name), x) for x in _functions_in(value))
            elif is_class_variable(kind, name):
                self._variable(key, name, value)

    def _visit_decorated(self, key: Key | None, value: Any) -> None:
        """Visit a function that `functools` caches or that numba compiles."""
        function = value.__wrapped__ if type(value) is CACHED else value.py_func
        if not isinstance(function, types.FunctionType):
            return
        if type(value) is CACHED and self.is_own(module := code.module_of(function)):
            self.sorts[self._name("cache", module, function.__qualname__, value)] = Sort.OPEN
        elif type(value) is not CACHED and any(_draws(x.value) for x in _found_in(function)):
            self.native = self.native or f"{function.__qualname__} uses numba's generator"
        self._queue.append((key, function))

    def _visit_function(self, key: Key | None, function: types.FunctionType) -> None:
        namespace, title = function.__globals__, function.__qualname__
        module = namespace.get("__name__")
        if not self.is_own(module):  # It may be a library's decorator around an own function.
            self._queue.extend((key, x) for x in _functions_in(function)[1:])
            return
        if self._names_functions and "<" not in title:
            key = self._name("function", module, title, function)
            for name, value in vars(function).items():
                self._variable(key, name, value)
        self._queue.extend((key and (key, n), x) for n, x in enumerate(captured_by(function)))
        if self._names_functions or vars(sys.modules.get(str(module), sys)) is namespace:
            self._name("globals", module, "", namespace)
        # Otherwise its globals came with the function, and are saved with it.
        read = code.read(function.__code__)
        for name in sorted(read.assigned):
            value = namespace.get(name, code.MISSING)
            self._variable(self.keys.get(id(namespace)), name, value, is_assigned=True)
        for found in _found_in(function):
            variables = found.variables
            if code.is_module(found.value):  # The function may use any of its names on this module.
                held = vars(found.value)
                variables = [*variables, *((held, x) for x in sorted(read.names) if x in held)]
            for holder, name in variables:
                self._global(holder, name, is_of_function=holder is namespace)
            self.draws |= _draws(found.value)
            if (native := self._native_module_of(found.value)) is not None:
                self.native = self.native or f"{title} uses {native}"

    def _global(self, namespace: Namespace, name: str, *, is_of_function: bool) -> None:
        module = namespace.get("__name__")
        if is_of_function:
            self._variable(self.keys.get(id(namespace)), name, namespace[name])
        elif self.is_own(module):
            self._variable(self._name("globals", module, "", namespace), name, namespace[name])

    def _variable(
        self, holder: Key | None, name: str, value: object, is_assigned: bool = False
    ) -> None:
        if name.startswith("__") and name.endswith("__"):
            return
        functions = _functions_in(value) if callable(value) else []
        is_fixed = isinstance(value, CODE) or bool(functions) or is_location(value)
        if holder is not None and (is_assigned or not is_fixed):
            self.variables[holder, name] = value
        if value is not code.MISSING:
            self._queue.extend((holder and (holder, name), x) for x in functions or [value])

    def _native_module_of(self, value: object) -> str | None:
        if isinstance(value, types.ModuleType):
            name = value.__name__
        else:
            name = code.module_of(value if isinstance(value, CODE) else type(value))
        is_unknown = self.is_own(name) and libraries.is_native(sys.modules.get(name))
        return name if is_unknown or libraries.package_of(name) in _BRIDGES else None

    def _name(self, sort: str, module: object, name: str, thing: object) -> Key:
        """Return the key of a class, function or module's globals. Equal names are numbered."""
        if id(thing) not in self.keys:
            number = 0
            while (sort, module, name, number) in self.things:
                number += 1
            self._register((sort, module, name, number), thing, Sort.KEPT)
        return self.keys[id(thing)]

    def _register(self, key: Key, thing: object, sort: Sort) -> None:
        if key not in self.things and id(thing) not in self.keys:
            self.things[key] = thing
            self.sorts[key] = sort
            self.keys[id(thing)] = key


def describe(key: Key) -> str:
    """Return a key's path for a message, such as `model.policy.optimizer`."""
    if len(key) != 2:
        return str(key[0] if len(key) == 1 else key[2] or key[1])
    holder, step = key
    if isinstance(step, str) and (is_code(holder) or step.startswith(".")):
        return f"{describe(holder)}.{step.removeprefix('.')}"
    return f"{describe(holder)}[{step!r}]"


def is_class_variable(kind: type, name: str) -> bool:
    is_inherited = name == "metadata" and kind in INHERIT_METADATA
    is_method = hasattr(type(vars(kind)[name]), "__get__")
    is_machinery = name.startswith("_abc_") or (name.startswith("__") and name.endswith("__"))
    return not (is_inherited or is_method or is_machinery or issubclass(kind, enum.Enum))


def is_location(value: object) -> bool:
    """Return whether the value is a path. Paths differ between machines, so they aren't saved."""
    return isinstance(value, os.PathLike) or (type(value) is str and os.path.isabs(value))


def _is_numbas(value: object) -> bool:
    """Return whether the value is a function that numba compiles."""
    is_numbas = contents.module_of(type(value)).startswith("numba.")
    return is_numbas and "py_func" in contents.attributes_of(value)


def captured_by(function: types.FunctionType) -> list[object]:
    defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
    return [*defaults, *(function.__closure__ or ())]


def children_of(value: object, *, is_open: bool) -> Iterator[tuple[object, object]]:
    """Yield (index or name, item) for each item or attribute. The first is None if it may vary."""
    if isinstance(value, logging.Logger | logging.Handler):
        return  # The handlers lead to the worker itself, and so to all its envs.
    if isinstance(value, dict):
        for n, (name, item) in enumerate(list(dict.items(value))):
            yield None, name
            yield (name if type(name) is str else n), item
    elif isinstance(value, list | tuple | collections.deque):
        yield from enumerate(list(value))
    elif isinstance(value, set | frozenset):
        yield from ((None, item) for item in list(value))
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
    for name, item in contents.attributes_of(value).items():
        yield (f".{name}" if is_open else None), item


def _functions_in(value: object) -> list[object]:
    """Return the functions behind a method, a property or a decorator."""
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if type(value) is CACHED or _is_numbas(value):
        return [value]
    attributes = {} if isinstance(value, type) else contents.attributes_of(value)
    found = [value, attributes.get("__wrapped__")]
    return [x for x in found if isinstance(x, types.FunctionType)]


def _found_in(function: types.FunctionType) -> Iterator[code.Found]:
    """Yield what each name in the function's code leads to."""
    cells = {name: x for name, x in code.cells_of(function).items() if code.is_module(x)}
    for mention in sorted(code.read(function.__code__).mentions):
        yield code.find(mention, function.__globals__, cells, sys.modules)


def _draws(value: object) -> bool:
    """Return whether the value is a method of a global generator, such as `np.random.normal`."""
    is_function = callable(value) and type(value).__name__.endswith("method")
    return is_function and any(getattr(value, "__self__", None) is x for x in GLOBAL_GENERATORS)

"""Finding out which modules a factory will import, without running it or importing anything.

The search follows the objects that the factories hold, the ids that they name, and the import
statements of the modules that those lead to. The result is an estimate: it may miss a module
whose name is computed at run time.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import gc
import importlib.machinery
import importlib.util
import itertools
import os
import re
import sys
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium

# These bound the search's time where a factory holds much data or imports a huge package.
_MAX_OBJECTS = 5000
_MAX_REFERENTS = 500
_MAX_MODULES = 500
_ALWAYS_LOADED = {"numpy", "cloudpickle", "shmvec", "__main__", *sys.stdlib_module_names}
_MODULE_AND_NAME = re.compile(r"([A-Za-z_][\w.]*):([\w./-]*)")
_DOTTED_NAME = re.compile(r"[A-Za-z_][\w.]*")


class Needs:
    """The modules and names that some factories lead to. The search stops at `libraries`."""

    def __init__(self, factories: Sequence[Any], libraries: Collection[str]) -> None:
        self.modules: set[str] = set()
        """The modules of `libraries` that the envs import."""
        self.words: set[str] = set()
        """The names and strings in the envs' own code and arguments."""
        self._libraries = libraries
        self._objects = list(reversed(factories))
        self._imports: collections.deque[str] = collections.deque()
        self._specs: dict[str, importlib.machinery.ModuleSpec | None] = {}
        # The packages that must register an env id which the trainer's registry lacks.
        self._registering: set[str] = set()
        self._follow_objects()
        if "import_module" in self.words:
            self._imports.extend(filter(_DOTTED_NAME.fullmatch, sorted(self.words)))
        self._follow_imports()

    @property
    def all_modules(self) -> set[str]:
        """Every module that the search found, within `libraries` or not."""
        return self.modules | {name for name, spec in self._specs.items() if spec}

    def _follow_objects(self) -> None:
        seen: dict[int, Any] = {}
        while self._objects and len(seen) < _MAX_OBJECTS:
            value = self._objects.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                self._objects += self._referents(value)[:_MAX_REFERENTS]

    def _referents(self, value: Any) -> list[Any]:
        """Record what one object needs, and return the objects that it refers to.

        This runs none of the object's code.
        """
        kind = type(value)
        if kind is str:
            return self._referents_of_string(value)
        if kind is types.FunctionType:
            return self._referents_of_function(value)
        if issubclass(kind, types.ModuleType):
            self._imports.append(str(object.__getattribute__(value, "__dict__").get("__name__")))
            return []
        if issubclass(kind, type):
            if _is_importable(value):
                self._imports.append(str(value.__module__))
                return []
            return [*value.__bases__, *vars(value).values()]
        if kind is dict:
            return [*value.values(), *value] if len(value) < _MAX_REFERENTS else []
        return [kind, *gc.get_referents(value)]

    def _referents_of_string(self, text: str) -> list[Any]:
        if len(text) > 200:
            return []
        self.words.add(text)
        if match := _MODULE_AND_NAME.fullmatch(text):
            module, text = match.groups()
            self._imports.append(module)
            if "-v" in text and text not in gymnasium.registry:
                self._registering.add(_package(module))
        spec = gymnasium.registry.get(text)
        return [] if spec is None else [spec]

    def _referents_of_function(self, function: types.FunctionType) -> list[Any]:
        found: list[Any] = [function.__closure__, function.__defaults__, function.__kwdefaults__]
        module = str(function.__module__)
        if _is_importable(function):
            self._imports.append(module)
        if _package(module) in self._libraries:
            self._imports.append(module)
        elif module == "__main__" or not _is_always_loaded(module):
            words = _read_function(function.__code__).words
            found += [function.__globals__[x] for x in words if x in function.__globals__]
            found += words
            # Skip the imports of a method such as `render`, which may never be called.
            if not _is_ordinary_method(function):
                self._imports += _read_function(function.__code__).imports
        return found

    def _follow_imports(self) -> None:
        read = 0
        while self._imports and read < _MAX_MODULES:
            name = self._imports.popleft()
            if name in self._specs or _is_always_loaded(name):
                continue
            if _package(name) in self._libraries:
                self.modules.add(name)
            elif spec := self._find(name):
                read += 1
                self._read(spec)

    def _find(self, name: str) -> importlib.machinery.ModuleSpec | None:
        """Return a module's spec, without importing its parents as `find_spec` would."""
        parent, spec = name.rpartition(".")[0], None
        if parent and parent not in self._specs and (above := self._find(parent)):
            self._read(above)
        with contextlib.suppress(Exception):  # A worker that needs the module will report why.
            if not parent or name in sys.modules:
                spec = importlib.util.find_spec(name)
            elif folders := getattr(self._specs[parent], "submodule_search_locations", None):
                spec = importlib.machinery.PathFinder.find_spec(name, list(folders))
        self._specs[name] = spec
        return spec

    def _read(self, spec: importlib.machinery.ModuleSpec) -> None:
        if _is_always_loaded(spec.name) or spec.origin is None:
            return
        try:
            changed = os.stat(spec.origin).st_mtime_ns
            source = _read_module(spec.name, spec.parent, spec.origin, changed)
        except (OSError, ImportError, SyntaxError, ValueError):
            return
        self._imports += source.imports
        package = _package(spec.name)
        # Gymnasium's envs set no environment variable and register nothing, so skip their words.
        if package != "gymnasium":
            self.words |= source.words
        # Any entry point that this package names may be that of the env.
        if package in self._registering:
            named = filter(None, map(_MODULE_AND_NAME.fullmatch, source.words))
            self._imports += sorted(x[1] for x in named if _package(x[1]) == package)


def _package(module: str) -> str:
    return module.partition(".")[0]


def _is_always_loaded(module: str) -> bool:
    if _package(module) == "gymnasium":
        return not module.startswith("gymnasium.envs.") or ".registration" in module
    return _package(module) in _ALWAYS_LOADED


def _is_importable(value: Any) -> bool:
    """Whether a worker gets this function or class by importing its module."""
    return value.__module__ != "__main__" and "<" not in value.__qualname__


def _is_ordinary_method(function: types.FunctionType) -> bool:
    owner, _, name = function.__qualname__.rpartition(".")
    return bool(owner) and not owner.endswith(">") and name not in ("__init__", "__call__")


class _Source(NamedTuple):
    imports: tuple[str, ...]
    words: frozenset[str]


@functools.lru_cache(maxsize=1024)
def _read_function(code: types.CodeType) -> _Source:
    return _Source(tuple(_imports(code, None)), frozenset(_words(code)))


@functools.lru_cache(maxsize=4096)
def _read_module(name: str, package: str | None, path: str, _changed: int) -> _Source:
    if not path.endswith(".py"):
        return _Source((), frozenset())
    code = importlib.machinery.SourceFileLoader(name, path).get_code(name)
    assert code is not None
    return _Source(tuple(_imports(code, package)), frozenset(_words(code)))


def _words(code: types.CodeType) -> Iterator[str]:
    """Yield the names and strings in the code, and in the functions and classes within it."""
    yield from code.co_names
    if "environ" in code.co_names and "update" in code.co_names:
        pairs = itertools.pairwise(x.argval for x in dis.get_instructions(code))
        if ("environ", "update") in pairs:
            yield "environ.update"
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _words(constant)
        else:
            items = constant if isinstance(constant, tuple) else (constant,)
            yield from (x for x in items if isinstance(x, str) and len(x) <= 200)


def _imports(code: types.CodeType, package: str | None) -> Iterator[str]:
    """Yield the modules that the code always imports, leaving out imports under an `if`.

    `from a import b` gives both "a" and "a.b", since `b` may be a module.
    """
    arguments: collections.deque[Any] = collections.deque([0, None], maxlen=2)
    conditional_until = 0
    for instruction in dis.get_instructions(code):
        if "JUMP" in instruction.opname and "IF" in instruction.opname:
            conditional_until = max(conditional_until, instruction.argval)
        elif instruction.opname == "IMPORT_NAME" and instruction.offset >= conditional_until:
            level, names = arguments
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name("." * level + instruction.argval, package)
                yield module
                yield from (f"{module}.{name}" for name in names or () if name != "*")
        elif instruction.opname != "EXTENDED_ARG":
            arguments.append(instruction.argval)

"""Giving each env of a process what a process of its own would have given it.

An env's *scope* holds its copy of its own modules, of the classes that came by value from the
script, of the Gymnasium specs that it has used, and of the state of the global generators. One
scope is current at a time. `Scope.enter` makes it so, and comes before every call of the env.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib.machinery
import marshal
import sys
import traceback
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import cloudpickle.cloudpickle

from shmvec._memory import serial
from shmvec._packing import generators, libraries
from shmvec._packing.generators import PYTHON, Seeding
from shmvec._packing.registry import importing_module

_MODULES = sys.modules
_CLOUDPICKLE = vars(cloudpickle.cloudpickle)
_CLASS_TABLE = "_DYNAMIC_CLASS_TRACKER_BY_ID"  # Where cloudpickle finds a class that it has made.


@contextlib.contextmanager
def new_classes() -> Iterator[None]:
    """Give whatever is unpickled in this block its own copy of the script's classes and globals."""
    known = _CLOUDPICKLE[_CLASS_TABLE]
    _CLOUDPICKLE[_CLASS_TABLE] = weakref.WeakValueDictionary()
    try:
        yield
    finally:
        _CLOUDPICKLE[_CLASS_TABLE] = known


class Scope:
    """One env's private modules, classes, specs and generator states."""

    def __init__(self, scopes: Scopes, classes: Any) -> None:
        self._scopes = scopes
        self._classes = classes
        self.modules: dict[str, Any] = {}
        self.names: frozenset[str] = scopes.intern(())
        """The names of `modules`. Equal sets are one object, so `enter` compares them quickly."""
        self.specs: dict[str, Any] = {}
        self.seeding: Seeding
        self._generators = [memoryview(bytearray(x)) for x in scopes.generator_memory or ()]
        self._cached_normal: float | None = None

    def enter(self) -> None:
        """Save the current scope's generator states, and put this scope's state in place."""
        # This runs before every step of an env, so it makes no call that it can avoid.
        scopes = self._scopes
        before = scopes.current
        if before is self:
            return
        if len(_MODULES) != scopes.module_count:
            scopes.claim_imports()
        numpy_key, numpy_normal, python_key = scopes.generator_memory  # type: ignore[misc]
        saved = before._generators
        saved[0][:] = numpy_key
        saved[1][:] = numpy_normal
        saved[2][:] = python_key
        before._cached_normal = PYTHON.gauss_next
        numpy_key[:], numpy_normal[:], python_key[:] = self._generators
        PYTHON.gauss_next = self._cached_normal
        _MODULES.update(self.modules)
        if before.names is not self.names:
            for name in before.names - self.names:
                _MODULES.pop(name, None)
            scopes.module_count = len(_MODULES)
        _CLOUDPICKLE[_CLASS_TABLE] = self._classes
        scopes.current = self


class Scopes:
    """The scopes of one worker, and which of its modules are private to them.

    The user's own files are private, and so are the packages that an env's code reaches or imports
    by name. Any other module stays in `sys.modules` for all scopes.
    """

    def __init__(self, *, ran_script: bool) -> None:
        """`ran_script` says that the user's script has run in this process or its parent."""
        self.ran_script = ran_script
        self.generator_memory = generators.state_memory()
        """The global generators' memory. If it is None, only the scope `first` can be used."""
        self._names: dict[frozenset[str], frozenset[str]] = {}
        self.inherited = frozenset(_MODULES)
        """The modules that were loaded before any env."""
        self._shared = set(_MODULES)
        self._private_packages = {*libraries.ENV_PACKAGES, *libraries.TRUSTED} - self.inherited
        self.module_count = len(_MODULES)
        self.loader = _CachingFinder()
        self.seeding_packages: set[str] = set()
        """The packages that seed a global generator on import. Each env must import them anew."""
        self.first = self.current = Scope(self, _CLOUDPICKLE[_CLASS_TABLE])
        self.first.seeding = Seeding()
        generators.watch_seeding(self._on_seeding, ran_script=ran_script)

    def _on_seeding(self, generator: str) -> None:
        self.current.seeding.ours.discard(generator)
        if (module := importing_module()) and not libraries.is_library(module):
            self.seeding_packages.add(libraries.package_of(module))

    def intern(self, names: Iterable[str]) -> frozenset[str]:
        """Return these names as a set, which is the same object for equal names."""
        frozen = frozenset(names)
        return self._names.setdefault(frozen, frozen)

    def watch_imports(self) -> None:
        if self.loader not in sys.meta_path:
            sys.meta_path.insert(0, self.loader)

    def enter_new(self, modules: dict[str, Any] | None = None) -> Scope:
        """Make a scope and enter it. It starts with these private modules, or with none."""
        self.watch_imports()
        scope = Scope(self, weakref.WeakValueDictionary())
        scope.modules = dict(modules or {})
        scope.names = self.intern(scope.modules)
        scope.enter()
        scope.seeding = Seeding()
        return scope

    def make_private(self, packages: set[str]) -> None:
        """Give the loaded copy of these packages to the current scope. Others import their own."""
        if new := packages - self._private_packages:
            self._private_packages |= new
            self._shared -= {name for name in self._shared if libraries.package_of(name) in new}
        self.claim_imports()

    def claim_imports(self) -> None:
        """Give the private modules that have been imported lately to the current scope."""
        scope = self.current
        scope.modules = {}
        while self.loader.asked_for:
            package = self.loader.asked_for.pop()
            if package not in self._shared and not libraries.native_module_in({package}):
                self._private_packages.add(package)
        for name in sorted(_MODULES.keys() - self._shared):  # A package comes before its modules.
            if name in self.loader.names or self._becomes_private(name):
                scope.modules[name] = _MODULES[name]
                _unbind_from_shared_parent(name, self._shared)
            else:
                self._shared.add(name)
        scope.names = self.intern(scope.modules)
        self.module_count = len(_MODULES)

    def _becomes_private(self, name: str) -> bool:
        module, package = _MODULES[name], libraries.package_of(name)
        if libraries.is_library(name) or libraries.is_native(module):
            return False  # Native code can't be loaded twice.
        if package not in self._private_packages:
            is_alias = libraries.is_library(str(getattr(module, "__name__", name)))
            if is_alias or package in self.inherited or not libraries.is_users_file(module):
                return False
            self._private_packages.add(package)
        self.loader.names.add(name)
        serial.COPIED_MODULES.add(name)
        return True


def _unbind_from_shared_parent(name: str, shared: set[str]) -> None:
    """Make a shared package return the current scope's copy of its private subpackage.

    For example, `gymnasium.envs.mujoco` is private, but is an attribute of the shared
    `gymnasium.envs`. The parent loses that attribute, and looks it up in `sys.modules` instead.
    """
    parent, _, child = name.rpartition(".")
    if parent in shared and libraries.package_of(name) == name:
        attributes = vars(_MODULES[parent])
        attributes.pop(child, None)
        if not isinstance(earlier := attributes.get("__getattr__"), functools.partial):
            attributes["__getattr__"] = functools.partial(_current_child, parent, earlier)


def _current_child(parent: str, otherwise: Any, child: str) -> Any:
    if f"{parent}.{child}" in _MODULES:
        return _MODULES[f"{parent}.{child}"]
    if otherwise is None:
        raise AttributeError(f"module {parent!r} has no attribute {child!r}")
    return otherwise(child)


class _CachingFinder:
    """An import hook that finds and compiles a private module once, however often it is copied."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        """The modules that are private in any scope."""
        self.asked_for: set[str] = set()
        """New packages that an env has loaded with `import_module`, which no search foresees."""
        self._specs: dict[tuple[str, ...], Any] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.names:
            if path is None and _is_asked_for_by_name(sys._getframe(1)):
                self.asked_for.add(name)
            return None
        key = name, *(sys.path if path is None else path)
        if key not in self._specs:
            others = (x for x in sys.meta_path if x is not self and hasattr(x, "find_spec"))
            spec = next(filter(None, (x.find_spec(name, path, target) for x in others)), None)
            if spec is None or type(spec.loader) is not importlib.machinery.SourceFileLoader:
                return spec
            spec.loader = _CachingLoader(name, spec.loader.path)
            self._specs[key] = spec
        spec = copy.copy(self._specs[key])
        spec.submodule_search_locations = copy.copy(spec.submodule_search_locations)
        return spec


def _is_asked_for_by_name(importing: types.FrameType) -> bool:
    """Whether this import comes from a call of `import_module` in code that is no library."""
    is_by_name = False
    for frame, _ in traceback.walk_stack(importing):
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(("importlib", "_frozen_importlib")):
            return is_by_name and not libraries.is_library(module)
        is_by_name |= frame.f_code.co_name == "import_module"
    return False


class _CachingLoader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> types.CodeType:
        # Each copy gets new code objects, as Python specialises them for one copy's globals.
        code: types.CodeType = marshal.loads(_compiled(fullname, self.path))
        return code


@functools.cache
def _compiled(name: str, path: str) -> bytes:
    return marshal.dumps(importlib.machinery.SourceFileLoader(name, path).get_code(name))

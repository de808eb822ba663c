"""Giving each env of a process what a process of its own would have given it.

An env's *scope* holds its modules, its copies of the script's classes, the Gymnasium specs that it
has used, and the state of the global generators. One scope is current at a time. `Scope.enter`
makes it so, and comes before every call of the env.
"""

from __future__ import annotations

import functools
import importlib.machinery
import sys
import traceback
import types
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, TypeVar, cast

from gymnasium.envs.registration import EnvSpec

from shmvec._foreign.cloudpickle import TABLE, VARIABLES, Table
from shmvec._isolation import generators, libraries, registry
from shmvec._isolation.code import is_module
from shmvec._isolation.generators import PYTHON, TORCH, Seeding
from shmvec._isolation.script import Script
from shmvec._types import Function
from shmvec._wire import picklers

if TYPE_CHECKING:
    from torch import Tensor

_Original = TypeVar("_Original")
_MODULES = sys.modules
# These import a module for their caller. Any other library imports it for itself.
_IMPORTERS = ("gymnasium.envs.registration", "shmvec", "pickle", "pkgutil", "cloudpickle", "dill")


def _same(value: _Original) -> _Original:
    return value


class Scope:
    """One env's private modules, classes, specs and generator states."""

    seeding: Seeding

    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes
        self.classes: Table = weakref.WeakValueDictionary()
        self.modules: dict[str, ModuleType] = {}
        self.names: frozenset[str] = scopes.intern(())
        """The names of `modules`. Equal sets are one object, so `enter` compares them quickly."""
        self.specs: dict[str, EnvSpec] = {}
        self.script: Script | None = None
        self.adopt: Function = _same
        """Returns what stands in this scope for an original module or spec."""
        self.imported: list[ModuleType] = []
        """The modules that this scope has imported for itself, and that are yet to be checked."""
        self.generators = [memoryview(bytearray(x)) for x in scopes.generator_memory or ()]
        self._cached_normal: float | None = None
        self._torch: tuple[Tensor, int | None] | None = None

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
        saved = before.generators
        saved[0][:] = numpy_key
        saved[1][:] = numpy_normal
        saved[2][:] = python_key
        before._cached_normal = PYTHON.gauss_next
        numpy_key[:], numpy_normal[:], python_key[:] = self.generators
        PYTHON.gauss_next = self._cached_normal
        _MODULES.update(self.modules)
        if before.names is not self.names:
            for name in before.names - self.names:
                _MODULES.pop(name, None)
            scopes.module_count = len(_MODULES)
        VARIABLES[TABLE] = self.classes
        scopes.current = self
        if scopes.switches_torch:
            before._torch = TORCH.save()
            self._take_torch()

    def share_generators(self, other: Scope) -> None:
        """Draw from the same stream as another scope. This one is current, and has that state."""
        self.generators = other.generators
        self.seeding = other.seeding

    def _take_torch(self) -> None:
        if self._torch is not None:
            TORCH.restore(self._torch)
        elif hasattr(self, "seeding"):
            TORCH.start(self.seeding.torch_seed)

    def switch_torch(self) -> None:
        """From now on each scope has its own state of torch's generator. This one is current."""
        if not self._scopes.switches_torch and "torch" in _MODULES:
            self._scopes.switches_torch = True
            self._take_torch()


class Scopes:
    """The scopes of one worker. Without `split`, there is just the scope `first`."""

    def __init__(self, entropy: Sequence[int], index: int) -> None:
        """`index` is the `env_index()` of the first env."""
        self._entropy = entropy
        self._index = index
        self.generator_memory = generators.state_memory()
        """The global generators' memory. If it is None, the scopes can't be split."""
        self._names: dict[frozenset[str], frozenset[str]] = {}
        self.module_count = len(_MODULES)
        self.imports = 0
        """This grows whenever a scope is found to have imported something."""
        self.has_built = False
        self.switches_torch = False
        self.originals: dict[str, ModuleType] = {}
        """The modules that were loaded before any env, and of which each env gets a copy."""
        self.loaded = ChainMap(self.originals, _MODULES)
        self._shared: set[str] = set()
        self._of_libraries: set[str] = set()  # The packages that a library has imported for itself.
        self.first = self.current = Scope(self)
        self.first.classes = VARIABLES[TABLE]
        self.first.script = Script(_MODULES["__main__"], {})
        self.first.seeding = Seeding(entropy, index)
        TORCH.start(self.first.seeding.torch_seed)
        generators.watch_seeding(lambda generator: self.current.seeding.ours.discard(generator))
        picklers.current_script[:] = [lambda: self.current.script]

    def intern(self, names: Iterable[str]) -> frozenset[str]:
        """Return these names as a set, which is the same object for equal names."""
        frozen = frozenset(names)
        return self._names.setdefault(frozen, frozen)

    def split(self) -> None:
        """Put all modules but the libraries aside. A scope gets its copy when it imports one."""
        if self in sys.meta_path:
            return
        for name, module in list(_MODULES.items()):
            if self._is_private(name):
                self.originals[name] = module
        self._shared = _MODULES.keys() - self.originals.keys()
        self.claim_imports()
        sys.meta_path.insert(0, self)
        registry.give_each_env_its_specs(
            lambda: self.current.specs, lambda x: self.current.adopt(x)
        )

    def enter_new(self, index: int | None = None) -> Scope:
        """Make a scope and enter it. `index` is its env's `env_index()`."""
        scope = Scope(self)
        scope.modules = {"__main__": self.originals["__main__"]}
        scope.names = self.intern(scope.modules)
        scope.enter()
        scope.seeding = Seeding(self._entropy, self._index if index is None else index)
        if self.switches_torch:
            TORCH.start(scope.seeding.torch_seed)
        return scope

    def claim_imports(self) -> None:
        """Give the private modules that have been imported lately to the current scope."""
        scope = self.current
        known, scope.modules = scope.modules, {}
        for name in sorted(_MODULES.keys() - self._shared):  # A package comes before its modules.
            if not self._is_private(name):
                self._shared.add(name)
                continue
            module = scope.modules[name] = _MODULES[name]
            picklers.COPIED_MODULES.add(name)
            _unbind_from_shared_parent(name, self._shared)
            if name in known or name in self.originals:
                continue
            if scope.adopt is _same:  # No env runs in this scope, so the module stays as it is.
                self.originals[name] = module
            else:
                scope.imported.append(module)
        scope.names = self.intern(scope.modules)
        self.module_count = len(_MODULES)
        self.imports += 1

    def _is_private(self, name: str) -> bool:
        module = _MODULES[name]
        if not is_module(module) or libraries.package_of(name) in self._of_libraries:
            return False
        real_name = str(vars(module).get("__name__", name))  # It may be a library under an alias.
        return not libraries.is_library(name) and not libraries.is_library(real_name)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """As an import hook, this answers with the current scope's copy of an original module."""
        if libraries.is_library(name):
            return None
        module, package = self.originals.get(name), libraries.package_of(name)
        is_known = any(x.partition(".")[0] == package for x in self.current.modules)
        is_new = not is_known and libraries.is_own(name) and not libraries.is_users_file(module)
        if is_new and _is_imported_by_library(sys._getframe(1)):
            self._of_libraries.add(package)
        if module is None:
            return None
        loader = _Ready(module, _same if package in self._of_libraries else self.current.adopt)
        spec = importlib.machinery.ModuleSpec(name, loader, origin=libraries.file_of(module))  # type: ignore[arg-type]
        spec.submodule_search_locations = vars(module).get("__path__")
        return spec


class _Ready:
    """A loader for a module that exists already."""

    def __init__(self, original: ModuleType, adopt: Function) -> None:
        self._original = original
        self._spec = vars(original).get("__spec__")
        self._adopt = adopt

    def create_module(self, spec: object) -> ModuleType:
        return cast("ModuleType", self._adopt(self._original))

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self._spec


def _is_imported_by_library(importing: types.FrameType) -> bool:
    for frame, _ in traceback.walk_stack(importing):
        module = str(frame.f_globals.get("__name__"))
        if not module.startswith(("importlib", "_frozen_importlib", "shmvec._isolation")):
            return libraries.is_library(module) and not module.startswith(_IMPORTERS)
    return False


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


def _current_child(parent: str, otherwise: Callable[[str], object] | None, child: str) -> object:
    if f"{parent}.{child}" in _MODULES:
        return _MODULES[f"{parent}.{child}"]
    if otherwise is None:
        raise AttributeError(f"module {parent!r} has no attribute {child!r}")
    return otherwise(child)

"""Copying live modules, classes, functions and objects for one env, without running their code.

A module's copy begins with the variables that the copied functions name. It gets any other one when
that is first asked for. Libraries, and what their modules hold, are not copied.
"""

from __future__ import annotations

import _abc  # type: ignore[import-not-found,unused-ignore]
import abc
import collections
import functools
import gc
import logging
import operator
import re
import struct
import sys
import threading
import types
import weakref
from collections.abc import Callable, Mapping
from types import FunctionType, ModuleType
from typing import Any, cast

import gymnasium
import numpy as np

from shmvec._isolation import code, libraries
from shmvec._isolation.code import is_heap_type, is_module, module_of
from shmvec._isolation.data_copier import DataCopier, is_slot_of
from shmvec._isolation.survey import ATOMS, library_name_of
from shmvec._types import CACHED, Namespace

_UNCHANGING = (
    *(re.Pattern, struct.Struct, np.number, np.bool_, np.character, np.datetime64, np.dtype),
    *(logging.Logger, types.CodeType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType),
    type(collections.namedtuple("_", "field").field),  # type: ignore[attr-defined]
)
# These don't change either, but may hold an env's own class or function.
_HOLDERS = (slice, np.ufunc, operator.itemgetter, types.GenericAlias, types.UnionType)
_ANNOTATIONS = ("typing", "typing_extensions", "__future__", "annotationlib")
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_MADE_WITH_THE_CLASS = ("__module__", "__slots__", "__orig_bases__", "__doc__")
_NOT_MEMBERS = ("__dict__", "__weakref__", "__slots__", "_abc_impl")
_FUNCTION_PARTS = ("__defaults__", "__kwdefaults__", "__dict__")
_MODULE_LABELS = {"__name__", "__file__", "__path__", "__spec__", "__loader__", "__package__"}
_MODULE_LABELS |= {"__builtins__", "__doc__"}
_LABELS = ("__qualname__", "__module__", "__doc__")
INHERIT_METADATA: weakref.WeakSet[type] = weakref.WeakSet()
"""The copies that have a `metadata` attribute only because their originals inherit one."""


class Copier(DataCopier):
    """Makes one env's copies. Each original is copied once, so what was shared stays shared.

    Args:
        originals: All loaded modules, as they were before any env.
        surveyed: The variables that the env is known to reach in each module.
        is_shared: Says whether a module stays as it is.
        refuse: Gets the reason why something can't be copied. If it returns, the original is used.
        on_demand: Gets the value of each variable that is copied only when it is asked for.
    """

    def __init__(
        self,
        originals: Mapping[str, Any],
        surveyed: Mapping[str, set[str]],
        is_shared: Callable[[str], bool],
        refuse: Callable[[str], None],
        on_demand: Callable[[Any], None],
    ) -> None:
        super().__init__(refuse)
        self._originals = originals
        self._surveyed = surveyed
        self._is_shared = is_shared
        self._on_demand = on_demand
        self.modules: dict[str, ModuleType] = {}
        self.classes: list[tuple[type, type]] = []
        """Each original with its copy."""
        self._filled: set[tuple[int, str]] = set()
        # Variables and classes' data are filled in last. That breaks their circles, and an object
        # then has its methods by the time that it is hashed.
        self._later: collections.deque[Callable[[], object]] = collections.deque()

    def copy(self, value: Any) -> Any:
        try:
            copied = self._of(value)
            while self._later or self._queue_surveyed():
                self._later.popleft()()
        except (TypeError, AttributeError, ValueError, RecursionError) as error:
            self._later.clear()
            self._refuse(f"copying what it holds raised {error!r:.200}")
            return value
        return copied

    def _queue_surveyed(self) -> bool:
        """An env that holds a module may look at all of its variables, as `vars` does."""
        for name in self.modules.keys() & self._surveyed.keys():
            original = vars(self._originals[name]) if name in self._originals else {}
            for key in self._surveyed[name] & original.keys():
                if (id(original), key) not in self._filled:
                    self._later.append(functools.partial(self._variable, original, key))
        return bool(self._later)

    def _of(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        if id(value) not in self.copies:
            self._kept.append(value)
            self.copies.setdefault(id(value), self._new(value))
        return self.copies[id(value)]

    def _new(self, value: Any) -> Any:
        kind = type(value)
        if is_module(value):
            return self._module(value)
        if issubclass(kind, type):
            return value if self._is_shared(module_of(value)) else self._class(value)
        if kind is object or issubclass(kind, _UNCHANGING):
            return value
        is_holder = issubclass(kind, _HOLDERS) or kind.__module__ in _ANNOTATIONS
        if is_holder and not self._holds_own_code(value):
            return value
        if kind is types.FunctionType and not self._is_shared(module_of(value)):
            return self._function(value)
        if library_name_of(value) or (code.is_cythons(value) and self._is_shared(module_of(value))):
            return value
        if kind is types.FunctionType:
            return self._function(value) if value.__closure__ else value
        if kind is frozenset and all(type(x) in ATOMS for x in value):
            return value
        if kind in _SIMPLE:
            return _SIMPLE[kind](self._of, value)
        if kind is types.CellType:
            cell = self._noted(value, types.CellType())
            if code.is_filled(value):
                cell.cell_contents = self._of(value.cell_contents)
            return cell
        if kind is types.BuiltinFunctionType:
            if value.__self__ is None or is_module(value.__self__):
                return value if self._is_shared(module_of(value)) else self._cannot(value)
            return getattr(self._of(value.__self__), value.__name__)
        if kind is np.ndarray:
            return self._array(value)
        if issubclass(kind, np.ndarray | np.void | np.ufunc):  # A pickle would cut their links.
            return self._cannot(value)
        if kind is CACHED and not value.cache_info().currsize:
            return functools.lru_cache(**value.cache_parameters())(self._of(value.__wrapped__))
        if kind in _LOCKS and "unlocked" in repr(value):
            return _LOCKS[kind]()
        if kind is weakref.ref and value.__callback__ is None and value() is not None:
            return weakref.ref(self._of(value()))
        return self._instance(value)

    def _holds_own_code(self, holder: object) -> bool:
        held, seen = [holder], set()
        for value in held:
            is_code = issubclass(type(value), type) or type(value) is types.FunctionType
            if not self._is_shared(module_of(value if is_code else type(value))):
                return True
            if not (is_code or is_module(value) or id(value) in seen):
                seen.add(id(value))
                held += gc.get_referents(value)
        return False

    def _module(self, module: ModuleType) -> ModuleType:
        original = vars(module)
        name = str(original.get("__name__"))
        if self._is_shared(name):
            return module
        if libraries.is_native(module) or type(module) is not types.ModuleType:
            return self._cannot(module, f"it uses {name}, which is no plain module")
        new = self.modules[name] = self._noted(module, types.ModuleType(name))
        namespace = self._noted(original, vars(new))
        namespace.update({k: original[k] for k in _MODULE_LABELS & original.keys()})

        def get(name: str) -> object:
            # To save a local class, pickle asks for the function around it, which isn't needed.
            is_lookup = sys._getframe(1).f_code.co_name == "_getattribute"
            is_needed = name in original and (id(original[name]) in self.copies or not is_lookup)
            if is_needed and (id(original), name) not in self._filled:
                self._on_demand(original[name])
                self._later.append(functools.partial(self._variable, original, name))
                self.copy(None)
            if name in namespace:
                return namespace[name]
            if name == "__all__":
                return [x for x in {**original, **namespace} if not x.startswith("_")]
            if "__getattr__" in original and name not in original:
                self._on_demand(original["__getattr__"])
                return self.copy(original["__getattr__"])(name)
            raise AttributeError(f"module {new.__name__!r} has no attribute {name!r}")

        namespace.update(__getattr__=get, __dir__=lambda: list({**original, **namespace}))
        return cast("ModuleType", new)

    def _namespace(self, original: Namespace) -> Namespace:
        """Return the copy of a function's globals."""
        if id(original) not in self.copies:
            self._kept.append(original)
            module = self._originals.get(original.get("__name__", ""))
            if is_module(module) and vars(module) is original:
                self._of(module)
            self._noted(original, {k: original[k] for k in _MODULE_LABELS & original.keys()})
        namespace: Namespace = self.copies[id(original)]
        return namespace

    def _variable(self, original: Namespace, name: str) -> None:
        is_filled = (id(original), name) in self._filled
        self._filled.add((id(original), name))
        if is_filled or self._is_shared(str(original.get("__name__"))):
            return
        if name not in (namespace := self._namespace(original)):  # The env may have set it.
            namespace[name] = self._of(original[name])

    def _function(self, function: FunctionType) -> FunctionType:
        is_own = not self._is_shared(module_of(function))
        namespace = self._namespace(function.__globals__) if is_own else function.__globals__
        cells = function.__closure__ or ()
        fresh = [cell for cell in cells if id(cell) not in self.copies]
        closure = tuple(self._noted(cell, types.CellType()) for cell in cells)
        # Python specialises code for the globals and classes that it meets, so each has its own.
        body = _new_code(function.__code__) if is_own else function.__code__
        new = types.FunctionType(body, namespace, function.__name__, None, closure)
        self._noted(function, new)
        for cell in filter(code.is_filled, fresh):
            self.copies[id(cell)].cell_contents = self._of(cell.cell_contents)
        for name in _LABELS:
            setattr(new, name, getattr(function, name))
        for name in _FUNCTION_PARTS:
            setattr(new, name, self._of(getattr(function, name)))
        if sys.version_info < (3, 14):
            self._later.append(
                lambda: new.__annotations__.update(self._of(function.__annotations__))
            )
        else:  # Reading annotations would run their code.
            new.__annotate__ = function.__annotate__
        if is_own:
            self._later.append(functools.partial(self._mentioned_by, function))
        return new

    def _mentioned_by(self, function: FunctionType) -> None:
        cells = code.cells_of(function)
        for mention in code.read(function.__code__).mentions:
            found = code.find(mention, function.__globals__, cells, self._originals)
            for variable in found.variables:
                self._variable(*variable)

    def _class(self, kind: Any) -> object:
        if not is_heap_type(kind):
            return self._cannot(kind, f"it uses {kind.__qualname__}, which is native code")
        meta, bases = self._of(type(kind)), tuple(map(self._of, kind.__bases__))
        if id(kind) in self.copies:  # A base has led back to it.
            return self.copies[id(kind)]
        if is_module(home := self._originals.get(kind.__module__)):
            self._of(home)
            self._later.append(functools.partial(self._name_in_module, kind, vars(home)))
        members = dict(vars(kind))
        first = {name: members[name] for name in _MADE_WITH_THE_CLASS if name in members}
        new = self._noted(kind, self._bare_class(meta, kind, bases, first))
        self.classes.append((kind, new))
        # Envs write into the dict that they inherit from Gymnasium, so the first own class gets a
        # copy. That could hide another base's dict, so a class with several bases gets its own.
        if issubclass(kind, gymnasium.Env) and type(kind.metadata) is dict:
            is_first = kind.metadata is gymnasium.Env.metadata and bases == kind.__bases__
            if (is_first or len(bases) > 1) and "metadata" not in members:
                members["metadata"] = kind.metadata
                INHERIT_METADATA.add(new)
        for name, member in members.items():
            if name in _NOT_MEMBERS or is_slot_of(kind, member):
                continue
            fill = functools.partial(self._member, new, name, member)
            fill() if type(member) in _METHODS else self._later.append(fill)
        if issubclass(meta, abc.ABCMeta):
            _abc._abc_init(new)
            for reference in _abc._get_dump(kind)[0]:
                abc.ABCMeta.register(new, self._of(reference()))
        return new

    def _name_in_module(self, kind: type, namespace: Namespace) -> None:
        if namespace.get(name := kind.__qualname__) is kind:
            self._variable(namespace, name)

    def _member(self, kind: type, name: str, member: object) -> None:
        type.__setattr__(kind, name, member if name == code.ANNOTATE else self._of(member))

    def _bare_class(
        self, meta: type[type], kind: type, bases: tuple[type, ...], first: Namespace
    ) -> type:
        """Make a class, and run neither its metaclass nor its own bases' `__init_subclass__`."""
        own = {x for base in bases for x in base.__mro__ if not self._is_shared(module_of(x))}
        hooks = {x: vars(x)["__init_subclass__"] for x in own if "__init_subclass__" in vars(x)}
        for base in hooks:
            type.__delattr__(base, "__init_subclass__")
        try:
            return type.__new__(
                meta, kind.__name__, bases, {**first, "__qualname__": kind.__qualname__}
            )
        finally:
            for base, hook in hooks.items():
                type.__setattr__(base, "__init_subclass__", hook)


_SIMPLE: dict[type, Callable[[Any, Any], Any]] = {
    staticmethod: lambda of, x: staticmethod(of(x.__func__)),
    classmethod: lambda of, x: classmethod(of(x.__func__)),
    property: lambda of, x: property(of(x.fget), of(x.fset), of(x.fdel), x.__doc__),
    types.MethodType: lambda of, x: types.MethodType(of(x.__func__), of(x.__self__)),
    types.GenericAlias: lambda of, x: types.GenericAlias(of(x.__origin__), of(x.__args__)),
    types.UnionType: lambda of, x: functools.reduce(operator.or_, of(x.__args__)),
    types.MappingProxyType: lambda of, x: types.MappingProxyType(of(gc.get_referents(x)[0])),
}
_METHODS = (types.FunctionType, staticmethod, classmethod, property)


def _new_code(body: types.CodeType) -> types.CodeType:
    constants = (_new_code(x) if type(x) is types.CodeType else x for x in body.co_consts)
    return body.replace(co_consts=tuple(constants))

"""Seeing whether an env keeps to itself, from the objects that it holds and the code they have.

A value is either *held*, by this env alone, and may then be anything that is understood; or it is
*shared*, as a global, a class attribute or a default is, and must then be unable to change.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import gc
import logging
import pathlib
import random
import re
import types
from collections.abc import Iterable
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from shmvec._blocks.packing import bytecode, trust
from shmvec._blocks.packing.bytecode import Root, Use

_CONSTANTS = (
    type(None), int, float, complex, str, bytes, range, slice, type(...), type(NotImplemented),
    np.generic, np.dtype, np.ufunc, np.finfo, np.iinfo, enum.Enum, re.Pattern, logging.Logger,
    types.MemberDescriptorType, types.GetSetDescriptorType, types.GenericAlias, types.UnionType,
)  # fmt: skip
_PLAIN = frozenset([type(None), bool, int, float, str])
_CONTAINERS = (list, tuple, set, frozenset, dict, collections.deque)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_BOOKKEEPING = ("_cached_spec", "_saved_kwargs", "metadata")
_CLASS_BOOKKEEPING = ("metadata", "_abc_impl", "_field_defaults")
_BACK_DOORS = ("__globals__", "__builtins__", "__closure__", "__defaults__", "__subclasses__")
_HEAP_TYPE = 1 << 9
_TRUSTED_DEPTH = 3  # How deep a safe package's own objects are searched for the user's callables.


class Against(Exception):
    """The text goes on from the name of a layer."""


@dataclasses.dataclass
class Findings:
    """Of the envs that a process has so far."""

    held: dict[int, Any] = dataclasses.field(default_factory=dict)
    """By id."""
    named: dict[tuple[types.FunctionType, Use], Any] = dataclasses.field(default_factory=dict)
    """What their code's globals were. They are constants only if no later factory changes them."""

    def changed(self) -> str | None:
        for (function, use), before in self.named.items():
            now, name, _ = bytecode.resolve(function, use)
            if now is not before and not (type(now) is type(before) in _PLAIN and now == before):
                return name
        return None


class Inspection:
    """Of one env."""

    def __init__(self, findings: Findings) -> None:
        self._all_held = findings.held
        self._named_values = findings.named
        self._seen: dict[tuple[int, bool], Any] = {}
        self._class_attributes: set[str] = set()
        self._stored_through_others: set[str] = set()
        self._shared_space: str | None = None
        self._changes_a_space = False

    def of_layer(self, layer: Any) -> None:
        self._seen.pop((id(layer), True), None)
        if isinstance(layer, gymnasium.Wrapper):  # The layer under it gets a turn of its own.
            self._is_new(layer.env, held=True)
        self._held(layer, "an attribute")
        if self._shared_space and self._changes_a_space:
            raise Against(
                f"samples from or edits a space, and {self._shared_space} is one that envs share"
            )
        if names := self._class_attributes & self._stored_through_others:
            raise Against(f"may assign to the class attribute {min(names)}")

    def _is_new(self, value: Any, *, held: bool) -> bool:
        key = id(value), held
        new = key not in self._seen
        self._seen[key] = value
        return new

    # Values that the env holds.

    def _held(self, value: Any, where: str) -> None:
        if isinstance(value, enum.Enum):
            self._class(type(value), where)
        if isinstance(value, _CONSTANTS) or not self._is_new(value, held=True):
            return
        if trust.is_global_generator(value):
            raise Against(f"holds a global generator in {where}")
        if _is_code(value):
            self._code(value, where, held=True)
        elif isinstance(value, gymnasium.Space):
            self._space(value, where, shared=id(value) in self._all_held)
            self._all_held[id(value)] = value
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            if value.flags.writeable:
                self._claim(value if value.base is None else value.base, where)
        elif isinstance(value, _GENERATORS):
            self._claim(value, where)
        elif not isinstance(value, pathlib.PurePath | EnvSpec):
            self._object(value, where)

    def _claim(self, value: Any, where: str) -> None:
        if self._is_new(value, held=False):
            if id(value) in self._all_held:
                raise Against(f"holds the same {type(value).__name__} as another env")
            self._all_held[id(value)] = value

    def _object(self, value: Any, where: str) -> None:
        kind = type(value)
        if not isinstance(value, tuple | frozenset) and not _is_frozen(value):
            self._claim(value, where)
        self._class(kind, where)
        if isinstance(value, gymnasium.Env):
            for name in _BOOKKEEPING:
                self._is_new(getattr(value, name, None), held=True)
        # What a safe class has put there is its own affair, but for callables that it was given.
        is_safe = trust.is_within(trust.name_of(kind), trust.SAFE_PACKAGES)
        for part in _parts(value):
            if is_safe:
                self._given(part, where, _TRUSTED_DEPTH)
            else:
                self._held(part, where)

    def _given(self, value: Any, where: str, depth: int) -> None:
        if isinstance(value, (*_CONSTANTS, EnvSpec, np.ndarray)) or (id(value), True) in self._seen:
            return
        is_safe = trust.is_within(trust.name_of(type(value)), trust.SAFE_PACKAGES)
        if isinstance(value, gymnasium.Env) or (callable(value) and not is_safe):
            self._held(value, where)
        elif depth and (is_safe or (isinstance(value, _CONTAINERS) and len(value) < 64)):
            for part in _parts(value):
                self._given(part, where, depth - 1)

    # Values that all envs of a process share.

    def _shared(self, value: Any, where: str, reached_by: str = "") -> None:
        if isinstance(value, enum.Enum):
            self._class(type(value), where)
        if isinstance(value, _CONSTANTS):
            return
        if trust.is_global_generator(value):
            raise Against(f"uses a global generator through {where}")
        if _is_code(value):
            self._code(value, where, held=False, reached_by=reached_by)
        elif isinstance(value, gymnasium.Space):
            self._space(value, where, shared=True)
        elif isinstance(value, tuple | frozenset) or _is_frozen(value):
            self._class(type(value), where)
            for item in vars(value).values() if hasattr(value, "__dict__") else _parts(value):
                self._shared(item, where)
        elif not _is_fixed(value):
            raise Against(f"reaches {where}, a {type(value).__name__} that envs would share")

    def _space(self, space: Any, where: str, *, shared: bool) -> None:
        self._class(type(space), where)
        if shared:
            self._shared_space = where

    # Code.

    def _code(self, thing: Any, where: str, *, held: bool, reached_by: str = "") -> None:
        part = self._held if held else self._shared
        if isinstance(thing, types.ModuleType):
            raise Against(f"passes the module {thing.__name__} around in {where}")
        if isinstance(thing, type):
            self._class(thing, where)
        elif isinstance(thing, functools.partial):
            for item in (thing.func, *thing.args, *thing.keywords.values()):
                part(item, where)
        elif isinstance(thing, types.MethodType):
            self._shared(thing.__func__, where)
            part(thing.__self__, where)
        elif isinstance(thing, staticmethod | classmethod):
            self._shared(thing.__func__, where)
        elif isinstance(thing, property):
            self._shared((thing.fget, thing.fset, thing.fdel), where)
        elif isinstance(thing, functools.cached_property):
            self._shared(thing.func, where)
        elif isinstance(thing, types.FunctionType):
            self._function(thing, where, held=held)
        elif not isinstance(owner := getattr(thing, "__self__", None), types.ModuleType | None):
            part(owner, where)
        else:
            self._require_stateless(thing, trust.name_of(thing, reached_by))

    @staticmethod
    def _require_stateless(thing: Any, name: str) -> None:
        if trust.is_global_generator(thing, name):
            raise Against(f"uses a global generator through {name}")
        if not trust.is_stateless(name):
            raise Against(f"uses {name.removeprefix('builtins.')}, which may reach beyond the env")

    def _class(self, kind: type, where: str) -> None:
        for base in kind.__mro__:
            name = trust.name_of(base)
            if not self._is_new(base, held=False) or trust.is_stateless(name):
                continue
            if trust.is_library(name) or not base.__flags__ & _HEAP_TYPE:
                if base.__module__ == "_random":  # Under `random.Random`.
                    continue
                raise Against(f"uses {name} in {where}, which may reach beyond the env")
            for member in base if issubclass(base, enum.Enum) else ():
                own = (x for key, x in vars(member).items() if not key.startswith("__"))
                self._shared(tuple(own), str(member))
                self._class_attributes.update(vars(member))
            for attribute, member in vars(base).items():
                self._member(base, attribute, member)

    def _member(self, kind: type, name: str, member: Any) -> None:
        if name.startswith("__annotate"):  # Python 3.14 keeps annotations as a function.
            return
        if not _is_code(member):
            is_special = name.startswith("__") or issubclass(kind, enum.Enum)
            if is_special or name in _CLASS_BOOKKEEPING:
                return
            if name not in getattr(kind, "__dataclass_fields__", ()) and not _is_slot(member):
                self._class_attributes.add(name)
        if isinstance(member, classmethod) and isinstance(member.__func__, types.FunctionType):
            code = member.__func__.__code__
            stores = (x for x in bytecode.uses(code) if x.stores and x.name in code.co_varnames[:1])
            for use in stores:
                raise Against(f"assigns to the class attribute {use.stores} in {name}()")
        self._shared(member, f"{kind.__name__}.{name}")

    def _function(self, function: types.FunctionType, where: str, *, held: bool) -> None:
        name = trust.name_of(function)
        if not held and not self._is_new(function, held=False):
            return
        if trust.is_library(name) or trust.is_global_generator(function, name):
            self._require_stateless(function, name)
            for cell in function.__closure__ or ():
                self._given(bytecode.cell_value(cell), where, _TRUSTED_DEPTH)
            return
        part = self._held if held else self._shared
        for default in bytecode.defaults_of(function):
            part(default, f"a default of {function.__name__}()")
        for attribute, value in vars(function).items():
            part(value, f"{function.__name__}.{attribute}")
        uses = bytecode.uses(function.__code__)
        for use in uses:
            self._use(function, use, held=held)
        if any(use.name == "type" or use.attributes[-1:] == ("__class__",) for use in uses):
            for use in uses:
                if use.stores and use.root is Root.LOCAL and use.name not in ("self", ""):
                    raise Against(f"may assign to the class attribute {use.stores}")

    def _use(self, function: types.FunctionType, use: Use, *, held: bool) -> None:
        inside = f"in {function.__name__}()"
        self._check_attributes(use, inside)
        if use.root is Root.IMPORT:
            name = ".".join([use.name, *use.attributes])
            # A module that is imported here is a local variable, whose uses can't be followed.
            if not trust.is_within(name, ("math", "collections", "copy", "itertools")):
                raise Against(f"imports {use.name} {inside}")
        elif use.root is Root.CELL and held:
            cell = bytecode.cell_of(function, use.name)
            if use.stores == "":
                self._claim(cell, use.name)
            if isinstance(bytecode.cell_value(cell), types.ModuleType | type):
                self._named(function, use, inside)
            elif (value := bytecode.cell_value(cell)) is not bytecode.MISSING:
                self._held(value, use.name)
        elif use.root in (Root.GLOBAL, Root.CELL):
            self._named(function, use, inside)
        elif use.stores and (use.root is Root.RESULT or "__class__" in use.attributes):
            raise Against(f"assigns to {use.stores} of an unknown object {inside}")
        elif use.stores and (use.attributes or use.name != "self"):
            self._stored_through_others.add(use.stores)

    def _check_attributes(self, use: Use, inside: str) -> None:
        names = use.attributes
        for name in names:
            if name in _BACK_DOORS or name in ("rvs", "samples"):
                raise Against(f"uses {name} {inside}")
        changed = names[-1] if names and use.stores_item else use.stores if names else None
        if changed in ("low", "high", "n", "nvec"):
            self._changes_a_space = True
        if "sample" in names or ("np_random" in names[1:] and "space" in "".join(names)):
            self._changes_a_space = True
        reads_a_setting = use.key in ("render_modes", "render_fps") and names[-1:] != ("pop",)
        if "metadata" in names and not reads_a_setting:
            raise Against(f"may change its metadata, which envs share, {inside}")

    def _named(self, function: types.FunctionType, use: Use, inside: str) -> None:
        value, name, rest = bytecode.resolve(function, use)
        if use.stores is not None:
            raise Against(
                f"assigns to {'.'.join(filter(None, [name, *rest, use.stores]))} {inside}"
            )
        if value is bytecode.MISSING:
            raise Against(f"uses {name} {inside}, which doesn't exist yet")
        if not callable(value):
            self._named_values[function, use] = value
        if name.endswith(".metadata"):
            return
        if value is gymnasium.make and function.__name__ != "__init__":
            raise Against(f"makes another env {inside}")
        if isinstance(value, types.ModuleType) and rest:
            raise Against(f"uses {name}.{rest[0]} {inside}, which doesn't exist yet")
        if use.attributes:  # A class on the way has code of its own.
            first, _, _ = bytecode.resolve(function, dataclasses.replace(use, attributes=()))
            if isinstance(first, type):
                self._class(first, name)
        if trust.is_within(name, ("scipy", "cv2", "numpy.random")) and callable(value):
            self._require_stateless(value, name)  # By the name that users know it by.
        self._shared(value, f"{name} {inside}", reached_by=name)


def _is_code(value: Any) -> bool:
    """Callable objects of the user's classes are objects first."""
    wrappers = (staticmethod, classmethod, property, functools.cached_property, functools.partial)
    if isinstance(value, (types.ModuleType, type, types.FunctionType, types.MethodType, *wrappers)):
        return True
    if isinstance(value, np.vectorize) or hasattr(value, "cache_info"):
        return False
    return callable(value) and not isinstance(type(value).__call__, types.FunctionType)


def _is_frozen(value: Any) -> bool:
    parameters = getattr(type(value), "__dataclass_params__", None)
    return parameters is not None and bool(parameters.frozen)


def _is_slot(member: Any) -> bool:
    return hasattr(type(member), "__set__")


def _is_fixed(value: Any) -> bool:
    if type(value) is np.ndarray:
        return not value.flags.writeable and not value.dtype.hasobject
    name = trust.name_of(type(value))
    helpers = ("typing", "dataclasses", "collections._tuplegetter", "numpy.lib")  # As `np.r_`.
    return (
        type(value) is object
        or isinstance(value, pathlib.PurePath)
        or trust.is_within(name, helpers)
    )


def _parts(value: Any) -> Iterable[Any]:
    """Its items and attributes. After a look at its `__dict__`, Python would take a slower way to
    an object's attributes for good, and an env would step a tenth slower.
    """
    if isinstance(value, np.ndarray):
        return value.ravel().tolist() if value.dtype.hasobject else ()
    return [x for x in gc.get_referents(value) if type(x) not in _PLAIN and x is not type(value)]

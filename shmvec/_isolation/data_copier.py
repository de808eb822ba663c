"""Copying arrays, containers and instances for one env, without running their code."""

from __future__ import annotations

import abc
import collections
import contextlib
import copy
import mmap
import operator
import types
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from shmvec._isolation import libraries
from shmvec._isolation.code import is_pythons, module_of
from shmvec._isolation.generators import GLOBAL_GENERATORS
from shmvec._isolation.libraries import Use
from shmvec._types import Array

_Value = TypeVar("_Value")
_VALUES = (int, float, complex, str, bytes)
_BASES = (
    *(object, list, tuple, set, frozenset, dict, types.SimpleNamespace),
    *(collections.deque, collections.defaultdict, collections.OrderedDict),
)


class DataCopier(abc.ABC):
    """The half of `Copier` that copies data. Data may hold code, which `_of` copies too."""

    def __init__(self, refuse: Callable[[str], None]) -> None:
        self._refuse = refuse
        self.copies: dict[int, Any] = {id(x): x for x in GLOBAL_GENERATORS}
        """By the id of the original."""
        self._kept: list[object] = []  # An original must stay alive, or its id could be used again.

    @abc.abstractmethod
    def _of(self, value: Any) -> Any:
        """Return the one copy of any value."""

    def _noted(self, value: Any, new: Any) -> Any:
        """Record a copy before it is filled, as what it holds may lead back to it."""
        return self.copies.setdefault(id(value), new)

    def _cannot(self, value: _Value, why: str = "") -> _Value:
        self._refuse(why or f"it holds a {type(value).__qualname__}, which can't be copied")
        return value

    def _array(self, array: Any) -> Any:
        base = array.base
        if base is None:
            new = self._noted(array, array.copy("K"))
            for index in np.ndindex(array.shape) if array.dtype == object else ():
                new[index] = self._of(array[index])
        elif type(base) is bytes or (isinstance(base, mmap.mmap) and not array.flags.writeable):
            return array
        elif type(base) is np.ndarray and base.flags.forc and not array.dtype.hasobject:
            offset = _address(array) - _address(base)
            memory = self._of(base).ravel("K")
            new = np.ndarray(array.shape, array.dtype, memory, offset, array.strides)
        elif type(base) is memoryview and type(base.obj) is bytes:
            return array
        elif type(base) is memoryview and type(base.obj) is bytearray:  # As a pickle leaves it.
            offset = _address(array) - _address(np.frombuffer(base.obj, np.uint8))
            new = np.ndarray(array.shape, array.dtype, self._of(base.obj), offset, array.strides)
        elif type(base) is np.ndarray and array.dtype == object:
            new = self._of(np.array(array))
        else:  # The memory may be shared with the trainer.
            return self._cannot(array, f"it holds an array over a {type(base).__name__}")
        new.flags.writeable = array.flags.writeable
        return new

    def _instance(self, value: object) -> object:
        kind = type(value)
        module = module_of(kind)
        is_library = libraries.is_library(module)
        if is_library and libraries.use_of(f"{module}.{kind.__name__}") is not Use.FREE:
            return self._cannot(value)
        base: Any = next(x for x in kind.__mro__ if not is_pythons(x))
        if libraries.package_of(module) == "pandas" or not (base in _BASES or base in _VALUES):
            return self._by_its_library(value) if is_library else self._cannot(value)
        new_kind = self._of(kind)
        if base in _VALUES:
            new = base.__new__(new_kind, base.__getnewargs__(value)[0])
        elif base in (tuple, frozenset):
            new = base.__new__(new_kind, map(self._of, base.__iter__(value)))
        else:
            new = base.__new__(new_kind)
        if (earlier := self._noted(value, new)) is not new:
            return earlier
        if kind is not base:
            self._attributes(value, new)
        self._items(base, value, new)
        return new

    def _attributes(self, value: Any, new: object) -> None:
        if type(value).__dictoffset__:
            attributes = object.__getattribute__(value, "__dict__")
            self._items(
                dict, attributes, self._noted(attributes, object.__getattribute__(new, "__dict__"))
            )
        for kind in filter(is_pythons, type(value).__mro__):
            for name, slot in vars(kind).items():
                if is_slot_of(kind, slot):
                    with contextlib.suppress(AttributeError):  # The slot is empty.
                        held = slot.__get__(value)
                        vars(self._of(kind))[name].__set__(new, self._of(held))

    def _items(self, base: Any, value: Any, new: Any) -> None:
        if base is collections.defaultdict:
            new.default_factory = self._of(value.default_factory)
        if issubclass(base, dict):
            for key, item in list(base.items(value)):
                base.__setitem__(new, self._of(key), self._of(item))
        elif base is list:
            list.extend(new, [self._of(x) for x in list.__iter__(value)])
        elif base is collections.deque:
            base.__init__(new, [self._of(x) for x in base.__iter__(value)], value.maxlen)
        elif base in (set, frozenset):
            self._members_in_order(base, value, new)

    def _members_in_order(self, base: Any, value: Any, new: Any) -> None:
        """A set's order follows from its history, and an env's results may follow from it."""
        members = list(base.__iter__(value))
        copies = [self._of(x) for x in members]
        if base is set:
            set.update(new, set.copy(value) if all(map(operator.is_, members, copies)) else copies)
        by_address: object = object.__hash__
        has_order = all(type(x).__hash__ is not by_address for x in members)
        if has_order and not all(map(operator.is_, base.__iter__(new), copies)):
            self._cannot(value, "it holds a set whose copy would have another order")

    def _by_its_library(self, value: object) -> object:
        """Copy as the library would for a pickle, which runs none of the user's code."""
        try:
            recipe = value.__reduce_ex__(4)
        except Exception:
            return self._cannot(value)
        if isinstance(recipe, str):
            return value
        self._kept.append(recipe)
        return copy._reconstruct(  # type: ignore[attr-defined]
            value, self.copies, *recipe, deepcopy=lambda part, _: self._of(part)
        )


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def is_slot_of(kind: type, member: object) -> bool:
    return type(member) is types.MemberDescriptorType and member.__objclass__ is kind

"""A policy seen as a graph of parts, so that a change to one part can leave the others alone.

A part is an object that can change. A *holder* is a part with named slots: an instance, a dict, a
list, or a function or class of the script. Any other part is a *leaf*, such as an array, and is
only known by a checksum. An `Outline` says what each slot holds, in a form that can be compared.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import random
import sys
import types
import zlib
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import cloudpickle.cloudpickle
import numpy as np

from shmvec._memory.serial import Serializer, is_handle

_CONSTANTS = {type(None), bool, int, str, bytes}
_NUMBERS = float, complex, np.number, np.bool_
_PICKLING = "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__"
_PLAINLY_PICKLED = "torch.nn.", "torch.optim.", "gymnasium.spaces.", "dataclasses"
"""Their pickling methods do no more than save and restore the attributes."""
_MOST_SLOTS = 1000  # A larger container is a leaf, as a checksum is much quicker than a walk.
_HEAP_TYPE = 1 << 9
_CLASS = "class", ""

Slot = tuple[str, Any]
"""How a value is reached, such as "item" or "attribute", and by which key."""


class Part(NamedTuple):
    token: int
    """The same for as long as the trainer has the same object."""
    checksum: Any
    """None for a holder."""


class Bundle(NamedTuple):
    """A value that can't change itself, but has others inside: a tuple or a method, for example."""

    members: tuple[Any, ...]


class Outline:
    def __init__(
        self, serializer: Serializer, pickled: Container[int], token_of: Callable[[Any], int]
    ) -> None:
        """`pickled` has the ids of the objects in the policy's pickle. No others are visited."""
        self._serializer = serializer
        self._pickled = pickled
        self._token_of = token_of
        self.objects: dict[int, tuple[Part, Any]] = {}
        """By id."""
        self.holders: dict[int, dict[Slot, Any]] = {}
        """By token, the description of each slot."""

    def describe(self, value: Any) -> Any:
        if (constant := describe_constant(value)) is not None:
            return constant
        if id(value) in self.objects:
            return self.objects[id(value)][0]
        if (members := members_of(value)) is not None:
            return Bundle(tuple(map(self.describe, members)))
        slots = slots_of(value) if self._is_holder(value) else None
        leaf_checksum = checksum(value, self._serializer) if slots is None else None
        part = Part(self._token_of(value), leaf_checksum)
        self.objects[id(value)] = part, value
        if slots is not None:
            self.holders[part.token] = {
                slot: self.describe(x) for slot, x in slots.items() if self._travels(x)
            }
        return part

    def _travels(self, value: Any) -> bool:
        is_small = type(value) is tuple or describe_constant(value) is not None
        return is_small or id(value) in self._pickled

    def _is_holder(self, value: Any) -> bool:
        kind = type(value)
        if kind is types.FunctionType:
            return id(value.__code__) in self._pickled  # Otherwise it travels by name.
        if isinstance(value, type):
            by_value = cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS
            return value in by_value and not issubclass(value, enum.Enum)
        if isinstance(value, dict) and kind.__module__ in ("builtins", "collections"):
            return len(value) <= _MOST_SLOTS and all(type(x) in _CONSTANTS for x in value)
        if kind is list:
            return len(value) <= _MOST_SLOTS
        return kind is types.SimpleNamespace or _is_plain_class(kind)


def _is_plain_class(kind: type) -> bool:
    """Whether the attributes of its instances are all that they consist of."""
    for base in kind.__mro__[:-1]:
        is_native = isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        if is_native or not base.__flags__ & _HEAP_TYPE:
            return False
        for name in vars(base).keys() & _PICKLING:
            if not str(getattr(vars(base)[name], "__module__", "")).startswith(_PLAINLY_PICKLED):
                return False
    return True


def describe_constant(value: Any) -> tuple[str, Any] | None:
    if type(value) in _CONSTANTS:
        return type(value).__name__, value
    if isinstance(value, _NUMBERS):
        return type(value).__name__, repr(value.item() if isinstance(value, np.generic) else value)
    return None


def members_of(value: Any) -> tuple[Any, ...] | None:
    kind = type(value)
    if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
        return tuple(value)
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind is functools.partial:
        return value.func, value.args, tuple(value.keywords.items())
    if kind in (staticmethod, classmethod):
        return (value.__func__,)
    if kind is property:
        return value.fget, value.fset, value.fdel
    return None


def with_members(bundle: Any, members: list[Any]) -> Any:
    if type(bundle) in (types.MethodType, staticmethod, classmethod, property):
        return type(bundle)(*members)
    if type(bundle) is functools.partial:
        return functools.partial(members[0], *members[1], **dict(members[2]))
    return getattr(type(bundle), "_make", tuple)(members)


def slots_of(holder: Any) -> dict[Slot, Any]:
    if isinstance(holder, dict):
        return {("item", key): x for key, x in holder.items()}
    if isinstance(holder, list):
        return {("item", i): x for i, x in enumerate(holder)}
    if isinstance(holder, type):
        slots: dict[Slot, Any] = {
            ("class attribute", name): x
            for name, x in vars(holder).items()
            if callable(x) or not name.startswith(("__", "_abc_"))
        }
        return {**slots, _CLASS: holder.__bases__}
    slots = {("attribute", name): x for name, x in getattr(holder, "__dict__", {}).items()}
    if isinstance(holder, types.FunctionType):
        for name in names_in(holder.__code__) & holder.__globals__.keys():
            slots["global", name] = holder.__globals__[name]
        for i, cell in enumerate(holder.__closure__ or ()):
            with contextlib.suppress(ValueError):  # The cell may still be empty.
                slots["cell", i] = cell.cell_contents
        slots["field", "__defaults__"] = holder.__defaults__
        slots["field", "__kwdefaults__"] = holder.__kwdefaults__
        return slots
    for base in type(holder).__mro__:
        for name, x in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(x, types.MemberDescriptorType) and hasattr(holder, name):
                slots["field", name] = getattr(holder, name)
    return {**slots, _CLASS: type(holder)}


def names_in(code: types.CodeType) -> set[str]:
    inner = (names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)


def set_slot(holder: Any, slot: Slot, value: Any) -> None:
    """This bypasses the holder's own `__setattr__`, which has had its say in the trainer."""
    how, key = slot
    if how == "item":
        holder[key] = value
    elif how == "attribute":
        vars(holder)[key] = value
    elif how == "global":
        holder.__globals__[key] = value
    elif how == "cell":
        holder.__closure__[key].cell_contents = value
    elif how == "field":
        object.__setattr__(holder, key, value)
    elif how == "class attribute":
        setattr(holder, key, value)
    elif not isinstance(holder, type) and type(holder) is not value:
        object.__setattr__(holder, "__class__", value)


def delete_slot(holder: Any, slot: Slot) -> None:
    how, key = slot
    if how == "item":
        del holder[key]
    elif how == "attribute":
        del vars(holder)[key]
    elif how in ("field", "class attribute"):
        delattr(holder, key)


def checksum(leaf: Any, serializer: Serializer) -> Any:
    torch = sys.modules.get("torch")
    if type(leaf) is np.ndarray and not leaf.dtype.hasobject:
        return leaf.shape, leaf.dtype.str, zlib.crc32(leaf.ravel().view(np.uint8).data)
    if torch and isinstance(leaf, torch.Generator):
        return checksum(leaf.get_state(), serializer)
    is_dense = torch and isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
    if torch and is_dense and not leaf.is_quantized:  # Its pickle is slow, and has its address.
        flat = leaf.detach().cpu().resolve_conj().contiguous().as_strided([leaf.numel()], [1])
        data = flat.view(torch.uint8).numpy()
        return tuple(leaf.shape), str(leaf.dtype), leaf.requires_grad, zlib.crc32(data)
    if isinstance(leaf, type | types.ModuleType | types.FunctionType) or is_handle(leaf):
        return 0
    return zlib.crc32(serializer.dump(leaf, "the policy", phase="rollout"))


def is_generator(value: Any) -> bool:
    torch = sys.modules.get("torch")
    kinds = np.random.Generator, np.random.RandomState, random.Random
    return isinstance(value, (*kinds, torch.Generator) if torch else kinds)


def branch(generator: Any, key: int) -> None:
    """Give a generator another stream, which follows from its state and from `key`."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        seeds = np.random.SeedSequence([int(bits.random_raw()), key])
        bits.state = type(bits)(seeds).state
    elif isinstance(generator, np.random.RandomState):
        branch(np.random.Generator(generator._bit_generator), key)
    elif isinstance(generator, random.Random):
        generator.seed(generator.getrandbits(64) << 32 | key)
    else:
        state = zlib.crc32(generator.get_state().numpy())
        generator.manual_seed(int(np.random.SeedSequence([state, key]).generate_state(1)[0]))

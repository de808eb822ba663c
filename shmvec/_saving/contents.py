"""Reading an object's content, and writing it back in place so that references stay valid."""

from __future__ import annotations

import collections
import contextlib
import functools
import random
import sys
import types
from typing import Any

import numpy as np

from shmvec._isolation import code
from shmvec._saving import caches, tables, tensors
from shmvec._types import CACHED, Arguments, Namespace
from shmvec.stored import stored

_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)
_SEQUENCES = (list, collections.deque, bytearray)
GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_FILLED = frozenset([*_MAPPINGS, *_SEQUENCES, *GENERATORS, set, np.ndarray, types.CellType])


def module_of(definition: object) -> str:
    """Return the module of a class or function. SWIG's classes name none."""
    return str(getattr(definition, "__module__", "builtins"))


def attributes_of(thing: object) -> Namespace:
    try:
        attributes = dict(vars(thing)) if type(thing).__dictoffset__ else {}
    except TypeError:  # Python 3.12's `TypeVar` has a dict, and doesn't show it.
        attributes = {}
    for name in _slots_of(type(thing)):  # type: ignore[arg-type]
        with contextlib.suppress(AttributeError):
            attributes[name] = object.__getattribute__(thing, name)
    return attributes


@functools.lru_cache(1024)
def _slots_of(kind: type) -> list[str]:
    bases = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    members = (item for base in bases for item in vars(base).items())
    return [name for name, x in members if type(x) is types.MemberDescriptorType]


@stored
def set_attributes(thing: object, attributes: Namespace) -> None:
    for name, value in attributes.items():
        object.__setattr__(thing, name, value)


@functools.lru_cache(1024)
def base_of(kind: type) -> Any:
    """Return the class that says what such an object holds besides its attributes.

    That is `object` if it holds nothing else, and None if its content can't be read.
    """
    torch = sys.modules.get("torch")
    for base in kind.__mro__:
        if base in _FILLED or (torch and base in (torch.Tensor, torch.Generator)):
            return base
        if base in (object, types.SimpleNamespace):
            return object
        if not code.is_pythons(base) and base.__name__ != "Generic":
            break
    return None


def can_refill(thing: Any) -> bool:
    """Return whether `read` and `write` do all that a pickle of this object would."""
    kind: object = type(thing)
    if kind is np.ndarray:
        return thing.base is None
    if kind in _FILLED or kind is types.SimpleNamespace:
        return True
    hooks = ("__new__", "__reduce__", "__reduce_ex__", "__setstate__")
    is_plain = all(getattr(kind, name, None) is getattr(object, name, None) for name in hooks)
    is_special = module_of(kind).partition(".")[0] in ("shmvec", "threading", "typing")
    return is_plain and not is_special and base_of(kind) is object


def form_of(thing: Any) -> Arguments:
    """Return the arguments for `blank`. Objects with equal forms can take each other's content."""
    kind = type(thing)
    if kind is np.ndarray:
        return kind, thing.shape, thing.dtype, "F" if np.isfortran(thing) else "C"
    if kind is collections.deque:
        return kind, (), thing.maxlen
    if kind is np.random.Generator:
        return kind, type(thing.bit_generator)
    return (kind,)


def blank(kind: Any, *details: Any) -> object:
    """Return an empty object of the given form, for `write` to fill."""
    if kind is np.ndarray:
        return np.zeros(*details)
    if kind is np.random.Generator:
        return kind(details[0]())
    return kind(*details) if kind in (*_MAPPINGS, *_SEQUENCES, *GENERATORS) else kind.__new__(kind)


def read(thing: Any) -> Any:
    if type(thing) is CACHED:
        return caches.entries_of(thing)
    kind = base_of(type(thing))  # type: ignore[arg-type]
    if kind is np.ndarray:
        return tables.content_of(thing)
    if kind in _MAPPINGS:
        return list(kind.items(thing)), getattr(thing, "default_factory", None)
    if kind in (*_SEQUENCES, set):
        return list(kind.__iter__(thing))
    if kind is np.random.Generator:
        return thing.bit_generator.state
    if kind is np.random.RandomState:
        return thing.get_state(legacy=False)
    if kind is random.Random:
        return thing.getstate()
    if kind is types.CellType:
        return [] if thing == types.CellType() else [thing.cell_contents]
    return attributes_of(thing) if kind is object else tensors.read(thing)


def holds(thing: Any, content: Any) -> bool:
    """Return whether the object already has this content."""
    if isinstance(content, tables.Stored):
        return content.equals(thing)
    return thing == set(content) if type(thing) is set else alike(read(thing), content)


def write(thing: Any, content: Any) -> None:
    kind = base_of(type(thing))  # type: ignore[arg-type]
    if type(thing) is CACHED:
        caches.refill(thing, content)
    elif kind is np.ndarray:
        tables.fill(thing, content)
    elif kind in _MAPPINGS:
        kind.clear(thing)
        for name, item in content[0]:
            kind.__setitem__(thing, name, item)
        if kind is collections.defaultdict:
            thing.default_factory = content[1]
    elif kind in (*_SEQUENCES, set):
        kind.clear(thing)
        (kind.update if kind is set else kind.extend)(thing, content)
    elif kind is np.random.Generator:
        thing.bit_generator.state = content
    elif kind is np.random.RandomState:
        thing.set_state(content)
    elif kind is random.Random:
        thing.setstate(content)
    elif kind is types.CellType:
        for value in content:
            thing.cell_contents = value
    elif kind is object:
        for name in attributes_of(thing).keys() - content.keys():
            object.__delattr__(thing, name)
        set_attributes(thing, content)
    else:
        tensors.write(thing, content)


def alike(own: Any, saved: Any) -> bool:
    """Return whether `own` is as good as `saved`. When in doubt, False is the safe answer."""
    if own is saved or type(own) is not type(saved):
        return own is saved
    if isinstance(own, np.ndarray):
        return form_of(own) == form_of(saved) and own.tobytes() == saved.tobytes()
    if type(own) is dict:
        return alike(list(own.items()), list(saved.items()))
    if isinstance(own, list | tuple):
        return len(own) == len(saved) and all(map(alike, own, saved))
    if isinstance(own, types.FunctionType):
        return own.__code__ == saved.__code__ and not own.__closure__
    is_value = isinstance(own, int | float | complex | str | bytes | range | frozenset | np.generic)
    return is_value and bool(own == saved or (own != own and saved != saved))

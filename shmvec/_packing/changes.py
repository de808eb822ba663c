"""Noticing changes: to the process, and to the contents of modules."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import sys
import threading
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium
import numpy as np

from shmvec._packing import libraries
from shmvec._packing.generators import NUMPY, PYTHON
from shmvec._packing.reach import module_of
from shmvec._packing.registry import importing_module

_CONTAINERS = (list, dict, set, np.ndarray)
_DESCRIPTORS = (types.MemberDescriptorType, types.GetSetDescriptorType)


def process_state() -> dict[str, Any]:
    """Return the state that a process has only once, keyed by the words for it in messages.

    Empty values are left out, so that merely importing pygame or pyplot counts as no change.
    """
    pygame, pyplot, mujoco = map(sys.modules.get, ("pygame.display", "matplotlib.pyplot", "mujoco"))
    state = {
        "the working folder": os.stat(".")[1:3],
        "numpy's handling of errors": np.geterr(),
        "the bit generator of np.random": id(NUMPY._bit_generator),
        "the number of threads": sum(x.name != "tqdm_monitor" for x in threading.enumerate()),
        "pygame's display": pygame and pygame.get_surface(),
        "pyplot's figures": pyplot and pyplot.get_fignums(),
        "MuJoCo's control callback": mujoco and mujoco.get_mjcb_control(),
    }
    return {name: value for name, value in state.items() if value}


def shared_settings() -> dict[str, Any]:
    """Return what a factory may change in a library, provided that all of them change it alike."""
    return {
        # An env whose class has no `metadata` of its own writes into this one.
        "gymnasium.Env.metadata": repr(gymnasium.Env.metadata),
    }


def first_difference(before: dict[str, Any], after: dict[str, Any]) -> str | None:
    """Return the first key whose value differs between the two dicts, or None."""
    return next((name for name in {**before, **after} if before.get(name) != after.get(name)), None)


@contextlib.contextmanager
def watch_process() -> Iterator[list[str]]:
    """Yield a list, which is filled with what the block of code has done to the process."""
    changes: list[str] = []
    putenv, unsetenv = os.putenv, os.unsetenv

    def watcher(plain: Any, name: Any, *value: Any) -> None:
        # Packages set variables as they load, alike for every env, so those don't count.
        if importing_module() is None:
            changes.append(f"set the environment variable {os.fsdecode(name)}")
        plain(name, *value)

    before = process_state()
    os.putenv = functools.partial(watcher, putenv)
    os.unsetenv = functools.partial(watcher, unsetenv)
    try:
        yield changes
    finally:
        os.putenv, os.unsetenv = putenv, unsetenv
    if name := first_difference(before, process_state()):
        changes.append(f"changed {name}")


def _namespaces(modules: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the globals of each module, and the attributes of each class that it defines."""
    for name, module in modules.items():
        if isinstance(module, types.ModuleType):
            yield name, vars(module)
            for kind in list(vars(module).values()):
                if issubclass(type(kind), type) and kind.__module__ == name:
                    yield f"{name}.{kind.__qualname__}", vars(kind)


def _variables(modules: dict[str, Any]) -> Iterator[tuple[str, Any, str]]:
    """Yield the label, namespace and name of each variable of these modules and their classes."""
    for owner, namespace in _namespaces(modules):
        for name, value in list(namespace.items()):
            is_bookkeeping = name.startswith("__") and not isinstance(value, types.FunctionType)
            if not (is_bookkeeping or name == "_abc_impl" or isinstance(value, types.ModuleType)):
                yield f"{owner}.{name}", namespace, name


class Fingerprint:
    """A checksum of each variable of some modules. Copies with equal contents have equal sums."""

    def __init__(self, modules: dict[str, Any]) -> None:
        self.checksums: dict[str, Any] = {}
        self.size = 0
        """How many bytes the variables hold."""
        self.objects: dict[int, Any] = {}
        """The objects that the variables hold, keyed by id."""
        for label, namespace, name in _variables(modules):
            self._crc = 0
            try:
                _FingerprintPickler(self).dump(namespace[name])
                self.checksums[label] = self._crc
            except Exception:
                # A variable that can't be pickled counts as different from every other.
                self.checksums[label] = object()

    def write(self, data: Any) -> None:
        """Add to the current checksum. The pickler calls this, as it takes `self` for a file."""
        self.size += memoryview(data).nbytes
        self._crc = zlib.crc32(pickle.PickleBuffer(data).raw(), self._crc)


class _FingerprintPickler(pickle.Pickler):
    """Pickles a function as its file and line, which are the same in every copy of a module."""

    def __init__(self, fingerprint: Fingerprint) -> None:
        super().__init__(fingerprint, 5)
        self._objects = fingerprint.objects
        self._functions: set[int] = set()

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind in (str, int, float, tuple):
            return None
        if value is NUMPY or value is PYTHON:
            return kind.__name__
        self._objects[id(value)] = value
        if kind is types.FunctionType:
            place = value.__code__.co_filename, value.__code__.co_firstlineno
            if id(value) in self._functions or libraries.is_library(module_of(value)):
                return place
            self._functions.add(id(value))
            cells = [x.cell_contents for x in value.__closure__ or ()]
            return (*place, value.__defaults__, value.__kwdefaults__, value.__dict__, cells)
        if issubclass(kind, type | types.ModuleType):
            return getattr(value, "__qualname__", value.__name__)
        if kind is property:
            return value.fget, value.fset
        if kind is types.MappingProxyType:
            return dict(value)
        if isinstance(value, _DESCRIPTORS) or kind.__module__ in ("_thread", "typing"):
            return kind.__name__
        if hasattr(kind, "__get__"):  # A decorated function, such as a classmethod or a cache.
            return kind.__name__, getattr(value, "__wrapped__", getattr(value, "func", None))
        return None


class Snapshot:
    """Detects changes to one copy of some modules, far more quickly than a `Fingerprint` does."""

    def __init__(self, modules: dict[str, Any]) -> None:
        self._namespaces = [namespace for _, namespace in _namespaces(modules)]
        values = (namespace[name] for _, namespace, name in _variables(modules))
        self._containers = [x for x in values if isinstance(x, _CONTAINERS)]
        self._modules = modules
        self._fingerprint = Fingerprint(modules).checksums
        self._outline = self._take_outline()

    def _take_outline(self) -> Any:
        """Return the ids of all variables, and a pickle of those that are containers."""
        ids = [tuple(map(id, namespace.values())) for namespace in self._namespaces]
        return ids, _pickled(self._containers)

    def changed(self) -> str | None:
        """Return the name of a variable that has changed, if there is one."""
        if (outline := self._take_outline()) == self._outline:
            return None
        # Python itself also writes to modules and classes, so only a fingerprint can confirm it.
        self._outline = outline
        return first_difference(self._fingerprint, Fingerprint(self._modules).checksums)


def _pickled(values: Iterable[Any]) -> Any:
    try:
        return pickle.dumps(values)
    except Exception:
        return object()

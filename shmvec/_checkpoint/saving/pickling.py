"""Pickling an env's state. Where a plain pickle would silently lose something, this one raises.

An object that the env doesn't own is stored as a *persistent id*, which is one of these:

    a number                         a global generator, a layer, or a layer's emulator
    ("chunks", numbers)              long bytes, whose chunks are stored once for all envs
    ("code", key)                    a class, a function or a module's globals
    ("refilled", key, form)          an object in a global, whose content is saved separately
    ("opaque", key, pickle or None)  a library's object in a global
    (module, name)                   a class, in version 1
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import io
import pickle
import sys
import threading
import types
from collections.abc import Sequence
from typing import Any

import cloudpickle
import numpy as np
from gymnasium.spaces import Space, Text
from gymnasium.utils import EzPickle

from shmvec._checkpoint.saving import contents, views
from shmvec._checkpoint.saving.contents import attributes_of, set_attributes
from shmvec._checkpoint.saving.surroundings import Key, Surroundings, describe
from shmvec._isolation import libraries
from shmvec._memory import moved
from shmvec._memory.serial import is_handle

_CHUNK = 16384
_STATELESS = (type(threading.Lock()), type(threading.RLock()), io.TextIOWrapper)


def dump(value: Any, anchors: list[Any], around: Surroundings, owners: list[Any]) -> Pickler:
    """Pickle a value, and return the pickler, which holds the bytes and what it found.

    `anchors` are the objects that loading keeps in place. `owners` are the MuJoCo models and data
    known so far. If the pickle meets more of those, the value is pickled again with them included.
    """
    pickler = Pickler(anchors, around, owners)
    pickler.dump(value)
    if not pickler.views.strangers:
        return pickler
    met = {number: entry[1] for number, entry in pickler.memo.copy().items()}
    if len(all_owners := views.owners_among([*owners, *met.values()])) > len(owners):
        return dump(value, anchors, around, all_owners)
    for lender in pickler.views.strangers:
        if id(lender) in met:
            raise TypeError(f"an array is a view of a {type(lender).__name__}, as no copy would be")
    return pickler


def is_code(key: Key) -> bool:
    """Return whether the key names a class, a function or a module's globals."""
    return len(key) == 4


def _lies_outside(value: Any) -> bool:
    """Return whether the value's state is outside Python, as that of a file or a Box2D body is."""
    kind = type(value)
    is_file = isinstance(value, io.IOBase) and kind not in (io.BytesIO, io.StringIO)
    return is_file or is_handle(value) or contents.module_of(kind).startswith("Box2D")


def _is_stateless(value: Any) -> bool:
    if isinstance(value, contextvars.ContextVar):
        return value not in contextvars.copy_context()
    return isinstance(value, _STATELESS)


def _plain_pickle(value: Any) -> bytes | None:
    with contextlib.suppress(Exception):
        return None if _lies_outside(value) else pickle.dumps(value, 4)
    return None


def _have_equal_content(first: Any, second: Any) -> bool:
    """Compare pickles without back references, which depend on what Python happens to intern."""
    files = io.BytesIO(), io.BytesIO()
    try:
        for value, file in zip((first, second), files, strict=True):
            if isinstance(value, Space):
                repr(value)  # A Box stores the text of its bounds once it has been printed.
            pickler = pickle.Pickler(file, 4)
            pickler.fast = True
            pickler.dump(value)
    except Exception:  # One of them can't be pickled, or contains itself.
        return False
    return files[0].getvalue() == files[1].getvalue()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, anchors: list[Any], around: Surroundings, owners: list[Any]) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, 4)
        self.has_code = False
        self.has_set = False
        self.chunks: dict[bytes, int] = {}
        self.unsaved: list[str] = []
        """The globals that can't be pickled."""
        self._around = around
        self._owners = owners
        self._ids: dict[int, Any] = {id(x): position for position, x in enumerate(anchors)}
        self._views: views.Views | None = None

    @property
    def views(self) -> Any:
        if self._views is None:
            self._views = views.Views(self._owners)
        return self._views

    def persistent_id(self, value: Any) -> Any:
        if type(value) is bytes and len(value) > _CHUNK:
            pieces = (value[start : start + _CHUNK] for start in range(0, len(value), _CHUNK))
            return "chunks", [self.chunks.setdefault(x, len(self.chunks)) for x in pieces]
        if id(value) not in self._ids:
            if (key := self._around.keys.get(id(value))) is not None:
                self._ids[id(value)] = self._id_of(key, value)
            elif isinstance(value, set | frozenset) and len(value) > 1:
                self.has_set = True
        return self._ids.get(id(value))

    def _id_of(self, key: Key, value: Any) -> Any:
        if is_code(key):
            return "code", key
        if contents.can_refill(value):
            return "refilled", key, contents.form_of(value)
        pickled = _plain_pickle(value)
        if pickled is None and not _is_stateless(value):
            self.unsaved.append(describe(key))
        return "opaque", key, pickled

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        self.has_code |= kind is types.CodeType
        if _lies_outside(value):
            raise TypeError("its state lies outside Python")
        if kind is object:
            raise TypeError("it stands for itself, which no copy can")
        if kind is np.ndarray:
            return self.views.reduce_array(value) if value.base is not None else NotImplemented
        # EzPickle would run the constructor again, and lose the state.
        if isinstance(value, EzPickle):
            return object.__new__, (kind,), attributes_of(value), None, None, set_attributes
        if kind.__name__ == "MujocoRenderer":
            return object.__new__, (kind,), {**vars(value), "viewer": None, "_viewers": {}}
        if views.is_mujoco(value):
            return self.views.reduce_mujoco(value)
        if kind is Text:  # It samples from a list, so the order of its set doesn't matter.
            self._ids[id(value.character_set)] = None
        reduced = super().reducer_override(value)
        if kind is types.FunctionType and reduced is not NotImplemented:
            return self._with_own_globals(value, *reduced)
        return reduced

    def _with_own_globals(self, function: Any, make: Any, arguments: Any, *rest: Any) -> Any:
        """Make a loaded function use its module's globals, which cloudpickle would copy instead."""
        if id(function.__globals__) in self._around.keys:
            arguments = (arguments[0], function.__globals__, *arguments[2:])
            rest[0][1]["__globals__"] = {}
        return make, arguments, *rest


class StateUnpickler(moved.StoredFileUnpickler):
    """Unpickles an env's state without changing any existing object, so a trial load is safe."""

    def __init__(
        self, data: bytes, chunks: Sequence[bytes], anchors: list[Any], around: Surroundings
    ) -> None:
        super().__init__(data)
        self._chunks = chunks
        self._anchors = anchors
        self._around = around
        self._found: dict[Key, Any] = {}
        self._taken: set[int] = set()

    def persistent_load(self, pid: Any) -> Any:
        if isinstance(pid, int):
            return self._anchors[pid]
        if isinstance(pid[1], str):
            return self._class_of_version_1(*pid)
        if pid[0] == "chunks":
            return b"".join(self._chunks[number] for number in pid[1])
        sort, key, *details = pid
        if key not in self._found:
            self._found[key] = self._find(sort, key, *details)
            self._taken.add(id(self._found[key]))
        return self._found[key]

    def _find(self, sort: str, key: Key, detail: Any = None) -> Any:
        """Return this program's object for a key, or a new object if there is none that fits.

        Each existing object is used only once, so two objects that were distinct never become one.
        """
        own = self._around.things.get(key)
        is_free = own is not None and id(own) not in self._taken
        if sort == "refilled":
            return own if is_free and contents.form_of(own) == detail else contents.blank(*detail)
        if sort == "opaque" and detail is not None:
            saved = moved.unpickle(detail)
            is_equal = is_free and (_plain_pickle(own) == detail or _have_equal_content(own, saved))
            return own if is_equal else saved
        if own is None and key[0] == "globals":
            return vars(_module(key[1]))
        if own is None and (own := find_by_name(key) if is_code(key) else None) is None:
            raise pickle.UnpicklingError(
                f"the env knows no {key[2] if is_code(key) else describe(key)}"
            )
        return own

    def _class_of_version_1(self, module: str, name: str) -> Any:
        found = self._around.things.get(("class", module, name, 0))
        if found is None and (found := self._all_classes.get((module, name))) is None:
            raise pickle.UnpicklingError(f"the env knows no class {name}")
        return found

    @functools.cached_property
    def _all_classes(self) -> dict[tuple[str, str], type]:
        """All loaded classes, by module and name. Of two with one name, the later one is kept.

        The result is cached, because listing the classes takes milliseconds.
        """
        classes: list[type] = [object]
        for known in classes:
            heirs: list[type] = type.__subclasses__(known)
            classes += [x for x in heirs if x.__base__ is known]
        return {(str(vars(x).get("__module__")), x.__qualname__): x for x in classes}


def _module(name: str) -> types.ModuleType:
    __import__(name)
    return sys.modules[name]


def find_by_name(key: Key) -> Any:
    """Import and return the class or function that a key names, or return None."""
    _, module, name, _ = key
    with contextlib.suppress(ImportError, AttributeError):
        return functools.reduce(getattr, name.split("."), _module(module))
    return None


def spare_copy(kind: type) -> bytes | None:
    """Pickle a class by value if the loading program may be unable to import it."""
    if libraries.is_script(kind.__module__) or "<" in kind.__qualname__:
        with contextlib.suppress(Exception):
            return bytes(cloudpickle.dumps(kind, 4))
    return None

"""Warning the user that the script has changed a module, and that workers won't see the change.

A worker imports modules anew and doesn't run the script. So the trainer takes a digest of each
variable and function in the envs' modules, and the worker compares its own digests right after each
import, before a factory can change anything. A difference is ignored if it is gone once the envs
are built, or if the source code shows that the script didn't cause it (see blame.py).
"""

from __future__ import annotations

import enum
import itertools
import linecache
import numbers
import pathlib
import sys
import traceback
import types
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import gymnasium
import numpy as np

from shmvec._memory.serial import FORK_HINT
from shmvec._packing import libraries
from shmvec._protocol.messages import Digest, ScriptState
from shmvec._runners.blame import Blame
from shmvec._runners.importing import after_import

# These limit the time spent on one large variable. A change beyond the limits goes unnoticed.
_MAX_ITEMS = 1000
_MAX_DEPTH = 6
_MAX_ELEMENTS = 1 << 16
_SCALARS = (type(None), str, bytes, numbers.Number, np.generic, pathlib.PurePath, range)
# Every env uses these modules, so they are always checked. As in any library, the check looks only
# for functions that the user has patched in.
_BASICS = ("gymnasium.core", "gymnasium.spaces.", "gymnasium.utils.seeding", "gymnasium.wrappers.")
_ABSENT = Digest(0, frozenset(), is_code=False)


def capture(needed: Collection[str], words: Collection[str]) -> ScriptState:
    """Return the digests of those modules of the trainer that the envs may use.

    `needed` names the modules that the factories import, and `words` has the names in their code.
    """
    state = ScriptState()
    for name in {*needed, "numpy.random", *(x for x in list(sys.modules) if x.startswith(_BASICS))}:
        if libraries.is_library(name):
            patched = (x for x in _variables(sys.modules.get(name)) if _is_users_function(x[1]))
            if found := {label: _digest(value) for label, value in patched}:
                state.digests[name] = found
    for name, module in _modules_of_envs(needed, words).items():
        state.digests[name] = {label: _digest(value) for label, value in _variables(module)}
    for name, module in list(sys.modules.items()):  # The script may have used any of its files.
        if libraries.is_library(name) or libraries.is_script(name):
            continue
        if name in state.digests or libraries.is_users_file(module):
            state.files[name] = str(getattr(module, "__dict__", {}).get("__file__"))
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    files = {x.f_code.co_filename for x in callers if _is_users_module(x.f_globals.get("__name__"))}
    state.sources = ["".join(linecache.getlines(file)) for file in files]
    return state


def _modules_of_envs(needed: Collection[str], words: Collection[str]) -> dict[str, Any]:
    """Add to the `needed` modules those that the envs' code names, as it may import them later.

    Whatever such a module has imported counts too. The rest of a large project is left alone.
    """
    packages = set(map(libraries.package_of, needed))
    loaded = dict(sys.modules)
    names = [x for x in loaded if x in needed or x in words or x.rpartition(".")[2] in words]
    found: dict[str, Any] = {}
    for name in names:  # The list grows.
        module = loaded.get(name)
        if name in found or libraries.is_library(name) or libraries.is_script(name):
            continue
        if libraries.package_of(name) in packages or libraries.is_users_file(module):
            found[name] = module
            names += filter(None, map(_module_name_of, _imported_by(module)))
    return found


def _imported_by(module: Any) -> list[Any]:
    """A package also holds each submodule that anyone has imported, so those are left out."""
    if not issubclass(type(module), types.ModuleType):
        return []
    namespace = object.__getattribute__(module, "__dict__")
    prefix = f"{namespace.get('__name__')}."
    return [x for key, x in list(namespace.items()) if sys.modules.get(f"{prefix}{key}") is not x]


def _module_name_of(value: Any) -> str | None:
    """Return the name of a module, or of the module that defines a function or class."""
    if issubclass(type(value), types.ModuleType):
        return str(object.__getattribute__(value, "__dict__").get("__name__"))
    return str(value.__module__) if issubclass(type(value), type | types.FunctionType) else None


class PatchCheck:
    """Compares each module with the trainer's digests, as the worker imports it.

    It must be created before the worker imports any of the envs' own modules.
    """

    def __init__(self, trainer: ScriptState) -> None:
        self._trainer = trainer
        self._unseen = set(trainer.digests)
        # For each module name: the module, and the labels of its variables that differ.
        self._suspects: dict[str, tuple[Any, set[str]]] = {}
        for name in self._unseen & sys.modules.keys():
            self._compare(sys.modules[name])
        after_import(self._unseen, self._compare)

    def _compare(self, module: Any) -> None:
        self._drop_what_agrees()  # One module's import may have finished setting up another.
        if (name := module.__name__) in self._unseen:
            self._unseen.remove(name)
            theirs = self._trainer.digests[name]
            if labels := self._differences(module, theirs.keys()):
                self._suspects[name] = module, set(labels)

    def _differences(self, module: Any, labels: Collection[str]) -> dict[str, Digest]:
        """Return the worker's digests of those variables that differ from the trainer's."""
        theirs = self._trainer.digests[module.__name__]
        ours = {label: _digest(value) for label, value in _variables(module) if label in labels}
        return {x: own for x in labels if (own := ours.get(x, _ABSENT)) != theirs[x]}

    def _drop_what_agrees(self) -> None:
        for name, (module, labels) in list(self._suspects.items()):
            labels.intersection_update(self._differences(module, labels))
            if not labels:
                del self._suspects[name]

    @property
    def has_suspects(self) -> bool:
        return bool(self._suspects)

    def notices(self) -> dict[str, str]:
        """Return a warning about the modules that have been imported since the last call."""
        if not self._suspects:
            return {}
        suspects, self._suspects = self._suspects, {}
        blame = Blame(self._trainer, imported=self._trainer.digests.keys() - self._unseen)
        changed = sorted(
            f"{name}.{label}"
            for name, (module, labels) in suspects.items()
            for label, own in self._differences(module, labels).items()
            if blame.was_changed_by_script(name, label, own, is_new=own is _ABSENT)
        )
        if not changed:
            return {}
        listed = ", ".join(changed[:5]) + (f" and {len(changed) - 5} more" if changed[5:] else "")
        return {
            "patches": (
                f"your script has changed {listed}, but workers import modules anew and don't run "
                "the script, so the envs don't see that. Make the change in the factory. Or else "
                f"{FORK_HINT}"
            )
        }


def _variables(module: Any) -> Iterator[tuple[str, Any]]:
    """Yield a module's globals, and the attributes of the classes that it defines."""
    if not issubclass(type(module), types.ModuleType):
        return
    namespace = object.__getattribute__(module, "__dict__")  # This avoids triggering a lazy import.
    for name, value in list(namespace.items()):
        if _is_compared(name, value):
            yield name, value
        if issubclass(type(value), type) and value.__module__ == namespace.get("__name__"):
            attributes = list(vars(value).items())
            yield from ((f"{name}.{k}", x) for k, x in attributes if _is_compared(k, x))


def _is_compared(name: Any, value: Any) -> bool:
    if type(name) is not str or issubclass(type(value), types.ModuleType):
        return False
    if value is gymnasium.registry:  # A worker gets the trainer's specs in a registry of its own.
        return False
    return not name.startswith("__") or type(value) is types.FunctionType


def _is_users_module(module: Any) -> bool:
    if type(module) is not str or libraries.is_library(module):
        return False
    return libraries.is_script(module) or libraries.is_users_file(sys.modules.get(module))


def _is_users_function(value: Any) -> bool:
    """Whether this is a function that the user wrote, whatever `functools.wraps` has called it."""
    value = _unbound(value)
    return type(value) is types.FunctionType and _is_users_module(value.__globals__.get("__name__"))


def _unbound(value: Any) -> Any:
    if type(value) in (staticmethod, classmethod, types.MethodType):
        return value.__func__
    return value.fget if type(value) is property else value


def _digest(value: Any) -> Digest:
    value = _unbound(value)
    writer = _StableText()
    try:
        items = writer.items(value, 0)
        text = writer.join(value, items)
    except Exception:  # Another thread may be changing the value.
        items, text = None, ""
    checksums = None if items is None else frozenset(map(_checksum, items))
    return Digest(_checksum(text), checksums, is_code=type(value) is types.FunctionType)


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


class _StableText:
    """Writes a value as text that is the same in every process.

    A value that is neither plain data nor a container is written as the name of its type.
    """

    def __init__(self) -> None:
        self._room = _MAX_ITEMS

    def items(self, value: Any, depth: int) -> list[str] | None:
        """Describe each item of a container, or each attribute of an object that holds settings."""
        kind = type(value)
        if depth > _MAX_DEPTH or issubclass(kind, type | enum.Enum | types.ModuleType):
            return None
        # A set's order varies between processes, so describe either all of its items or none.
        if issubclass(kind, set | frozenset):
            plain = (x for x in value if type(x) in (str, int, float, bytes))
            return list(map(repr, plain)) if len(value) <= _MAX_ITEMS else None
        if issubclass(kind, dict):
            value = dict.items(value)
        elif not issubclass(kind, list | tuple):
            is_record = kind.__name__.endswith("Namespace") or not libraries.is_library(
                str(kind.__module__)
            )
            if not (is_record and kind.__dictoffset__):
                return None
            value = object.__getattribute__(value, "__dict__").items()
        taken = list(itertools.islice(value, max(self._room, 0)))
        self._room -= len(taken)
        return [self.join(item, self.items(item, depth + 1)) for item in taken]

    def join(self, value: Any, items: list[str] | None) -> str:
        """Return the text for a value, given what `items` returned for it."""
        kind = type(value)
        if items is not None:
            return f"[{','.join(items if issubclass(kind, list | tuple) else sorted(items))}]"
        if kind is types.FunctionType:
            code, given = value.__code__, [value.__defaults__, value.__kwdefaults__]
            defaults = self.join(given, self.items(given, _MAX_DEPTH - 2)) if any(given) else ""
            return f"{value.__globals__.get('__name__')} {code.co_firstlineno} {defaults}"
        if issubclass(kind, type):
            return f"{value.__module__}.{value.__qualname__}"
        if issubclass(kind, enum.Enum):
            return str(value._name_)
        if issubclass(kind, _SCALARS):
            return repr(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            return f"{value.dtype} {value.shape} {zlib.crc32(value.flat[:_MAX_ELEMENTS].tobytes())}"
        if kind.__module__.startswith("gymnasium.spaces."):
            return repr(value)
        return kind.__name__

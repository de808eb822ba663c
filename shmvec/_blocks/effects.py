"""Noticing when a user's call changes an env, because spares and rebuilt envs miss that call.

The call can't simply be repeated, as it may also write a file or send a message. Instead, a warning
names the call when another copy of the env takes over without it.
"""

from __future__ import annotations

import collections
import functools
import itertools
import pickle
import types
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmvec._blocks import calls

_READERS = ("render", "action_masks", "compute_reward")
"""Methods that libraries call all the time. Their changes, such as opening a window, don't matter.
"""
_READING_WORDS = ("get", "is", "has", "compute", "read", "render")
_VALUES = (type(None), bool, int, str, bytes)
_CODE = (type, types.ModuleType, types.FunctionType)
_MAX_OBJECTS = 2000
_MAX_ITEMS = 200
_MAX_ARRAY_BYTES = 1 << 20
_MAX_MODEL_BYTES = 1 << 26


class CallWatch:
    """Runs one env's calls that aren't kept, and collects the names of those that change the env.

    A change may be invisible from here, for instance in a simulator's server. So a call counts as a
    change if it takes arguments or returns nothing, unless its name starts with a word such as
    "get". Any call also counts if the env's attributes differ afterwards.
    """

    def __init__(self) -> None:
        self.changers: set[str] = set()
        self._counts: collections.Counter[str] = collections.Counter()

    def call(self, env: Any, function: Any, arguments: Sequence[Any]) -> Any:
        name, has_arguments = _describe(env, function, arguments)
        if name is None or name in self.changers:
            return function(env, *arguments)
        self._counts[name] += 1
        # A call that comes with every step is examined less and less often, to keep it quick.
        is_examined = self._counts[name].bit_count() == 1
        before = _fingerprint(env) if is_examined else None
        result = function(env, *arguments)
        says_it_reads = name.lstrip("_").partition("_")[0] in _READING_WORDS
        is_command = (has_arguments or result is None) and not says_it_reads
        if is_command or (is_examined and _fingerprint(env) != before):
            self.changers.add(name)
        return result


def _describe(env: Any, function: Any, arguments: Sequence[Any]) -> tuple[str | None, bool]:
    """Return the call's name, or None if it only reads, and whether the user gave it arguments."""
    if function is calls.apply:
        applied, *items = arguments
        has_arguments = bool(items) or isinstance(applied, functools.partial)
        while isinstance(applied, functools.partial):
            applied = applied.func
        return getattr(applied, "__name__", type(applied).__name__), has_arguments
    if function not in (calls.method, calls.call_or_get) or arguments[0] in _READERS:
        return None, False
    name, args, kwargs = arguments
    if function is calls.call_or_get and not _is_method(env, name):
        return None, False
    return name, bool(args or kwargs)


def _is_method(env: Any, name: str) -> bool:
    """Return whether the attribute is callable, without running it if it is a property."""
    if hasattr(env, "parallel_env"):
        owners = [env.parallel_env, getattr(env.parallel_env, "unwrapped", None)]
    else:
        owners = list(calls.layers(env))
    for owner in owners:
        if name in (attributes := getattr(owner, "__dict__", {})):
            return callable(attributes[name])
        if hasattr(type(owner), name):
            return callable(getattr(type(owner), name))
    return True  # It may come from `__getattr__`.


def _fingerprint(env: Any) -> list[Any]:
    """Return a bounded summary of the env's attributes, to compare with a later summary."""
    queue, seen = list(calls.layers(env)), set()
    found: list[Any] = []
    for value in itertools.islice(queue, _MAX_OBJECTS):
        kind = type(value)
        if kind in _VALUES:
            found.append(value)
        elif issubclass(kind, float | np.generic):
            found.append(repr(value))  # As a number, NaN would differ from itself.
        elif kind is np.ndarray and value.nbytes <= _MAX_ARRAY_BYTES:
            found.append(zlib.crc32(value.tobytes()))
        elif kind.__name__ == "MjModel" and id(value) not in seen:  # It has no `__dict__`.
            seen.add(id(value))
            found.append(value.nbuffer <= _MAX_MODEL_BYTES and zlib.crc32(pickle.dumps(value)))
        elif id(value) not in seen:
            seen.add(id(value))
            children = _children(value)
            found.append((id(value), len(children)))
            queue += itertools.islice(children, _MAX_ITEMS)
    return found


def _children(value: Any) -> Any:
    kind = type(value)
    if issubclass(kind, dict):
        return dict.values(value)
    if kind in (list, tuple, set, collections.deque):
        return value
    if issubclass(kind, _CODE) or not kind.__dictoffset__:
        return ()
    try:
        return vars(value).values()
    except Exception:  # A proxy may compute its `__dict__`, and fail.
        return ()


def missed_by_spares(name: str) -> dict[str, str]:
    """Return the warning, keyed by its topic, that a call did not reach an env's spares."""
    return _notice(name, "reached only the copy that is playing, and not its spares")


def lost_in_restart(name: str, index: int) -> dict[str, str]:
    return _notice(name, f"was not repeated when env {index} was built again")


def _notice(name: str, what_happened: str) -> dict[str, str]:
    text = (
        f"the call of {name} {what_happened}, so later episodes lack whatever it changed. Use "
        "set_attr or apply(..., keep=True) for a change that has to last."
    )
    return {f"call of {name}": text}

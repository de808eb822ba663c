"""Watching a factory for changes to its process. What it calls is its own affair."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import random
import sys
import traceback
import types
import zlib
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from shmvec._blocks.packing import bytecode, trust
from shmvec._blocks.packing.bytecode import Root


@contextlib.contextmanager
def watch_factory(factory: Any) -> Iterator[list[str]]:
    """The list is filled at the end, with what the factory did."""
    changes: list[str] = []
    before = _process_state(factory)
    with _watch_variables(changes):
        yield changes
    after = _process_state(factory)
    changes += [f"changed {what}" for what in before if before[what] != after.get(what)]


def is_importing() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_name == "_load_unlocked" for frame, _ in frames)


@contextlib.contextmanager
def _watch_variables(changes: list[str]) -> Iterator[None]:
    """Packages set some as they load, alike for every env, so comparing wouldn't do."""
    putenv, unsetenv = os.putenv, os.unsetenv

    def watcher(plain: Any, name: Any, *value: Any) -> None:
        if not is_importing():
            changes.append(f"set the environment variable {os.fsdecode(name)}")
        plain(name, *value)

    os.putenv = functools.partial(watcher, putenv)
    os.unsetenv = functools.partial(watcher, unsetenv)
    try:
        yield
    finally:
        os.putenv, os.unsetenv = putenv, unsetenv


def _process_state(factory: Any) -> dict[str, Any]:
    state: dict[str, Any] = {
        "the working folder": os.stat(".")[1:3],
        "the global generator of np.random": _checksum(np.random.get_state(legacy=False)),
        "the global generator of random": random.getstate(),
    }
    if torch := sys.modules.get("torch"):
        state["the global generator of torch"] = torch.get_rng_state().numpy().tobytes()
    for name, value in _variables(factory, "what it was given", set()):
        state[name] = state.get(name), _checksum(value)
    return state


def _variables(thing: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The data that the user's part of a factory can reach."""
    if id(thing) in seen or isinstance(thing, types.ModuleType | gymnasium.Space):
        return
    if not callable(thing):
        yield name, thing
    seen.add(id(thing))
    parts: list[tuple[str, Any]] = []
    if not callable(thing):  # It may be a table of factories.
        items = thing.values() if isinstance(thing, dict) else thing
        is_table = isinstance(thing, dict | list | tuple) and len(thing) < 256
        parts = [(name, x) for x in items if callable(x) or type(x) is tuple] if is_table else []
    elif isinstance(thing, functools.partial):
        parts = [(name, x) for x in (thing.func, *thing.args, *thing.keywords.values())]
    elif isinstance(thing, types.MethodType):
        parts = [(name, thing.__func__), (name, thing.__self__)]
    elif isinstance(thing, types.FunctionType):
        parts = _named_by(thing)
    elif not isinstance(thing, type):
        parts = list(getattr(thing, "__dict__", {}).items())
    elif not _is_library(thing):
        data = {k: x for k, x in vars(thing).items() if not callable(x) and k[:2] != "__"}
        parts = [(f"{thing.__name__}.{k}", x) for k, x in data.items()]
    for own_name, part in parts:
        yield from _variables(part, own_name, seen)


def _is_library(thing: Any) -> bool:
    name = trust.name_of(thing)
    return trust.is_library(name) or trust.is_within(name, ("stable_baselines3", "shmvec"))


def _named_by(function: types.FunctionType) -> list[tuple[str, Any]]:
    if _is_library(function):
        values = (bytecode.cell_value(cell) for cell in function.__closure__ or ())
        return [("", value) for value in values if callable(value)]
    named = [(f"a default of {function.__name__}()", x) for x in bytecode.defaults_of(function)]
    for use in bytecode.uses(function.__code__):
        if use.root in (Root.GLOBAL, Root.CELL):
            value, name, _ = bytecode.resolve(function, use)
            if not ("." in name and trust.is_library(name)):
                named.append((name, value))
            if use.stores:
                named.append((f"{name}.{use.stores}", getattr(value, use.stores, None)))
    return named


def _checksum(value: Any) -> Any:
    buffers: list[pickle.PickleBuffer] = []
    try:
        data = pickle.dumps(value, 5, buffer_callback=buffers.append)
    except Exception:
        return id(value), repr(value)
    return [zlib.crc32(data), *(zlib.crc32(buffer.raw()) for buffer in buffers)]

"""All the objects of a training or of an env, each split into *slots* such as its attributes."""

from __future__ import annotations

import argparse
import collections
import contextlib
import csv
import gc
import io
import itertools
import logging
import os
import sqlite3
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from shmvec._foreign import monitor
from shmvec._foreign.torch import GRADIENT_HOOKS
from shmvec._isolation import code
from shmvec._isolation.survey import HANDLES
from shmvec._saving import contents, logs, tensors, views
from shmvec._saving.pickling import LOCKS
from shmvec._saving.surroundings import (
    ATOMS,
    BY_VALUE,
    CODE,
    Key,
    Sort,
    Surroundings,
    captured_by,
    children_of,
    describe,
    is_class_variable,
    is_code,
)
from shmvec._types import CACHED, Array

Slot = tuple[str, Any]
"""It is "." with an attribute's name, "[" with a dict's key, or one of the following two."""
Place = tuple[Key, Slot]
WHOLE = "*", "content"
ORDER = "*", "order of keys"

CSV_WRITER = type(csv.writer(io.StringIO()))
# An object of these packages is made of its attributes, even if one of them is a file or a lock.
_TRANSPARENT = (
    *("builtins", "collections", "csv", "types", "numpy.random", "random", "queue"),
    *("gymnasium", "stable_baselines3", "sb3_contrib", "shmvec"),
    *("torch.nn", "torch.optim", "torch.distributions"),
)
_RESOURCES = (*HANDLES, *LOCKS, sqlite3.Connection, CSV_WRITER, logging.Handler)
_CONTAINERS = list, tuple, dict, set, collections.deque, types.MethodType
_MOST_LOOKS = 2000


class Inventory(Surroundings):
    """All that can be reached from some named objects, through their data and their code."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        super().__init__()
        for name, root in roots.items():  # A root keeps its name, even if another leads to it.
            if not isinstance(root, CODE) and (sort := self.sort_of(root)) is not Sort.VALUE:
                self._register((name,), root, sort)
        self.search((((name,), root) for name, root in roots.items()), names_functions=True)

    # A training has its own answers to these.

    def is_left_out(self, thing: object, name: str) -> bool:
        """Whether this attribute is neither searched nor saved."""
        return False

    def part_in_use(self, array: Array) -> Array:
        return array

    def stays_behind(self, new: object) -> bool:
        """Whether an object that is not in the inventory is left for each program to make."""
        return self.is_resource(new)

    # Searching.

    def sort_of(self, value: Any) -> Sort:
        kind, module = type(value), contents.module_of(type(value))
        if kind is np.ndarray:
            return Sort.OPEN if views.owns_its_memory(value) else Sort.VALUE
        if isinstance(value, np.memmap | logging.Logger) or self.is_resource(value):
            return Sort.KEPT
        if isinstance(value, (*BY_VALUE, os.PathLike)):
            return Sort.VALUE
        if kind.__name__ == "MjModel" or tensors.is_tensor(value):
            return Sort.OPEN
        base = contents.base_of(kind)  # type: ignore[arg-type]
        if base is None or base.__name__ == "Tensor" or module == "typing":
            return Sort.OPAQUE
        if self.is_transparent(kind) or contents.can_refill(value) or module.startswith("torch"):
            return Sort.OPEN
        return Sort.BY_STATE if _has_state(value) else Sort.OPAQUE

    def is_transparent(self, kind: type) -> bool:
        module = contents.module_of(kind)
        is_container = issubclass(kind, (*BY_VALUE, *CODE)) or kind is argparse.Namespace
        return is_container or self.is_own(module) or module.startswith(_TRANSPARENT)

    def is_resource(self, value: object) -> bool:
        """Whether it belongs to the process, as a file does, or is a library's object around one.

        That covers progress bars, and the clients of databases and logging services.
        """
        queue, seen = [value], set()
        for each in itertools.islice(queue, _MOST_LOOKS):
            is_file = isinstance(each, io.IOBase) and type(each) not in (io.BytesIO, io.StringIO)
            if is_file or isinstance(each, _RESOURCES):
                return True
            is_container = each is not value and isinstance(each, _CONTAINERS)
            if id(each) not in seen and (is_container or not self.is_transparent(type(each))):
                seen.add(id(each))
                held = itertools.islice(children_of(each, is_open=False), _MOST_LOOKS)
                queue += (x for _, x in held if type(x) not in ATOMS)
        return False

    def _visit(self, key: Key | None, value: object) -> None:
        super()._visit(key, value)
        if key is None:
            return
        if type(value) is CSV_WRITER:
            self._queue.append(((key, ".file"), file_of(value)))
        if type(value) is types.BuiltinFunctionType:  # It may be a list's `append`.
            self._queue.append(((key, ".__self__"), value.__self__))
        if type(value) is types.FunctionType and (value.__closure__ or "<" in value.__qualname__):
            self._register(key, value, Sort.KEPT)
            if code.module_of(value).startswith(("stable_baselines3.", "gymnasium.")):
                self._queue.extend(((key, n), x) for n, x in enumerate(captured_by(value)))

    def _children(self, value: object, sort: Sort) -> Iterator[tuple[object, object]]:
        if sort in (Sort.OPAQUE, Sort.BY_STATE):
            return iter(())
        children = super()._children(value, sort)
        if isinstance(value, np.ndarray):  # Only its base, as it may hold millions of objects.
            return itertools.islice(children, type(value.base) is np.ndarray)
        return (x for x in children if not self.is_left_out(value, str(x[0]).removeprefix(".")))

    # Slots.

    def slots_of(self, key: Key) -> dict[Slot, Any]:
        thing, sort = self.things[key], self.sorts[key]
        if sort is Sort.BY_STATE:
            return {WHOLE: thing.__reduce_ex__(4)[2]}
        if sort is not Sort.OPEN:
            return self._variables_of(key) if is_code(key) else {}
        if type(thing) in (np.ndarray, CACHED):
            return {WHOLE: contents.read(self.part_in_use(thing))}
        if type(thing) is types.CellType:
            return {(".", "cell_contents"): thing.cell_contents} if code.is_filled(thing) else {}
        if views.is_mujoco(thing):
            return {WHOLE: views.numbers_of(thing)}
        attributes = contents.attributes_of(thing)
        if tensors.is_tensor(thing) and thing.is_leaf:
            attributes |= {"requires_grad": thing.requires_grad, "grad": thing.grad}
            attributes |= {GRADIENT_HOOKS: getattr(thing, GRADIENT_HOOKS)}
        slots = {(".", k): x for k, x in attributes.items() if not self.is_left_out(thing, k)}
        if isinstance(thing, dict) and all(type(x) in (str, int) for x in dict.keys(thing)):
            items = {("[", k): x for k, x in list(dict.items(thing))}
            return {**slots, **items, ORDER: tuple(thing)}
        is_bare = contents.base_of(type(thing)) is object  # type: ignore[arg-type]
        return slots if is_bare else {WHOLE: contents.read(thing), **slots}

    def _variables_of(self, key: Key) -> dict[Slot, object]:
        holder = self.things[key]
        if isinstance(holder, type):
            return {(".", k): x for k, x in vars(holder).items() if is_class_variable(holder, k)}
        if isinstance(holder, dict):
            return {("[", k): holder[k] for own, k in self.variables if own == key and k in holder}
        return {(".", k): x for k, x in vars(holder).items() if not k.startswith("__")}

    def put(self, key: Key, slot: Slot, value: Any) -> None:
        """Set a slot, or remove it if the value is `MISSING`."""
        thing, (how, name) = self.things[key], slot
        if how == "*" and value is code.MISSING:  # A dict has gained or lost keys of other types.
            contents.write(thing, ([], getattr(thing, "default_factory", None)))
        elif slot == WHOLE and self.sorts[key] is Sort.BY_STATE:
            thing.__setstate__(value)
        elif slot == WHOLE:
            (views.set_numbers if views.is_mujoco(thing) else contents.write)(thing, value)
        elif slot == ORDER:
            items = {k: thing[k] for k in value if k in thing} | dict(dict.items(thing))
            contents.write(thing, (items.items(), getattr(thing, "default_factory", None)))
        elif how == "[":
            base = contents.base_of(type(thing))  # type: ignore[arg-type]
            base.__setitem__(thing, name, value)
            if value is code.MISSING:
                base.__delitem__(thing, name)
        else:
            base = type if isinstance(thing, type) else object
            base.__setattr__(thing, name, value)
            if value is code.MISSING:
                base.__delattr__(thing, name)

    # Log files.

    def read_logs(self) -> dict[Key, object]:
        """The times in a Monitor's file count from its `t_start`, so that goes with the files."""
        things = self.things.items()
        starts = {key: getattr(x, monitor.START) for key, x in things if self._is_monitor(key)}
        return starts | {key: logs.read(x) for key, x in things if logs.is_log(x)}

    def write_logs(self, saved: dict[Key, Any]) -> None:
        for key, log in saved.items():
            if logs.is_log(self.things.get(own := self.resolve(key))):
                logs.write(self.things[own], log)
            elif self._is_monitor(own):
                setattr(self.things[own], monitor.START, log)

    def _is_monitor(self, key: Key) -> bool:
        is_open = self.sorts.get(key) is Sort.OPEN
        return is_open and contents.attributes_of(self.things[key]).keys() >= monitor.OF_THE_FILE


def file_of(csv_writer: object) -> Any:
    methods = (x for x in gc.get_referents(csv_writer) if type(x) is types.BuiltinFunctionType)
    return next((x.__self__ for x in methods), None)


def _has_state(value: object) -> bool:
    with contextlib.suppress(Exception):
        return hasattr(type(value), "__setstate__") and bool(value.__reduce_ex__(4)[2])
    return False


def name_of(key: Key, slot: Slot) -> str:
    """Return a slot's path for a message."""
    how, name = slot
    if how == "*" or name == "cell_contents":
        return describe(key)
    return describe((key, f".{name}" if how == "." else name))

"""Saving only what has changed since some moment, and making those changes in another program.

A `Start` notes a *mark* of each slot: its value if that is a number or a text, and otherwise a key
or a hash. A slot whose mark stays the same isn't saved, so it keeps what the loading program has
put there.
"""

from __future__ import annotations

import csv
import dataclasses
import functools
import gc
import hashlib
import os
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from shmvec import _os
from shmvec._isolation import code, libraries
from shmvec._saving import logs, pickling, tables, tensors
from shmvec._saving.inventory import CSV_WRITER, ORDER, WHOLE, Inventory, Slot, file_of, name_of
from shmvec._saving.surroundings import ATOMS, CODE, Key, Sort, describe, is_code
from shmvec._types import Namespace
from shmvec.errors import CheckpointError, SerializationError
from shmvec.stored import stored

if TYPE_CHECKING:
    from torch import Tensor

Marks = dict[tuple[Key, Slot], Any]
_LONGEST_SETTING = 64
_CLOCKS = time.time, time.time_ns, time.monotonic, time.perf_counter
_FIRST_READINGS = [clock() for clock in _CLOCKS]


def marks_of(inventory: Inventory) -> Marks:
    marks = {}
    for key, thing in inventory.things.items():
        for slot, value in inventory.slots_of(key).items():
            if slot == WHOLE and isinstance(thing, set):  # Its order may differ in each run.
                value = sorted(repr(mark_of(inventory, x)) for x in value)
            marks[key, slot] = value if slot == ORDER else mark_of(inventory, value)
    return marks


def mark_of(inventory: Inventory, value: Any) -> object:
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if type(value) in ATOMS:
        return value if value == value else ("NaN",)
    key = inventory.keys.get(id(value))
    if key is not None and inventory.sorts[key] is not Sort.OPAQUE:
        return "object", key
    is_short = type(value) in (list, tuple) and 0 < len(value) <= _LONGEST_SETTING
    if is_short and all(type(x) is not list and is_setting(x) for x in value):
        return list(value)
    pickler = _Pickler(inventory, {}, [])
    try:
        pickler.dump(value)
    except Exception:
        return "unknown", _identity_of(value)
    return "data", hashlib.sha256(b"".join([pickler.file.getvalue(), *pickler.pieces])).digest()


def _identity_of(value: Any) -> object:
    return list(map(_identity_of, value)) if type(value) in (list, tuple) else id(value)


def differing(first: Marks, second: Marks) -> Iterator[tuple[Key, Slot]]:
    for place in {**first, **second}:
        one, other = first.get(place, ...), second.get(place, ...)
        if type(one) is not type(other) or one != other:
            yield place


def is_setting(mark: Any) -> bool:
    """Whether a mark is a number, a text or a list of those, but no path or reading of a clock."""
    if type(mark) is list:
        return all(map(is_setting, mark))
    if type(mark) is str:
        return os.sep not in mark
    if type(mark) not in (bool, int, float):
        return False
    spans = zip(_FIRST_READINGS, _CLOCKS, strict=True)
    return not any(max(first - 3600, first / 2) <= mark <= clock() for first, clock in spans)


def settings_in(marks: Marks) -> Marks:
    """Return the marks that are settings. A slot that holds a list has the mark of its content."""
    lists = {("object", key): x for (key, slot), x in marks.items() if slot == WHOLE}
    found = {
        place: lists.get(mark) if type(mark) is tuple and mark[:1] == ("object",) else mark
        for place, mark in marks.items()
    }
    return {place: mark for place, mark in found.items() if is_setting(mark)}


def other_setting(name: str, first: object, own: object) -> CheckpointError:
    cause = f"{name} began at {first!r} and training has changed it, but now it begins at {own!r}"
    return CheckpointError(cause, cause=cause)


@dataclasses.dataclass
class Changes:
    """What `Start.open` has read, and has yet to apply."""

    steps: list[Callable[[], None]]
    extra: Namespace
    other_data: list[str]
    """The arrays that training has left alone, and that differ from those of the saving program."""

    def apply(self) -> None:
        for step in self.steps:
            step()


class Start:
    """What the objects of an inventory held when this was made."""

    def __init__(
        self, inventory: Inventory, always_saved: Iterable[object], earlier: Start | None
    ) -> None:
        """The content of the objects in `always_saved` counts as changed.

        What has changed since the `earlier` start is no setting of the script's.
        """
        self.inventory = inventory
        self._marks = marks_of(inventory)
        for thing in always_saved:
            self._marks.pop((inventory.keys.get(id(thing), ()), WHOLE), None)
        self._settings: Marks = {
            place: mark
            for place, mark in settings_in(self._marks).items()
            if earlier is None or earlier._settings.get(place) == mark
        }
        self._forms = {key: _form_of(thing) for key, thing in inventory.things.items()}
        self._positions = self._positions_now()

    def _positions_now(self) -> dict[Key, object]:
        """An iterator may have no pickle, but its memory and its variables show any move."""
        positions: dict[Key, object] = {}
        for key, thing in self.inventory.things.items():
            is_iterator = self.inventory.sorts[key] is Sort.OPAQUE and isinstance(thing, Iterator)
            if is_iterator and pickling.plain_pickle(thing) is None:
                frame = getattr(thing, "gi_frame", None)
                held = (x for x in gc.get_referents(thing, frame) if _is_data(x))
                memory = _os.memory_at(id(thing), type(thing).__basicsize__)
                marks = [mark_of(self.inventory, x) for x in held]
                positions[key] = (
                    bytes(memory[object.__basicsize__ :]),
                    frame and frame.f_lasti,
                    marks,
                )
        return positions

    def save(self, extra: Namespace) -> tuple[Namespace, tables.Chunks]:
        """Return the changes with `extra` in one pickle, and the chunks of their large arrays.

        Raises:
            SerializationError: It names what has changed and can't be saved.
        """
        inventory, first = self.inventory, self._marks
        for key, position in self._positions_now().items():
            if position != self._positions.get(key):
                kind = type(inventory.things[key]).__name__
                raise SerializationError(f"{describe(key)} is a {kind}, and has moved on")
        owners = {
            tensors.memory_of(x): x for x in inventory.things.values() if tensors.is_tensor(x)
        }
        make = functools.partial(_Pickler, inventory, owners)
        slots_of = functools.cache(inventory.slots_of)
        changed = dict.fromkeys(differing(first, marks_of(inventory)))
        values = {x: slots_of(x[0])[x[1]] for x in changed if x[1] in slots_of(x[0])}
        removed = [x for x in changed if x not in values]
        values = {x: value for x, value in values.items() if not _is_lost(inventory, value)}
        refilled_sets = [x for key, _ in changed if type(x := inventory.things[key]) is set]
        dump = functools.partial(pickling.dump, make=make, owners=[])
        try:
            pickler = dump((removed, values, extra, refilled_sets))
        except Exception as error:
            named = {name_of(*place): value for place, value in values.items()}
            raise pickling.blame_among(dump, named, error) from None
        replaced = {(key, f".{name}") for key, (how, name) in changed if how == "."}
        arrays = {x: first[x] for x in first if _is_array(inventory, x) and x[0] not in replaced}
        saved = {
            "pickle": pickler.file.getvalue(),
            "pieces": list(pickler.pieces),
            "forms": {key: self._forms[key] for key, _ in changed},
            "first": {x: self._settings[x] for x in changed if x in self._settings},
            "arrays": {x: mark for x, mark in arrays.items() if x not in changed},
        }
        return saved, pickler.chunks

    def open(self, saved: Namespace, read_chunk: tables.ReadChunk) -> Changes:
        """Read what another program's `save` has returned, and change nothing yet.

        Raises:
            CheckpointError: The changes would override something that this program has set.
        """
        inventory = self.inventory
        for key, form in saved["forms"].items():
            own = self._forms.get(inventory.resolve(key), "missing")
            if own != form and not inventory.is_dropped(key):
                cause = f"its {describe(key)} is {form}, and this one's is {own}"
                raise CheckpointError(cause, cause=cause)
        parts = saved["pickle"], saved["pieces"], read_chunk
        unpickler = pickling.StateUnpickler(*parts, (), inventory)
        removed, values, extra, _ = unpickler.load()
        steps: list[Callable[[], None]] = []
        for (key, slot), value in (dict.fromkeys(removed, code.MISSING) | values).items():
            if inventory.is_dropped(key):
                continue
            first, own_key = saved["first"].get((key, slot)), inventory.resolve(key)
            own = self._settings.get((own_key, slot), first)
            if first is not None and own not in (first, _plain(value)):
                raise other_setting(name_of(key, slot), first, own)
            steps.append(functools.partial(inventory.put, own_key, slot, value))
        arrays = saved["arrays"].items()
        other = [describe(x[0]) for x, mark in arrays if self._marks.get(x, mark) != mark]
        return Changes(steps + unpickler.load_layouts(), extra, other)


def _plain(value: object) -> object:
    is_plain = type(value) in ATOMS or (type(value) is list and ATOMS.issuperset(map(type, value)))
    return value if is_plain else None


def _is_data(value: object) -> bool:
    is_namespace = type(value) is dict and ("__builtins__" in value or "__import__" in value)
    return not (is_namespace or isinstance(value, (*CODE, types.FrameType, types.CodeType)))


def _is_array(inventory: Inventory, place: tuple[Key, Slot]) -> bool:
    thing = inventory.things[place[0]]
    return place[1] == WHOLE and (type(thing) is np.ndarray or tensors.is_tensor(thing))


def _form_of(thing: Any) -> str:
    """Objects of equal forms can take each other's changes."""
    if type(thing) is np.ndarray or tensors.is_tensor(thing):
        return f"an array of {thing.dtype} with the shape {tuple(thing.shape)}"
    return f"a {type(thing).__qualname__}"


def _is_lost(inventory: Inventory, value: Any) -> bool:
    """Whether a new object is left out. Locks and open logs are made again instead."""
    if type(value) in ATOMS or isinstance(value, CODE) or id(value) in inventory.keys:
        return False
    file = file_of(value) if type(value) is CSV_WRITER else value
    is_made_again = type(value) in pickling.LOCKS or (logs.is_log(file) and not file.closed)
    return not is_made_again and inventory.stays_behind(value)


class _Pickler(pickling.Pickler):
    def __init__(
        self, inventory: Inventory, tensors: dict[tuple[object, ...], Tensor], owners: list[object]
    ) -> None:
        """`tensors` has the inventory's by their memory, so that views of them stay views."""
        super().__init__((), inventory, owners)
        self._inventory = inventory
        self._tensors = tensors

    def _id_of_thing(self, key: Key, value: object) -> object:
        is_opaque = self._inventory.sorts[key] is Sort.OPAQUE
        return super()._id_of_thing(key, value) if is_code(key) or is_opaque else ("own", key)

    def _may_stay(self, value: object) -> bool:
        return True

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, type | types.FunctionType):
            key = "class", value.__module__, value.__qualname__, 0
            if libraries.is_script(value.__module__) and pickling.find_by_name(key) is value:
                return pickling.find_by_name, (key,)
        elif tensors.is_tensor(value):
            owner = self._tensors.get(tensors.memory_of(value)) if value.numel() else None
            return tensors.reduce(value) if owner is None else (type(owner).detach, (owner,))
        elif kind is weakref.ref and value() is not None:
            return weakref.ref, (value(),)
        elif kind is not np.ndarray and _is_lost(self._inventory, value):
            return nothing, ()
        elif logs.is_log(value):
            return logs.reduce(value)
        elif kind is CSV_WRITER:
            dialect = {x: getattr(value.dialect, x) for x in dir(value.dialect) if x[0] != "_"}
            return functools.partial(csv.writer, **dialect), (file_of(value),)
        elif kind in pickling.LOCKS:
            return new_lock, (kind is pickling.LOCKS[1],)
        return super().reducer_override(value)


@stored
def nothing() -> None:
    """Stands in a pickle for a connection, a thread or the like."""


@stored
def new_lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()

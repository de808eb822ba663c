"""Pickling a state. Where a plain pickle would silently lose something, this one raises.

An object that is not pickled in its place is stored as a *persistent id*, which is one of these:

    a number                         a global generator, a layer, or a layer's emulator
    ("chunks", numbers)              long bytes, whose pieces are stored once for all envs
    ("table", table)                 a large array, as in tables.py
    ("content", table)               the same, as the content of an array that is filled in place
    ("code", key)                    a class, a function or a module's globals
    ("refilled", key, form)          an object in a global, whose content is saved separately
    ("opaque", key, pickle or None)  a library's object in a global
    ("own", key)                     an object of a training, which the loading program has too
    (module, name)                   a class, in version 1

If the state holds sets, a second pickle with their order follows the first.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import io
import pickle
import sys
import threading
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import Env
from gymnasium.spaces import Space
from gymnasium.utils import EzPickle

from shmvec._foreign.gymnasium import NO_VIEWERS
from shmvec._formats import migration
from shmvec._isolation import code, libraries
from shmvec._isolation.survey import HANDLES
from shmvec._saving import contents, sets, tables, tensors, views
from shmvec._saving.contents import attributes_of, set_attributes
from shmvec._saving.surroundings import Key, Sort, Surroundings, describe, is_code
from shmvec._types import CACHED, Array
from shmvec._wire.blame import blame
from shmvec._wire.picklers import is_handle
from shmvec.errors import SerializationError
from shmvec.stored import stored

_PIECE = 16384
LOCKS = type(threading.Lock()), type(threading.RLock())
TRAINING: contextvars.ContextVar[Surroundings | None] = contextvars.ContextVar("shmvec_training")
"""The objects of the training that is being saved or loaded. Envs in its process may share them."""


class InBox2D(TypeError):
    """A value holds a world or a body of Box2D. An env's `reset` makes those anew."""


def dump(value: Any, make: Callable[[list[object]], Pickler], owners: list[object]) -> Pickler:
    """Pickle a value, and return the pickler, which holds the bytes and what it found.

    `owners` are the MuJoCo models and data known so far, and `make` turns them into a pickler. If
    the pickle meets more of those, the value is pickled again with them included.
    """
    pickler = make(owners)
    pickler.dump(value)
    if pickler.views.strangers:
        met = {number: entry[1] for number, entry in pickler.memo.copy().items()}
        if len(all_owners := views.owners_among([*owners, *met.values()])) > len(owners):
            return dump(value, make, all_owners)
        for lender in pickler.views.strangers:
            if id(lender) in met:
                name = type(lender).__name__
                raise TypeError(f"an array is a view of a {name}, as no copy would be")
    if pickler.sets:
        pickler.dump([(x, sets.layout_of(x)) for x in pickler.sets.values()])
    return pickler


def blame_among(
    dumps: Callable[[object], object], values: Mapping[str, object], error: Exception
) -> SerializationError:
    """Return an error with the path of what can't be pickled, such as `LunarLander.world`."""
    for name, value in values.items():
        try:
            dumps(value)
        except Exception as own_error:
            error = blame(dumps, value, name, own_error)
            return SerializationError(str(error).partition(". Create it")[0])
    return SerializationError(str(error))


def lies_outside(value: Any) -> bool:
    """Return whether the value's state is outside Python, as that of a file or a Box2D body is."""
    kind = type(value)
    if tensors.is_tensor(value):
        return bool(value.device.type == "cpu" and value.is_shared())
    is_file = isinstance(value, io.IOBase) and kind not in (io.BytesIO, io.StringIO)
    return is_file or is_handle(value) or contents.module_of(kind).startswith("Box2D")


def _is_stateless(value: object) -> bool:
    """Return whether a global that can't be pickled is as good in one program as in another."""
    if isinstance(value, contextvars.ContextVar):
        return value not in contextvars.copy_context()
    is_output = isinstance(value, io.IOBase) and (value.closed or value.writable())
    return is_output or isinstance(value, (*LOCKS, *HANDLES))


def plain_pickle(value: object) -> bytes | None:
    with contextlib.suppress(Exception):
        return None if lies_outside(value) else pickle.dumps(value, 4)
    return None


def _have_equal_content(first: object, second: object) -> bool:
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


_NEVER = frozenset([type(None), bool, int, float, str, tuple])
_NOTED = frozenset([bytes, set, frozenset, np.ndarray, tables.Lent])


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, anchors: Sequence[object], around: Surroundings, owners: list[object]
    ) -> None:
        """`anchors` are the objects that loading keeps in place, and refers to by position."""
        self.file = io.BytesIO()
        super().__init__(self.file, 4)
        self.has_code = False
        self.has_unknown_code = False
        """Whether it has met a class or function of the user's that `around` lacks."""
        self.pieces: dict[bytes, int] = {}
        self.chunks: tables.Chunks = {}
        self.arrays: list[tuple[tables.Table, Array]] = []
        """The large arrays that were met."""
        self.sets: dict[int, Any] = {}
        self.views = views.Views(owners)
        self._around = around
        self._keys = around.keys
        self._training = TRAINING.get(None) or around
        self._ids: dict[int, object] = {id(x): position for position, x in enumerate(anchors)}
        self._alive: list[object] = []  # Another object could get the address of one that is gone.
        self._known = {*self._ids, *around.keys, *self._training.keys} if anchors else around.keys

    def persistent_id(self, value: Any) -> object:
        # This is called for every object, so it returns quickly for the usual ones.
        if type(value) in _NEVER or (type(value) not in _NOTED and id(value) not in self._known):
            return None
        if type(value) in (set, frozenset) and len(value) > 1:
            self.sets[id(value)] = value
        if id(value) not in self._ids and (found := self._id_of(value)) is not None:
            self._ids[id(value)] = found
            self._alive.append(value)
        return self._ids.get(id(value))

    def _id_of(self, value: Any) -> object:
        kind = type(value)
        if (key := self._keys.get(id(value))) is not None:
            return self._id_of_thing(key, value)
        if (key := self._training.keys.get(id(value))) is not None and not is_code(key):
            return "own", key
        if kind is bytes and len(value) > _PIECE:
            pieces = (value[start : start + _PIECE] for start in range(0, len(value), _PIECE))
            return "chunks", [self.pieces.setdefault(x, len(self.pieces)) for x in pieces]
        if kind is tables.Lent:
            return "content", tables.table_of(value.array, self.chunks)
        if kind is np.ndarray and tables.is_large(value) and views.owns_its_memory(value):
            self.arrays.append((tables.table_of(value, self.chunks), value))
            return "table", self.arrays[-1][0]
        return None

    def _id_of_thing(self, key: Key, value: object) -> object:
        if is_code(key):
            return "code", key
        if self._around.sorts[key] is Sort.OPEN:
            return "refilled", key, contents.form_of(value)
        pickled = plain_pickle(value)
        if pickled is None and not self._may_stay(value):
            raise TypeError(f"its code uses {describe(key)}, which can't be pickled")
        return "opaque", key, pickled

    def _may_stay(self, value: object) -> bool:
        return _is_stateless(value)

    def reducer_override(self, value: Any) -> object:
        kind = type(value)
        if kind is np.ndarray:
            return self.views.reduce_array(value) if value.base is not None else NotImplemented
        if kind is types.FunctionType or kind is CACHED or issubclass(kind, type):
            return self._reduce_code(value)
        self.has_code |= kind is types.CodeType
        if lies_outside(value):
            error = InBox2D if contents.module_of(kind).startswith("Box2D") else TypeError
            raise error("its state lies outside Python")
        if kind is object:
            raise TypeError("it stands for itself, which no copy can")
        if tensors.is_tensor(value):
            return tensors.reduce(value)
        # EzPickle would run the constructor again, and lose the state.
        if isinstance(value, EzPickle):
            return object.__new__, (kind,), attributes_of(value), None, None, set_attributes
        if kind.__name__ == "MujocoRenderer":
            return object.__new__, (kind,), {**vars(value), **copy.deepcopy(NO_VIEWERS)}
        return self.views.reduce_mujoco(value) if views.is_mujoco(value) else NotImplemented

    def _reduce_code(self, value: object) -> object:
        self.has_unknown_code |= self._around.is_own(code.module_of(value))
        reduced = super().reducer_override(value)
        if type(value) is not types.FunctionType or reduced is NotImplemented:
            return reduced
        # cloudpickle would give a loaded function copies of its globals and of its cells.
        make, (body, namespace, name, defaults, cells), state, *rest = reduced
        if id(value.__globals__) in self._keys:
            namespace, state[1]["__globals__"] = value.__globals__, {}
        pairs = zip(value.__closure__ or (), cells or (), strict=True)
        cells = cells and tuple(own if id(own) in self._keys else new for own, new in pairs)
        return make, (body, namespace, name, defaults, cells), state, *rest


class StateUnpickler(migration.StoredFileUnpickler):
    """Unpickles a state without changing any existing object, so a trial load is safe."""

    def __init__(
        self,
        data: bytes,
        pieces: Sequence[bytes],
        read_chunk: tables.ReadChunk,
        anchors: Sequence[object],
        around: Surroundings,
    ) -> None:
        self._file = io.BytesIO(data)
        super().__init__(self._file)
        self.spare_arrays: list[tuple[tables.Table, Array]] = []
        """This program's large arrays. Each can stand for one saved array that equals it."""
        self._size = len(data)
        self._pieces = pieces
        self._read_chunk = read_chunk
        self._anchors = anchors
        self._around = around
        self._found: dict[object, object] = {}
        self._taken: set[int] = set()
        self._alive: list[object] = []

    def find_class(self, module: str, name: str) -> object:
        found = super().find_class(module, name)
        return self._model_of if found is views.model_of else found

    def _model_of(self, pickled: bytes) -> object:
        layers = (x for x in self._anchors if isinstance(x, Env))
        held = (x for layer in layers for x in vars(layer).values())
        own = (x for x in held if type(x).__name__ == "MjModel" and id(x) not in self._taken)
        self._taken.add(id(model := views.model_of(pickled, own)))
        return model

    def load_layouts(self) -> list[Callable[[], None]]:
        """After `load`, return the calls that put the sets in order once they have been filled."""
        layouts = self.load() if self._file.tell() < self._size else ()
        return [functools.partial(sets.lay_out, *pair) for pair in layouts]

    def persistent_load(self, pid: Any) -> object:
        if isinstance(pid, int):
            return self._anchors[pid]
        if isinstance(pid[1], str):
            return self._around.things.get(("class", *pid, 0)) or self.class_of_version_1(*pid)
        if pid[0] == "chunks":
            return b"".join(self._pieces[number] for number in pid[1])
        if pid[0] == "content":
            return tables.Stored(pid[1], self._read_chunk)
        if pid[0] == "own":
            return self._of_training(pid[1])
        # Equal arrays have equal ids, but an array that is met again has the very same tuple.
        name = id(pid) if pid[0] == "table" else pid[1]
        if name not in self._found:
            self._alive.append(pid)
            self._found[name] = self._array(pid[1]) if pid[0] == "table" else self._find(*pid)
            self._taken.add(id(self._found[name]))
        return self._found[name]

    def _array(self, table: tables.Table) -> Array:
        for own_table, own in self.spare_arrays:
            if own_table == table and id(own) not in self._taken:
                return own
        return tables.Stored(table, self._read_chunk).array()

    def _of_training(self, key: Key) -> object:
        around = TRAINING.get(None) or self._around
        if (own := around.resolve(key)) not in around.things and not around.is_dropped(key):
            raise pickle.UnpicklingError(f"this program has no {describe(key)}")
        return around.things.get(own)

    def _find(self, sort: str, key: Key, detail: Any = None) -> object:
        """Return this program's object for a key, or a new object if there is none that fits.

        Each existing object is used only once, so two objects that were distinct never become one.
        """
        own = self._around.things.get(self._around.resolve(key))
        is_free = own is not None and id(own) not in self._taken
        if sort == "refilled":
            return own if is_free and contents.form_of(own) == detail else contents.blank(*detail)
        if sort == "opaque" and detail is not None:
            saved = migration.unpickle(detail)
            is_equal = is_free and (plain_pickle(own) == detail or _have_equal_content(own, saved))
            return own if is_equal else saved
        if own is None and key[0] == "globals":
            return vars(_module(key[1]))
        if own is None and (own := find_by_name(key) if is_code(key) else None) is None:
            raise pickle.UnpicklingError(f"this program has no {describe(key)}")
        return own


def _module(name: str) -> types.ModuleType:
    __import__(name)
    return sys.modules[name]


@stored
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

"""Saving the state of one env, and loading it into another env from the same factory.

Loading keeps the layer objects and sets their attributes. So whatever belongs to the process stays
in place, such as a window, an emulator or Monitor's file.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import gc
import sys
from collections.abc import Callable, Iterable, Sequence
from operator import setitem
from typing import Any

from shmvec._foreign.gymnasium import Chain, layers_of
from shmvec._formats import stored_calls
from shmvec._formats.entries import Layers
from shmvec._isolation.code import MISSING
from shmvec._isolation.generators import GLOBAL_GENERATORS
from shmvec._saving import atari, contents, layers, pickling, tables, views
from shmvec._saving.layers import LayerState, has_emulator, hook_of
from shmvec._saving.surroundings import ATOMS, CODE, Sort, Surroundings
from shmvec.errors import SerializationError
from shmvec.stored import stored

SHARED_GENERATORS = "it draws from np.random or random, which aren't saved with workers=0"


@dataclasses.dataclass
class Saved:
    data: Layers
    """What `Loading` takes. It has only the names of the `chunks`."""
    chunks: tables.Chunks
    python: tuple[int, int] | None
    """The version of Python that it needs, if it holds code."""
    doubts: list[str]
    draws: bool
    """Whether the env's code names a function that draws from a global generator."""
    has_own_stream: bool = True
    """Whether the env's `np_random` was saved, so that it needs no new seed."""


def save(
    env: object, state_of: Callable[[object, list[str]], LayerState] = layers.state_of
) -> Saved:
    """Return the env's state, or raise a SerializationError that names what can't be saved."""
    every = layers_of(env)
    doubts: list[str] = []
    return _pickled(every, [state_of(x, doubts) for x in every], _code_of(every), doubts)


def save_or_wrappers(env: object, *, is_playing: bool = True) -> tuple[Saved, str | None]:
    """Save the env, or else only its wrappers. Also return what has kept it from being saved."""
    if not is_playing:
        return save_wrappers(env, None), None
    try:
        return save(env), None
    except SerializationError as error:
        return save_wrappers(env, None, with_box2d=True), str(error)


def save_wrappers(
    env: object, is_wanted: Callable[[object], bool] | None, *, with_box2d: bool = False
) -> Saved:
    """Save what can be saved of these wrappers or of all, for an env with a new episode.

    `with_box2d` adds the plain attributes of an env whose only other state is a world of Box2D.
    """
    every = layers_of(env)
    wanted = [x for x in every[:-1] if is_wanted is None or is_wanted(x)]
    if with_box2d and any(map(_is_box2ds, vars(every[-1]).values())):
        wanted.append(every[-1])
    shared = _objects_of([x for x in every if not any(x is y for y in wanted)], wanted)
    states = [_part_of(x, every, shared) if any(x is y for y in wanted) else None for x in every]
    saved = [x for x, state in zip(every, states, strict=True) if state is not None]
    try:
        result = _pickled(every, states, _code_of(every, saved), [])
    except SerializationError:  # A global can't be saved.
        states = [None] * len(every)
        result = _pickled(every, states, Surroundings(), [])
    return dataclasses.replace(result, has_own_stream=states[-1] is not None)


def _part_of(layer: object, every: Chain, shared: set[int]) -> LayerState | None:
    """Return the layer's state without what it shares with unsaved layers, or None."""
    if hook_of(layer) is not None:
        return layers.state_of(layer, [])
    around = _code_of(every, [layer])
    attributes = layers.attributes_to_save(layer)
    for name, value in list(attributes.items()):
        try:
            is_own = type(value) in ATOMS or not _shares(_dump(value, every, around), shared)
        except pickling.InBox2D:
            is_own = False
        except Exception:
            return None
        if not is_own:
            del attributes[name]
    return None if around.native else {"attributes": attributes, "is_part": True}


def _is_box2ds(value: object) -> bool:
    return contents.module_of(type(value)).startswith("Box2D")


def _objects_of(unsaved: Chain, saved: Chain) -> set[int]:
    """Return the ids of the changeable objects that the unsaved layers hold, however deep."""
    seen = {id(x): x for x in saved}
    level = unsaved
    while level := [x for x in level if type(x) not in ATOMS and id(x) not in seen]:
        seen.update(zip(map(id, level), level, strict=True))
        level = gc.get_referents(*(x for x in level if not isinstance(x, CODE)))
    return {number for number, x in seen.items() if _is_changeable(x)}


def _is_changeable(value: object) -> bool:
    has_content = contents.base_of(type(value)) is not None or views.is_mujoco(value)  # type: ignore[arg-type]
    return has_content and not isinstance(value, enum.Enum)


def _shares(pickler: pickling.Pickler, shared: set[int]) -> bool:
    met = *pickler.memo.copy(), *(id(x) for _, x in pickler.arrays)
    return bool(pickler.views.strangers) or not shared.isdisjoint(met)


def _code_of(every: Chain, chosen: Chain | None = None) -> Surroundings:
    """Search the layers' classes. A layer with a `state_dict` method saves its own native state."""
    chosen = every if chosen is None else chosen
    around = Surroundings(every)
    around.add_code(type(x) for x in chosen if hook_of(x) is None)
    native = around.native
    around.add_code(map(type, chosen))
    around.native = native
    return around


def _add_data(around: Surroundings, states: Sequence[LayerState | None]) -> None:
    """Search the layers' data too, which is slow."""
    saved = list(filter(None, states))
    around.add_data(x for state in saved for x in state["attributes"].values())
    native = around.native
    around.add_data(state["hook"] for state in saved if "hook" in state)
    around.native = native


def _dump(value: object, every: Chain, around: Surroundings) -> pickling.Pickler:
    held = [*(x for layer in every for x in vars(layer).values()), *around.things.values()]
    make = functools.partial(pickling.Pickler, _anchors(every), around)
    return pickling.dump(value, make, views.owners_among(held))


def _globals_in(around: Surroundings) -> tuple[list[object], list[object]]:
    """Return the content of each object in a global, and the value of each global."""
    opened = (x for key, x in around.things.items() if around.sorts[key] is Sort.OPEN)
    variables = around.variables.items()
    return (
        [(thing, contents.read(thing)) for thing in opened],
        [(around.things[key], name, x) for (key, name), x in variables if x is not MISSING],
    )


def _pickled(
    every: Chain, states: Sequence[LayerState | None], around: Surroundings, doubts: list[str]
) -> Saved:
    pickler = None
    if not around.things:  # The env has no code of its own, unless its data turns out to.
        with contextlib.suppress(Exception):
            pickler = _dump((states, [], []), every, around)
    if pickler is None or pickler.has_unknown_code:
        _add_data(around, states)
        if around.native is not None:
            raise SerializationError(f"{around.native}, whose state lies outside Python")
        try:
            pickler = _dump((states, *_globals_in(around)), every, around)
        except Exception as error:
            dump = functools.partial(_dump, every=every, around=around)
            raise pickling.blame_among(dump, _by_name(every, states), error) from None
    classes = [
        (key, None if key in around.certain else pickling.spare_copy(kind))
        for key, kind in around.things.items()
        if isinstance(kind, type)
    ]
    data: Layers = {
        "pickle": pickler.file.getvalue(),
        "chunks": list(pickler.pieces),
        "tables": list(pickler.chunks),
        "classes": classes,
        "has_keys": bool(around.things),
        "has_globals": True,
    }
    has_code = pickler.has_code or any(spare for _, spare in classes)
    python = sys.version_info[:2] if has_code else None
    return Saved(data, pickler.chunks, python, doubts, around.draws)


def _by_name(every: Chain, states: Sequence[LayerState | None]) -> dict[str, object]:
    return {
        f"{type(layer).__name__}.{name}": value
        for layer, state in zip(every, states, strict=True)
        if state is not None
        for name, value in {**state["attributes"], "state_dict()": state.get("hook")}.items()
    }


def _anchors(every: Chain) -> list[object]:
    """Return the objects that loading keeps in place, which the pickle refers to by position."""
    return [*GLOBAL_GENERATORS, *every, *(x.ale for x in every if has_emulator(x))]


def describe(env: object) -> list[str]:
    """Return the layers' class names and the env's id, which must match when a state is loaded."""
    spec = getattr(getattr(env, "unwrapped", None), "spec", None)
    return [*(type(layer).__qualname__ for layer in layers_of(env)), getattr(spec, "id", "")]


def other_layers(env: object, saved: list[str]) -> str | None:
    if (own := describe(env)) == saved:
        return None
    return f"it was {' '.join(saved).strip()}, and is now {' '.join(own).strip()}"


class MissingChunks(Exception):
    """Its argument has the names of the chunks that were not given, and that the env lacks."""


class Loading:
    """A state that has been unpickled for an env. Nothing is changed until `apply`."""

    def __init__(self, env: object, data: Layers | None, chunks: tables.Chunks) -> None:
        self._layers = every = layers_of(env)
        if data is None:  # Versions 1 and 2 held nothing of an env that has to start again.
            data = _pickled(every, [None] * len(every), Surroundings(), []).data
        around = self._surroundings(data)
        own = self._own_arrays(around) if data["tables"] else None
        chunks = {**own.chunks, **chunks} if own else chunks
        if missing := [name for name in data["tables"] if name not in chunks]:
            raise MissingChunks(missing)
        parts = data["pickle"], data["chunks"], chunks.__getitem__
        unpickler = pickling.StateUnpickler(*parts, _anchors(every), around)
        unpickler.spare_arrays = own.arrays if own else []
        loaded = unpickler.load()
        self._states, refills, variables = loaded if data["has_globals"] else (loaded, (), ())
        self._changes = [*_refilling(refills), *_assigning(variables)]
        self._layouts = unpickler.load_layouts()

    @property
    def changes_globals(self) -> bool:
        return bool(self._changes)

    def _own_states(self) -> list[LayerState]:
        return [{"attributes": layers.attributes_to_save(x)} for x in self._layers]

    def _surroundings(self, data: Layers) -> Surroundings:
        if not data["has_keys"]:
            return Surroundings()
        around = _code_of(self._layers)
        _add_data(around, self._own_states())
        for key, spare in data["classes"]:
            if key not in around.things:
                kind = pickling.find_by_name(key)
                if kind is None and spare is not None:
                    kind = stored_calls.StoredCallUnpickler(spare).load()
                if kind is not None:
                    around.adopt(key, kind)
        return around

    def _own_arrays(self, around: Surroundings) -> pickling.Pickler | None:
        """Most large arrays are constants, which this env has already."""
        with contextlib.suppress(Exception):
            return _dump((self._own_states(), _globals_in(around)), self._layers, around)
        return None

    def objection(self) -> str | None:
        for layer, state in zip(self._layers, self._states, strict=True):
            for name, value in (state or {}).get("atari settings", {}).items():
                if (now := atari.settings(layer)[name]) != value:
                    return f"its emulator's {name} was {value}, and is now {now}"
        return None

    def apply(self) -> list[str]:
        """Load the state. Return the warnings about what could not be restored."""
        doubts: list[str] = []
        for change in (*self._changes, *self._layouts):
            change()
        for layer, state in zip(self._layers, self._states, strict=True):
            if state is not None:
                layers.set_state(layer, state, doubts)
        return doubts


@stored
def load(env: object, data: Layers, chunks: tables.Chunks | None = None) -> list[str]:
    return Loading(env, data, chunks or {}).apply()


def _refilling(refills: Iterable[tuple[object, object]]) -> Iterable[Callable[[], None]]:
    for thing, content in refills:
        if not contents.holds(thing, content):
            # The chunks may be views of other arrays that are about to be filled.
            content = content.array() if isinstance(content, tables.Stored) else content
            yield functools.partial(contents.write, thing, content)


def _assigning(variables: Iterable[tuple[Any, str, object]]) -> Iterable[Callable[[], None]]:
    for holder, name, value in variables:
        is_dict = isinstance(holder, dict)  # Otherwise it is a class or a function.
        own = holder if is_dict else vars(holder)
        if name not in own or not contents.alike(own[name], value):
            yield functools.partial(setitem if is_dict else setattr, holder, name, value)

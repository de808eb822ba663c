"""The state of one env with its wrappers, to be put into another that the same factory has made.

Layers stay the objects that they are, and get their attributes back. So what belongs to a process,
such as a window, an emulator or Monitor's file, stays too. Checkpoints hold the names of the
functions in this package.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from operator import setitem
from typing import Any

from gymnasium import Wrapper

from shmvec._checkpoint.saving import atari, contents, pickling, stored_calls, views
from shmvec._checkpoint.saving.surroundings import Surroundings
from shmvec._memory.serial import blame
from shmvec._packing.generators import GLOBAL_GENERATORS
from shmvec.errors import SerializationError

_INNER = ("parallel_env", "aec_env", "env")
_DRAWN_ANEW = ("gymnasium.envs.", "minigrid.", "mpe2.")  # Their drawing tools hold no state.
_DRAWING_TOOLS = ("Surface", "Clock", "Font")
_GENERATOR = ("_np_random", "_np_random_seed")


def save(env: Any, *, has_generators: bool) -> dict[str, Any]:
    """Raise SerializationError, naming the part, if it can't be saved exactly.

    Under "doubts" is what might not go on exactly, of which the user must be warned.
    `has_generators` says that the caller saves the global generators.
    """
    layers = _layers(env)
    around, native = _surroundings(layers)
    if native is not None:
        raise SerializationError(f"{native}, whose state lies outside Python")
    doubts: list[str] = []
    states = [_state_of(layer, doubts) for layer in layers]
    around.add_data(state["hook"] for state in states if "hook" in state)
    things = around.things.items()
    refills = [
        (thing, contents.read(thing))
        for key, thing in things
        if not pickling.is_code(key) and contents.can_refill(thing)
    ]
    variables = [(around.things[key], name, x) for (key, name), x in around.variables.items()]
    attributes = [x for layer in layers for x in vars(layer).values()]
    owners = views.owners_among([*attributes, *around.things.values()])
    dump = functools.partial(pickling.dump, anchors=_anchors(layers), around=around, owners=owners)
    try:
        pickler = dump((states, refills, variables))
    except Exception as error:
        raise _blame(dump, layers, states, error) from None
    if around.draws and not has_generators:
        doubts.append("it draws from np.random or random, which aren't saved with workers=0")
    if pickler.has_set and around.things:
        doubts.append("it holds a set, and the order in which that is iterated can't be saved")
    doubts += [f"its code uses {name}, which can't be pickled" for name in pickler.unsaved]
    classes = [
        (key, None if key in around.certain else pickling.spare_copy(kind))
        for key, kind in things
        if isinstance(kind, type)
    ]
    has_code = pickler.has_code or any(spare for _, spare in classes)
    data = {"pickle": pickler.file.getvalue(), "chunks": list(pickler.chunks), "classes": classes}
    return {"python": sys.version_info[:2] if has_code else None, "data": data, "doubts": doubts}


def _blame(dump: Any, layers: list[Any], states: list[Any], error: Exception) -> SerializationError:
    """Return an error with the path of the attribute, such as `LunarLander.world`."""
    for layer, state in zip(layers, states, strict=True):
        parts = {**state["attributes"], "state_dict()": state.get("hook")}
        for name, value in parts.items():
            try:
                dump(value)
            except Exception as own_error:
                return blame(dump, value, f"{type(layer).__name__}.{name}", own_error)
    return SerializationError(f"its state can't be serialised: {error}")


def _surroundings(layers: list[Any]) -> tuple[Surroundings, str | None]:
    """Also return a use of native code by a layer that has no `state_dict` to answer for it."""
    around = Surroundings(layers)
    plain = [layer for layer in layers if _hook_of(layer) is None]
    around.add_code(map(type, plain))
    for layer in plain:
        staying = _staying(layer)
        around.add_data(x for k, x in contents.attributes_of(layer).items() if k not in staying)
    native = around.native
    around.add_code(map(type, layers))
    return around, native


def _anchors(layers: list[Any]) -> list[Any]:
    return [*GLOBAL_GENERATORS, *layers, *(x.ale for x in layers if _has_emulator(x))]


def describe(env: Any) -> list[str]:
    spec = getattr(getattr(env, "unwrapped", None), "spec", None)
    return [*(type(layer).__qualname__ for layer in _layers(env)), getattr(spec, "id", "")]


def objection(env: Any, saved: dict[str, Any], is_regrouped: bool) -> str | None:
    """Return why it can't be loaded. This changes nothing.

    `is_regrouped` says that the env shares its globals with other envs than it did.
    """
    if (own := describe(env)) != saved["layers"]:
        return f"it was {' '.join(saved['layers']).strip()}, and is now {' '.join(own).strip()}"
    if saved["python"] not in (None, sys.version_info[:2]):
        return "it holds a function, which runs only on Python {}.{}".format(*saved["python"])
    if saved["data"] is None:
        return None
    try:
        _, changes = _open(_layers(env), saved["data"])
    except Exception as error:
        return f"its state can't be unpickled ({type(error).__name__}: {error})"
    if changes and is_regrouped:
        return (
            "it keeps state in globals or class attributes, which other envs would now share, or "
            "no longer share. Pass the same `workers`"
        )
    return None


def load(env: Any, data: Any) -> list[str]:
    """Return what isn't as it was, of which the user must be warned."""
    layers = _layers(env)
    states, changes = _open(layers, data)
    doubts = []
    for change in changes:
        change()
    for layer, state in zip(layers, states, strict=True):
        if "hook" in state:
            layer.load_state_dict(state["hook"])
        else:
            getattr(getattr(layer, "mujoco_renderer", None), "close", bool)()
            for name in vars(layer).keys() - state["attributes"].keys() - _staying(layer):
                # Drawing tools aren't saved, and are None in an env that has yet to draw.
                if vars(layer)[name] is not None or not _descends_from(layer, _DRAWN_ANEW):
                    delattr(layer, name)
        contents.set_attributes(layer, state["attributes"])
        if "atari" in state:
            atari.load(layer.ale, *state["atari"])
            doubts += [atari.STALE_FRAME] if layer.render_mode == "rgb_array" else []
    return doubts


def _open(layers: list[Any], data: Any) -> tuple[list[Any], list[Callable[[], None]]]:
    """Return each layer's state, and the calls that would put the globals back as they were."""
    around, anchors = _surroundings(layers)[0], _anchors(layers)
    if isinstance(data, bytes):  # Version 1 held the layers alone.
        return pickling.Unpickler(data, (), anchors, around).load(), []
    for key, spare in data["classes"]:
        if key not in around.things:
            kind = pickling.find_by_name(key) or (spare and stored_calls.Unpickler(spare).load())
            if kind is not None:
                around.adopt(key, kind)
    unpickler = pickling.Unpickler(data["pickle"], data["chunks"], anchors, around)
    states, refills, variables = unpickler.load()
    changes: list[Callable[[], None]] = [
        functools.partial(contents.write, thing, content)
        for thing, content in refills
        if not contents.holds(thing, content)
    ]
    for holder, name, value in variables:
        is_class = isinstance(holder, type)
        own = vars(holder) if is_class else holder
        if name not in own or not contents.alike(own[name], value):
            changes.append(functools.partial(setattr if is_class else setitem, holder, name, value))
    return states, changes


def _layers(env: Any) -> list[Any]:
    found = [env]
    for layer in found:
        if isinstance(layer, Wrapper) or _descends_from(layer, ("pettingzoo.", "shmvec.")):
            found += [vars(layer)[name] for name in _INNER if name in vars(layer)][:1]
    return found


def _descends_from(layer: Any, packages: tuple[str, ...]) -> bool:
    bases = (x for x in type(layer).__mro__ if x.__name__ not in ("AECEnv", "ParallelEnv"))
    return any(base.__module__.startswith(packages) for base in bases)


def _state_of(layer: Any, doubts: list[str]) -> dict[str, Any]:
    attributes = contents.attributes_of(layer)
    if (hook := _hook_of(layer)) is not None:
        generator = {name: attributes[name] for name in _GENERATOR if name in attributes}
        return {"hook": hook(layer), "attributes": generator}
    staying = _staying(layer)
    state: dict[str, Any] = {
        "attributes": {k: x for k, x in attributes.items() if k not in staying}
    }
    if "ale" in staying:
        state["atari"] = atari.save(layer, doubts)
    return state


def _hook_of(layer: Any) -> Callable[[Any], Any] | None:
    """The method that a torch module inherits saves its weights alone."""
    hook = getattr(type(layer), "state_dict", None)
    is_own = callable(hook) and not hook.__module__.startswith("torch.")
    return hook if is_own and hasattr(type(layer), "load_state_dict") else None


def _staying(layer: Any) -> set[str]:
    attributes = vars(layer)
    names = {"_ezpickle_args", "_ezpickle_kwargs", "_saved_kwargs", "_cached_spec", "spec"}
    if "results_writer" in attributes:
        names |= {"results_writer", "t_start"}
    if _has_emulator(layer):
        names.add("ale")
    if _descends_from(layer, _DRAWN_ANEW):
        names |= {k for k, x in attributes.items() if _is_for_drawing(x)}
    return names


def _has_emulator(layer: Any) -> bool:
    """A wrapper's `ale` merely refers to that of the env."""
    is_emulator = type(vars(layer).get("ale")).__name__ == "ALEInterface"
    return is_emulator and _descends_from(layer, ("ale_py.",))


def _is_for_drawing(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_for_drawing, value))
    kind = type(value)
    return contents.module_of(kind).startswith("pygame") and kind.__name__ in _DRAWING_TOOLS

"""Saving the state of one env, and loading it into another env from the same factory.

The env and each of its wrappers are called *layers*. Loading keeps the layer objects and sets their
attributes. So whatever belongs to the process stays in place, such as a window, an emulator or
Monitor's file. Checkpoints name functions in this package, so moving one needs a line in
_memory/moved.py.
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
from shmvec._isolation.generators import GLOBAL_GENERATORS
from shmvec._memory.serial import blame
from shmvec.errors import SerializationError

_INNER = ("parallel_env", "aec_env", "env")
# The envs in these packages keep no state in their pygame objects, so those needn't be saved.
_DRAWN_ANEW = ("gymnasium.envs.", "minigrid.", "mpe2.")
_DRAWING_TOOLS = ("Surface", "Clock", "Font")
_GENERATOR = ("_np_random", "_np_random_seed")


def save(env: Any, *, has_generators: bool) -> dict[str, Any]:
    """Return the env's state, or raise a SerializationError that names what can't be saved.

    The result's "doubts" lists reasons why the env might not resume exactly, and the caller must
    warn of them. `has_generators` says whether the caller saves the global generators.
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
    doubts += [
        f"{name} draws random numbers under numba or a cache, whose state can't be saved"
        for name in dict.fromkeys(around.hidden_draws)
    ]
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
        values = {**state["attributes"], "state_dict()": state.get("hook")}
        for name, value in values.items():
            try:
                dump(value)
            except Exception as own_error:
                return blame(dump, value, f"{type(layer).__name__}.{name}", own_error)
    return SerializationError(f"its state can't be serialised: {error}")


def _surroundings(layers: list[Any]) -> tuple[Surroundings, str | None]:
    """Search the layers' code and data. Return what was found, and any use of native code.

    Native code in a layer that has a `state_dict` method is ignored, as that method saves its
    state.
    """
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
    """Return the objects that loading keeps in place, which the pickle refers to by position."""
    return [*GLOBAL_GENERATORS, *layers, *(x.ale for x in layers if _has_emulator(x))]


def describe(env: Any) -> list[str]:
    """Return the layers' class names and the env's id, which must match when a state is loaded."""
    spec = getattr(getattr(env, "unwrapped", None), "spec", None)
    return [*(type(layer).__qualname__ for layer in _layers(env)), getattr(spec, "id", "")]


def objection(env: Any, saved: dict[str, Any], is_regrouped: bool) -> str | None:
    """Return why the saved state can't be loaded into this env, or None. Nothing is changed.

    `is_regrouped` says that the env now shares its globals with different envs than when it was
    saved.
    """
    if (own := describe(env)) != saved["layers"]:
        return f"it was {' '.join(saved['layers']).strip()}, and is now {' '.join(own).strip()}"
    if saved["python"] not in (None, sys.version_info[:2]):
        return "it holds a function, which runs only on Python {}.{}".format(*saved["python"])
    if saved["data"] is None:
        return None
    try:
        states, changes = _open(_layers(env), saved["data"])
    except Exception as error:
        return f"its state can't be unpickled ({type(error).__name__}: {error})"
    for layer, state in zip(_layers(env), states, strict=True):
        for name, value in state.get("atari settings", {}).items():
            if (now := atari.settings(layer)[name]) != value:
                return f"its emulator's {name} was {value}, and is now {now}"
    if changes and is_regrouped:
        return (
            "it keeps state in globals or class attributes, which other envs would now share, or "
            "no longer share. Pass the same `workers`"
        )
    return None


def load(env: Any, data: Any) -> list[str]:
    """Load a saved state into the env. Return the warnings about what could not be restored."""
    layers = _layers(env)
    states, changes = _open(layers, data)
    doubts = []
    for change in changes:
        change()
    for layer, state in zip(layers, states, strict=True):
        if "hook" in state:
            layer.load_state_dict(state["hook"])
        else:
            renderer: Any = getattr(layer, "mujoco_renderer", None)
            if hasattr(renderer, "close"):  # The saved renderer is about to replace this one.
                renderer.close()
            for name in vars(layer).keys() - state["attributes"].keys() - _staying(layer):
                # Drawing tools aren't saved, and are None in an env that has yet to draw.
                if vars(layer)[name] is not None or not _descends_from(layer, _DRAWN_ANEW):
                    delattr(layer, name)
        contents.set_attributes(layer, state["attributes"])
        if "atari" in state:
            atari.load(layer.ale, *state["atari"])
            if layer.render_mode == "rgb_array":
                doubts.append(atari.STALE_FRAME)
    return doubts


def _open(layers: list[Any], data: Any) -> tuple[list[Any], list[Callable[[], None]]]:
    """Return each layer's state, and the calls that would put the globals back as they were."""
    around, _ = _surroundings(layers)
    anchors = _anchors(layers)
    if isinstance(data, bytes):  # Version 1 held the layers alone.
        return pickling.StateUnpickler(data, (), anchors, around).load(), []
    for key, spare in data["classes"]:
        if key not in around.things:
            kind = pickling.find_by_name(key)
            if kind is None and spare is not None:
                kind = stored_calls.StoredCallUnpickler(spare).load()
            if kind is not None:
                around.adopt(key, kind)
    unpickler = pickling.StateUnpickler(data["pickle"], data["chunks"], anchors, around)
    states, refills, variables = unpickler.load()
    changes: list[Callable[[], None]] = [
        functools.partial(contents.write, thing, content)
        for thing, content in refills
        if not contents.holds(thing, content)
    ]
    for holder, name, value in variables:
        is_dict = isinstance(holder, dict)  # Otherwise it is a class or a function.
        own = holder if is_dict else vars(holder)
        if name not in own or not contents.alike(own[name], value):
            changes.append(functools.partial(setitem if is_dict else setattr, holder, name, value))
    return states, changes


def _layers(env: Any) -> list[Any]:
    """Return the wrappers from the outside in, and then the env itself."""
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
        state["atari settings"] = atari.settings(layer)
    return state


def _hook_of(layer: Any) -> Callable[[Any], Any] | None:
    """Return the layer's own `state_dict` method, if it also has `load_state_dict`.

    The one that a torch module inherits doesn't count, because it saves only the weights.
    """
    hook = getattr(type(layer), "state_dict", None)
    is_own = callable(hook) and not hook.__module__.startswith("torch.")
    return hook if is_own and hasattr(type(layer), "load_state_dict") else None


def _staying(layer: Any) -> set[str]:
    """Return the names of the attributes that are neither saved nor replaced by loading."""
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
    """Return whether the layer owns an Atari emulator. A wrapper's `ale` is only a reference."""
    is_emulator = type(vars(layer).get("ale")).__name__ == "ALEInterface"
    return is_emulator and _descends_from(layer, ("ale_py.",))


def _is_for_drawing(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_for_drawing, value))
    kind = type(value)
    return contents.module_of(kind).startswith("pygame") and kind.__name__ in _DRAWING_TOOLS

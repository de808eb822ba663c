"""The env and each of its wrappers are called *layers*. This says what of a layer is its state."""

from __future__ import annotations

from typing import Any

from shmvec._foreign import monitor
from shmvec._foreign.gymnasium import GENERATOR, OF_THE_FACTORY, descends_from
from shmvec._saving import atari, contents
from shmvec._types import Function, Namespace

# The envs in these packages keep no state in their pygame objects, so those needn't be saved.
_DRAWN_ANEW = ("gymnasium.envs.", "minigrid.", "mpe2.")
_DRAWING_TOOLS = ("Surface", "Clock", "Font")
LayerState = dict[str, Any]
"""Its "attributes", and what its own `state_dict` or its emulator has given."""


def attributes_to_save(layer: object) -> Namespace:
    attributes = contents.attributes_of(layer)
    if hook_of(layer) is not None:
        return {name: attributes[name] for name in GENERATOR if name in attributes}
    left_out = staying(layer)
    return {name: x for name, x in attributes.items() if name not in left_out}


def state_of(layer: Any, doubts: list[str]) -> LayerState:
    state: LayerState = {"attributes": attributes_to_save(layer)}
    if (hook := hook_of(layer)) is not None:
        state["hook"] = hook(layer)
    elif has_emulator(layer):
        state["atari"] = atari.save(layer, doubts)
        state["atari settings"] = atari.settings(layer)
    return state


def set_state(layer: Any, state: LayerState, doubts: list[str]) -> None:
    if "hook" in state:
        layer.load_state_dict(state["hook"])
    elif not state.get("is_part"):
        renderer: object = vars(layer).get("mujoco_renderer")
        if hasattr(renderer, "close"):  # The saved renderer is about to replace this one.
            renderer.close()
        if added := vars(layer).keys() - state["attributes"].keys() - OF_THE_FACTORY:
            _remove(layer, added - staying(layer))
    contents.set_attributes(layer, state["attributes"])
    if "atari" in state:
        atari.load(layer.ale, *state["atari"])
        if layer.render_mode == "rgb_array":
            doubts.append(atari.STALE_FRAME)


def _remove(layer: object, names: set[str]) -> None:
    for name in names:
        # Drawing tools aren't saved, and are None in an env that has yet to draw.
        if vars(layer)[name] is not None or not descends_from(layer, _DRAWN_ANEW):
            delattr(layer, name)


def hook_of(layer: object) -> Function | None:
    """Return the layer's own `state_dict` method, if it also has `load_state_dict`.

    The one that a torch module inherits doesn't count, because it saves only the weights.
    """
    hook = getattr(type(layer), "state_dict", None)
    is_own = callable(hook) and not hook.__module__.startswith("torch.")
    return hook if is_own and hasattr(type(layer), "load_state_dict") else None


def staying(layer: object) -> set[str]:
    """Return the names of the attributes that are neither saved nor replaced by loading."""
    names = set(OF_THE_FACTORY)
    if monitor.WRITER in vars(layer):
        names |= monitor.OF_THE_FILE
    if has_emulator(layer):
        names.add("ale")
    if descends_from(layer, _DRAWN_ANEW):
        names |= {k for k, x in vars(layer).items() if _is_for_drawing(x)}
    return names


def has_emulator(layer: object) -> bool:
    """Return whether the layer owns an Atari emulator. A wrapper's `ale` is only a reference."""
    is_emulator = type(vars(layer).get("ale")).__name__ == "ALEInterface"
    return is_emulator and descends_from(layer, ("ale_py.",))


def _is_for_drawing(value: object) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_for_drawing, value))
    kind = type(value)
    return kind.__name__ in _DRAWING_TOOLS and contents.module_of(kind).startswith("pygame")

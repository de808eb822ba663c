"""The env and each of its wrappers are called *layers*. This says what of a layer is its state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gymnasium import Wrapper

from shmvec._saving import atari, contents

_INNER = ("parallel_env", "aec_env", "env")
# The envs in these packages keep no state in their pygame objects, so those needn't be saved.
_DRAWN_ANEW = ("gymnasium.envs.", "minigrid.", "mpe2.")
_DRAWING_TOOLS = ("Surface", "Clock", "Font")
_GENERATOR = ("_np_random", "_np_random_seed")
_OF_THE_FACTORY = {"_ezpickle_args", "_ezpickle_kwargs", "_saved_kwargs", "_cached_spec", "spec"}


def layers_of(env: Any) -> list[Any]:
    """Return the wrappers from the outside in, and then the env itself."""
    found = [env]
    for layer in found:
        if isinstance(layer, Wrapper) or _descends_from(layer, ("pettingzoo.", "shmvec.")):
            found += [vars(layer)[name] for name in _INNER if name in vars(layer)][:1]
    return found


def _descends_from(layer: Any, packages: tuple[str, ...]) -> bool:
    bases = (x for x in type(layer).__mro__ if x.__name__ not in ("AECEnv", "ParallelEnv"))
    return any(base.__module__.startswith(packages) for base in bases)


def attributes_to_save(layer: Any) -> dict[str, Any]:
    attributes = contents.attributes_of(layer)
    if hook_of(layer) is not None:
        return {name: attributes[name] for name in _GENERATOR if name in attributes}
    left_out = staying(layer)
    return {name: x for name, x in attributes.items() if name not in left_out}


def state_of(layer: Any, doubts: list[str]) -> dict[str, Any]:
    state: dict[str, Any] = {"attributes": attributes_to_save(layer)}
    if (hook := hook_of(layer)) is not None:
        state["hook"] = hook(layer)
    elif has_emulator(layer):
        state["atari"] = atari.save(layer, doubts)
        state["atari settings"] = atari.settings(layer)
    return state


def set_state(layer: Any, state: dict[str, Any], doubts: list[str]) -> None:
    if "hook" in state:
        layer.load_state_dict(state["hook"])
    elif not state.get("is_part"):
        renderer: Any = vars(layer).get("mujoco_renderer")
        if hasattr(renderer, "close"):  # The saved renderer is about to replace this one.
            renderer.close()
        if added := vars(layer).keys() - state["attributes"].keys() - _OF_THE_FACTORY:
            _remove(layer, added - staying(layer))
    contents.set_attributes(layer, state["attributes"])
    if "atari" in state:
        atari.load(layer.ale, *state["atari"])
        if layer.render_mode == "rgb_array":
            doubts.append(atari.STALE_FRAME)


def _remove(layer: Any, names: set[str]) -> None:
    for name in names:
        # Drawing tools aren't saved, and are None in an env that has yet to draw.
        if vars(layer)[name] is not None or not _descends_from(layer, _DRAWN_ANEW):
            delattr(layer, name)


def hook_of(layer: Any) -> Callable[[Any], Any] | None:
    """Return the layer's own `state_dict` method, if it also has `load_state_dict`.

    The one that a torch module inherits doesn't count, because it saves only the weights.
    """
    hook = getattr(type(layer), "state_dict", None)
    is_own = callable(hook) and not hook.__module__.startswith("torch.")
    return hook if is_own and hasattr(type(layer), "load_state_dict") else None


def staying(layer: Any) -> set[str]:
    """Return the names of the attributes that are neither saved nor replaced by loading."""
    names = set(_OF_THE_FACTORY)
    if is_monitor(layer):
        names |= {"results_writer", "t_start"}
    if has_emulator(layer):
        names.add("ale")
    if _descends_from(layer, _DRAWN_ANEW):
        names |= {k for k, x in vars(layer).items() if _is_for_drawing(x)}
    return names


def is_monitor(layer: Any) -> bool:
    return "results_writer" in vars(layer)


def has_emulator(layer: Any) -> bool:
    """Return whether the layer owns an Atari emulator. A wrapper's `ale` is only a reference."""
    is_emulator = type(vars(layer).get("ale")).__name__ == "ALEInterface"
    return is_emulator and _descends_from(layer, ("ale_py.",))


def _is_for_drawing(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_for_drawing, value))
    kind = type(value)
    return kind.__name__ in _DRAWING_TOOLS and contents.module_of(kind).startswith("pygame")

"""The state of one env with its wrappers, to be put into another that the same factory has made.

Layers stay the objects that they are, and get their attributes back. So what belongs to a process,
such as a window, an emulator or Monitor's file, stays too. Checkpoints hold the names of the
functions in this package.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from gymnasium import Wrapper

from shmvec._blocks.saving import atari, pickling
from shmvec._memory.serial import blame

_INNER = ("parallel_env", "aec_env", "env")
_DRAWN_ANEW = ("gymnasium.envs.", "minigrid.", "mpe2.")  # Their pygame objects hold no state.
_GENERATOR = ("_np_random", "_np_random_seed")


def save(env: Any) -> dict[str, Any]:
    """Raise SerializationError, naming the part, if it can't be saved exactly."""
    layers = _layers(env)
    states = [_state_of(layer) for layer in layers]
    pickler = functools.partial(pickling.dumps, layers)
    try:
        data, has_code = pickler(states)
    except Exception as error:
        named = {type(x).__name__: state for x, state in zip(layers, states, strict=True)}
        raise blame(pickler, named, "", error) from None
    python = sys.version_info[:2] if has_code else None
    return {"layers": describe(env), "python": python, "data": data}


def describe(env: Any) -> list[str]:
    spec = getattr(getattr(env, "unwrapped", None), "spec", None)
    return [*(type(layer).__qualname__ for layer in _layers(env)), getattr(spec, "id", "")]


def objection(env: Any, saved: dict[str, Any]) -> str | None:
    """Why it can't be loaded. This changes nothing."""
    if (own := describe(env)) != saved["layers"]:
        return f"it was {' '.join(saved['layers']).strip()}, and is now {' '.join(own).strip()}"
    if saved["python"] not in (None, sys.version_info[:2]):
        return "it holds a function, which runs only on Python {}.{}".format(*saved["python"])
    try:
        if saved["data"] is not None:
            pickling.loads(_layers(env), saved["data"])
    except Exception as error:
        return f"its state can't be unpickled ({type(error).__name__}: {error})"
    return None


def load(env: Any, data: bytes) -> None:
    layers = _layers(env)
    for layer, state in zip(layers, pickling.loads(layers, data), strict=True):
        if "hook" in state:
            layer.load_state_dict(state["hook"])
        else:
            getattr(getattr(layer, "mujoco_renderer", None), "close", bool)()
            for name in vars(layer).keys() - state["attributes"].keys() - _staying(layer):
                delattr(layer, name)
        for name, value in state["attributes"].items():
            object.__setattr__(layer, name, value)
        if "atari" in state:
            atari.load(layer.ale, *state["atari"])


def _layers(env: Any) -> list[Any]:
    found = [env]
    for layer in found:
        if isinstance(layer, Wrapper) or _descends_from(layer, ("pettingzoo.", "shmvec.")):
            found += [vars(layer)[name] for name in _INNER if name in vars(layer)][:1]
    return found


def _descends_from(layer: Any, packages: tuple[str, ...]) -> bool:
    bases = (x for x in type(layer).__mro__ if x.__name__ not in ("AECEnv", "ParallelEnv"))
    return any(base.__module__.startswith(packages) for base in bases)


def _state_of(layer: Any) -> dict[str, Any]:
    attributes = pickling.attributes_of(layer)
    if (hook := _hook_of(layer)) is not None:
        generator = {name: attributes[name] for name in _GENERATOR if name in attributes}
        return {"hook": hook(layer), "attributes": generator}
    staying = _staying(layer)
    state: dict[str, Any] = {
        "attributes": {k: x for k, x in attributes.items() if k not in staying}
    }
    if "ale" in staying:
        state["atari"] = atari.save(layer)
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
    if type(attributes.get("ale")).__name__ == "ALEInterface":
        names.add("ale")
    if _descends_from(layer, _DRAWN_ANEW):
        names |= {k for k, x in attributes.items() if type(x).__module__.startswith("pygame")}
    return names

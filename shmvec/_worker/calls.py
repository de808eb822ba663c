"""The functions that faces have a worker apply to an env."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

Env = gymnasium.Env[Any, Any]


def layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outside in, then the env."""
    yield env
    while isinstance(env, gymnasium.Wrapper):
        yield (env := env.env)


def get(env: Env, name: str) -> Any:
    return env.get_wrapper_attr(name)


def has(env: Env, name: str) -> bool:
    try:
        env.get_wrapper_attr(name)
    except AttributeError:
        return False
    return True


def set_outermost(env: Env, name: str, value: Any) -> None:
    setattr(env, name, value)


def set_on_owner(env: Env, name: str, value: Any) -> None:
    env.set_wrapper_attr(name, value)


def method(env: Env, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return env.get_wrapper_attr(name)(*args, **kwargs)


def call_or_get(env: Env, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    found = env.get_wrapper_attr(name)
    return found(*args, **kwargs) if callable(found) else found


def is_wrapped(env: Env, module: str, name: str) -> bool:
    """By name, since unpickling SB3's Monitor class would load torch into the worker."""
    wrappers = (layer for layer in layers(env) if isinstance(layer, gymnasium.Wrapper))
    bases = (base for wrapper in wrappers for base in type(wrapper).__mro__)
    return any((base.__module__, base.__qualname__) == (module, name) for base in bases)


def masks_and_purity(env: Env) -> tuple[Any, bool]:
    """The action masks, and whether asking left the env and its generators as they were."""

    def attributes() -> list[Any]:
        return [value for layer in layers(env) for value in vars(layer).values()]

    def sizes_and_generators() -> str:
        sizes = [len(x) for x in attributes() if isinstance(x, list | dict | set)]
        own = [x.bit_generator.state for x in attributes() if isinstance(x, np.random.Generator)]
        shared: Any = np.random.get_state()
        return repr((sizes, own, shared[1][0], shared[2:]))

    objects, state = attributes(), sizes_and_generators()
    masks = env.get_wrapper_attr("action_masks")()
    same_objects = list(map(id, objects)) == list(map(id, attributes()))
    return masks, same_objects and state == sizes_and_generators()

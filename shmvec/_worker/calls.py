"""The functions that a worker applies to an env for `get_attr`, `env_method` and the like."""

from __future__ import annotations

from typing import Any

import gymnasium

from shmvec._foreign.gymnasium import is_instance, layers_of
from shmvec._foreign.monitor import allow_next_reset
from shmvec._isolation.code import parameters_of
from shmvec._types import Arguments, Function, GymEnv, Keywords
from shmvec._wire.serial import Parcel
from shmvec.stored import stored


def reset_arguments(env: Any, arguments: Keywords) -> Keywords:
    """Leave `options=None` out for an env whose `reset` has no such parameter."""
    if arguments.get("options", ...) is not None:
        return arguments
    parameters = parameters_of(env.reset)
    if "options" in parameters or any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name != "options"}


@stored
def get(env: GymEnv, name: str) -> object:
    return env.get_wrapper_attr(name)


@stored
def has(env: GymEnv, name: str) -> bool:
    try:
        env.get_wrapper_attr(name)
    except AttributeError:
        return False
    return True


@stored
def set_outermost(env: GymEnv, name: str, value: object) -> str | None:
    """Set an attribute on the outermost wrapper, as SB3 does.

    If the new attribute only hides one of an inner layer, return the name of that layer's class.
    """
    owners = [] if hasattr(env, name) else [x for x in layers_of(env) if hasattr(x, name)]
    setattr(env, name, value)
    return type(owners[0]).__name__ if owners else None


@stored
def set_on_owner(env: GymEnv, name: str, value: object) -> None:
    env.set_wrapper_attr(name, value)


@stored
def method(env: GymEnv, name: str, args: Arguments, kwargs: Keywords) -> object:
    return env.get_wrapper_attr(name)(*args, **kwargs)


ACTION_MASKS: Arguments = method, "action_masks", (), {}
"""The call that returns an env's masks."""


@stored
def call_or_get(env: GymEnv, name: str, args: Arguments, kwargs: Keywords) -> object:
    found = env.get_wrapper_attr(name)
    return found(*args, **kwargs) if callable(found) else found


@stored
def apply(env: Any, function: Function, *items: object) -> object:
    return function(env if isinstance(env, gymnasium.Env) else env.subject, *items)


@stored
def reset_unplayed(env: GymEnv, keywords: Parcel) -> None:
    """Reset with the options in this parcel, only for the sake of what the env keeps of them."""
    env.reset(options=keywords.open("the reset options")["options"])
    allow_next_reset(env)


@stored
def is_wrapped(env: GymEnv, module: str, name: str) -> bool:
    """Return whether the env has a wrapper of the named class.

    The class goes by name because unpickling SB3's Monitor class would load torch into the worker.
    """
    return any(is_instance(layer, f"{module}.{name}") for layer in layers_of(env)[:-1])

"""An env's *layers* are its wrappers and the env itself. Any of them may be declared packable."""

from __future__ import annotations

from typing import Any

import gymnasium

from shmvec._packing import libraries
from shmvec._packing.reach import Reach

DECLARATION = "shmvec_packable"


def layers_of(env: Any) -> list[Any]:
    """Return the wrappers from the outside in, and then the env."""
    layers = [getattr(env, "parallel_env", env)]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    return layers


def undeclared(layers: list[Any]) -> list[Any]:
    """Return the outer layers that no declaration covers. One covers its layer and those inside."""
    for position, layer in enumerate(layers):
        metadata = getattr(layer, "metadata", {})
        is_passed_on = metadata is getattr(getattr(layer, "env", None), "metadata", None)
        if metadata.get(DECLARATION) and not is_passed_on:
            return layers[:position]
    return layers


def is_declared(env: Any) -> bool:
    """Whether the env is declared packable, with only trusted wrappers around the declaration."""
    layers = layers_of(env)
    above = undeclared(layers)
    if len(above) == len(layers) or not are_trusted(above):
        return False
    return not Reach().follow(above, stop_at=layers[len(above) :]).has_own_code


def are_trusted(layers: list[Any]) -> bool:
    return all(type(layer).__module__.startswith(libraries.TRUSTED_LAYERS) for layer in layers)


def may_render(layer: Any) -> bool:
    """Whether a layer's class suggests that it renders, which may start threads or an encoder."""
    bases = (base.__module__ + base.__name__ for base in type(layer).__mro__)
    return any("render" in name.lower() for name in bases)

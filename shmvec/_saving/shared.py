"""Finding the objects that an env shares with the script, or with other envs of its process.

Loading an env gives it new objects. One that is shared has to be filled in place instead, so it is
saved as a part of the training.
"""

from __future__ import annotations

import collections
import sys

from shmvec._foreign.gymnasium import layers_of
from shmvec._saving import contents, layers
from shmvec._saving.surroundings import ATOMS, BY_VALUE, CODE, Key, children_of, describe

_OF_TRAININGS = ("torch.", "stable_baselines3.common.base_class")


def objects_in(env: object) -> tuple[dict[str, object], set[str]]:
    """Return the env's changeable objects by their paths, and the paths of the shared ones.

    An object is shared if it has more references than the env accounts for.
    """
    found, references = _search(env)
    alone: dict[str, object] = {"": []}
    unshared = sys.getrefcount(alone[""])  # That is a dict's reference, and the call's own.
    shared = {x for x in found if sys.getrefcount(found[x]) > unshared + references[x]}
    return found, shared


def _search(env: object) -> tuple[dict[str, object], dict[str, int]]:
    every = layers_of(env)
    queue: list[tuple[Key, object]] = [
        (((f"{depth}:{type(layer).__name__}",), f".{name}"), value)
        for depth, layer in enumerate(every)
        for name, value in layers.attributes_to_save(layer).items()
    ]
    counts = collections.Counter(map(id, every))
    found = {}
    for key, value in queue:
        counts[id(value)] += 1
        if counts[id(value)] > 1 or isinstance(value, CODE):
            continue
        is_plain = contents.can_refill(value)
        if is_plain or _is_of_a_training(value):
            found[describe(key)] = value
        if (is_plain or isinstance(value, BY_VALUE)) and not _is_of_a_training(value):
            children = children_of(value, is_open=True)
            queue += (((key, step), x) for step, x in children if type(x) not in ATOMS)
    return found, {path: counts[id(value)] for path, value in found.items()}


def _is_of_a_training(value: object) -> bool:
    """Whether it is a model, a network or a tensor, which a training fills in place."""
    return any(contents.module_of(x).startswith(_OF_TRAININGS) for x in type(value).__mro__)

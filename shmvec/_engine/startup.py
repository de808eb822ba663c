"""From the envs' descriptions to the shape of the ring."""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np

from shmvec._engine import slots
from shmvec._transport import system
from shmvec._transport.layout import Leaf, mismatch
from shmvec._transport.messages import Description
from shmvec._transport.ring import RingSpec


def check_layouts(descriptions: list[Description]) -> None:
    for env, description in enumerate(descriptions):
        for name in ("observation", "action"):
            first, own = getattr(descriptions[0], name), getattr(description, name)
            for expected, found in itertools.zip_longest(first.leaves, own.leaves):
                if expected != found:
                    what = f"env {env} differs from env 0 in its {name} space"
                    path = (expected or found).path
                    error = mismatch(what, path, _describe(expected), _describe(found))
                    error.env_index, error.phase, error.cause = env, "start", str(error)
                    error.hint = (
                        "Envs may differ in bounds, but must agree in keys, shapes and dtypes."
                    )
                    error._append(error.hint)
                    raise error


def _describe(leaf: Leaf | None) -> str:
    if leaf is None:
        return "no such key"
    kind = f"{np.dtype(leaf.dtype)} of shape {leaf.shape}" if leaf.dtype else "an object"
    return f"{kind} at {list(leaf.path)}" if leaf.path else kind


def choose_ring(
    first: Description, num_envs: int, *, copy: bool
) -> tuple[RingSpec, type[slots.Copied]]:
    spec, room = RingSpec(num_envs, first.observation, first.action, 1), system.available_memory()
    for policy in slots.policies(spec.slot_bytes, copy=copy):
        spec = dataclasses.replace(spec, slots=policy.count)
        if spec.size <= room:
            return spec, policy
    raise MemoryError(
        f"the buffers for {num_envs} envs need {spec.size:,} bytes, and {room:,} are available. "
        "Use fewer envs or smaller observations."
    )

"""The dicts in a checkpoint of envs, as they are in today's version."""

from __future__ import annotations

from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from shmvec._types import Info, Keywords, StateDict


class Generators(TypedDict):
    """The global generators of one scope."""

    numpy: StateDict
    own: tuple[object, ...]
    """That is Python's `random`."""
    torch: NDArray[np.uint8] | None
    torch_due: object
    torch_is_ours: bool | None
    ours: list[str]
    """The generators that the env's code has never seeded."""
    in_use: bool


class Layers(TypedDict):
    """The pickled state of an env's layers."""

    pickle: bytes
    chunks: list[bytes]
    """The pieces of long bytes, which the pickle refers to by their positions."""
    tables: list[str]
    """The names of the chunks of its large arrays."""
    classes: list[tuple[tuple[object, ...], bytes | None]]
    """The key of each of the env's classes, with a pickle of it if no import could find it."""
    has_keys: bool
    has_globals: bool


class EnvState(TypedDict):
    """What a worker saves of one env."""

    layers: list[str]
    data: Layers | None
    """It is None if the env has to begin a new episode. It then has `wrappers` instead."""
    wrappers: Layers | None
    obstacle: str | None
    doubts: list[str]
    python: tuple[int, int] | None
    has_own_stream: bool
    seed: int | None
    was_reset: bool
    reset_due: bool
    episode_length: int
    block: range | None
    generators: Generators | None
    """Those of a rollout's policy, which are the env's too unless it has `own_generators`."""
    own_generators: Generators | None


class _Latest(TypedDict):
    obs: object
    terminated: bool
    truncated: bool
    absent: bool


class Row(_Latest, total=False):
    """One row of the ring. It has these further keys if a pool has yet to hand it out."""

    reward: object
    info: Info
    reset_info: Info
    final: object


KeptCall = tuple[bytes, Keywords]
"""The pickled call, and the other fields of its `Call`."""


class Entry(TypedDict):
    """All that a checkpoint holds of one env."""

    state: EnvState
    rows: list[Row]
    kept_calls: list[KeptCall]
    kept_options: bytes | None
    seed: int | None
    builds: int
    sharing: range | None
    """The envs that had the same globals."""

"""What the trainer and a worker tell each other when the request word isn't enough.

Users' objects appear here only as bytes, so that these messages always unpickle, and so that a
bad object fails where its env can be named.
"""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

from gymnasium.vector import AutoresetMode

from shmvec._transport.layout import Layout
from shmvec._transport.ring import RingSpec
from shmvec.errors import ShmVecError


class Phase(enum.IntEnum):
    STEP = 0
    RESET = 1
    CALL = 2
    START = 3
    CLOSE = 4

    @property
    def label(self) -> str:
        return self.name.lower()


@dataclasses.dataclass
class Context:
    """The trainer as it was at construction."""

    registry: dict[str, bytes | str]
    """Each Gymnasium spec, pickled, or the reason why it couldn't be."""
    path: list[str]
    argv: list[str]
    cwd: str | None
    environ: dict[str, str]
    affinity: list[int]


@dataclasses.dataclass
class Setup:
    """What is the same for all workers of one vector env."""

    context: Context
    autoreset: AutoresetMode
    serializer: str
    max_memory: int | None
    partial_resets: bool
    """Whether a reset may leave envs out, which then have to repeat their last observation."""
    convert: str | None
    """`module:function` that turns a legacy gym env into a Gymnasium one."""


@dataclasses.dataclass
class Build:
    """How to make one env, for the first time or again."""

    factory: bytes
    attributes: list[bytes] = dataclasses.field(default_factory=list)
    """The `set_attr` calls to repeat."""
    monitor_files: list[str] = dataclasses.field(default_factory=list)
    kept_options: bytes | None = None
    seed: int | None = None
    """For the first reset, unless that brings its own."""
    force_seed: bool = False
    """Even then: the old env failed on that seed."""
    failure: str | None = None
    ending: bytes | None = None
    """The step result that ends the old env's episode."""
    episode_over: bool = False
    """The trainer has already seen that episode end."""


@dataclasses.dataclass
class Description:
    """What the trainer learns of an env that was built."""

    observation: Layout
    action: Layout
    packable: bool
    monitor_files: list[str]
    details: bytes
    """(observation space, action space, metadata, render mode)"""


@dataclasses.dataclass
class Request:
    payload: dict[int, Any] = dataclasses.field(default_factory=dict)
    """By env: pickled action leaves, a `Reset`, or a `Call`."""
    builds: dict[int, Build] = dataclasses.field(default_factory=dict)
    setup: Setup | None = None
    envs: range = range(0)
    """The worker's block. It comes with `setup`."""
    only_if_packable: bool = False
    ring: RingSpec | None = None
    home: int | None = None
    """The worker's own core, counted within its affinity, if there is one worker per core."""


@dataclasses.dataclass
class Reset:
    arguments: bytes
    seed: int | None
    kept_options: bytes | None


@dataclasses.dataclass
class Call:
    call: bytes
    """(function, *arguments); the function takes the env first."""
    attribute: str | None = None
    """The attribute that it sets, if it is a `set_attr`."""


@dataclasses.dataclass
class Fault:
    env: int
    phase: Phase
    error: ShmVecError | None
    """None if nothing went wrong, but the worker has outgrown `max_worker_memory`."""


@dataclasses.dataclass
class Report:
    forms: list[Any] = dataclasses.field(default_factory=list)
    pickles: dict[tuple[int, int], bytes] = dataclasses.field(default_factory=dict)
    results: dict[int, bytes] = dataclasses.field(default_factory=dict)
    descriptions: dict[int, Description] = dataclasses.field(default_factory=dict)
    faults: list[Fault] = dataclasses.field(default_factory=list)
    endless: list[int] = dataclasses.field(default_factory=list)
    """Envs with no time limit whose episode has reached ENDLESS_STEPS."""


ENDLESS_STEPS = 100_000

"""What the trainer and a worker tell each other when the request word isn't enough.

Users' objects appear here only as parcels and bytes, so that these messages always unpickle, and
so that a bad object fails where its env can be named.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._memory.counters import Phase
from shmvec._memory.ring import RingSpec, RowSpec
from shmvec._memory.serial import Parcel
from shmvec._os import Inheritance
from shmvec.errors import ShmVecError


class Hook:
    """What a face adds to the making and stepping of its envs. It runs where they do."""

    def make(self, factory: Callable[[], Any], memo: Any) -> Any:
        """`memo` is that of the env which this one replaces, or None."""
        return factory()

    def memo(self, env: Any) -> Any:
        return None

    def extra(self, env: Any) -> Callable[[], Any] | None:
        """A call whose result may come with a step. It must change nothing."""
        return None


class Digest(NamedTuple):
    """What two processes compare of one variable."""

    checksum: int
    parts: frozenset[int] | None
    """For a container, the checksums of its items."""
    is_code: bool


@dataclasses.dataclass
class ScriptState:
    """What a worker needs to notice that the script has changed a module."""

    digests: dict[str, dict[str, Digest]] = dataclasses.field(default_factory=dict)
    """By module and variable."""
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    """By module."""
    sources: list[str] = dataclasses.field(default_factory=list)
    """The text of the user's files that are making the vector env."""


@dataclasses.dataclass
class TrainerState:
    """The trainer as it was at construction."""

    registry: dict[str, bytes | str]
    """Each Gymnasium spec, pickled, or the reason why it couldn't be."""
    path: list[str]
    argv: list[str]
    cwd: str | None
    environ: dict[str, str]
    log_levels: dict[str, int]
    inheritance: Inheritance
    settings: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    script: ScriptState = dataclasses.field(default_factory=ScriptState)


@dataclasses.dataclass
class BlockSpec:
    """What is the same for all blocks of one vector env."""

    envs_on_machine: int
    autoreset: AutoresetMode
    serializer: str
    hook: Hook
    batched: bool
    max_memory: int | None
    taped: bool
    has_spares: bool = False
    check_finite: bool = False
    copies_code: bool = False
    """Envs that share a process get a private copy of their code, as under `workers="auto"`."""

    @property
    def same_step(self) -> bool:
        return self.autoreset is AutoresetMode.SAME_STEP


def derived_seed(seed: int | None, *keys: int) -> int:
    """Another one, which is the same on every run if there is a `seed`."""
    entropy = None if seed is None else [abs(seed), *keys]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0]) >> 1


@dataclasses.dataclass(frozen=True)
class Build:
    """How to make one env, for the first time or again."""

    factory: Parcel | None
    """None if the worker, a fork of the trainer, has it."""
    kept_calls: tuple[Call, ...] = ()
    memo: Any = None
    kept_options: Parcel | None = None
    seed: int | None = None
    """For the first reset, unless that brings its own."""
    force_seed: bool = False
    """Even then: the old env failed on that seed."""
    failure: str | None = None
    ending: Parcel | None = None
    """For each row, the step result that ends the old env's episode."""
    rows_over: tuple[bool, ...] = (False,)
    """For each row, whether the trainer has already seen that episode end."""
    apart_because: str | None = None
    """Why it has a process to itself, if the user might want to hear that."""
    lost_calls: tuple[str, ...] = ()
    """The names of calls that changed the old env and weren't kept."""


@dataclasses.dataclass(frozen=True)
class Call:
    call: Parcel
    """(function, *arguments); the function takes the env first."""
    keep_as: str | None = None
    """A new env gets it again, unless a later call was kept under the same name."""
    after_reset: bool = False
    """Of a kept call: the env had been reset when it first got the call."""


class History(NamedTuple):
    """What it takes to build an env again. It lasts across restarts, and across `close()`."""

    factory: Parcel
    kept_calls: tuple[Call, ...] = ()
    memo: Any = None
    kept_options: Parcel | None = None
    seed: int | None = None
    builds: int = 0
    restarts: int = 0
    failures: tuple[tuple[float, int | None], ...] = ()
    """For each recent failure: when it came, and after how many steps."""
    was_reset: bool = False
    unkept_calls: tuple[str, ...] = ()
    """The names of calls that have changed the env, and that a new env won't get."""

    def next_build(self) -> tuple[History, Build]:
        seed = derived_seed(self.seed, self.builds) if self.builds else None
        build = Build(self.factory, self.kept_calls, self.memo, self.kept_options, seed)
        build = dataclasses.replace(build, lost_calls=self.unkept_calls)
        return self._replace(builds=self.builds + 1), build

    def keeping(self, call: Call) -> History:
        """The call replaces an earlier one of its name. If that one came before the first reset,
        the reset may depend on it, so this one will come before the reset too.
        """
        others = [x for x in self.kept_calls if x.keep_as != call.keep_as]
        earlier = [x.after_reset for x in self.kept_calls if x.keep_as == call.keep_as]
        call = dataclasses.replace(call, after_reset=self.was_reset and all(earlier))
        return self._replace(kept_calls=(*others, call))


class Welcome(NamedTuple):
    """What a new worker is told with its first request."""

    trainer: TrainerState
    start_method: str | None
    spec: BlockSpec
    envs: range
    shift: int
    """What `env_index` adds for a spare."""


@dataclasses.dataclass
class Request:
    order: Any
    """An `Order`."""
    builds: dict[int, Build] = dataclasses.field(default_factory=dict)
    ring: RingSpec | None = None
    home: int | None = None
    """The worker's own core, if there is one worker for each core."""
    welcome: Welcome | None = None


@dataclasses.dataclass
class Description:
    """What the trainer learns of an env that was built."""

    rows: RowSpec
    details: bytes
    """(observation space, action space, metadata, render mode)"""
    memo: Any = None
    has_extra: bool = False
    has_reward_vectors: bool = False
    """A guess, which serves until a step shows."""
    has_own_generators: bool = False
    """It shares a process, but not the global generators."""
    may_draw: bool = False
    """Its code names a global generator."""


@dataclasses.dataclass(frozen=True)
class Apart:
    """A worker has met an env that can't share a process, and has given up all its other envs."""

    reason: str
    """Empty if the env says so itself."""
    needs_new_process: bool
    """The worker is no longer like a new process, so it has not kept even this env."""


@dataclasses.dataclass
class Fault:
    env: int
    phase: Phase
    error: ShmVecError | None
    """None if nothing went wrong, but the worker has outgrown `max_worker_memory`."""


@dataclasses.dataclass
class Reply:
    forms: list[Any] = dataclasses.field(default_factory=list)
    spills: dict[int, bytes] = dataclasses.field(default_factory=dict)
    answers: dict[int, bytes] = dataclasses.field(default_factory=dict)
    descriptions: dict[int, Description] = dataclasses.field(default_factory=dict)
    apart: dict[int, Apart] = dataclasses.field(default_factory=dict)
    faults: list[Fault] = dataclasses.field(default_factory=list)
    notices: dict[str, str] = dataclasses.field(default_factory=dict)
    """By topic. The user hears of each topic once."""
    changes: set[tuple[int, str]] = dataclasses.field(default_factory=set)
    """The env and name of each call that was found to change an env, and isn't kept."""
    has_log_entries: set[bool] = dataclasses.field(default_factory=set)
    """Not empty if the journal has new entries."""
    wants_spare: set[bool] = dataclasses.field(default_factory=set)
    """Not empty if the env's episode has ended, and a spare is to go on."""

    @classmethod
    def union(cls, reports: list[Reply]) -> Reply:
        whole = cls()
        for report in reports:
            for own, part in zip(vars(whole).values(), vars(report).values(), strict=True):
                (own.extend if isinstance(own, list) else own.update)(part)
        return whole

    def clear(self) -> None:
        """The containers stay, as writers hold them."""
        for part in vars(self).values():
            part.clear()

"""The messages that the trainer and a worker exchange when one word isn't enough.

Users' objects appear here only as parcels and bytes. So a message always unpickles, and a bad
object fails later, at a point where the error can name its env.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode

from shmvec._os import Inheritance
from shmvec._types import Arguments, Factory, GymEnv
from shmvec._wire.counters import Phase
from shmvec._wire.forms import Form
from shmvec._wire.ring import RingSpec, RowSpec
from shmvec._wire.serial import Parcel
from shmvec.errors import ShmVecError
from shmvec.stored import stored

if TYPE_CHECKING:
    from shmvec._wire.jobs import Order


@stored
class Hook:
    """Lets a face customise how its envs are made and stepped. It runs in the envs' process."""

    def make(self, factory: Factory, memo: list[str] | None) -> object:
        """Make an env. If it replaces another, `memo` is what `memo()` returned for that one."""
        return factory()

    def memo(self, env: object) -> list[str] | None:
        """Return what a replacement for this env must know, such as the path of its log file."""
        return None

    def extra(self, env: GymEnv) -> Callable[[], object] | None:
        """Return a function whose result can be sent along with a step, such as action masks.

        The function must not change the env.
        """
        return None


class Value(NamedTuple):
    """A variable of a module, as the trainer has it."""

    digest: int | None
    """It is None if the value can't be pickled."""
    pickled: bytes | None
    kind: str
    is_wanted: bool
    """Whether the envs' code is known to name it."""


@dataclasses.dataclass
class Program:
    """What a worker that starts afresh needs, to see the program as the trainer does."""

    needed: list[str]
    """The loaded modules that the factories reach."""
    values: dict[str, dict[str, Value]] = dataclasses.field(default_factory=dict)
    """By module, and by the name of a variable or of a class's attribute."""
    aliases: dict[str, str] = dataclasses.field(default_factory=dict)
    """Further names of libraries in `sys.modules`."""
    script: dict[str, str] = dataclasses.field(default_factory=dict)
    """How multiprocessing imports the script. It is empty unless that has a main guard."""


@dataclasses.dataclass
class TrainerState:
    """The trainer process's state when the vector env was made. Workers copy it."""

    path: list[str]
    argv: list[str]
    cwd: str | None
    environ: dict[str, str]
    log_levels: dict[str, int]
    inheritance: Inheritance
    entropy: list[int]
    """The source of the envs' global random numbers."""
    inherited_bytes: int = 0
    """The resident memory that a copy has from the start. It doesn't count as a worker's."""
    is_copied: bool = False
    """Whether workers are copies of the trainer, and so need none of the following."""
    registry: dict[str, bytes | str] = dataclasses.field(default_factory=dict)
    """Each Gymnasium spec, pickled, or the reason why it couldn't be."""
    settings: dict[str, dict[str, object]] = dataclasses.field(default_factory=dict)
    warning_filters: list[Arguments] = dataclasses.field(default_factory=list)
    program: Program | None = None


@dataclasses.dataclass
class BlockSpec:
    """The settings that all blocks of one vector env share."""

    envs_on_machine: int
    autoreset: AutoresetMode
    serializer: str
    hook: Hook
    batched: bool
    max_memory: int | None
    taped: bool
    restarts: bool = False
    has_spares: bool = False
    check_finite: bool = False
    is_counted: bool = False
    """Whether the user has chosen the number of workers."""

    @property
    def same_step(self) -> bool:
        return self.autoreset is AutoresetMode.SAME_STEP


def derived_seed(seed: int | None, *keys: int) -> int:
    """Return a new seed that depends only on `seed` and `keys`, or a random one for None."""
    entropy = None if seed is None else [abs(seed), *keys]
    return int(np.random.SeedSequence(entropy).generate_state(1)[0]) >> 1


@dataclasses.dataclass(frozen=True)
class Build:
    """How to make one env, for the first time or again."""

    factory: Parcel | None
    """The factory, or None if the worker is a fork of the trainer and has inherited it."""
    kept_calls: tuple[Call, ...] = ()
    memo: list[str] | None = None
    kept_options: Parcel | None = None
    seed: int | None = None
    """The seed of the first reset, unless the user gives that reset a seed."""
    force_seed: bool = False
    """Whether to use `seed` even in place of the user's, because the old env failed on theirs."""
    failure: str | None = None
    ending: Parcel | None = None
    """The step result that ends the old env's episode, one for each row."""
    rows_over: tuple[bool, ...] = (False,)
    """Whether the trainer has already seen that episode end, for each row."""
    apart_because: str | None = None
    """The reason why the env has a process to itself, if the user may need to hear it."""


@dataclasses.dataclass(frozen=True)
class Call:
    """A function to apply to an env. A *kept* call is repeated on an env that is built again."""

    call: Parcel
    """The tuple (function, *arguments). The function takes the env as its first argument."""
    keep_as: str | None = None
    """The name to keep the call under, or None. It replaces an earlier call of that name."""
    after_reset: bool = False
    """Whether the env had been reset when it first got this kept call."""
    number: int = 0
    """It counts the calls that shmvec keeps unasked. It is 0 for those that the user has named."""
    label: str = ""
    """For a call with a number: the name of the user's method or function."""
    has_gaps: bool = False
    """Whether earlier calls with this label have been dropped, as there were too many."""


SNAPSHOT = "the env's state"
WRAPPERS = "the wrappers' state"
ONE_OF_SEVERAL = " with its own values"
"""This ends the name of a closure or the like. Another of that name may set something else."""
MOST_CALLS = 256
_MOST_CALL_BYTES = 16 << 20


def keeping(calls: tuple[Call, ...], call: Call) -> tuple[Call, ...]:
    """Return the kept calls with this one last, in place of any earlier call of its name.

    A snapshot of the whole env also replaces all calls with a number. An env that has no snapshots
    may get too many. It then loses the oldest call of the method that is called most.
    """
    is_whole = call.keep_as == SNAPSHOT
    kept = []
    for earlier in calls:
        if earlier.keep_as != call.keep_as and not (is_whole and earlier.number):
            kept.append(earlier)
        elif str(call.keep_as).endswith(ONE_OF_SEVERAL) and earlier.call is not call.call:
            kept.append(dataclasses.replace(earlier, keep_as=None, number=1, label="apply"))
    kept.append(call)
    if len(kept) > MOST_CALLS or sum(x.call.size for x in kept if x.label) > _MOST_CALL_BYTES:
        labels = [x.label for x in kept]
        for label, count in collections.Counter(filter(None, labels)).most_common(1):
            if count > 1:
                second = labels.index(label, labels.index(label) + 1)
                kept[second] = dataclasses.replace(kept[second], has_gaps=True)
                del kept[labels.index(label)]
    return tuple(kept)


class History(NamedTuple):
    """Everything needed to build an env again. It outlasts restarts and `close()`."""

    factory: Parcel
    kept_calls: tuple[Call, ...] = ()
    memo: list[str] | None = None
    kept_options: Parcel | None = None
    seed: int | None = None
    builds: int = 0
    restarts: int = 0
    failures: tuple[tuple[float, int | None], ...] = ()
    """The time of each recent failure, and the number of steps that the env had taken by then."""
    was_reset: bool = False

    def next_build(self) -> tuple[History, Build]:
        """Return the history with one more build counted, and that build."""
        seed = derived_seed(self.seed, self.builds) if self.builds else None
        build = Build(self.factory, self.kept_calls, self.memo, self.kept_options, seed)
        return self._replace(builds=self.builds + 1), build

    def keeping(self, call: Call) -> History:
        """Return the history with this call kept, in place of any earlier call of its name.

        If the earlier call came before the first reset, that reset may depend on it. The new call
        is then repeated before the reset too.
        """
        earlier = [x.after_reset for x in self.kept_calls if x.keep_as == call.keep_as]
        call = dataclasses.replace(call, after_reset=self.was_reset and all(earlier))
        return self._replace(kept_calls=keeping(self.kept_calls, call))


class Welcome(NamedTuple):
    """What a new worker is told with its first request."""

    trainer: TrainerState
    own_environ: dict[str, str]
    """The variables that the `environ` option gives this worker."""
    spec: BlockSpec
    envs: range
    shift: int
    """The number that is added to the env's index to give a spare's `env_index()`."""


@dataclasses.dataclass
class Request:
    """A job as the worker receives it, with whatever the worker needs first."""

    order: Order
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
    """The pickled tuple (observation space, action space, metadata, render mode)."""
    memo: list[str] | None = None
    has_extra: bool = False
    has_reward_vectors: bool = False
    """Whether rewards seem to be vectors. The first nonzero reward settles the question."""
    has_own_generators: bool = False
    """Whether the env has a private state for the global generators, in a shared process."""


@dataclasses.dataclass
class Fault:
    """A worker's account of an env that could not finish its job."""

    env: int
    phase: Phase
    error: ShmVecError | None
    """The error, or None if the worker has merely outgrown `max_worker_memory`."""


@dataclasses.dataclass
class Reply:
    """What a worker sends back besides the rows in the ring. It is empty after most steps."""

    forms: list[Form] = dataclasses.field(default_factory=list)
    spills: dict[int, bytes] = dataclasses.field(default_factory=dict)
    answers: dict[int, bytes] = dataclasses.field(default_factory=dict)
    descriptions: dict[int, Description] = dataclasses.field(default_factory=dict)
    apart: dict[int, str] = dataclasses.field(default_factory=dict)
    """An env that can't share a process, and why. The reason is "" if the env says so itself.

    The worker keeps the envs before it, or this env alone if it is the first.
    """
    faults: list[Fault] = dataclasses.field(default_factory=list)
    notices: dict[str, str] = dataclasses.field(default_factory=dict)
    """Warnings by topic. The user gets one warning for each topic."""
    kept: list[tuple[int, Call]] = dataclasses.field(default_factory=list)
    """The calls and snapshots that an env is to get if it is built again, each with its env."""
    has_log_entries: set[bool] = dataclasses.field(default_factory=set)
    """A flag: the set is not empty if the journal has new entries."""
    wants_spare: set[bool] = dataclasses.field(default_factory=set)
    """A flag: the set is not empty if the episode has ended, and a spare must take over."""

    @classmethod
    def union(cls, replies: list[Reply]) -> Reply:
        """Return a new reply with the contents of all the given ones."""
        whole = cls()
        for reply in replies:
            for own, field in zip(vars(whole).values(), vars(reply).values(), strict=True):
                (own.extend if isinstance(own, list) else own.update)(field)
        return whole

    def clear(self) -> None:
        """Empty the containers in place, because the worker's writers hold references to them."""
        for field in vars(self).values():
            field.clear()

"""What the scheduler asks of runners, and what they give back."""

from __future__ import annotations

import abc
import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from shmvec._memory.channel import SLOT_SHIFT
from shmvec._memory.counters import Counters
from shmvec._memory.messages import BlockSpec, Build, Phase, Report, Roll, TrainerState
from shmvec._memory.ring import Ring, RingSpec
from shmvec._memory.track import Track
from shmvec._os import Preload
from shmvec._runners.notes import Note
from shmvec.errors import ShmVecError
from shmvec.options import _Options

LOOK_INTERVAL = 0.05


class Job(NamedTuple):
    phase: Phase
    envs: Sequence[int] | None = None
    """None for all that the receiver has."""
    orders: dict[int, Any] = {}
    slot: int = 0
    flags: int = 0
    pooled: bool = False
    """Its envs become ready one by one, instead of being collected together."""
    mends: bool = False
    """It resets every env, so it makes all earlier jobs and failures void."""
    void: bool = False
    builds: dict[int, Build] = {}
    fresh: bool = False
    """It takes a new process, and has builds for the whole block."""
    only_if_packable: bool = False
    roll: Roll | None = None
    number: int = 0
    """Given by the scheduler. A runner's jobs have ever greater ones."""

    @property
    def word(self) -> int:
        return self.phase | self.flags | self.slot << SLOT_SHIFT

    @property
    def is_unwanted_rollout(self) -> bool:
        return self.void and self.roll is not None

    def envs_in(self, block: range) -> Sequence[int]:
        return block if self.envs is None else self.envs

    def narrowed(self, envs: Sequence[int], *, whole: bool = False) -> Job:
        """The part for `envs`. With `whole`, they are all that the receiver has."""
        orders = self.orders and {env: self.orders[env] for env in envs if env in self.orders}
        return self._replace(envs=None if whole else envs, orders=orders)


class Cause(enum.Enum):
    RAISED = enum.auto()
    OUTGROWN = enum.auto()
    """Nothing went wrong, but the worker is past `max_worker_memory`."""
    DIED = enum.auto()
    HUNG = enum.auto()
    SLOW = enum.auto()
    """Only for a warning."""
    NODE_LOST = enum.auto()
    GONE = enum.auto()
    """The runner had no envs to begin with, after a failure that has been reported."""
    INTERRUPTED = enum.auto()
    """With `workers=0`, an interrupt left the job half done."""


@dataclasses.dataclass
class Failure:
    """The facts. Those that don't apply, or couldn't be learnt, are None."""

    cause: Cause
    env: int
    phase: Phase
    block: range
    in_call: bool = False
    pid: int | None = None
    node: str | None = None
    episode: int | None = None
    steps: int | None = None
    episode_steps: int | None = None
    error: ShmVecError | None = None
    stack: str | None = None
    seconds: float | None = None
    exit_code: int | None = None
    memory: int | None = None
    was_stopped: bool = False
    was_orphaned: bool = False
    out_of_memory: bool = False
    text: str | None = None
    tape: tuple[bytes, bool] | None = None


def failure_of(
    cause: Cause, counters: Counters, block: range, k: int, phase: Phase, **facts: Any
) -> Failure:
    steps, resetting = counters.steps(k), phase is Phase.RESET
    return Failure(
        cause,
        block[k],
        phase,
        block,
        episode=counters.episodes[k] + resetting,
        steps=steps,
        episode_steps=0 if resetting else counters.episode_length(k),
        **facts,
    )


class Outcome(NamedTuple):
    report: Report | None = None
    failures: Sequence[Failure] = ()
    lost: bool = False
    """No reply came, and the process is gone."""
    track: Track | None = None

    @property
    def spoils_the_block(self) -> bool:
        """Whether all the runner's envs have to be built again, in a new process."""
        return self.lost or any(
            x.phase is Phase.START or x.cause is Cause.OUTGROWN for x in self.failures
        )

    def unfinished(self, envs: Sequence[int]) -> list[int]:
        if self.lost or any(x.phase is Phase.START for x in self.failures):
            return list(envs)
        return list(dict.fromkeys(failure.env for failure in self.failures))


SUCCESS = Outcome()


class Runner(abc.ABC):
    """An interrupt may cut either method short anywhere. Calling it again completes it."""

    def __init__(self, envs: range) -> None:
        self.envs = envs
        self.posted = 0
        """The number of the latest job that has been posted in full."""

    @abc.abstractmethod
    def post(self, job: Job) -> None: ...

    @abc.abstractmethod
    def poll(self, job: Job) -> Outcome | None:
        """Once there is an outcome, it stays the same until the next job."""

    def cancel(self, job: Job) -> None:  # noqa: B027
        """Have a posted rollout end after its current step. It still has to be polled."""

    def narrow(self, report: Report) -> None:
        """A worker that met an env which can't be packed has kept that one alone."""
        for env in report.apart:
            self.envs = range(env, env + 1)


Busy = Mapping[Runner, Sequence[Job]]
"""The first job of each runner is its current one."""


@dataclasses.dataclass
class Terms:
    """What a site is told as it opens."""

    options: _Options
    trainer: TrainerState
    block: BlockSpec
    start_method: str | None
    num_envs: int
    variables: dict[int, dict[str, str]]
    """What `environ` gave, by `env_index`."""
    preload: Preload = dataclasses.field(default_factory=Preload)
    factories: Sequence[Callable[[], Any]] = ()
    """For forks of the trainer to inherit."""


class Site(abc.ABC):
    """The runners of one vector env, which are all of one kind, and what they share."""

    ring: Ring | None = None

    def __init__(self, terms: Terms, tell: Callable[[Note], None]) -> None:
        """`tell` takes what is meant for the user's logs and warnings. It may raise."""
        self.terms = terms
        self.tell = tell

    @abc.abstractmethod
    def shares(self, num_envs: int) -> list[tuple[range, int]]:
        """The envs of each machine, and its cores."""

    @abc.abstractmethod
    def add_runner(self, envs: range) -> Runner: ...

    @abc.abstractmethod
    def attach(self, spec: RingSpec) -> Ring:
        """Make the ring. Runners take it up with their next job of phase START."""

    def send(self, busy: Busy) -> None:  # noqa: B027
        """Carry posts, where they don't travel by themselves."""

    def receive(self, busy: Busy) -> None:  # noqa: B027
        """Likewise for outcomes."""

    def look(self, busy: Busy, waiting_since: float) -> None:  # noqa: B027
        """Find the runners that have died or are overdue. Their polls will tell."""

    @abc.abstractmethod
    def sleep(self, busy: Busy, timeout: float) -> None:
        """Until a poll may succeed. For pooled jobs, another thread may use the site meanwhile."""

    @abc.abstractmethod
    def stats(self) -> list[dict[str, Any]]:
        """For each worker, with its envs' counters under "envs"."""

    def check_room(self, workers: int) -> None:  # noqa: B027
        """Raise MemoryError if so many more workers can't fit."""

    @property
    def processes(self) -> list[Any]:
        return []

    @abc.abstractmethod
    def close(self, timeout: float | None) -> None:
        """`timeout` is for each env's `close()`; with 0, none is called. It may be repeated."""


def env_stats(counters: Counters, envs: range) -> list[dict[str, Any]]:
    step_times = counters.step_times(len(envs))
    return [
        {
            "env": env,
            "steps": counters.steps(k),
            "episodes": counters.episodes[k],
            "episode_length": counters.episode_length(k),
            "step_time": step_times[k],
            "reset_time": counters.reset_time[k] + counters.autoreset_time[k],
        }
        for k, env in enumerate(envs)
    ]


def split_evenly(envs: range, parts: int) -> list[range]:
    parts = min(parts, len(envs))
    edges = [-(-len(envs) * i // parts) for i in range(parts + 1)]
    return [envs[edges[i] : edges[i + 1]] for i in range(parts)]

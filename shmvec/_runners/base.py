"""What the scheduler asks of runners, and what they give back."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shmvec._memory.counters import Counters
from shmvec._memory.ring import Ring, RingSpec
from shmvec._os import Preload
from shmvec._protocol.jobs import Job, Outcome
from shmvec._protocol.messages import BlockSpec, Reply, TrainerState
from shmvec._runners.logs import LogEntry
from shmvec.options import _Options

LOOK_INTERVAL = 0.05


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

    def narrow(self, report: Reply) -> None:
        """A worker that met an env which can't be packed has kept that one alone."""
        for env in report.apart:
            self.envs = range(env, env + 1)


Busy = Mapping[Runner, Sequence[Job]]
"""The first job of each runner is its current one."""


@dataclasses.dataclass
class Settings:
    """What a backend is told as it opens."""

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
    max_concurrency: int | None = None
    actions_by_env: bool = False
    """A batch of actions has one item for each env, as in SB3, not one array for each leaf."""

    @property
    def keeps_rows(self) -> bool:
        """Whether envs may be rebuilt in mid-episode, which needs their last observations."""
        return self.options.restarts or self.block.max_memory is not None


class Backend(abc.ABC):
    """The runners of one vector env, which are all of one kind, and what they share."""

    ring: Ring | None = None

    def __init__(self, settings: Settings, tell: Callable[[LogEntry], None]) -> None:
        """`tell` takes what is meant for the user's logs and warnings. It may raise."""
        self.settings = settings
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
        """Sleep until a poll may succeed. In a pool, other threads may send meanwhile."""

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

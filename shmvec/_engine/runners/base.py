"""The interfaces through which the scheduler runs jobs: `Runner` and `Backend`."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict

from shmvec._isolation import context
from shmvec._os import Process, SharedFile
from shmvec._types import Figures
from shmvec._wire.counters import Counters
from shmvec._wire.jobs import Cause, Failure, Job, Outcome, failure_of
from shmvec._wire.logs import LogEntry
from shmvec._wire.messages import BlockSpec, Reply, TrainerState
from shmvec._wire.ring import Ring, RingSpec
from shmvec._wire.tape import read_tape
from shmvec._worker.building import kept_envs
from shmvec.options import _Options

LOOK_INTERVAL = 0.05


class WorkerStats(TypedDict):
    envs: list[Figures]
    """The counters of each of its envs, as `stats()` shows them."""
    restarts: int
    pid: int | None
    node: str | None
    memory: int


class Runner(abc.ABC):
    """Runs the jobs of one block of envs, one job at a time.

    Ctrl-C may interrupt `post` or `poll` at any point. Calling the method again with the same job
    must then finish the work, without doing any of it twice.
    """

    def __init__(self, envs: range) -> None:
        self.envs = envs
        self.posted = 0
        """The number of the latest job that has been posted in full."""

    @abc.abstractmethod
    def post(self, job: Job) -> None: ...

    @abc.abstractmethod
    def poll(self, job: Job) -> Outcome | None:
        """Return the job's outcome, or None while it runs. Later polls return the same one."""

    def cancel(self, job: Job) -> None:  # noqa: B027
        """Ask a rollout to end after its current step. The caller must still poll the job."""

    def narrow(self, reply: Reply) -> None:
        """Shrink `envs` if the worker has met an env that can't share a process."""
        for env in reply.apart:
            self.envs = kept_envs(self.envs, env)


Busy = Mapping[Runner, Sequence[Job]]
"""The queued jobs of each runner that has any. The first is the runner's current job."""


@dataclasses.dataclass
class Settings:
    """Everything that a backend needs to know in order to start workers."""

    options: _Options
    block: BlockSpec
    start_method: str | None
    num_envs: int
    variables: dict[int, dict[str, str]]
    """The environment variables that the `environ` option gave for each `env_index()`."""
    trainer: TrainerState = dataclasses.field(default_factory=context.capture)
    origin: str = ""
    """For the report: where the workers come from, and why."""
    max_concurrency: int | None = None
    cores: int | None = None
    """If given, envs are divided among workers as on a machine with so many cores."""
    actions_by_env: bool = False
    """Whether a batch of actions has one item per env, as in SB3, instead of one array per leaf."""

    @property
    def keeps_rows(self) -> bool:
        """Whether the trainer keeps the last observations, to end a rebuilt env's episode with."""
        return self.options.restarts or self.block.max_memory is not None


class Backend(abc.ABC):
    """Creates the runners of one vector env, and owns what they share, such as the ring."""

    ring: Ring | None = None

    def __init__(self, settings: Settings, tell: Callable[[LogEntry], None]) -> None:
        """`tell` passes a log record or a warning on to the user. It may raise."""
        self.settings = settings
        self.tell = tell

    @abc.abstractmethod
    def shares(self, num_envs: int) -> list[tuple[range, int]]:
        """Divide the envs among machines. Return each machine's envs and its number of cores."""

    @abc.abstractmethod
    def add_runner(self, envs: range) -> Runner: ...

    @abc.abstractmethod
    def attach(self, spec: RingSpec) -> Ring:
        """Create the ring. Each runner maps it when it gets its next `Attach` order."""

    def send(self, busy: Busy) -> None:  # noqa: B027
        """Transmit the posted jobs. Only a cluster needs this, as local workers share memory."""

    def receive(self, busy: Busy) -> None:  # noqa: B027
        """Fetch the outcomes that have arrived. Only a cluster needs this."""

    def look(self, busy: Busy, waiting_since: float) -> None:  # noqa: B027
        """Check for dead and overdue workers. Such a runner's next poll returns the failure."""

    @abc.abstractmethod
    def sleep(self, busy: Busy, timeout: float) -> None:
        """Sleep until a poll may succeed. In a pool, other threads may send meanwhile."""

    @abc.abstractmethod
    def stats(self) -> list[WorkerStats]:
        """Return one dict of statistics per worker, with its envs' counters under "envs"."""

    def check_room(self, workers: int) -> None:  # noqa: B027
        """Raise MemoryError if this many more workers would not fit in memory."""

    @property
    def processes(self) -> list[Process]:
        return []

    @abc.abstractmethod
    def close(self, timeout: float | None) -> None:
        """Close the envs and end the workers. Calling this again is harmless.

        Each env's `close()` gets `timeout` seconds. With a timeout of 0, it isn't called at all.
        """


def failures_in(
    reply: Reply, counters: Counters, envs: range, tape: SharedFile | None, pid: int | None
) -> list[Failure]:
    """Turn each fault in a block's reply into a `Failure`, with the env's counters and tape."""
    failures = []
    for fault in reply.faults:
        cause = Cause.OUTGROWN if fault.error is None else Cause.RAISED
        k = fault.env - envs.start
        facts = {"in_call": True, "pid": pid, "error": fault.error, "tape": read_tape(tape, k)}
        failures.append(failure_of(cause, counters, envs, k, fault.phase, **facts))
    return failures


def env_stats(counters: Counters, envs: range) -> list[dict[str, object]]:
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


def split_evenly(envs: range, count: int) -> list[range]:
    count = min(count, len(envs))
    edges = [-(-len(envs) * i // count) for i in range(count + 1)]
    return [envs[edges[i] : edges[i + 1]] for i in range(count)]

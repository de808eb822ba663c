"""What the engine asks of whoever steps its envs: local workers, or the nodes of a cluster."""

from __future__ import annotations

import abc
import collections
import dataclasses
import logging
import os
from typing import Any

from shmvec._engine.job import Job
from shmvec._engine.recovery import History, Recovery
from shmvec._engine.results import Results
from shmvec._transport import system
from shmvec._transport.messages import Build, Description, Phase, Setup
from shmvec._transport.ring import Ring, RingSpec
from shmvec._transport.serial import Serializer
from shmvec.errors import EnvError, EnvTimeoutError, ShmVecError, WorkerDiedError
from shmvec.options import _Options

LOG = logging.getLogger("shmvec")


@dataclasses.dataclass
class Plan:
    options: _Options
    setup: Setup
    histories: list[History]
    with_sb3: bool
    start_method: str | None = None
    max_concurrency: int | None = None
    first_env: int = 0
    node: str | None = None
    cores: int | None = None
    """The share of a cluster node, if not all of it."""


class Crew(abc.ABC):
    """Jobs go in, and results appear in `results`. A failure is survived, or raised by a wait."""

    results: Results

    def __init__(self, plan: Plan) -> None:
        self.plan, options = plan, plan.options
        self.serializer = Serializer(options.serializer)
        self.restarts = options.on_failure == "restart"
        remember = self.restarts or options.max_worker_memory is not None
        self.recovery = Recovery(plan.histories, self.serializer, enabled=remember)
        self.ready: collections.OrderedDict[int, None] = collections.OrderedDict()
        """The envs of pooled jobs that have finished, oldest first, and none of them twice."""
        self.answers: dict[int, bytes | ShmVecError] = {}
        """The outcomes of calls."""
        self.endless: list[int] = []
        self._ring_fd = system.anonymous_file()
        self._owner: int | None = os.getpid()

    @abc.abstractmethod
    def start(self, builds: dict[int, Build]) -> list[Description]: ...

    def attach(self, spec: RingSpec) -> None:
        system.reserve(self._ring_fd, spec.size)
        self.results = Results(Ring(spec, self._ring_fd, create=True), self.serializer)
        self.recovery.attach(self.results)

    @abc.abstractmethod
    def submit(self, job: Job) -> None:
        """A job that isn't pooled needs an idle crew."""

    @abc.abstractmethod
    def wait_all(self, deadline: float | None = None) -> bool:
        """Wait until no job is left. False if the deadline came first."""

    @abc.abstractmethod
    def wait_ready(self, count: int, deadline: float | None) -> None:
        """Wait until `count` envs are ready, no job is left, or the deadline comes."""

    @abc.abstractmethod
    def cancel(self) -> None:
        """Let the jobs in flight end, and drop their results and failures. A reset must follow."""

    @abc.abstractmethod
    def stats(self) -> dict[str, list[dict[str, Any]]]: ...

    @property
    def processes(self) -> list[Any]:
        return []

    @abc.abstractmethod
    def _stop(self, limit: float | None) -> list[int]: ...

    def close(self, limit: float | None = None) -> list[int]:
        """Return the envs whose own `close()` didn't finish."""
        if self._owner != os.getpid():  # Closed already, or a fork's copy.
            return []
        self._owner = None
        try:
            return self._stop(limit)
        finally:
            os.close(self._ring_fd)

    def survives(self, job: Job, error: ShmVecError) -> bool:
        """Decide on a restart, count it and log it. Bad shapes or pickles would only recur."""
        if not self.restarts or job.phase is Phase.START:
            return False
        if not isinstance(error, EnvError | WorkerDiedError | EnvTimeoutError):
            return False
        history = self.plan.histories[self.culprit(error)]
        if not history.may_restart(error, self.plan.options.max_restarts):
            return False
        LOG.warning("restarting after a failure: %s", error)
        return True

    def culprit(self, error: ShmVecError) -> int:
        return (error.env_index or 0) - self.plan.first_env

    def finish(self, job: Job, envs: range | list[int]) -> None:
        self.recovery.note(job, envs)
        if job.pooled:
            self.ready.update(dict.fromkeys(envs))


def split_evenly(count: int, parts: int) -> list[range]:
    parts = min(parts, count)
    edges = [-(-count * i // parts) for i in range(parts + 1)]
    return [range(edges[i], edges[i + 1]) for i in range(parts)]


def summary(error: ShmVecError) -> str:
    """The text of `info["failure"]`."""
    return f"{type(error).__name__}: {error}"

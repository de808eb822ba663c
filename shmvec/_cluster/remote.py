"""The trainer's side of a cluster. One message carries the jobs of all of a node's runners."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import pickle
import time
from collections.abc import Callable
from time import perf_counter
from typing import Any, Protocol

from shmvec import _os
from shmvec._cluster.node import Finished, Posting
from shmvec._cluster.rows import export_actions
from shmvec._engine.runners.base import Backend, Busy, Runner, Settings, WorkerStats, split_evenly
from shmvec._types import Keywords
from shmvec._wire.counters import Phase
from shmvec._wire.jobs import SUCCESS, Cause, Failure, Job, Outcome
from shmvec._wire.logs import LogEntry
from shmvec._wire.records import RecordReader
from shmvec._wire.ring import Ring, RingSpec
from shmvec.errors import ShmVecError, WorkerDiedError

# A node that is silent for this many seconds is lost. A healthy node answers every half second,
# unless it is replacing a worker.
_SILENCE = 60.0
# At most this much of the time between two looks counts as a node's silence, because a longer gap
# may mean that the trainer was suspended.
_LONGEST_TURN = 0.25


class LinkLostError(Exception):
    """A node is gone. The message holds the cluster's explanation."""


class Links(Protocol):
    """What shmvec needs of a cluster: starting nodes, sending messages, and noticing a loss."""

    def place(self, count: int, timeout: float | None) -> list[tuple[object, str]]:
        """Start `Node`s. Return a handle and a name for each."""

    def send(self, handle: object, message: bytes) -> object:
        """Send a message to a node's `serve` method. Return a ticket for fetching the reply."""

    def answered(self, tickets: list[object], timeout: float) -> list[object]:
        """Wait for one reply, and return the tickets of all that have come."""

    def receive(self, ticket: object, timeout: float | None) -> bytes | None: ...

    def kill(self, handle: object) -> None: ...

    def connected(self) -> bool: ...


@dataclasses.dataclass(eq=False)
class _Link:
    """The trainer's connection to one `Node`. A replacement node gets a new link."""

    handle: object
    name: str
    envs: range
    ticket: object = None
    """The ticket of the exchange that is under way. A link has at most one at a time."""
    silent: float = 0.0
    """The seconds for which the node has not answered. Extra time to start makes it negative."""
    lost: str | None = None
    """Why the node is gone, or None while it lives."""


class RemoteRunner(Runner):
    """Stands for a runner on a node. `RemoteBackend` sends its jobs and fills in its outcomes."""

    def __init__(self, envs: range, key: int, share: range) -> None:
        super().__init__(envs)
        self.key = key
        self.share = share
        self.link: _Link | None = None
        """The link to the node that has this runner's envs."""
        self.assigned = 0
        """The number of the job that built the envs on that node."""
        self.received = 0
        """The number of the latest job that the node is known to have."""
        self.outcome: tuple[int, Outcome] = 0, SUCCESS

    def post(self, job: Job) -> None:
        self.posted = job.number

    def poll(self, job: Job) -> Outcome | None:
        return self.outcome[1] if self.outcome[0] == job.number else None

    def lose(self, job: Job, link: _Link, silence: float | None = None) -> None:
        """Fail the job because its node was lost."""
        facts: Keywords = {"node": link.name, "text": link.lost, "seconds": silence}
        failure = Failure(Cause.NODE_LOST, self.envs[0], job.order.phase, link.envs, **facts)
        self.outcome = job.number, Outcome(failures=[failure], lost=True)


class RemoteBackend(Backend):
    """Gives each node a *share* of the envs, and exchanges jobs and outcomes with the nodes."""

    def __init__(
        self,
        settings: Settings,
        tell: Callable[[LogEntry], None],
        links: Links,
        count: int,
        cores: int | None,
    ) -> None:
        super().__init__(settings, tell)
        self._cluster = links
        self._count = count
        self._cores = cores
        self._links: dict[range, _Link] = {}
        self._runners: list[RemoteRunner] = []
        self._answered: list[object] = []
        self._looked_at = perf_counter()
        self._owner = os.getpid()

    def shares(self, num_envs: int) -> list[tuple[range, int]]:
        shares = split_evenly(range(num_envs), self._count)
        cores = self._open(shares)
        return [(x, min(n, self._cores or n)) for x, n in zip(shares, cores, strict=True)]

    def _open(self, shares: list[range]) -> list[int]:
        """Start a node for each share, and return each node's number of cores."""
        options = dataclasses.replace(self.settings.options, nodes=None, environ=None)
        placed = self._cluster.place(len(shares), options.start_timeout)
        links = [_Link(*place, envs) for place, envs in zip(placed, shares, strict=True)]
        block = dataclasses.replace(self.settings.block, envs_on_machine=len(shares[0]))
        try:
            settings = dataclasses.replace(self.settings, options=options, block=block)
            cores = self._ask(links, "open", settings)
            if self.ring is not None:
                self._ask(links, "attach", self.ring.spec)
            self._links.update(zip(shares, links, strict=True))
        except BaseException:
            for link in links:
                self._drop(link, "It was starting.")
            raise
        return cores

    def add_runner(self, envs: range) -> Runner:
        share = next(share for share in self._links if envs.start in share)
        runner = RemoteRunner(envs, len(self._runners), share)
        self._runners.append(runner)
        return runner

    def attach(self, spec: RingSpec) -> Ring:
        self._ask(list(self._links.values()), "attach", spec)
        self.ring = Ring(spec, _os.SharedFile(), create=True)
        self._records = RecordReader(self.ring)
        return self.ring

    def _awaited(self, busy: Busy) -> dict[range, dict[RemoteRunner, Job]]:
        """Return the jobs that are posted and have no outcome yet, grouped by share."""
        by_share: dict[range, dict[RemoteRunner, Job]] = {}
        for runner in self._runners:
            job = busy[runner][0] if runner in busy else None
            if job is not None and runner.posted == job.number != runner.outcome[0]:
                by_share.setdefault(runner.share, {})[runner] = job
        return by_share

    def send(self, busy: Busy) -> None:
        for share, jobs in self._awaited(busy).items():
            self._send_jobs(share, jobs)

    def receive(self, busy: Busy) -> None:
        answered, self._answered = self._answered, []
        if not answered and (tickets := self._tickets()):
            answered = self._cluster.answered(tickets, 0)
        for link in list(self._links.values()):
            if link.ticket in answered:
                self._receive(link, self._awaited(busy).get(link.envs, {}))

    def _tickets(self) -> list[object]:
        return [link.ticket for link in list(self._links.values()) if link.ticket is not None]

    def _send_jobs(self, share: range, jobs: dict[RemoteRunner, Job]) -> None:
        """Begin an exchange with a node. Replace a lost node first, if a job needs a new worker."""
        starting = [x for x, job in jobs.items() if job.fresh and x.assigned < job.number]
        if starting and self._links[share].lost:
            self._open([share])
        link, postings = self._links[share], {}
        for runner, job in jobs.items():
            if runner in starting:
                runner.link = link
                runner.assigned = job.number
            if runner.link is not None and runner.link.lost:
                runner.lose(job, runner.link)
            elif link.ticket is None:
                postings[runner.key] = self._posting(runner, job)
        if postings:
            starts = any(job.fresh and x.received < job.number for x, job in jobs.items())
            link.silent = -self._time_to_start() if starts else 0.0
            link.ticket = self._send(link, "exchange", postings)

    def _time_to_start(self) -> float:
        """Return how long a node may stay silent while it closes a worker and starts another."""
        options = self.settings.options
        closing = (options.close_timeout or math.inf) * max(len(x.envs) for x in self._runners)
        return closing + (options.start_timeout or math.inf)

    def _posting(self, runner: RemoteRunner, job: Job) -> Posting | None:
        if runner.received == job.number and not job.should_stop:
            return None
        actions = None
        if job.order.phase is Phase.STEP and self.ring is not None:
            actions = export_actions(
                self.ring, self.ring.spec.rows_of(job.order.envs_in(runner.envs))
            )
        return Posting(runner.envs, job, actions)

    def _receive(self, link: _Link, jobs: dict[RemoteRunner, Job]) -> None:
        # Clear the ticket first. If Ctrl-C interrupts the rest, the next `send` asks the node
        # again.
        ticket, link.ticket = link.ticket, None
        try:
            received, finished = self._open_reply(link, ticket, 5)
        except LinkLostError as lost:
            self._lose(link, str(lost), jobs)
            return
        for runner, job in jobs.items():
            if received.get(runner.key) == job.number:
                runner.received = job.number
            done: Finished | None = finished.get(runner.key)
            if done is not None and done.number == job.number:
                if done.results is not None and self.ring is not None:
                    done.results.store(self.ring, self._records, job.order.slot)
                if done.outcome.reply is not None:
                    runner.narrow(done.outcome.reply)
                for failure in done.outcome.failures:
                    failure.node = link.name
                runner.outcome = job.number, done.outcome

    def _lose(
        self, link: _Link, why: str, jobs: dict[RemoteRunner, Job], silence: float | None = None
    ) -> None:
        self._drop(link, why)
        for runner, job in jobs.items():
            if runner.link is link:
                runner.lose(job, link, silence)

    def _drop(self, link: _Link, why: str) -> None:
        if link.lost is None:
            self._cluster.kill(link.handle)
            link.ticket = None
            link.lost = why

    def look(self, busy: Busy, waiting_since: float) -> None:
        before, self._looked_at = self._looked_at, perf_counter()
        for share, jobs in self._awaited(busy).items():
            link = self._links[share]
            link.silent += min(self._looked_at - before, _LONGEST_TURN)
            if link.ticket is not None and link.silent > _SILENCE:
                self._lose(link, f"It did not answer within {_SILENCE:g} s.", jobs, _SILENCE)

    def sleep(self, busy: Busy, timeout: float) -> None:
        if any(runner.poll(jobs[0]) for runner, jobs in busy.items()):
            return
        if tickets := self._tickets():
            self._answered = self._cluster.answered(tickets, timeout)
        else:
            time.sleep(min(timeout, 0.001))

    def _send(self, link: _Link, method: str, *arguments: object) -> object:
        if not self._cluster.connected():
            raise ShmVecError("the connection to the cluster was shut down while this env was open")
        message = pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)
        return self._cluster.send(link.handle, message)

    def _open_reply(self, link: _Link, ticket: object, limit: float | None) -> Any:
        if (reply := self._cluster.receive(ticket, limit)) is None:
            raise LinkLostError(f"It did not answer within {limit:g} s.")
        result, error, log_entries = pickle.loads(reply)
        for entry in log_entries:
            if isinstance(entry, Failure):
                entry.node = link.name
            self.tell(entry)
        if error is not None:
            raise error
        return result

    def _ask(
        self, links: list[_Link], method: str, *arguments: object, limit: float = 0
    ) -> list[Any]:
        """Call a method on several nodes at once, and wait for all the results."""
        tickets = [self._send(link, method, *arguments) for link in links]
        results = []
        for link, ticket in zip(links, tickets, strict=True):
            try:
                results.append(self._open_reply(link, ticket, limit or _SILENCE))
            except LinkLostError as lost:
                cause = f"node {link.name} was lost"
                phase = "call" if method == "stats" else "start"
                message = f"{cause}, and with it env {link.envs[0]} to env {link.envs[-1]}. {lost}"
                raise WorkerDiedError(
                    message, env_index=link.envs[0], phase=phase, node=link.name, cause=cause
                ) from None
        return results

    def _live_links(self) -> list[_Link]:
        return [link for link in list(self._links.values()) if link.lost is None]

    def stats(self) -> list[WorkerStats]:
        links = self._live_links()
        workers: list[WorkerStats] = []
        for link, answer in zip(links, self._ask(links, "stats"), strict=True):
            workers += (worker | {"node": link.name} for worker in answer)
        return sorted(workers, key=lambda worker: worker["envs"][0]["env"])

    def close(self, timeout: float | None) -> None:
        links = self._live_links() if self._owner == os.getpid() else []
        most = max((len(runner.envs) for runner in self._runners), default=0)
        try:
            with contextlib.suppress(ShmVecError):
                limit = math.inf if timeout is None else 8 + timeout * (most + 1)
                self._ask(links, "close", timeout, limit=limit)
        finally:
            for link in links:
                self._drop(link, "It was closed.")
            self.ring = None

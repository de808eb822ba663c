"""A crew of cluster nodes. Each node supervises its own workers; this side handles lost nodes."""

from __future__ import annotations

import dataclasses
import pickle
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from shmvec._engine.crew import LOG, Crew, Plan, split_evenly, summary
from shmvec._engine.job import Job
from shmvec._engine.node import Outcome
from shmvec._engine.rows import export_actions
from shmvec._transport.messages import Build, Description, Phase
from shmvec._transport.ring import RingSpec
from shmvec.errors import ShmVecError, WorkerDiedError

_SILENCE = 60.0  # A node answers every half second, unless it is busy replacing a worker.
_TURN = 0.25


class LinkLostError(Exception):
    """The node is gone. The text says what the cluster knows."""


class Links(Protocol):
    """What a cluster does: placement, transport, and noticing that a node is gone."""

    def place(self, count: int, timeout: float | None) -> list[tuple[Any, str]]:
        """Start `Node`s. Return a handle and a name for each."""

    def send(self, handle: Any, message: bytes) -> Any:
        """Have a node `serve` this. Return a ticket for the reply."""

    def answered(self, tickets: list[Any], timeout: float) -> list[Any]:
        """Wait for one reply, and return the tickets of all that have come."""

    def receive(self, ticket: Any, timeout: float | None) -> bytes | None: ...

    def kill(self, handle: Any) -> None: ...

    def connected(self) -> bool: ...


@dataclasses.dataclass(eq=False)
class _Share:
    envs: range
    handle: Any = None
    name: str = ""
    ticket: Any = None
    """Of the exchange that is under way. There is at most one."""
    silent: float = 0.0
    unsent: list[Job] = dataclasses.field(default_factory=list)
    in_flight: dict[int, Job] = dataclasses.field(default_factory=dict)


class RemoteCrew(Crew):
    def __init__(self, plan: Plan, links: Links, count: int) -> None:
        super().__init__(plan)
        self._links, self._looked_at = links, monotonic()
        self._shares = [_Share(envs) for envs in split_evenly(len(plan.histories), count)]

    def start(self, builds: dict[int, Build]) -> list[Description]:
        return self._start_shares(self._shares, builds)

    def _start_shares(self, shares: list[_Share], builds: dict[int, Build]) -> list[Description]:
        options = dataclasses.replace(self.plan.options, nodes=None)
        placed = self._links.place(len(shares), options.start_timeout)
        arguments = []
        for share, place in zip(shares, placed, strict=True):
            share.handle, share.name = place
            first, histories = share.envs.start, [self.plan.histories[env] for env in share.envs]
            plan = dataclasses.replace(
                self.plan, options=options, histories=histories, first_env=first, node=share.name
            )
            arguments.append((plan, {env - first: builds[env] for env in share.envs}))
        longest = (
            options.start_timeout and options.start_timeout * (len(shares[0].envs) + 1) + _SILENCE
        )
        descriptions = [x for each in self._ask(shares, "start", arguments, longest) for x in each]
        envs = (env for share in shares for env in share.envs)
        for env, description in zip(envs, descriptions, strict=True):
            self.plan.histories[env].monitor_files = description.monitor_files
        return descriptions

    def attach(self, spec: RingSpec) -> None:
        super().attach(spec)
        self._ask(self._shares, "attach", [(spec,)] * len(self._shares))

    def _replace(self, share: _Share, builds: dict[int, Build]) -> None:
        try:
            self._start_shares([share], builds)
            self._ask([share], "attach", [(self.results.ring.spec,)])
        except BaseException:
            self._drop(share)
            raise

    def _send(self, share: _Share, method: str, *arguments: Any) -> Any:
        if not self._links.connected():
            raise ShmVecError("the connection to the cluster was shut down while this env was open")
        return self._links.send(
            share.handle, pickle.dumps((method, arguments), pickle.HIGHEST_PROTOCOL)
        )

    def _ask(
        self,
        shares: list[_Share],
        method: str,
        arguments: list[Any],
        limit: float | None = _SILENCE,
    ) -> list[Any]:
        tickets = [
            self._send(share, method, *own) for share, own in zip(shares, arguments, strict=True)
        ]
        results = []
        for share, ticket in zip(shares, tickets, strict=True):
            try:
                if (reply := self._links.receive(ticket, limit)) is None:
                    raise LinkLostError(f"It did not answer within {limit:g} s.")
            except LinkLostError as lost:
                raise self._loss(
                    share, Phase.CALL if method == "stats" else Phase.START, lost
                ) from None
            results.append(_open(reply))
        return results

    def submit(self, job: Job) -> None:
        for share in self._shares:
            if envs := job.envs_in(share.envs):
                part = job.narrowed(envs, whole=job.envs is None)
                share.in_flight.update(dict.fromkeys(envs, part))
                share.unsent.append(part)
                if share.handle is not None:
                    self._exchange(share)

    def _exchange(self, share: _Share) -> None:
        if share.ticket is not None:
            return
        if share.handle is None:
            self._replace(share, self.recovery.afresh(share.envs))
        first, orders = share.envs.start, []
        for job in share.unsent:
            envs = job.envs_in(share.envs)
            actions = export_actions(self.results.ring, envs) if job.phase is Phase.STEP else None
            theirs = job.envs and [env - first for env in envs]
            payload = {env - first: order for env, order in job.payload.items()}
            orders.append((Job(job.phase, theirs, payload, 0, job.flags, job.pooled), actions))
        share.ticket, share.silent, share.unsent = self._send(share, "exchange", orders), 0.0, []

    def wait_all(self, deadline: float | None = None) -> bool:
        return self._wait_for(lambda: False, deadline)

    def wait_ready(self, count: int, deadline: float | None) -> None:
        self._wait_for(lambda: len(self.ready) >= count, deadline)

    def _wait_for(self, enough: Callable[[], bool], deadline: float | None) -> bool:
        while busy := [share for share in self._shares if share.in_flight]:
            for share in busy:
                self._exchange(share)
            left = _TURN if deadline is None else min(_TURN, max(deadline - monotonic(), 0))
            # A node that has answered is always served, or a busier one could starve it.
            turn = 0 if enough() else left
            done = self._links.answered([share.ticket for share in busy], turn)
            # Capped, as a longer gap may be a suspension, which is no fault of a node.
            before, self._looked_at = self._looked_at, monotonic()
            passed = min(self._looked_at - before, _TURN)
            for share in busy:
                share.silent += passed
                if share.ticket in done or share.silent > _SILENCE:
                    self._settle(share)
            if enough():
                return True
            if not left and not done:
                return False
        return True

    def _settle(self, share: _Share) -> None:
        try:
            if (reply := self._links.receive(share.ticket, 5)) is None:
                raise LinkLostError(f"It did not answer within {_SILENCE:g} s.")
        except LinkLostError as lost:
            self._on_loss(share, lost)
            return
        share.ticket, first = None, share.envs.start
        outcome: Outcome = _open(reply)
        if outcome.rows is not None:
            outcome.rows.store(
                self.results, first, share.in_flight[first + outcome.rows.envs[0]].slot
            )
        self.answers.update((first + env, answer) for env, answer in outcome.answers.items())
        self.endless += [first + env for env in outcome.endless]
        for env, counts in enumerate(outcome.counts or (), first):
            self.plan.histories[env].builds, self.plan.histories[env].restarts = counts
        for job, envs in _by_job(share, [first + env for env in outcome.finished]):
            self.finish(job, envs)
            for env in envs:
                del share.in_flight[env]

    def _loss(self, share: _Share, phase: Phase, lost: LinkLostError) -> ShmVecError:
        hint = "" if self.restarts else ' To rebuild its envs elsewhere, pass on_failure="restart".'
        first, last, cause = share.envs[0], share.envs[-1], f"node {share.name} was lost"
        message = f"{cause} in {phase.label}, and with it env {first} to env {last}. {lost}{hint}"
        return WorkerDiedError(
            message,
            env_index=first,
            phase=phase.label,
            node=share.name,
            cause=cause,
            hint=hint.strip(),
        )

    def _on_loss(self, share: _Share, lost: LinkLostError) -> None:
        jobs = [job.narrowed(envs) for job, envs in _by_job(share, list(share.in_flight))]
        error = self._loss(share, jobs[0].phase, lost)
        self._drop(share)
        if not self.survives(jobs[0], error):
            raise error from None
        self._replace(
            share, {env: self.recovery.rebuild(env, summary(error)) for env in share.envs}
        )
        for job in jobs:
            self.submit(job)

    def _drop(self, share: _Share) -> None:
        if share.handle is not None:
            self._links.kill(share.handle)
        share.handle = share.ticket = None
        share.unsent, share.in_flight = [], {}

    def cancel(self) -> None:
        options = self.plan.options
        limits = options.step_timeout, options.reset_timeout
        for share in self._shares:
            longest = (
                None if None in limits else sum(x or 0 for x in limits) * len(share.envs) + _SILENCE
            )
            try:
                if share.handle is not None:
                    self._ask([share], "cancel", [()], longest)
            except WorkerDiedError as error:
                LOG.warning("rebuilding for a reset: %s", error)
                self._drop(share)
            share.ticket, share.unsent, share.in_flight = None, [], {}
        self.ready.clear()

    def stats(self) -> dict[str, list[dict[str, Any]]]:
        shares = [share for share in self._shares if share.handle is not None]
        parts = self._ask(shares, "stats", [()] * len(shares))
        return {key: [row for part in parts for row in part[key]] for key in ("envs", "workers")}

    def _stop(self, limit: float | None) -> list[int]:
        shares = [share for share in self._shares if share.handle is not None]
        try:
            unclosed = self._ask(shares, "close", [(limit,)] * len(shares), 8)
            return [env for envs in unclosed for env in envs]
        except ShmVecError:
            return []
        finally:
            for share in shares:
                self._drop(share)


def _by_job(share: _Share, envs: list[int]) -> list[tuple[Job, list[int]]]:
    groups: dict[int, tuple[Job, list[int]]] = {}
    for env in envs:
        job = share.in_flight[env]
        groups.setdefault(id(job), (job, []))[1].append(env)
    return list(groups.values())


def _open(reply: bytes) -> Any:
    result, error, log = pickle.loads(reply)
    for level, message in log:
        LOG.log(level, "%s", message)
    if error is not None:
        raise error
    return result

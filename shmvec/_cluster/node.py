"""A cluster node, which posts the trainer's jobs to ordinary local workers and polls them.

The node makes no decisions, and the trainer may safely repeat any message. The node's ring has as
many rows as the trainer's, so an env has the same index on both sides. The rows of other nodes are
never touched, so they take no memory.
"""

from __future__ import annotations

import dataclasses
import os
import pickle
import sys
from time import perf_counter
from typing import NamedTuple

from shmvec import _os
from shmvec._cluster.rows import RowCopy, import_actions
from shmvec._engine.runners.base import LOOK_INTERVAL, Runner, Settings, WorkerStats
from shmvec._engine.runners.process import ProcessBackend
from shmvec._engine.runners.spares import local_backend
from shmvec._isolation.context import THREAD_VARIABLES
from shmvec._types import Array
from shmvec._wire.channel import RING_BELL
from shmvec._wire.jobs import Job, Outcome
from shmvec._wire.logs import LogEntry
from shmvec._wire.records import RecordReader
from shmvec._wire.ring import RingSpec

# An exchange returns after at most this many seconds, so a long silence means a lost node.
_HEARTBEAT = 0.5
# An exchange returns this soon if a worker is idle, because that worker's next job can only be sent
# in the next exchange.
_POOL_TURN = 0.002


class Posting(NamedTuple):
    """A job for one runner on a node, with the actions if the job is a step."""

    envs: range
    job: Job
    actions: list[Array] | None


class Finished(NamedTuple):
    """The outcome of a job on a node, with the rows that the job wrote."""

    number: int
    outcome: Outcome
    results: RowCopy | None


class Node:
    """Serves the trainer's messages on one machine of the cluster."""

    _backend: ProcessBackend | None = None

    def __init__(self) -> None:
        # These go back to the trainer, where the user's log handlers and warning filters apply.
        self._log_entries: list[LogEntry] = []
        self._runners: dict[int, Runner] = {}
        self._jobs: dict[int, Job] = {}
        self._look_due = 0.0

    def serve(self, message: bytes) -> bytes:
        """Run a pickled (method, arguments). Return a pickled (result, error, log entries)."""
        method, arguments = pickle.loads(message)
        result = error = None
        try:
            result = getattr(self, method)(*arguments)
        except Exception as caught:
            error = caught
        reply = pickle.dumps((result, error, self._log_entries), pickle.HIGHEST_PROTOCOL)
        self._log_entries.clear()
        return reply

    def open(self, settings: Settings) -> int:
        """Create the local backend, and return this machine's number of cores.

        Workers keep the GPUs, folder and environment variables that Ray has given this process.
        Only the thread counts come from the trainer, because Ray sets those without asking the
        user.
        """
        theirs = settings.trainer
        environ = {k: x for k, x in os.environ.items() if k not in THREAD_VARIABLES}
        environ.update({k: x for k, x in theirs.environ.items() if k in THREAD_VARIABLES})
        inheritance = _os.Inheritance.capture()
        inheritance.handled = []
        settings.trainer = dataclasses.replace(
            theirs,
            environ=environ,
            cwd=os.getcwd(),
            inheritance=inheritance,
            path=list(dict.fromkeys([*sys.path, *theirs.path])),
        )
        _os.plug_standard_descriptors()
        self._backend = local_backend(settings, self._log_entries.append)
        return _os.usable_cores()

    def attach(self, spec: RingSpec) -> None:
        assert self._backend is not None
        self._records = RecordReader(self._backend.attach(dataclasses.replace(spec, slots=1)))

    def exchange(
        self, postings: dict[int, Posting | None]
    ) -> tuple[dict[int, int], dict[int, Finished]]:
        """Post new jobs, and wait a short while for outcomes. All dicts are keyed by runner.

        A posting of None stands for a job that was posted earlier and is still awaited. Return the
        number of the job that each runner has, and the jobs that have finished.
        """
        backend = self._backend
        assert backend is not None
        for key, posting in postings.items():
            if posting is not None:
                self._post(backend, key, posting)
                if posting.job.should_stop:
                    self._runners[key].cancel(posting.job)
        waiting = {key: self._jobs[key] for key in postings}
        any_will_do = any(job.pooled or job.flags & RING_BELL for job in waiting.values())
        start = perf_counter()
        has_idle = len(waiting) < len(self._runners)
        deadline = start + (_POOL_TURN if any_will_do and has_idle else _HEARTBEAT)
        finished: dict[int, Finished] = {}
        while True:
            for key, job in list(waiting.items()):
                if (outcome := self._runners[key].poll(job)) is not None:
                    finished[key] = Finished(job.number, outcome, self._results(key, outcome))
                    any_will_do |= bool(outcome.failures)
                    del waiting[key]
            busy: dict[Runner, list[Job]] = {self._runners[k]: [job] for k, job in waiting.items()}
            if (now := perf_counter()) >= self._look_due:
                backend.look(busy, start)
                self._look_due = perf_counter() + LOOK_INTERVAL
            if not waiting or (finished and any_will_do) or now >= deadline:
                return {key: self._jobs[key].number for key in postings}, finished
            backend.sleep(busy, min(LOOK_INTERVAL, deadline - now))

    def _post(self, backend: ProcessBackend, key: int, posting: Posting) -> None:
        if key not in self._runners:
            self._runners[key] = backend.add_runner(posting.envs)
        runner = self._runners[key]
        job = posting.job._replace(order=posting.job.order.in_first_slot())
        if runner.posted >= job.number:
            return
        if posting.actions is not None and backend.ring is not None:
            rows = backend.ring.spec.rows_of(job.order.envs_in(runner.envs))
            import_actions(backend.ring, rows, posting.actions)
        self._jobs[key] = job
        runner.post(job)

    def _results(self, key: int, outcome: Outcome) -> RowCopy | None:
        job, ring = self._jobs[key], self._backend.ring if self._backend else None
        if ring is None or not job.order.writes_rows:
            return None
        if outcome.reply is not None:
            self._records.learn(outcome.reply.forms, {})
        block = self._runners[key].envs
        rows = ring.spec.rows_of(block if job.order.is_collective else job.order.envs_in(block))
        return RowCopy.export(ring, self._records, rows)

    def stats(self) -> list[WorkerStats]:
        return self._backend.stats() if self._backend else []

    def close(self, timeout: float | None) -> None:
        if self._backend is not None:
            self._backend.close(timeout)

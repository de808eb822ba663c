"""A cluster node's side: ordinary process runners, posted and polled for the trainer.

It decides nothing, and any message may be repeated. Its ring has the trainer's shape, so envs have
the same numbers on both sides; the rows of other nodes are never touched, and take no memory.
"""

from __future__ import annotations

import dataclasses
import os
import pickle
import sys
from time import perf_counter
from typing import Any, NamedTuple

from shmvec import _os
from shmvec._cluster.rows import RowCopy, import_actions
from shmvec._memory.channel import RING_BELL
from shmvec._memory.records import RecordReader
from shmvec._memory.ring import RingSpec
from shmvec._protocol.jobs import Job, Outcome
from shmvec._runners.base import LOOK_INTERVAL, Runner, Settings
from shmvec._runners.context import THREAD_VARIABLES
from shmvec._runners.logs import LogEntry
from shmvec._runners.process import ProcessBackend
from shmvec._runners.spares import local_backend

_HEARTBEAT = 0.5  # An exchange returns this often, so that silence means a lost node.
_POOL_TURN = 0.002  # While a worker is idle, its next job may be waiting behind this exchange.


class Posting(NamedTuple):
    envs: range
    job: Job
    actions: list[Any] | None


class Finished(NamedTuple):
    number: int
    outcome: Outcome
    results: RowCopy | None


class Node:
    _backend: ProcessBackend | None = None

    def __init__(self) -> None:
        self._notes: list[
            LogEntry
        ] = []  # The trainer delivers them, where the user's set-up applies.
        self._runners: dict[int, Runner] = {}
        self._jobs: dict[int, Job] = {}
        self._look_due = 0.0

    def serve(self, message: bytes) -> bytes:
        """Answer (method, arguments) with (result, error, notes)."""
        method, arguments = pickle.loads(message)
        result = error = None
        try:
            result = getattr(self, method)(*arguments)
        except Exception as caught:
            error = caught
        reply = pickle.dumps((result, error, self._notes), pickle.HIGHEST_PROTOCOL)
        self._notes.clear()
        return reply

    def open(self, settings: Settings) -> int:
        """Return the cores. Ray has set this process's GPUs, folder and environment, but its thread
        count isn't the user's.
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
        self._backend = local_backend(settings, self._notes.append)
        return _os.usable_cores()

    def attach(self, spec: RingSpec) -> None:
        assert self._backend is not None
        self._records = RecordReader(self._backend.attach(dataclasses.replace(spec, slots=1)))

    def exchange(
        self, postings: dict[int, Posting | None]
    ) -> tuple[dict[int, int], dict[int, Finished]]:
        """By runner. None stands for a job that was posted before, and is still awaited.

        Return the numbers of the jobs that are here, and what has finished.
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

    def stats(self) -> list[dict[str, Any]]:
        return self._backend.stats() if self._backend else []

    def close(self, timeout: float | None) -> None:
        if self._backend is not None:
            self._backend.close(timeout)

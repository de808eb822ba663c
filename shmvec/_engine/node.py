"""A cluster node's side: the ordinary local crew, driven by messages. Envs count from 0 here."""

from __future__ import annotations

import dataclasses
import logging
import os
import pickle
import sys
from time import monotonic
from typing import Any

from shmvec._engine.crew import LOG, Plan
from shmvec._engine.job import Job
from shmvec._engine.local import LocalCrew
from shmvec._engine.rows import Rows, import_actions
from shmvec._transport import system
from shmvec._transport.messages import Build, Description, Phase
from shmvec._transport.ring import RingSpec
from shmvec._worker.context import THREAD_VARIABLES
from shmvec.errors import ShmVecError

_HEARTBEAT = 0.5  # An exchange returns this often, so that silence means a lost node.
_POOL_TURN = 0.002  # While an env is idle, its next action may be waiting behind this exchange.


@dataclasses.dataclass
class Outcome:
    finished: list[int]
    rows: Rows | None
    answers: dict[int, bytes | ShmVecError]
    endless: list[int]
    counts: list[tuple[int, int]] | None
    """Each env's builds and restarts, if they have changed."""


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.records: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append((record.levelno, record.getMessage()))


class Node:
    _crew: LocalCrew

    def __init__(self) -> None:
        self._log = _Collector()  # The trainer logs these, where the user's configuration applies.
        LOG.addHandler(self._log)
        LOG.propagate = False
        self._in_flight: dict[int, Job] = {}
        self._forms_sent = 0
        self._counts: list[tuple[int, int]] = []

    def serve(self, message: bytes) -> bytes:
        """Answer (method, arguments) with (result, error, log)."""
        method, arguments = pickle.loads(message)
        result = error = None
        try:
            result = getattr(self, method)(*arguments)
        except Exception as caught:
            error = caught
        log, self._log.records = self._log.records, []
        return pickle.dumps((result, error, log), pickle.HIGHEST_PROTOCOL)

    def start(self, plan: Plan, builds: dict[int, Build]) -> list[Description]:
        # Ray has set this process's GPUs, folder and environment. Its thread count isn't the
        # user's.
        context = plan.setup.context
        environ = {
            name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES
        }
        environ.update({x: context.environ[x] for x in THREAD_VARIABLES if x in context.environ})
        context.environ, context.cwd, context.affinity = environ, os.getcwd(), system.affinity()
        context.path = list(dict.fromkeys([*sys.path, *context.path]))
        self._crew = LocalCrew(plan)
        self._crew.recovery.undelivered.update((env, x) for env, x in builds.items() if x.ending)
        return self._crew.start(builds)

    def attach(self, spec: RingSpec) -> None:
        self._crew.attach(
            dataclasses.replace(spec, num_envs=len(self._crew.plan.histories), slots=1)
        )

    def exchange(self, orders: list[tuple[Job, list[Any] | None]]) -> Outcome:
        """Start these jobs, and return what has finished."""
        crew, everyone = self._crew, range(len(self._crew.plan.histories))
        for job, actions in orders:
            envs = job.envs_in(everyone)
            if actions is not None:
                import_actions(crew.results.ring, envs, actions)
            self._in_flight.update(dict.fromkeys(envs, job))
            crew.submit(dataclasses.replace(job, slot=0, pooled=True))
        pooled = any(job.pooled for job in self._in_flight.values())
        patience = _POOL_TURN if pooled and len(self._in_flight) < len(everyone) else _HEARTBEAT
        crew.wait_ready(1 if pooled else len(self._in_flight), monotonic() + patience)
        finished = list(crew.ready)
        crew.ready.clear()
        stepped = [env for env in finished if self._in_flight.pop(env).phase is not Phase.CALL]
        rows = Rows.export(crew.results, stepped, self._forms_sent) if stepped else None
        self._forms_sent += len(rows.forms) if rows else 0
        answers = {env: crew.answers.pop(env) for env in finished if env in crew.answers}
        endless, crew.endless = crew.endless, []
        before, self._counts = self._counts, [(x.builds, x.restarts) for x in crew.plan.histories]
        return Outcome(
            finished, rows, answers, endless, None if before == self._counts else self._counts
        )

    def cancel(self) -> None:
        self._crew.cancel()
        self._forms_sent = 0  # The trainer has dropped the exchange that was under way.
        self._in_flight.clear()

    def stats(self) -> dict[str, list[dict[str, Any]]]:
        return self._crew.stats()

    def close(self, limit: float | None) -> list[int]:
        return self._crew.close(limit) if hasattr(self, "_crew") else []

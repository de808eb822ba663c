"""`workers=0`: the same block, in the trainer."""

from __future__ import annotations

import os
import time
from typing import Any

import numpy as np

from shmvec import _os
from shmvec._blocks import Block, Home, block_class, identity
from shmvec._memory.channel import WITH_EXTRAS
from shmvec._memory.counters import Counters
from shmvec._memory.messages import Phase, Report, Request
from shmvec._memory.ring import Ring, RingSpec
from shmvec._memory.track import Track
from shmvec._replay.tape import make_tapes, read_tape
from shmvec._runners.base import (
    SUCCESS,
    Busy,
    Cause,
    Failure,
    Job,
    Outcome,
    Runner,
    Site,
    env_stats,
    failure_of,
)


class InlineRunner(Runner):
    """A job runs when it is first polled, as `DummyVecEnv`'s step does in `step_wait`."""

    def __init__(self, envs: range, site: InlineSite) -> None:
        super().__init__(envs)
        self._site = site
        self.counters = Counters(np.zeros(Counters.size(len(envs)), np.uint8), len(envs))
        self._tape = make_tapes(len(envs)) if site.terms.block.taped else None
        self._track = _os.SharedFile()
        self.block: Block | None = None
        self._outcome: tuple[int, Outcome] = 0, SUCCESS

    def post(self, job: Job) -> None:
        self.posted = job.number

    def poll(self, job: Job) -> Outcome:
        if self._outcome[0] != job.number:
            gone = self._outcome[1].spoils_the_block and not job.fresh
            if self.block is not None and self._outcome[1].report is not None:
                self.block.report.clear()  # Only now is it sure to have been read.
            cause = Cause.GONE if gone else Cause.INTERRUPTED
            failure = Failure(cause, self.envs[0], job.phase, self.envs, pid=os.getpid())
            # Envs can't be wound back, so this stands unless the job gets to its end.
            self._outcome = job.number, Outcome(None, [failure], lost=gone or bool(job.builds))
            if not gone:
                with identity.answered_by(self._env_index):
                    self._outcome = job.number, self._run(job)
        return self._outcome[1]

    def _env_index(self) -> int | None:
        return self.block.env_index() if self.block else None

    def _run(self, job: Job) -> Outcome:
        site = self._site
        if job.fresh or self.block is None:
            self.close()
            spec = site.terms.block
            self.block = block_class(spec)(
                spec, self.envs, Home(self.counters, self._tape, self._track)
            )
        block = self.block
        block.report.faults.clear()  # Of a job that was interrupted.
        if job.roll is not None:
            Track.clear(self._track)
        if job.builds:
            block.build(job.builds)
        if site.ring is not None and (job.fresh or job.phase is Phase.START):
            block.attach(site.ring)
        block.serve(job.phase, job.envs, Request(job.orders, roll=job.roll), job.slot)
        if job.flags & WITH_EXTRAS and not block.report.faults:
            block.store_extras()
        report = block.report
        if not (any(vars(report).values()) or job.roll):
            return SUCCESS
        failures = []
        for fault in report.faults:
            facts: dict[str, Any] = {"in_call": True, "pid": os.getpid(), "error": fault.error}
            failure = failure_of(
                Cause.RAISED, self.counters, self.envs, fault.env, fault.phase, **facts
            )
            failure.tape = read_tape(self._tape, fault.env)
            failures.append(failure)
        track = Track.read(self._track) if job.roll else None
        if track is not None:
            Track.clear(self._track)
        return Outcome(Report.union([report]), failures, track=track)

    def close(self) -> None:
        if self.block is not None:
            with identity.answered_by(self._env_index):
                self.block.close()


class InlineSite(Site):
    _runner: InlineRunner | None = None

    def shares(self, num_envs: int) -> list[tuple[range, int]]:
        self._owner = os.getpid()
        return [(range(num_envs), 1)]

    def add_runner(self, envs: range) -> Runner:
        self._runner = InlineRunner(envs, self)
        return self._runner

    def attach(self, spec: RingSpec) -> Ring:
        self.ring = Ring(spec, _os.SharedFile(), create=True)
        return self.ring

    def sleep(self, busy: Busy, timeout: float) -> None:
        if not busy:  # Only another thread can give this one something to do.
            time.sleep(min(timeout, 0.001))

    def stats(self) -> list[dict[str, Any]]:
        assert self._runner is not None
        pid, envs = os.getpid(), env_stats(self._runner.counters, self._runner.envs)
        return [
            {"envs": envs, "restarts": 0, "pid": pid, "node": None, "memory": _os.memory_of(pid)}
        ]

    def close(self, timeout: float | None) -> None:
        if self._runner is not None and self._owner == os.getpid() and timeout != 0:
            self._runner.close()
        self._runner = self.ring = None

"""The backend for `workers=0`, which runs one block of envs in the trainer's own process."""

from __future__ import annotations

import os
import time

import numpy as np

from shmvec import _os
from shmvec._engine.runners.base import Backend, Busy, Runner, WorkerStats, env_stats, failures_in
from shmvec._wire.counters import Counters
from shmvec._wire.jobs import SUCCESS, Cause, Failure, Job, Outcome
from shmvec._wire.messages import Reply
from shmvec._wire.ring import Ring, RingSpec
from shmvec._wire.tape import make_tapes
from shmvec._worker import identity
from shmvec._worker.block import Block, Host
from shmvec._worker.orders import Attach
from shmvec._worker.serving import new_block, serve


class InlineRunner(Runner):
    """Runs each job when it is first polled, just as `DummyVecEnv` steps in `step_wait`."""

    def __init__(self, envs: range, backend: InlineBackend) -> None:
        super().__init__(envs)
        self._backend = backend
        self.counters = Counters(np.zeros(Counters.size(len(envs)), np.uint8), len(envs))
        self._tape = make_tapes(len(envs)) if backend.settings.block.taped else None
        self._output_file = _os.SharedFile()
        self.block: Block | None = None
        self._outcome: tuple[int, Outcome] = 0, SUCCESS

    def post(self, job: Job) -> None:
        self.posted = job.number

    def poll(self, job: Job) -> Outcome:
        if self._outcome[0] != job.number:
            gone = self._outcome[1].needs_new_process and not job.fresh
            if self.block is not None and self._outcome[1].reply is not None:
                # An interrupt might have kept the previous reply from being read until now.
                self.block.reply.clear()
            cause = Cause.GONE if gone else Cause.INTERRUPTED
            failure = Failure(cause, self.envs[0], job.order.phase, self.envs, pid=os.getpid())
            # Record a failure first, and replace it when the job ends. If Ctrl-C interrupts the
            # job, the failure remains, because a half-done step can't be undone.
            self._outcome = job.number, Outcome(None, [failure], lost=gone or bool(job.builds))
            if not gone:
                with identity.answered_by(self._env_index):
                    self._outcome = job.number, self._run(job)
        return self._outcome[1]

    def _env_index(self) -> int | None:
        return self.block.env_index() if self.block else None

    def _run(self, job: Job) -> Outcome:
        backend = self._backend
        if job.fresh or self.block is None:
            self.close()
            spec = backend.settings.block
            self.block = new_block(
                spec, self.envs, Host(self.counters, self._tape, self._output_file)
            )
        block = self.block
        block.reply.faults.clear()  # Any faults here were left by an interrupted job.
        job.order.clear_output(self._output_file)
        needs_ring = job.fresh or isinstance(job.order, Attach)
        serve(block, job.order, job.builds, backend.ring if needs_ring else None, job.flags)
        reply = block.reply
        output = job.order.read_output(self._output_file)
        job.order.clear_output(self._output_file)
        if output is None and not any(vars(reply).values()):
            return SUCCESS
        failures = failures_in(reply, self.counters, self.envs, self._tape, os.getpid())
        return Outcome(Reply.union([reply]), failures, output=output)

    def close(self) -> None:
        if self.block is not None:
            with identity.answered_by(self._env_index):
                self.block.close()


class InlineBackend(Backend):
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
        if not busy:  # No job is running, so wait briefly for another thread to send one.
            time.sleep(min(timeout, 0.001))

    def stats(self) -> list[WorkerStats]:
        assert self._runner is not None
        pid = os.getpid()
        envs = env_stats(self._runner.counters, self._runner.envs)
        return [
            {"envs": envs, "restarts": 0, "pid": pid, "node": None, "memory": _os.memory_of(pid)}
        ]

    def close(self, timeout: float | None) -> None:
        if self._runner is not None and self._owner == os.getpid() and timeout != 0:
            self._runner.close()
        self._runner = self.ring = None

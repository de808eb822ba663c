"""Runners that are worker processes on this machine."""

from __future__ import annotations

import dataclasses
import errno
import os
import time
from collections.abc import Callable
from typing import Any

from shmvec import _os
from shmvec._engine.runners.base import (
    Backend,
    Busy,
    Runner,
    Settings,
    WorkerStats,
    env_stats,
    failures_in,
)
from shmvec._engine.runners.closing import close_workers
from shmvec._engine.runners.handle import WorkerHandle
from shmvec._engine.runners.watch import Absences, Watch
from shmvec._isolation.context import thread_caps
from shmvec._wire.channel import (
    CANCELLED,
    HAS_MESSAGE,
    REPLY,
    REPLY_BYTES,
    REQUEST,
    RING_BELL,
)
from shmvec._wire.counters import Phase
from shmvec._wire.jobs import SUCCESS, Cause, Failure, Job, Outcome
from shmvec._wire.logs import LogEntry, own_warning
from shmvec._wire.messages import Reply, Request, Welcome
from shmvec._wire.ring import Ring, RingSpec
from shmvec._wire.tape import read_tape
from shmvec._worker import main as worker
from shmvec._worker.building import check_fit
from shmvec._worker.orders import Attach


class ProcessRunner(Runner):
    """Runs a block's jobs in a worker process. A restart gives the same runner a new process."""

    def __init__(self, envs: range, backend: ProcessBackend, shift: int = 0) -> None:
        """`shift` is added to the env's index to give a spare's `env_index()`."""
        super().__init__(envs)
        self._shift = shift
        trainer = backend.settings.trainer
        self._own_environ = own = backend.settings.variables.get(envs.start + shift, {})
        self._trainer = dataclasses.replace(trainer, environ={**trainer.environ, **own})
        self.handle: WorkerHandle | None = None
        """The handle of the latest process that was started, even if that process has ended."""
        self.home: int | None = None
        """The worker's own core, if there is exactly one worker for each core."""
        self._backend = backend
        self._starting: WorkerHandle | None = None
        self._outcome: tuple[int, Outcome] = 0, SUCCESS
        self._restarts = 0

    def post(self, job: Job) -> None:
        handle = self.handle
        if handle is None or handle.words[REQUEST] < job.number:
            if job.fresh:
                handle = self._replace_process()
                self._restarts += job.order.phase is not Phase.START
            elif handle is None or not self.is_usable:
                gone = Failure(Cause.GONE, self.envs[0], job.order.phase, self.envs)
                self._outcome = job.number, Outcome(failures=[gone], lost=True)
                self.posted = job.number
                return
            handle.write(job, self._request(job))
        handle.semaphores.requests.post()
        self.posted = job.number

    def cancel(self, job: Job) -> None:
        if self.handle is not None:
            self.handle.words[CANCELLED] = job.number

    def _request(self, job: Job) -> Request | None:
        """Return the message for the worker, or None if the request word says everything."""
        backend = self._backend
        if job.order.fits_in_a_word and not job.builds:
            return None
        request = Request(job.order, job.builds, home=self.home)
        if backend.ring is not None and (job.fresh or isinstance(job.order, Attach)):
            request.ring = backend.ring.spec
        if job.fresh:
            spec = backend.settings.block
            request.welcome = Welcome(
                self._trainer, self._own_environ, spec, self.envs, self._shift
            )
        return request

    def _replace_process(self) -> WorkerHandle:
        backend, old = self._backend, self.handle
        backend.stop(self.handles, backend.settings.options.close_timeout)
        try:
            self._starting = new = WorkerHandle(self.envs, taped=backend.settings.block.taped)
            if old is not None:
                new.counters.take_over(old.counters)
            new.start(
                backend.launcher(self._trainer.environ),
                backend.ring_file,
                backend.settings.options.start_timeout,
            )
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            raise OSError(
                errno.EMFILE,
                f"out of file descriptors at the worker of env {self.envs[0]}. Raise the limit "
                "with `ulimit -n 4096`, or use fewer workers",
            ) from None
        self._watch = Watch(new, backend.settings.options, backend.absences)
        self.handle = new
        return new

    @property
    def handles(self) -> list[WorkerHandle]:
        return [x for x in dict.fromkeys([self.handle, self._starting]) if x is not None]

    @property
    def is_usable(self) -> bool:
        return self.handle is not None and not self._outcome[1].needs_new_process

    def has_outcome(self, job: Job) -> bool:
        replied = self.handle is not None and self.handle.words[REPLY] >= job.number
        return replied or self._outcome[0] == job.number

    def poll(self, job: Job) -> Outcome | None:
        if self._outcome[0] == job.number:
            return self._outcome[1]
        handle = self.handle
        assert handle is not None
        if (word := handle.words[REPLY]) < job.number:
            return None
        if not handle.semaphores.replies.take():
            # The worker is about to post the semaphore, or an interrupted poll has already taken
            # it.
            handle.semaphores.replies.wait(0.002)
        outcome = self._read_reply(handle) if word & HAS_MESSAGE else SUCCESS
        if (output := job.order.read_output(handle.output_file)) is not None:
            outcome = outcome._replace(output=output)
        self._outcome = job.number, outcome
        job.order.clear_output(handle.output_file)
        if word & HAS_MESSAGE:
            self._backend.read_journal(handle)
        return outcome

    def _read_reply(self, handle: WorkerHandle) -> Outcome:
        reply: Reply = handle.channel.read(REPLY_BYTES)
        self.narrow(reply)
        handle.envs = self.envs
        handle.has_envs = not any(fault.phase is Phase.START for fault in reply.faults)
        handle.failed_envs = {x.env for x in reply.faults if x.error and x.phase is not Phase.CALL}
        failures = failures_in(reply, handle.counters, self.envs, handle.tape, handle.process.pid)
        return Outcome(reply, failures)

    def look(self, job: Job) -> None:
        """Check whether the worker is dead, hung or slow. A failure becomes the job's outcome."""
        handle = self.handle
        if handle is None or self.posted < job.number or self.has_outcome(job):
            return
        self._backend.read_journal(handle)
        failure = self._watch.check(job)
        if failure is None:
            return
        if failure.cause is Cause.SLOW:
            self._backend.tell(failure)
            return
        handle.kill()
        # Read this after the kill, because a stopped worker was resumed and may have moved on.
        # Recovery trusts the step's marks in the ring only if the worker was inside a call.
        failure.in_call = handle.activity() is not None
        failure.tape = read_tape(handle.tape, failure.env - self.envs.start)
        output = job.order.read_output(handle.output_file)
        self._outcome = job.number, Outcome(None, [failure], lost=True, output=output)
        self._backend.read_journal(handle)

    def stats(self) -> WorkerStats | None:
        if (handle := self.handle) is None:
            return None
        process, inherited = handle.process, self._trainer.inherited_bytes
        return {
            "envs": env_stats(handle.counters, self.envs),
            "restarts": self._restarts,
            "pid": process.pid,
            "node": None,
            "memory": max(_os.memory_of(process.pid) - inherited, 0) if process.is_alive() else 0,
        }


class ProcessBackend(Backend):
    """Starts, watches and stops the worker processes on this machine."""

    has_short_path = True

    def __init__(
        self, settings: Settings, tell: Callable[[LogEntry], None], copy: _os.Template | None = None
    ) -> None:
        """`copy` is a template that is a copy of the trainer. Without it, workers start afresh."""
        super().__init__(settings, tell)
        self._copy = copy
        self.absences = Absences()
        self.runners: list[ProcessRunner] = []
        self.ring_file = _os.SharedFile()
        self._owner = os.getpid()

    def launcher(self, environ: dict[str, str]) -> _os.Launcher:
        method, path = self.settings.start_method, self.settings.trainer.path
        return _os.Launcher(worker.main, method, self._copy, environ | thread_caps(environ), path)

    def shares(self, num_envs: int) -> list[tuple[range, int]]:
        return [(range(num_envs), self.settings.cores or _os.usable_cores())]

    def add_runner(self, envs: range) -> Runner:
        runner = ProcessRunner(envs, self)
        self.runners.append(runner)
        return runner

    def check_room(self, workers: int) -> None:
        sizes = [_os.own_memory_of(process.pid) for process in self.processes[:2]]
        needed = workers * min(sizes, default=1 << 20)
        check_fit(self.settings.block.envs_on_machine, needed, _os.available_memory())

    def attach(self, spec: RingSpec) -> Ring:
        self.runners.sort(key=lambda runner: runner.envs.start)
        cores = self.settings.trainer.inheritance.cores
        if len(self.runners) == len(cores) > 1:
            for runner, core in zip(self.runners, cores, strict=True):
                runner.home = core
        self.ring = Ring(spec, self.ring_file, create=True)
        return self.ring

    def look(self, busy: Busy, waiting_since: float) -> None:
        self.absences.begin_look(waiting_since)
        try:
            for runner in self.runners:
                if runner in busy:
                    runner.look(busy[runner][0])
        finally:
            self.absences.end_look()

    def sleep(self, busy: Busy, timeout: float) -> None:
        running: list[Any] = [
            (x, jobs[0]) for x, jobs in busy.items() if x.posted >= jobs[0].number
        ]
        if not running:  # No job is running, so wait briefly for another thread to send one.
            time.sleep(min(timeout, 0.001))
        elif self.ring is not None and all(job.flags & RING_BELL for _, job in running):
            self.ring.bell.wait(lambda: any(x.has_outcome(job) for x, job in running), timeout)
        elif not any(runner.has_outcome(job) for runner, job in running):
            runner, job = running[0]
            replies = runner.handle.semaphores.replies
            if replies.wait(timeout) and runner.has_outcome(job):
                replies.post()  # Give the semaphore back, because `poll` takes it.

    def read_journal(self, handle: WorkerHandle) -> None:
        """Pass on what the worker has logged and warned of since the last call."""
        if handle.channel.journal.has_entries:
            for entry in handle.channel.journal.take():
                self.tell(entry)

    def stats(self) -> list[WorkerStats]:
        return [stats for runner in self.runners if (stats := runner.stats())]

    @property
    def processes(self) -> list[_os.Process]:
        return [runner.handle.process for runner in self.runners if runner.handle is not None]

    def stop(self, handles: list[WorkerHandle], timeout: float | None) -> None:
        def warn(text: str) -> None:
            self.tell(own_warning(text))

        def tick() -> None:
            for handle in handles:
                self.read_journal(handle)

        try:
            close_workers(handles, timeout, warn, tick)
        finally:
            for handle in handles:
                handle.release()
            tick()

    def close(self, timeout: float | None) -> None:
        if self._owner == os.getpid():
            self.stop([handle for runner in self.runners for handle in runner.handles], timeout)
            self.runners = []
            self.ring = None
            self.ring_file.close()
            if self._copy is not None:
                self._copy.retire()

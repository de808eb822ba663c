"""Runners that are worker processes on this machine."""

from __future__ import annotations

import dataclasses
import errno
import multiprocessing
import os
import time
from collections.abc import Callable
from typing import Any

from shmvec import _os
from shmvec._blocks.build import check_fit
from shmvec._memory.channel import (
    CANCELLED,
    HAS_MESSAGE,
    REPLY,
    REPLY_BYTES,
    REQUEST,
    RING_BELL,
)
from shmvec._memory.messages import Fault, Phase, Report, Request
from shmvec._memory.ring import Ring, RingSpec
from shmvec._memory.track import Track
from shmvec._replay.tape import read_tape
from shmvec._runners import worker
from shmvec._runners.base import (
    SUCCESS,
    Busy,
    Cause,
    Failure,
    Job,
    Outcome,
    Runner,
    Site,
    Terms,
    env_stats,
    failure_of,
)
from shmvec._runners.closing import close_workers
from shmvec._runners.context import thread_caps
from shmvec._runners.handle import Handle
from shmvec._runners.notes import Note, own_warning
from shmvec._runners.watch import Absences, Watch


class ProcessRunner(Runner):
    """It outlasts its processes: a restart gives the same runner a new one."""

    def __init__(self, envs: range, site: ProcessSite, shift: int = 0) -> None:
        """`shift` is what `env_index` adds, for a spare."""
        super().__init__(envs)
        self._shift = shift
        trainer, own = site.terms.trainer, site.terms.variables.get(envs.start + shift, {})
        self._trainer = dataclasses.replace(trainer, environ={**trainer.environ, **own})
        self.handle: Handle | None = None
        """Of the latest process that has started, even if it has ended since."""
        self.home: int | None = None
        self._site = site
        self._starting: Handle | None = None
        self._outcome: tuple[int, Outcome] = 0, SUCCESS
        self._restarts = 0

    def post(self, job: Job) -> None:
        handle = self.handle
        if handle is None or handle.words[REQUEST] < job.number:
            if job.fresh:
                handle = self._replace_process()
                self._restarts += job.phase is not Phase.START
            elif handle is None or not self.is_usable:
                gone = Failure(Cause.GONE, self.envs[0], job.phase, self.envs)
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
        site, starts = self._site, job.fresh or job.phase is Phase.START
        if not (starts or job.orders or job.builds or job.roll):
            return None
        request = Request(job.orders, job.builds, job.only_if_packable, job.roll, home=self.home)
        if starts and site.ring is not None:
            request.ring = site.ring.spec
        if job.fresh:
            request.welcome = (
                self._trainer,
                site.terms.start_method,
                site.terms.block,
                self.envs,
                self._shift,
            )
        return request

    def _replace_process(self) -> Handle:
        site, old = self._site, self.handle
        site.stop(self.handles, site.terms.options.close_timeout)
        try:
            self._starting = new = Handle(self.envs, taped=site.terms.block.taped)
            if old is not None:
                new.counters.take_over(old.counters)
            new.start(
                site.launcher(self._trainer.environ),
                site.ring_file,
                site.terms.options.start_timeout,
            )
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            raise OSError(
                errno.EMFILE,
                f"out of file descriptors at the worker of env {self.envs[0]}. Raise the limit "
                "with `ulimit -n 4096`, or use fewer workers",
            ) from None
        self._watch = Watch(new, site.terms.options, site.absences)
        self.handle = new
        return new

    @property
    def handles(self) -> list[Handle]:
        return [x for x in dict.fromkeys([self.handle, self._starting]) if x is not None]

    @property
    def is_usable(self) -> bool:
        return self.handle is not None and not self._outcome[1].spoils_the_block

    def has_outcome(self, job: Job) -> bool:
        replied = self.handle is not None and self.handle.words[REPLY] >= job.number
        return replied or self._outcome[0] == job.number

    def poll(self, job: Job) -> Outcome | None:
        if self._outcome[0] == job.number:
            return self._outcome[1]
        handle = self.handle
        assert handle is not None
        if (reply := handle.words[REPLY]) < job.number:
            return None
        if not handle.semaphores.replies.take():
            handle.semaphores.replies.wait(0.002)  # It is on its way, or an interrupt has lost it.
        outcome = self._read_report(handle) if reply & HAS_MESSAGE else SUCCESS
        if job.roll is not None:
            outcome = outcome._replace(track=Track.read(handle.track))
        self._outcome = job.number, outcome
        if job.roll is not None:
            Track.clear(handle.track)
        if reply & HAS_MESSAGE:
            self._site.read_journal(handle)
        return outcome

    def _read_report(self, handle: Handle) -> Outcome:
        report: Report = handle.channel.read(REPLY_BYTES)
        self.narrow(report)
        handle.envs = self.envs
        handle.has_envs = not any(fault.phase is Phase.START for fault in report.faults)
        handle.failed_envs = {x.env for x in report.faults if x.error and x.phase is not Phase.CALL}
        return Outcome(report, [self._fault(handle, fault) for fault in report.faults])

    def _fault(self, handle: Handle, fault: Fault) -> Failure:
        cause = Cause.OUTGROWN if fault.error is None else Cause.RAISED
        k = fault.env - self.envs.start
        facts: dict[str, Any] = {"in_call": True, "pid": handle.process.pid, "error": fault.error}
        failure = failure_of(cause, handle.counters, self.envs, k, fault.phase, **facts)
        failure.tape = read_tape(handle.tape, k)
        return failure

    def look(self, job: Job) -> None:
        handle = self.handle
        if handle is None or self.posted < job.number or self.has_outcome(job):
            return
        self._site.read_journal(handle)
        failure = self._watch.check(job)
        if failure is None:
            return
        if failure.cause is Cause.SLOW:
            self._site.tell(failure)
            return
        handle.kill()
        # Read now, as a worker that was stopped has moved on. It vouches for the step's marks.
        failure.in_call = handle.activity() is not None
        failure.tape = read_tape(handle.tape, failure.env - self.envs.start)
        track = Track.read(handle.track) if job.roll else None
        self._outcome = job.number, Outcome(None, [failure], lost=True, track=track)
        self._site.read_journal(handle)

    def stats(self) -> dict[str, Any] | None:
        if (handle := self.handle) is None:
            return None
        process = handle.process
        return {
            "envs": env_stats(handle.counters, self.envs),
            "restarts": self._restarts,
            "pid": process.pid,
            "node": None,
            "memory": _os.memory_of(process.pid) if process.is_alive() else 0,
        }


class ProcessSite(Site):
    has_short_path = True

    def __init__(self, terms: Terms, tell: Callable[[Note], None]) -> None:
        super().__init__(terms, tell)
        if terms.start_method is not None:
            multiprocessing.get_context(terms.start_method)  # Refuses an unknown one.
        self.absences = Absences()
        self.runners: list[ProcessRunner] = []
        self.ring_file = _os.SharedFile()
        self._owner = os.getpid()

    def launcher(self, environ: dict[str, str]) -> _os.Launcher:
        terms = self.terms
        modules = ["numpy.random", worker.__name__, "shmvec._sb3_hook"]
        environ = {**environ, **thread_caps(environ)}
        return _os.Launcher(
            worker.main,
            terms.start_method,
            modules,
            terms.preload,
            environ,
            terms.trainer.path,
            terms.factories,
        )

    def shares(self, num_envs: int) -> list[tuple[range, int]]:
        return [(range(num_envs), _os.usable_cores())]

    def add_runner(self, envs: range) -> Runner:
        runner = ProcessRunner(envs, self)
        self.runners.append(runner)
        return runner

    def check_room(self, workers: int) -> None:
        sizes = [_os.own_memory_of(process.pid) for process in self.processes[:2]]
        needed = workers * min(sizes, default=1 << 20)
        check_fit(self.terms.block.envs_on_machine, needed, _os.available_memory())

    def attach(self, spec: RingSpec) -> Ring:
        self.runners.sort(key=lambda runner: runner.envs.start)
        cores = self.terms.trainer.inheritance.cores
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
        if not running:  # Only another thread can give this one something to wait for.
            time.sleep(min(timeout, 0.001))
        elif self.ring is not None and all(job.flags & RING_BELL for _, job in running):
            self.ring.bell.wait(lambda: any(x.has_outcome(job) for x, job in running), timeout)
        elif not any(runner.has_outcome(job) for runner, job in running):
            runner, job = running[0]
            replies = runner.handle.semaphores.replies
            if replies.wait(timeout) and runner.has_outcome(job):
                replies.post()  # For the poll to take.

    def read_journal(self, handle: Handle) -> None:
        if handle.channel.journal.has_entries:
            for note in handle.channel.journal.take():
                self.tell(note)

    def stats(self) -> list[dict[str, Any]]:
        return [stats for runner in self.runners if (stats := runner.stats())]

    @property
    def processes(self) -> list[Any]:
        return [runner.handle.process for runner in self.runners if runner.handle is not None]

    def stop(self, handles: list[Handle], timeout: float | None) -> None:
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

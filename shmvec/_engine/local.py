"""The workers of one machine: starting them, handing out jobs, and waiting."""

from __future__ import annotations

import errno
from collections.abc import Callable
from time import monotonic
from typing import Any

from shmvec._engine.crew import Crew, Plan, split_evenly
from shmvec._engine.diagnosis import Diagnosis
from shmvec._engine.job import Job
from shmvec._engine.launch import Launcher
from shmvec._engine.mend import Mender
from shmvec._engine.pace import SPIN_SECONDS, Pace
from shmvec._engine.stats import worker_stats
from shmvec._engine.watch import INTERVAL, Watch
from shmvec._engine.worker import Worker, stop
from shmvec._transport import system
from shmvec._transport.channel import HAS_MESSAGE, PHASE_BITS, REPLY, REQUEST, RING_BELL
from shmvec._transport.messages import Build, Description, Fault, Phase, Request
from shmvec._transport.ring import RingSpec
from shmvec.errors import ClosedError


class LocalCrew(Crew):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self._launcher = Launcher(plan.setup.context, plan.start_method, plan.with_sb3)
        self._diagnosis = Diagnosis(plan.first_env, plan.node, self.restarts)
        self._watch, self._pace = Watch(plan.options, self._diagnosis), Pace()
        self._workers: list[Worker] = []
        self._owners: list[Worker] = []  # By env.
        self._descriptions: dict[int, Description] = {}
        self._throttled = plan.max_concurrency is not None
        self._mender = Mender(self, self._diagnosis, self._resend)

    def start(self, builds: dict[int, Build]) -> list[Description]:
        count, wanted = len(builds), self.plan.options.workers
        cores = min(system.usable_cores(), self.plan.cores or count)
        workers = {"auto": cores, "cores": cores, "per_env": count}.get(wanted, wanted)  # type: ignore[arg-type]
        blocks = split_evenly(count, int(workers))
        self._start_blocks(blocks, builds, only_if_packable=wanted == "auto")
        # A worker that met an env which can't be packed has kept that one alone.
        others = []
        for worker, block in zip(self._workers, blocks, strict=True):
            last = max(env for env in block if env in self._descriptions)
            if wanted == "auto" and not self._descriptions[last].packable:
                worker.envs = range(last, last + 1)
                others += [range(block.start, last)] * (last > block.start)
                others += [range(env, env + 1) for env in range(last + 1, block.stop)]
        self._start_blocks(others, builds)
        self._workers.sort(key=lambda worker: worker.envs.start)
        self._owners = [worker for worker in self._workers for _ in worker.envs]
        self._check_memory_limit()
        return [self._descriptions[env] for env in range(count)]

    def _start_blocks(self, blocks: list[range], builds: dict[int, Build], **request: Any) -> None:
        for block in blocks:
            self._workers.append(worker := Worker(block))
            self._launch(worker, Job(Phase.START), {env: builds[env] for env in block}, **request)
        self.wait_all()

    def _launch(self, worker: Worker, job: Job, builds: dict[int, Build], **request: Any) -> None:
        options = self.plan.options
        try:
            self._launcher.prepare(options.start_timeout)
            worker.launch(self._launcher, self._ring_fd, with_tape=options.failure_dir is not None)
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            raise OSError(
                errno.EMFILE,
                f"out of file descriptors at worker {len(self._workers)}: each needs up to 6. "
                "Raise the limit with `ulimit -n 4096`, or use fewer workers",
            ) from None
        if job.phase is not Phase.START:
            request.update(ring=self.results.ring.spec, home=self._home(worker))
        self._send(worker, job, Request({}, builds, self.plan.setup, worker.envs, **request))

    def _check_memory_limit(self) -> None:
        limit = self.plan.options.max_worker_memory
        if limit and (used := max(system.memory_of(x.process.pid) for x in self._workers)) > limit:
            raise ValueError(
                f"max_worker_memory is {limit:,.0f} bytes, but a new worker holds {used:,}"
            )

    def attach(self, spec: RingSpec) -> None:
        super().attach(spec)
        packed = len(self._owners) > len(self._workers)
        self._pace.has_homes = packed and self._home(self._workers[0]) is not None
        for worker in self._workers:
            worker.send(Job(Phase.START), Request(ring=spec, home=self._home(worker)))
        self.wait_all()

    def _home(self, worker: Worker) -> int | None:
        one_per_core = len(self._workers) == len(system.affinity()) > 1
        return self._workers.index(worker) if one_per_core else None

    def submit(self, job: Job) -> None:
        pace = self._pace.on_request()
        if job.envs is None and not job.payload and not self._throttled:
            for worker in self._workers:
                worker.post(job, pace)
            return
        if job.envs is None:
            parts = {worker: job.narrowed(worker.envs, whole=True) for worker in self._workers}
        else:
            by_worker: dict[Worker, list[int]] = {}
            for env in job.envs:
                by_worker.setdefault(self._owners[env], []).append(env)
            parts = {worker: job.narrowed(envs) for worker, envs in by_worker.items()}
        for worker, part in parts.items():
            if not (worker.queue and worker.queue[-1].absorb(part)):
                worker.queue.append(part)
            self._advance(worker)

    def _advance(self, worker: Worker) -> None:
        """Send the worker its next job, if it is free to take one."""
        if worker.job is not None or not worker.queue:
            return
        limit = self.plan.max_concurrency
        throttled = limit is not None and worker.queue[0].phase is not Phase.CALL
        if throttled and sum(other.job is not None for other in self._workers) >= (limit or 0):
            return
        if worker.running:
            self._send(worker, worker.queue.popleft())
        elif worker.queue[0].resets_all_of(worker.envs):
            self._launch(worker, worker.queue.popleft(), self.recovery.afresh(worker.envs))
        else:
            raise self._diagnosis.unfinished_restart(worker)

    def _send(self, worker: Worker, job: Job, request: Request | None = None) -> None:
        rings = job.pooled or (self._throttled and job.phase is not Phase.START)
        worker.send(job, request, self._pace.flags | (RING_BELL if rings else 0))

    def wait_all(self, deadline: float | None = None) -> bool:
        start, spinner = monotonic(), self._pace.spinner
        if self._throttled or deadline is not None:
            return self._wait_for(self._is_idle, start, deadline)
        spinning, until = self._pace.flags and spinner.pays, start + SPIN_SECONDS
        for worker in self._workers:
            while worker.job is not None:
                words, sequence, replies = worker.words, worker.sequence, worker.replies
                taken = spinning and spinner.spin(words, REPLY, sequence, until) and replies.take()
                if (taken or replies.wait(INTERVAL)) and words[REPLY] >= sequence:
                    self._settle(worker)
                elif monotonic() >= self._watch.due:
                    self._look(start)
        self._pace.on_replies(start, self._workers)
        return True

    def wait_ready(self, count: int, deadline: float | None) -> None:
        self._wait_for(lambda: len(self.ready) >= count or self._is_idle(), monotonic(), deadline)

    def _is_idle(self) -> bool:
        return all(worker.job is None and not worker.queue for worker in self._workers)

    def _wait_for(self, done: Callable[[], bool], start: float, deadline: float | None) -> bool:
        """Wait on all workers at once, serving each as soon as it replies."""
        while True:
            self._check_open()
            self._settle_replies()
            if (now := monotonic()) >= self._watch.due:
                self._look(start)
            self._pace.returned_at = now
            if done():
                return True
            if deadline is not None and now >= deadline:
                return False
            self._sleep(INTERVAL if deadline is None else min(INTERVAL, deadline - now))

    def _sleep(self, timeout: float) -> None:
        busy = [worker for worker in self._workers if worker.job is not None]
        if not busy:
            for worker in self._workers:
                self._advance(worker)
        elif all(worker.words[REQUEST] & RING_BELL for worker in busy):
            self.results.ring.bell.wait(lambda: any(x.has_replied for x in busy), timeout)
        elif busy[0].replies.wait(timeout) and busy[0].has_replied:
            self._settle(busy[0])

    def _settle_replies(self) -> None:
        for worker in self._workers:
            replied = worker.job is not None and worker.words[REPLY] >= worker.sequence
            if replied and (worker.replies.take() or worker.replies.wait(0.001)):
                self._settle(worker)

    def _look(self, waiting_since: float) -> None:
        """Check every busy worker. This also mends whatever a Ctrl-C left half done."""
        self._check_open()
        self._watch.begin_look(waiting_since)
        try:
            self._settle_replies()
            for worker in self._workers:
                if (job := worker.job) is None:
                    continue
                if job.phase is Phase.CLOSE:  # It was being replaced.
                    worker.kill()
                if not worker.running or not worker.was_posted:
                    worker.job = None
                    if not worker.running and not self._mender.cancelling:
                        raise self._diagnosis.unfinished_restart(worker)
                elif worker.has_replied and self._watch.saw_before(worker):
                    self._settle(worker)  # Its post was lost.
                elif error := self._watch.check(worker, job.phase):
                    self._mender.on_loss(worker, job, error)
                elif not worker.has_replied and worker.channel.activity() is None:
                    worker.requests.post()
        finally:
            self._watch.end_look()

    def _check_open(self) -> None:
        if self._owner is None:
            raise ClosedError(
                "this env was closed, by a signal handler or a thread, during this call"
            )

    def _settle(self, worker: Worker) -> None:
        """Take in a reply. The job is marked done last, so that doing this twice is safe."""
        job = worker.job
        assert job is not None
        if worker.words[REPLY] & HAS_MESSAGE and (faults := self._take_report(worker, job)):
            self._mender.on_faults(worker, job, faults)
            return
        if job.word & PHASE_BITS or job.pooled or self.recovery.enabled:
            self.finish(job, worker.envs if job.envs is None else job.envs)
        worker.job = None
        if worker.queue:
            self._advance(worker)
        elif self._throttled:
            for other in self._workers:
                self._advance(other)

    def _take_report(self, worker: Worker, job: Job) -> list[Fault]:
        report = worker.report()
        if job.phase is not Phase.START:
            self.results.records.learn(report.forms, report.pickles)
        self.answers.update(report.results)
        self.endless += report.endless
        self._descriptions.update(report.descriptions)
        for env, description in report.descriptions.items():
            self.plan.histories[env].monitor_files = description.monitor_files
        return report.faults

    def _resend(self, worker: Worker, job: Job, builds: dict[int, Build]) -> None:
        if worker.running:
            self._send(worker, job, Request(builds=builds))
        else:
            self._launch(worker, job, builds)

    def cancel(self) -> None:
        self._mender.cancelling = True
        try:
            for worker in self._workers:
                worker.queue.clear()
            self.wait_all()
        finally:
            self._mender.cancelling = False
        self.ready.clear()
        for worker in self._workers:
            if worker.running and not worker.process.is_alive():
                worker.kill()

    def stats(self) -> dict[str, list[dict[str, Any]]]:
        return worker_stats(self.plan, self._workers)

    @property
    def processes(self) -> list[Any]:
        return [worker.process for worker in self._workers if worker.launches]

    def _stop(self, limit: float | None) -> list[int]:
        try:
            return [self.plan.first_env + env for env in stop(self._workers, limit)]
        finally:
            for worker in self._workers:
                worker.release()
            self._workers, self._owners = [], []
            del self._mender  # It refers back here, which would keep the ring until a collection.
